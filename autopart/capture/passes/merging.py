"""Several VariantGraphs -> the ops and values of one Graph."""

import difflib
from collections.abc import Hashable, Mapping, Sequence

from msgspec.structs import replace

from autopart.capture.model import outputs
from autopart.capture.trace.variant_graph import VariantGraph, with_inputs
from autopart.ir import graph
from autopart.ir.graph import (
    EITHER,
    SELECT,
    Argument,
    Choice,
    Expression,
    GraphCall,
    Op,
    Ref,
    Value,
)
from autopart.ir.interface import Splitting, StateTensor, Variant
from autopart.ir.sizes import BATCH, UNKNOWN, Size


class Merger:
    """Lines each variant's ops up with those before it. Every variant keeps its own order."""

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}
        self.inputs: dict[int, str] = {}
        self.state: dict[int, StateTensor] = {}
        self.calls: list[GraphCall] = []
        self.variants: list[Variant] = []
        self.coupling: set[int] = set()  # the values in which the rows of some variant meet
        self._shapes: dict[int, dict[int, tuple[Size, ...]]] = {}  # by value and variant
        self._unlike: set[int] = set()
        self._sources: dict[Hashable, int] = {}
        self._call_numbers: dict[Hashable, int] = {}
        # Each position holds what the ops there have in common, and the op of each variant.
        self._positions: list[tuple[Hashable, dict[int, Op]]] = []

    def add(self, variant: VariantGraph) -> None:
        bit = 1 << len(self.variants)
        merged: dict[int, int] = {}
        used = {*variant.results(), *(value for op in variant.ops for value in op.inputs())}
        for value, tensor in variant.state.items():
            if tensor.kind == "constant" and value not in used:
                continue
            merged[value] = self._source(tensor, variant.values[value])
            self.state[merged[value]] = tensor
        for value, given in variant.inputs.items():
            merged[value] = self._source(given.path, variant.values[value])
            self.inputs.setdefault(merged[value], given.name)
        calls = self._merge_calls(variant)

        keys = [self._key(variant, op, calls[op.call], merged) for op in variant.ops]
        known = [key for key, _ in self._positions]
        positions = []
        matcher = difflib.SequenceMatcher(None, known, keys, autojunk=False)
        for tag, start, stop, first, last in matcher.get_opcodes():
            positions += self._positions[start:stop]
            for offset, op in enumerate(variant.ops[first:last]):
                if tag == "equal":
                    shared = self._positions[start + offset][1]
                    results = next(iter(shared.values())).outputs
                else:
                    shared = {}
                    positions.append((keys[first + offset], shared))
                    results = tuple(self._new(variant.values[v], merged) for v in op.outputs)
                merged |= zip(op.outputs, results, strict=True)
                op = with_inputs(op, merged.__getitem__)
                when = tuple(replace(condition, variants=bit) for condition in op.when)
                shared[bit] = replace(op, outputs=results, call=calls[op.call], when=when)
        self._positions = positions

        for value, target in merged.items():
            if (shape := variant.values[value].shape) is not None and target not in self._unlike:
                self._shapes.setdefault(target, {})[bit] = shape
                self.values[target] = _with_shapes(self.values[target], self._shapes[target])
            if variant.values[value].needs_grad:
                described = self.values[target]
                self.values[target] = replace(described, needs_grad=described.needs_grad | bit)
        for call, number in zip(variant.calls, calls, strict=True):
            for value, name in call.argument_names.items():
                if value in merged:
                    self.calls[number].argument_names.setdefault(merged[value], name)
        coupling = variant.coupling.items()
        self.coupling |= {
            merged[v] for v, path in coupling if v in merged and path in variant.coupled
        }
        self.variants.append(
            Variant(
                training=variant.training,
                inputs=tuple(
                    replace(g, name=self.inputs[merged[v]]) for v, g in variant.inputs.items()
                ),
                constants=variant.constants,
                guards=tuple(dict.fromkeys(variant.guards)),
                output=outputs.renumber(variant.output, merged),
                loss=None if variant.loss is None else merged[variant.loss],
                coupled=tuple(variant.coupled),
                row_axes={merged[value]: axis for value, axis in variant.row_axes.items()},
                cases=variant.cases,
                splitting=self._splitting(variant, merged) if BATCH in variant.sizes else None,
            )
        )

    def _splitting(self, variant: VariantGraph, merged: dict[int, int]) -> Splitting:
        own, names = (
            variant.splitting,
            {g.name: self.inputs[merged[v]] for v, g in variant.inputs.items()},
        )
        return replace(
            own,
            joins={merged[value]: join for value, join in own.joins.items() if value in merged},
            ragged=tuple(names[name] for name in own.ragged),
            places=None if own.places is None else merged[own.places],
            shared=tuple(names[name] for name in own.shared),
        )

    def _new(self, value: Value, merged: dict[int, int]) -> int:
        base = None if value.view_of is None else merged.get(value.view_of)
        self.values[len(self.values)] = replace(value, view_of=base, needs_grad=0)
        return len(self.values) - 1

    def _source(self, key: Hashable, value: Value) -> int:
        if key not in self._sources:
            self._sources[key] = self._new(value, {})
        number = self._sources[key]
        known = self.values[number]
        if (len(known.shape or ()), known.dtype) != (len(value.shape or ()), value.dtype):
            # It is another kind of tensor in each, so generated code must not read sizes off it.
            self._unlike.add(number)
            unknown = (UNKNOWN,) * len(value.shape or ())
            self.values[number] = replace(known, shape=unknown, other_shapes=())
        return number

    def _merge_calls(self, variant: VariantGraph) -> list[int]:
        numbers: list[int] = []
        seen: dict[Hashable, int] = {}
        for call in variant.calls:
            parent = None if call.parent is None else numbers[call.parent]
            seen[parent, call.path] = seen.get((parent, call.path), 0) + 1
            key = (parent, call.path, seen[parent, call.path])
            if key not in self._call_numbers:
                self._call_numbers[key] = len(self.calls)
                self.calls.append(GraphCall(call.path, parent, {}))
            numbers.append(self._call_numbers[key])
        return numbers

    def _key(self, variant: VariantGraph, op: Op, call: int, merged: dict[int, int]) -> Hashable:
        """Return what two variants' ops must have in common to become one."""

        def common(argument: Argument) -> Hashable:
            if isinstance(argument, tuple):
                return tuple(
                    common(a) if isinstance(a, Ref | Expression) else repr(a) for a in argument
                )
            if isinstance(argument, Expression):
                return Expression
            if isinstance(argument, Ref):
                return ("state", merged[argument.value]) if argument.value in variant.state else Ref
            return type(argument).__name__ if isinstance(argument, bool | float) else repr(argument)

        arguments = tuple((name, common(item)) for name, item in op.arguments.items())
        # Symbolic sizes are left out, since a variant that pads its inputs has others throughout.
        results = tuple(
            (
                v.dtype,
                v.shape and tuple(n if isinstance(n, int) else n == UNKNOWN or "" for n in v.shape),
            )
            for v in map(variant.values.__getitem__, op.outputs)
        )
        expected = op.arguments["expected"] if op.target == graph.GUARD else None
        return call, op.target, op.scope, op.opaque, op.autocast, expected, arguments, results

    def ops(self) -> tuple[Op, ...]:
        """Return the merged ops, with a select wherever variants read different values."""
        merged: list[Op] = []
        for _, shared in self._positions:
            merged.append(self._unite(shared, merged))
        # A module knows a value that is picked from several by the name that it had for those.
        for op in (op for op in merged if op.target in (SELECT, EITHER)):
            for names in (call.argument_names for call in self.calls):
                for option in sorted(names.keys() & op.inputs()):
                    names.setdefault(op.outputs[0], names[option])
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
            if not isinstance(atom, Ref):
                return choice
            return self._widened(choice, merged) or self._select(choice, first.call, merged)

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
        when = graph.united(condition for op in shared.values() for condition in op.when)
        return replace(first, arguments=arguments, writes=writes, variants=sum(shared), when=when)

    def _widened(self, choice: Choice, merged: list[Op]) -> Ref | None:
        """Let the merge after a branch serve the variants that always run its first side too."""
        options = {atom: variants for variants, atom in choice.options}
        for at, op in enumerate(merged if len(options) == 2 else ()):
            if op.target == EITHER and set(options) == {Ref(op.outputs[0]), op.arguments["taken"]}:
                plain = options[op.arguments["taken"]]  # type: ignore[index]
                if not any(condition.variants & plain for condition in op.when):
                    result, taken = op.outputs[0], op.inputs()[0]
                    merged[at] = replace(op, variants=op.variants | plain)
                    shapes = self._shapes.get(taken, {}) | self._shapes.get(result, {})
                    needs_grad = (
                        self.values[result].needs_grad | self.values[taken].needs_grad & plain
                    )
                    self._shapes[result] = shapes
                    self.values[result] = replace(
                        _with_shapes(self.values[result], shapes), needs_grad=needs_grad
                    )
                    return Ref(result)
        return None

    def _select(self, choice: Choice, call: int, merged: list[Op]) -> Ref:
        """Add the op that picks the running variant's value, unless there is one."""
        options = [atom.value for _, atom in choice.options if isinstance(atom, Ref)]
        made = {value: index for index, op in enumerate(merged) for value in op.outputs}
        for op in merged:
            if op.target == SELECT and op.arguments["option"] == choice:
                return Ref(op.outputs[0])
        makers = [merged[made[value]] for value in options if value in made]
        # It goes in the innermost call that holds the options and their reader.
        home = self._common_call([call, *(op.call for op in makers)]) if makers else 0
        position = max((made[value] + 1 for value in options if value in made), default=0)
        while 0 < position < len(merged):
            between = self._common_call([merged[position - 1].call, merged[position].call])
            if between == home or self._common_call([between, home]) != home:
                break
            position += 1
        described = [self.values[value] for value in options]
        alike = len({(value.dtype, value.shape and len(value.shape)) for value in described}) == 1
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
        shapes = {
            bit: self._shapes.get(value, {}).get(bit, self.values[value].shape or ())
            for (variants, _), value in zip(choice.options, options, strict=True)
            for bit in (1 << index for index in range(len(self.variants)))
            if bit & variants and alike and result.shape is not None
        }
        self.values[output := len(self.values)] = _with_shapes(
            replace(result, other_shapes=()), shapes
        )
        self._shapes[output] = shapes
        is_local = all(op.scope == "local" for op in makers) and not self.state.keys() & options
        variants = sum(variants for variants, _ in choice.options)
        scope = "local" if is_local else "placed"
        when = graph.united(condition for op in makers for condition in op.conditions)
        select = Op(SELECT, {"option": choice}, (output,), home, variants, scope, when=when)  # type: ignore[arg-type]
        merged.insert(position, select)
        return Ref(output)

    def _common_call(self, calls: Sequence[int]) -> int:
        common = set(calls)
        while len(common) > 1:
            deepest = max(common)  # a call is numbered after its parent
            common.remove(deepest)
            common.add(self.calls[deepest].parent or 0)
        return common.pop()


def _with_shapes(value: Value, shapes: Mapping[int, tuple[Size, ...]]) -> Value:
    """`shapes` has one for each variant. The first of those becomes the usual one."""
    if not shapes:
        return value
    grouped: dict[tuple[Size, ...], int] = {}
    for bit, shape in sorted(shapes.items()):
        grouped[shape] = grouped.get(shape, 0) | bit
    usual, *others = grouped
    return replace(value, shape=usual, other_shapes=tuple((grouped[s], s) for s in others))
