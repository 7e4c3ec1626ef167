"""Several variants' drafts -> one Graph."""

import difflib
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from autopart.capture import outputs
from autopart.capture.draft import Draft, with_inputs
from autopart.schema import graph
from autopart.schema.graph import SELECT, Argument, Call, Choice, Op, Ref, Value
from autopart.schema.interface import StateTensor, Variant
from autopart.schema.sizes import UNKNOWN


class Merger:
    """Lines each variant's ops up with those before it. Every variant keeps its own order."""

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}
        self.inputs: dict[int, str] = {}
        self.state: dict[int, StateTensor] = {}
        self.calls: list[Call] = []
        self.variants: list[Variant] = []
        self._sources: dict[Hashable, int] = {}
        self._call_numbers: dict[Hashable, int] = {}
        # Each position holds what the ops there have in common, and the op of each variant.
        self._positions: list[tuple[Hashable, dict[int, Op]]] = []

    def add(self, draft: Draft) -> None:
        bit = 1 << len(self.variants)
        merged: dict[int, int] = {}
        used = {*draft.results(), *(value for op in draft.ops for value in op.inputs())}
        for value, tensor in draft.state.items():
            if tensor.kind == "constant" and value not in used:
                continue
            merged[value] = self._source(tensor, draft.values[value])
            self.state[merged[value]] = tensor
        for value, given in draft.inputs.items():
            merged[value] = self._source(given.path, draft.values[value])
            self.inputs.setdefault(merged[value], given.name)
        calls = self._merge_calls(draft)

        keys = [self._key(draft, op, calls[op.call], merged) for op in draft.ops]
        known = [key for key, _ in self._positions]
        positions = []
        matcher = difflib.SequenceMatcher(None, known, keys, autojunk=False)
        for tag, start, stop, first, last in matcher.get_opcodes():
            positions += self._positions[start:stop]
            for offset, op in enumerate(draft.ops[first:last]):
                if tag == "equal":
                    shared = self._positions[start + offset][1]
                    results = next(iter(shared.values())).outputs
                else:
                    shared = {}
                    positions.append((keys[first + offset], shared))
                    results = tuple(self._new(draft.values[v], merged) for v in op.outputs)
                merged |= zip(op.outputs, results, strict=True)
                op = with_inputs(op, merged.__getitem__)
                shared[bit] = replace(op, outputs=results, call=calls[op.call])
        self._positions = positions

        for value, target in merged.items():
            if draft.values[value].needs_grad:
                described = self.values[target]
                self.values[target] = replace(described, needs_grad=described.needs_grad | bit)
        for call, number in zip(draft.calls, calls, strict=True):
            for value, name in call.argument_names.items():
                if value in merged:
                    self.calls[number].argument_names.setdefault(merged[value], name)
        self.variants.append(
            Variant(
                training=draft.training,
                inputs=tuple(
                    replace(g, name=self.inputs[merged[v]]) for v, g in draft.inputs.items()
                ),
                constants=draft.constants,
                guards=tuple(dict.fromkeys(draft.guards)),
                output=outputs.renumber(draft.output, merged),
                loss=None if draft.loss is None else merged[draft.loss],
                coupled=tuple(draft.coupled),
                row_axes={merged[value]: axis for value, axis in draft.row_axes.items()},
            )
        )

    def _new(self, value: Value, merged: dict[int, int]) -> int:
        base = None if value.view_of is None else merged.get(value.view_of)
        self.values[len(self.values)] = replace(value, view_of=base, needs_grad=0)
        return len(self.values) - 1

    def _source(self, key: Hashable, value: Value) -> int:
        if key not in self._sources:
            self._sources[key] = self._new(value, {})
        number = self._sources[key]
        if (self.values[number].shape, self.values[number].dtype) != (value.shape, value.dtype):
            # Its shape differs between variants, so generated code must not read sizes off it.
            self.values[number] = replace(
                self.values[number], shape=(UNKNOWN,) * len(value.shape or ())
            )
        return number

    def _merge_calls(self, draft: Draft) -> list[int]:
        numbers: list[int] = []
        seen: dict[Hashable, int] = {}
        for call in draft.calls:
            parent = None if call.parent is None else numbers[call.parent]
            seen[parent, call.path] = seen.get((parent, call.path), 0) + 1
            key = (parent, call.path, seen[parent, call.path])
            if key not in self._call_numbers:
                self._call_numbers[key] = len(self.calls)
                self.calls.append(Call(call.path, parent, {}))
            numbers.append(self._call_numbers[key])
        return numbers

    def _key(self, draft: Draft, op: Op, call: int, merged: dict[int, int]) -> Hashable:
        def common(argument: Argument) -> Hashable:
            if isinstance(argument, tuple):
                return tuple(common(a) if isinstance(a, Ref) else repr(a) for a in argument)
            if isinstance(argument, Ref):
                return ("state", merged[argument.value]) if argument.value in draft.state else Ref
            return type(argument).__name__ if isinstance(argument, bool | float) else repr(argument)

        arguments = tuple((name, common(item)) for name, item in op.arguments.items())
        results = tuple((draft.values[v].dtype, draft.values[v].shape) for v in op.outputs)
        return call, op.target, op.scope, arguments, results

    def ops(self) -> tuple[Op, ...]:
        """Return the merged ops, with a select wherever variants read different values."""
        merged: list[Op] = []
        for _, shared in self._positions:
            merged.append(self._unite(shared, merged))
        return tuple(merged)

    def _unite(self, shared: dict[int, Op], merged: list[Op]) -> Op:
        first = next(iter(shared.values()))

        def unite(options: dict[int, graph.Atom]) -> graph.Atom | Choice:
            grouped: dict[graph.Atom, int] = {}
            for bit, atom in options.items():
                grouped[atom] = grouped.get(atom, 0) | bit
            choice = Choice(tuple((variants, atom) for atom, variants in grouped.items()))
            atom = choice.options[0][1]
            if len(grouped) == 1:
                return atom
            return self._select(choice, first.call, merged) if isinstance(atom, Ref) else choice

        arguments: dict[str, Argument] = {}
        for name, argument in first.arguments.items():
            each = {bit: list(graph.atoms_of(op.arguments[name])) for bit, op in shared.items()}
            count = len(argument) if isinstance(argument, tuple) else 1
            united = [unite({bit: atoms[i] for bit, atoms in each.items()}) for i in range(count)]
            arguments[name] = tuple(united) if isinstance(argument, tuple) else united[0]  # type: ignore[arg-type]
        # A buffer may be written in training only.
        writers = {bit: op.writes for bit, op in shared.items() if op.writes}
        written = zip(*writers.values(), strict=True)
        refs = [unite(dict(zip(writers, map(Ref, each), strict=True))) for each in written]
        writes = tuple(ref.value for ref in refs if isinstance(ref, Ref))
        return replace(first, arguments=arguments, writes=writes, variants=sum(shared))

    def _select(self, choice: Choice, call: int, merged: list[Op]) -> Ref:
        options = [atom.value for _, atom in choice.options if isinstance(atom, Ref)]
        made = {value: index for index, op in enumerate(merged) for value in op.outputs}
        for op in merged:
            if op.target == SELECT and op.arguments["option"] == choice:
                return Ref(op.outputs[0])
        makers = [merged[made[value]] for value in options if value in made]
        # It goes in the innermost call that holds the options and their reader.
        homes = [merged[made[value]].call if value in made else 0 for value in options]
        home = self._common_call([call, *homes])
        position = max((made[value] + 1 for value in options if value in made), default=0)
        while 0 < position < len(merged):
            between = self._common_call([merged[position - 1].call, merged[position].call])
            if between == home or self._common_call([between, home]) != home:
                break
            position += 1
        described = [self.values[value] for value in options]
        alike = len({(value.dtype, value.shape) for value in described}) == 1
        result = replace(
            described[0],
            name=next((value.name for value in reversed(described) if value.name), ""),
            shape=described[0].shape if alike else (UNKNOWN,),
            view_of=options[0],
            needs_grad=sum(
                variants & value.needs_grad
                for (variants, _), value in zip(choice.options, described, strict=True)
            ),
        )
        self.values[output := len(self.values)] = result
        is_local = all(op.scope == "local" for op in makers) and not self.state.keys() & options
        variants = sum(variants for variants, _ in choice.options)
        scope = "local" if is_local else "placed"
        merged.insert(position, Op(SELECT, {"option": choice}, (output,), home, variants, scope))  # type: ignore[arg-type]
        return Ref(output)

    def _common_call(self, calls: Sequence[int]) -> int:
        common = set(calls)
        while len(common) > 1:
            deepest = max(common)  # a call is numbered after its parent
            common.remove(deepest)
            common.add(self.calls[deepest].parent or 0)
        return common.pop()
