"""A Frame -> the source of one method."""

import itertools
import re

from autopart.codegen import autocast_regions, recomputed_regions
from autopart.codegen import statements as arranging
from autopart.codegen.code import Binding, Code, attribute, negated
from autopart.codegen.conditions import Flags
from autopart.codegen.expressions import DEVICE, Expressions, Function, Modules, Need
from autopart.codegen.frames import Frame, Item, ops_of, own_name
from autopart.codegen.inlining import choose_inlined
from autopart.codegen.naming import RESIDUAL, Scope, ValueNames
from autopart.codegen.size_checks import size_checks
from autopart.codegen.spelling import as_assignment
from autopart.codegen.statements import Statement
from autopart.ir import graph as ir
from autopart.ir.graph import EITHER, GUARD, OPTIONAL_TENSOR, SELECT, Graph, Op
from autopart.ir.module_paths import is_number
from autopart.ir.opaque import ATTRIBUTE, OpaqueCall
from autopart.pysource.module_lines import indented
from autopart.pysource.names import quoted


class FunctionWriter:
    """Names one method's variables, and orders its statements. Call `write` once."""

    def __init__(
        self, graph: Graph, flags: Flags, names: ValueNames, modules: Modules, frame: Frame
    ) -> None:
        self._graph, self._flags, self._modules, self._frame = graph, flags, modules, frame
        self._is_stage = frame.call == 0
        self._variants = flags.everything if self._is_stage else frame.variants
        self._arguments = [v for v in frame.reads if own_name(graph, v, frame.path) is None]
        self._write = Expressions(graph, flags, modules, frame.path)
        self._variables = self._write.variables
        self._names = names
        self._scope = Scope(frame.call, self._variables, not self._is_stage and not frame.is_part)
        self._updates = self._conditional_updates()
        self._keys: dict[str, list[str]] = {}  # of each list of modules, by its source

    def write(self) -> Function:
        graph, frame = self._graph, self._frame
        passed_as = graph.calls[frame.call].argument_names
        self._arguments.sort(key=lambda value: value not in passed_as)
        if self._is_stage:
            # In the order that they were made, so that a value has one name on both sides of a cut.
            made = graph.producers()
            totals = {v for op in graph.ops if op.target == ir.TOTAL for v in op.outputs}
            self._arguments.sort(key=lambda v: (v in totals, v not in made, made.get(v, v)))
        for value in self._arguments:
            self._declare(value, passed_as.get(value, ""), set(self._variables.values()))
        parameters: dict[str, Need] = {self._variables[value]: value for value in self._arguments}
        self._write.arguments = dict(self._variables)

        body = self._device_check() + self._copies_of_written_arguments()
        body += self._in_regions(self._statements())
        body[:0] = self._size_checks()
        prologue, passed_down = self._prologue()
        on_one_side = {v for item in frame.items if item.conditions for v in item.outputs}
        unset = {self._variables[v]: None for v in frame.results if v in on_one_side}
        prologue += [f"{name} = None" for name in unset if name not in parameters]
        parameters |= {name: name for name in passed_down}
        annotated = [f"{name}: {self._annotation(need)}" for name, need in parameters.items()]
        results = [self._annotation(value) for value in frame.results]
        returns = f"tuple[{', '.join(results)}]" if len(results) > 1 else "".join(results) or "None"
        signature = f"({', '.join(['self', *annotated])}) -> {returns}"
        lines = prologue + body or ["return"]
        # A method that knows one length calls it `seq`, so that it suits encoder and decoder alike.
        source = "\n".join([signature, *lines])
        if (
            not self._is_stage
            and "target" in self._write.needs - {*passed_down}
            and not re.search(r"\bseq\b|[.\"]target\b|target=", source)
        ):
            lines = [re.sub(r"\btarget\b", "seq", line) for line in lines]
        return Function(parameters, lines, signature)

    def _conditional_updates(self) -> dict[int, int]:
        """Find each `if test: x = f(x)`. Return the old value by the new, and by their merge."""
        items = self._frame.items
        found: dict[int, int] = {}
        for at, (before, merge) in enumerate(itertools.pairwise(items), start=1):
            if not isinstance(merge, Op) or merge.target not in (EITHER, SELECT):
                continue
            options = self._write.operands(merge)
            new = next((value for value in options if value in before.outputs), None)
            if len(options) != 2 or new is None or any(op.writes for op in ops_of(before)):
                continue
            old = options[1 - options.index(new)]
            if merge.target == EITHER:
                is_exact = before.conditions == merge.when and new == options[0]
            else:
                is_exact = merge.inputs(before.variants) == [new] and not before.conditions
                is_exact &= new not in merge.inputs(~before.variants)
                # Neither statement would set the variable to None for the remaining variants.
                is_exact &= not self._is_read_when_absent(merge.outputs[0])
            later = [value for item in items[at + 1 :] for value in self._write.operands(item)]
            later += [*self._frame.results, *self._flags.inputs.values()]
            has_variable = own_name(self._graph, old, self._frame.path) is None
            if is_exact and has_variable and old not in later and new not in later:
                found |= {new: old, merge.outputs[0]: old}
        return found

    def _is_silent(self, item: Item) -> bool:
        is_merge = isinstance(item, Op) and item.target in (EITHER, SELECT)
        return is_merge and item.outputs[0] in self._updates

    def _reads(self, item: Item) -> list[int]:
        when = item.when if isinstance(item, Op) and not self._is_silent(item) else item.conditions
        return [*self._write.operands(item), *(condition.value for condition in when)]

    def _leaves(self, values: list[int]) -> list[int]:
        """Return the variables behind some values."""
        inlined = self._write.inlined
        nested = (self._leaves(self._reads(inlined[v])) if v in inlined else [v] for v in values)
        return list(itertools.chain.from_iterable(nested))

    def _statements(self) -> list[Statement]:
        frame, write = self._frame, self._write
        updated = {*self._updates, *self._updates.values()}
        write.inlined = choose_inlined(
            self._graph, frame, self._variants, self._reads, self._names.has_own, updated
        )
        items = [item for item in frame.items if not write.inlined.keys() & item.outputs]
        last_use = {v: at for at, item in enumerate(items) for v in self._leaves(self._reads(item))}
        # A flag is read off its input, so that variable must never be reused.
        kept = [*self._leaves(frame.results), *self._flags.inputs.values()]
        last_use |= dict.fromkeys(kept, len(items))

        statements = []
        for at, item in enumerate(items):
            if self._is_silent(item):
                self._variables[item.outputs[0]] = self._variables[self._updates[item.outputs[0]]]
                continue
            # Opaque code's results are checked against its operands, which must outlast the call.
            until = at - (isinstance(item, Op) and bool(item.opaque))
            live = {name for v, name in self._variables.items() if last_use.get(v, -1) > until}
            residual = self._residual_of(item, live)
            if residual is not None:
                live ^= {name := self._variables[residual], RESIDUAL}
                statements.append(Statement(self._variants, f"{RESIDUAL} = {name}"))
            statement = self._statement(item, live, last_use)
            statement.autocast = self._autocast_for(item)
            statement.recomputed = self._is_recomputed([item])
            self._variables |= {} if residual is None else {residual: RESIDUAL}
            name, _, source = statement.text.partition(" = ")
            makers = [
                each for each in statements if name == source and name in each.assigns.values()
            ]
            if makers and makers[-1].variants == statement.variants:
                makers[-1].assigns |= statement.assigns
            if name != source:
                statements.append(statement)
        if frame.results:
            returned = self._returned()
            code = returned[0] if len(returned) == 1 else Code(", ".join(map(str, returned)))
            draws = any(op.random for v in frame.results if v in write.inlined for op in frame.ops)
            statements.append(Statement(self._variants, f"return {code}", code=code, draws=draws))
            inlined = [write.inlined[value] for value in frame.results if value in write.inlined]
            statements[-1].recomputed = self._is_recomputed(inlined)
            statements[-1].autocast = autocast_regions.first_state(map(self._autocast_for, inlined))
        return statements

    def _returned(self) -> list[Code]:
        """Each device's autocast has rules of its own, and the next stage expects one dtype."""
        graph, results = self._graph, self._frame.results
        to_cast: set[int] = set()
        if self._is_stage and graph.interface.autocast_dtypes:
            own = {value for op in self._frame.ops for value in op.outputs}
            others = (op for op in graph.ops if op.scope != "local" and own.isdisjoint(op.outputs))
            to_cast = ir.after_autocast(graph.ops) & {v for op in others for v in op.inputs()}
        returned = []
        for value in results:
            code, described = self._write.render(ir.Ref(value), self._variants), graph.values[value]
            if value in to_cast and described.shape is not None and "float" in described.dtype:
                cast = Code(f"{code.operand()}.to(torch.{described.dtype})")
                if self._is_optional(value):
                    cast = Code(f"None if {code} is None else {cast}", Binding.CONDITIONAL)
                code = cast
            returned.append(code)
        return returned

    def _autocast_for(self, item: Item) -> autocast_regions.State:
        inlined = filter(None, map(self._write.inlined.get, self._reads(item)))
        own = autocast_regions.state_for(item, self._graph.interface.autocast)
        return autocast_regions.first_state((own, *map(self._autocast_for, inlined)))

    def _is_recomputed(self, items: list[Item]) -> recomputed_regions.State:
        """Return the state of a statement that has these items, and those written inside them."""
        inlined = self._write.inlined
        inner = [
            inlined[value] for item in items for value in self._reads(item) if value in inlined
        ]
        own = (recomputed_regions.state_for(self._graph, item) for item in items)
        return recomputed_regions.first_state([*own, self._is_recomputed(inner) if inner else None])

    def _in_regions(self, statements: list[Statement]) -> list[str]:
        """Return the lines. A stage sets its autocast, and any other method is called under it."""
        outer = self._graph.interface.autocast
        needed = autocast_regions.state_for(self._frame, outer)
        if needed is None:
            return self._lines(statements)
        usual, lines = outer if self._is_stage else needed, []
        for state, run in autocast_regions.runs(statements, usual):
            body = self._lines(run)
            lines += (
                body if state == usual else autocast_regions.region(state, self._device(), body)
            )
        return (
            autocast_regions.region(outer, self._device(), lines)
            if self._is_stage and outer
            else lines
        )

    def _device(self) -> str:
        return self._write.render(ir.RunningDevice(), self._variants).text

    def _size_checks(self) -> list[str]:
        """Test the sizes that a stage can read off its arguments, for whoever calls it alone."""
        if not self._is_stage or all(op.scope == "local" for op in self._frame.ops):
            return []
        values, flags = self._graph.values, self._flags
        shapes = (values[v].agreed_shape for v in self._arguments if not self._is_optional(v))
        known = {size for shape in shapes for size in shape if isinstance(size, str)}

        def test_for(variants: int) -> str | None:
            if variants == flags.everything:
                return ""
            before = set(self._write.needs)
            test = self._write.condition(variants, flags.everything)
            takes_more, self._write.needs = self._write.needs != before, before
            return None if takes_more else test

        lines, sizes = size_checks(self._graph, known, test_for)
        self._write.needs |= sizes
        return lines

    def _device_check(self) -> list[str]:
        only = self._graph.interface.device_type
        if not only or not self._is_stage or all(op.scope == "local" for op in self._frame.ops):
            return []
        message = quoted(f"This stage holds what the model does on {only}, and runs only there.")
        return [f"if {self._device()}.type != {quoted(only)}:\n    raise RuntimeError({message})"]

    def _residual_of(self, item: Item, live: set[str]) -> int | None:
        """Return an operand that has the name that the result wants, and is kept only for a sum."""
        is_named = len(item.outputs) == 1 and self._names.has_own(item.outputs[0])
        name = self._names.choose(item.outputs[0], self._scope, ()) if is_named else ""
        operands = self._leaves(self._write.operands(item))
        held = next((value for value in operands if self._variables.get(value) == name), None)
        is_plain = item.variants == self._variants and not item.conditions
        if held is None or not is_plain or name not in live or RESIDUAL in live:
            return None
        last = next(each for each in reversed(self._frame.items) if held in self._reads(each))
        others = (*self._frame.results, *self._updates.values(), *self._flags.inputs.values())
        is_sum = isinstance(last, Op) and last.name == "add" and held not in others
        return held if is_sum else None

    def _statement(self, item: Item, live: set[str], last_use: dict[int, int]) -> Statement:
        write, statement = self._write, Statement(item.variants & self._variants, "")
        if item.conditions:
            statement.conditions = item.conditions
            statement.test = write.test(item.conditions, item.variants).text
        if isinstance(item, Op) and item.target == GUARD:
            condition = write.render(item.arguments["condition"], item.variants)
            fails = negated(condition) if item.arguments["expected"] else condition
            message = write.render(item.arguments["message"], item.variants)
            statement.text = f"if {fails}:\n    raise RuntimeError({message})"
            return statement

        code = write.of(item)
        statement.assigns = self._assign(item, live, last_use)
        targets = [statement.assigns.get(value, "_") for value in item.outputs]
        statement.member = self._member(item)
        statement.draws = self._draws(item)
        if isinstance(item, Op) and item.opaque:
            statement.text = self._opaque_call(item, item.opaque, code, targets)
        elif isinstance(item, Op) and item.writes and item.name.endswith("_"):
            statement.text = (
                as_assignment(item, lambda a: write.render(a, item.variants)) or code.text
            )
        elif statement.assigns:
            unpacks = isinstance(item, Op) and item.returns_list and len(targets) == 1
            statement.text = f"{targets[0] + ',' if unpacks else ', '.join(targets)} = {code}"
            is_plain = len(targets) == 1 and not unpacks
            statement.code = (
                code if is_plain and not any(op.writes for op in ops_of(item)) else None
            )
        else:
            statement.text = code.text
        return statement

    def _draws(self, item: Item) -> bool:
        inlined = (self._write.inlined.get(value) for value in self._reads(item))
        return any(op.random for op in ops_of(item)) or any(map(self._draws, filter(None, inlined)))

    def _member(self, item: Item) -> tuple[str, str]:
        path = item.path if isinstance(item, Frame) else (item.opaque and item.opaque.module) or ""
        container, _, key = path.rpartition(".")
        if not is_number(key) or len(container) <= len(self._frame.path):
            return "", ""
        members = self._modules.reach(self._frame.path, container)
        self._keys[members] = self._modules.siblings(path)
        return (members, key) if self._keys[members] else ("", "")

    def _opaque_call(self, op: Op, opaque: OpaqueCall, call: Code, targets: list[str]) -> str:
        """Return the call, and a check of each shape, which the stages rely on."""
        path, keys = opaque.module, [key for key in opaque.results if not key.startswith(ATTRIBUTE)]
        several = len(keys) + len(opaque.nones) != 1 or not keys
        picks = ", ".join(f"{'outputs' if several else call}{key}" for key in keys)
        lines = [f"outputs = {call}"] if several else []
        if keys:
            lines.append(f"{', '.join(targets[: len(keys)])} = {picks}")
        failing = [f"outputs{key} is not None" for key in opaque.nones]
        for index, (target, key) in enumerate(zip(targets, opaque.results, strict=True)):
            if target != "_" and key.startswith(ATTRIBUTE):
                owner, _, name = f"{path}.{key[1:]}".rpartition(".")
                lines.append(
                    f"{target} = {attribute(self._modules.reach(self._frame.path, owner), name)}"
                )
            if target != "_" and (shape := op.arguments.get(f"shape{index}")) is not None:
                expected = self._write.render(shape, op.variants).operand(Binding.ATOM)
                expected += ".shape" if isinstance(shape, ir.Ref) else ""
                failing.append(f"{target}.shape != {expected}")
        name = opaque.code.expression if path is None else self._graph.modules[path].class_name
        refusal = f"raise RuntimeError({quoted(f'{name} returned an unexpected shape.')})"
        if failing:
            lines.append(f"if {' or '.join(failing)}:\n    {refusal}")
        return "\n".join(lines)

    def _lines(self, statements: list[Statement]) -> list[str]:
        lines = []
        for variants, group in itertools.groupby(statements, key=lambda s: s.variants):
            run, is_general = list(group), variants == self._variants
            body = []
            for is_recomputed, part in recomputed_regions.runs(run):
                indent = (8 if is_general else 12) + (4 if is_recomputed else 0)
                joined = arranging.with_tests(arranging.chained(part, indent))
                own = arranging.with_loops(joined, self._keys.__getitem__)
                body += recomputed_regions.region(own) if is_recomputed else own
            if is_general:
                lines += body
                continue
            test = self._write.condition(variants, self._variants)
            absent = [n for s in run for v, n in s.assigns.items() if self._is_read_when_absent(v)]
            if absent:
                cleared = f"    {' = '.join(dict.fromkeys(absent))} = None"
                lines += [f"if {test}:", *indented(body), "else:", cleared]
            else:
                lines.append(arranging.under(test, body))
        return lines

    def _assign(self, item: Item, live: set[str], last_use: dict[int, int]) -> dict[int, str]:
        values, assigns = self._graph.values, {}
        operand = next(iter(self._write.operands(item)), None)
        for value in (value for value in item.outputs if value in last_use):
            if value in self._updates:
                self._variables[value] = self._variables[self._updates[value]]
            elif isinstance(item, Op) and item.writes and item.name.endswith("_"):
                self._variables[value] = self._variables[item.writes[0]]
            elif (
                isinstance(item, Frame)
                and item.path[-1].isdigit()
                and not item.is_part
                and operand in self._variables
                and self._variables[operand] not in live
                and values[operand].shape == values[value].shape
            ):
                self._variables[value] = self._variables[operand]  # so that the calls form a loop
            else:
                self._declare(value, "", live)
            live.add(self._variables[value])
            assigns[value] = self._variables[value]
        return assigns

    def _declare(self, value: int, formal: str, taken: set[str]) -> None:
        self._variables[value] = self._names.choose(value, self._scope, taken, formal)

    def _copies_of_written_arguments(self) -> list[str]:
        """A stage must not change what it was handed: another stage, or autograd, may hold it."""
        ops = self._frame.ops if self._is_stage else []
        written = {value for op in ops for value in op.writes}
        for op in reversed(ops):
            if op.target in (SELECT, EITHER) and written.intersection(op.outputs):
                written.update(self._write.operands(op))
        written -= self._graph.inputs.keys()  # only a cache is among those, and is there for that
        lines = []
        for value in (value for value in self._arguments if value in written):
            name = self._variables[value]
            absent = f" if {name} is not None else None" if self._is_optional(value) else ""
            lines.append(f"{name} = {name}.clone(){absent}")
        return lines

    def _is_read_when_absent(self, value: int) -> bool:
        readers = (i for i in self._frame.items if isinstance(i, Frame) and value in i.reads)
        absent = ~self._flags.presence[value]
        return value in self._frame.results or any(r.variants & absent for r in readers)

    def _prologue(self) -> tuple[list[str], list[str]]:
        """Return the lines that read sizes off the arguments, and what the caller must pass."""
        values, lines = self._graph.values, []
        known = (*self._graph.interface.sizes, *self._flags.sets, DEVICE)
        missing = [name for name in known if name in self._write.needs]
        present = [
            v for v in self._arguments if values[v].shape is not None and not self._is_optional(v)
        ]
        for value in present:
            shape, name = values[value].agreed_shape, self._write.arguments[value]
            axes = {size: shape.index(size) for size in missing if size in shape}
            missing = [size for size in missing if size not in axes]
            if len(axes) > 1 and sorted(axes.values()) == list(range(len(axes))):
                leading = f"[:{len(axes)}]" if len(axes) < len(shape) else ""
                names = ", ".join(sorted(axes, key=axes.__getitem__))
                lines.append(f"{names} = {name}.shape{leading}")
            else:
                lines += [f"{size} = {name}.shape[{axis}]" for size, axis in axes.items()]
        if DEVICE in missing and present:
            missing.remove(DEVICE)
            lines.append(f"{DEVICE} = {self._write.arguments[present[0]]}.device")
        return lines, missing

    def _is_optional(self, value: int) -> bool:
        return bool(self._variants & ~self._flags.presence.get(value, -1))

    def _annotation(self, need: Need) -> str:
        if isinstance(need, str):
            return (
                "torch.device" if need == DEVICE else "bool" if need in self._flags.sets else "int"
            )
        described = self._graph.values[need]
        if described.dtype == OPTIONAL_TENSOR:
            return "Tensor | None"
        plain = "Tensor" if described.shape is not None else re.sub(r"\W", "", described.dtype)
        return f"{plain} | None" if self._is_optional(need) else plain
