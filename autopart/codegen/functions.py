"""A Frame -> the source of one method."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Protocol

from autopart.codegen.code import Binding, Code, indented, parsed, quoted
from autopart.codegen.conditions import TRAINING, Flags
from autopart.codegen.frames import Frame, ops_of, own_name
from autopart.codegen.spelling import spell
from autopart.common.names import identifier, unique
from autopart.schema import graph as ir
from autopart.schema.graph import SELECT, Graph, Op
from autopart.schema.interface import VariantSet
from autopart.schema.sizes import names_in

DEVICE = "device"
_MOST_OPS_IN_A_LINE = 4
_CHEAP_TO_READ = ("slice", "select", "unsqueeze")

# A value, or by name a size, a flag or the device.
Need = int | str


@dataclasses.dataclass
class Function:
    parameters: dict[str, Need]
    lines: list[str]  # without the `def` line
    signature: str  # from the opening parenthesis on
    result_names: list[str]


class Modules(Protocol):
    """What a method needs to know of the tree of modules around it."""

    def reach(self, start: str, path: str) -> str: ...
    def tensor(self, start: str, name: str, value: int) -> str: ...
    def callee(self, frame: Frame) -> tuple[str, Function | None]: ...
    def siblings(self, path: str) -> list[str]: ...


@dataclasses.dataclass
class _Statement:
    variants: VariantSet
    text: str
    assigns: dict[int, str]
    member: str = ""  # the path of the module that it calls, if that is all it does


class FunctionWriter:
    def __init__(self, graph: Graph, flags: Flags, modules: Modules, frame: Frame) -> None:
        self._graph, self._flags, self._modules, self._frame = graph, flags, modules, frame
        self._is_stage = frame.call == 0
        self._variants = flags.everything if self._is_stage else frame.variants
        self._presence = flags.given | {v: op.variants for op in graph.ops for v in op.outputs}
        self._arguments = [v for v in frame.reads if own_name(graph, v, frame.path) is None]
        self._reserved = {*graph.interface.sizes, *flags.sets, DEVICE, "block", "index"}
        self._variables: dict[int, str] = {}
        self._inlined: dict[int, Op | Frame] = {}
        self._argument_names: dict[int, str] = {}
        self._needs: dict[str, None] = {}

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
        self._argument_names = dict(self._variables)

        body = self._copies_of_written_arguments() + self._body()
        prologue, passed_down = self._prologue()
        parameters |= {name: name for name in passed_down}
        annotated = [
            "self",
            *(f"{name}: {self._annotation(need)}" for name, need in parameters.items()),
        ]
        results = [self._annotation(value) for value in frame.results]
        returns = f"tuple[{', '.join(results)}]" if len(results) > 1 else "".join(results) or "None"
        names = [
            self._variables.get(value) or identifier(graph.values[value].name)
            for value in frame.results
        ]
        return Function(
            parameters,
            prologue + body or ["return"],
            f"({', '.join(annotated)}) -> {returns}",
            names,
        )

    # Statements

    def _body(self) -> list[str]:
        frame = self._frame
        self._choose_inlining()
        items = [item for item in frame.items if not self._inlined.keys() & _outputs(item)]
        last_use = {value: at for at, item in enumerate(items) for value in self._leaves(item)}
        for value in frame.results:
            leaves = self._leaves(self._inlined[value]) if value in self._inlined else [value]
            last_use |= dict.fromkeys(leaves, len(items))
        # A flag is read off its input, so that variable must never be reused.
        last_use |= dict.fromkeys(self._flags.inputs.values(), len(items))

        statements: list[_Statement] = []
        for at, item in enumerate(items):
            text = str(self._expression(item))
            live = {name for value, name in self._variables.items() if last_use.get(value, -1) > at}
            assigns = self._assign(item, live, last_use)
            if (
                isinstance(item, Op)
                and item.target == ir.TOTAL
                and statements
                and not item.variants & ~statements[-1].variants
            ):
                statements[-1].assigns |= assigns
            is_update = isinstance(item, Op) and item.writes and item.name.endswith("_")
            if assigns and not is_update:
                targets = [assigns.get(value, "_") for value in _outputs(item)]
                unpacks = isinstance(item, Op) and item.returns_list and len(targets) == 1
                text = f"{', '.join(targets)}{',' * unpacks} = {text}"
            if text.partition(" = ")[0] == text.partition(" = ")[2]:
                continue
            member = item.path if isinstance(item, Frame) else ""
            statements.append(_Statement(item.variants, text, assigns, member))

        lines = []
        for variants, group in itertools.groupby(
            statements, key=lambda s: s.variants & self._variants
        ):
            block = list(group)
            if variants == self._variants:
                lines += self._with_loops(block)
                continue
            lines += [
                f"if {self._condition(variants, self._variants)}:",
                *indented(self._with_loops(block)),
            ]
            absent = [
                n for s in block for v, n in s.assigns.items() if self._is_read_when_absent(v)
            ]
            if absent:
                lines += ["else:", f"    {' = '.join(dict.fromkeys(absent))} = None"]
        if frame.results:
            returned = (self._render(ir.Ref(value), self._variants) for value in frame.results)
            lines.append(f"return {', '.join(map(str, returned))}")
        return lines

    def _assign(self, item: Op | Frame, live: set[str], last_use: dict[int, int]) -> dict[int, str]:
        values, assigns = self._graph.values, {}
        for value in (value for value in _outputs(item) if value in last_use):
            operand = next(iter(self._reads(item)), None)
            if isinstance(item, Op) and item.writes and item.name.endswith("_"):
                self._variables[value] = self._variables[item.writes[0]]
            elif (
                isinstance(item, Frame)
                and item.path[-1].isdigit()
                and operand in self._variables
                and self._variables[operand] not in live
                and values[operand].shape == values[value].shape
            ):
                self._variables[value] = self._variables[operand]  # so that the calls form a loop
            else:
                default = item.path.rpartition(".")[2] if isinstance(item, Frame) else item.name
                self._declare(value, "" if values[value].name else default, live)
            live.add(self._variables[value])
            assigns[value] = self._variables[value]
        return assigns

    def _declare(self, value: int, preferred: str, taken: set[str]) -> None:
        state = self._graph.interface.state.get(value)
        name = preferred or (
            state.name.rpartition(".")[2] if state else self._graph.values[value].name
        )
        self._variables[value] = unique(identifier(name), taken | self._reserved)

    def _with_loops(self, statements: list[_Statement]) -> list[str]:
        def pattern(statement: _Statement) -> tuple[str, str]:
            container, _, key = statement.member.rpartition(".")
            if not key.isdigit() or not self._modules.siblings(statement.member):
                return "", statement.text
            return container, statement.text.replace(
                self._modules.reach(self._frame.path, statement.member), "\0"
            )

        lines = []
        for (container, text), group in itertools.groupby(statements, key=pattern):
            run = list(group)
            keys = [statement.member.rpartition(".")[2] for statement in run]
            if not container or len(run) < 2:
                lines += [statement.text for statement in run]
                continue
            members = self._modules.reach(self._frame.path, container)
            if keys == self._modules.siblings(run[0].member):
                lines += [f"for block in {members}.values():", "    " + text.replace("\0", "block")]
            elif keys == [str(int(keys[0]) + offset) for offset in range(len(keys))]:
                lines += [f"for index in range({keys[0]}, {int(keys[-1]) + 1}):"]
                lines += ["    " + text.replace("\0", f"{members}[str(index)]")]
            else:
                lines += [statement.text for statement in run]
        return lines

    def _copies_of_written_arguments(self) -> list[str]:
        """A stage must not change what it was handed: another stage, or autograd, may hold it."""
        written = (
            {value for op in self._frame.ops for value in op.writes} if self._is_stage else set()
        )
        for op in reversed(self._frame.ops):
            if op.target == SELECT and written.intersection(op.outputs):
                written.update(op.inputs())
        lines = []
        for value in (value for value in self._arguments if value in written):
            name = self._variables[value]
            absent = f" if {name} is not None else None" * self._is_optional(value)
            lines.append(f"{name} = {name}.clone(){absent}")
        return lines

    # Which values get no variable

    def _choose_inlining(self) -> None:
        items = self._frame.items
        uses = collections.Counter(value for item in items for value in self._reads(item))
        uses.update(self._frame.results)
        reader = {value: at for at, item in enumerate(items) for value in self._reads(item)}
        reader |= dict.fromkeys(self._frame.results, len(items))
        size = [
            0 if isinstance(item, Op) and item.name in _CHEAP_TO_READ else 1 for item in items
        ] + [0]
        draws = [any(op.random for op in ops_of(item)) for item in items] + [False]
        writes = [any(op.writes for op in ops_of(item)) for item in items]
        for at, item in enumerate(items):
            if len(_outputs(item)) != 1 or uses[value := _outputs(item)[0]] != 1 or writes[at]:
                continue
            to = reader[value]
            if to == len(items):
                suits = (
                    to == at + 1
                    and len(self._frame.results) == 1
                    and item.variants == self._variants
                )
                suits &= not (isinstance(item, Frame) and item.path[-1].isdigit())
            else:
                is_written = any(value in op.writes for op in ops_of(items[to]))
                suits = not self._graph.values[value].name and item.variants == items[to].variants
                suits &= not is_written and size[at] + size[to] <= _MOST_OPS_IN_A_LINE
            in_order = not any(writes[at + 1 : to]) and not (draws[at] and any(draws[at + 1 : to]))
            if suits and in_order and not (isinstance(item, Op) and item.returns_list):
                self._inlined[value] = item
                size[to] += size[at]
                draws[to] |= draws[at]

    def _reads(self, item: Op | Frame) -> list[int]:
        """Return the values that an item reads, once for each time."""
        if isinstance(item, Frame):
            function = self._modules.callee(item)[1]
            needs = function.parameters.values() if function else self._layer_inputs(item)
            return [need for need in needs if isinstance(need, int)]
        atoms = (atom for argument in item.arguments.values() for atom in ir.atoms_of(argument))
        return [*(atom.value for atom in atoms if isinstance(atom, ir.Ref)), *item.writes]

    def _layer_inputs(self, layer: Frame) -> list[Need]:
        return [value for value in layer.reads if own_name(self._graph, value, layer.path) is None]

    def _leaves(self, item: Op | Frame) -> list[int]:
        nested = (
            self._leaves(self._inlined[v]) if v in self._inlined else [v] for v in self._reads(item)
        )
        return list(itertools.chain.from_iterable(nested))

    def _is_read_when_absent(self, value: int) -> bool:
        readers = (i for i in self._frame.items if isinstance(i, Frame) and value in i.reads)
        return value in self._frame.results or any(
            r.variants & ~self._presence[value] for r in readers
        )

    # Expressions

    def _expression(self, item: Op | Frame) -> Code:
        if isinstance(item, Op):
            values = self._graph.values
            return spell(
                item, lambda a: self._render(a, item.variants), lambda v: len(values[v].shape or ())
            )
        method, function = self._modules.callee(item)
        needs = function.parameters.values() if function else self._layer_inputs(item)
        arguments = [
            str(self._render(ir.Ref(need), item.variants))
            if isinstance(need, int)
            else self._named(need)
            for need in needs
        ]
        callee = self._modules.reach(self._frame.path, item.path) + (
            f".{method}" * (method != "forward")
        )
        return Code(f"{callee}({', '.join(arguments)})")

    def _render(self, argument: ir.Argument, variants: VariantSet) -> Code:
        match argument:
            case ir.Ref(value) if value in self._inlined:
                return self._expression(self._inlined[value])
            case ir.Ref(value) if value in self._variables:
                return Code(self._variables[value])
            case ir.Ref(value):
                name = own_name(self._graph, value, self._frame.path)
                assert name is not None
                return Code(self._modules.tensor(self._frame.path, name, value))
            case ir.Expression(text):
                self._needs |= dict.fromkeys(sorted(names_in(text)))
                return parsed(text)
            case ir.TorchName(name):
                return Code(f"torch.{name}")
            case ir.RunningDevice():
                return Code(self._named(DEVICE))
            case ir.Choice(options):
                return self._choice(options, variants)
            case tuple():
                items = [str(self._render(atom, variants)) for atom in argument]
                return Code(f"({', '.join(items)}{',' * (len(items) == 1)})")
            case str():
                return Code(quoted(argument))
        return parsed(repr(argument))

    def _choice(self, options: Sequence[tuple[VariantSet, ir.Atom]], variants: VariantSet) -> Code:
        (applies, atom), *others = options
        if not others:
            return self._render(atom, variants)
        if len(others) == 1 and isinstance(atom, bool):
            return parsed(self._condition(applies if atom else others[0][0], variants))
        first = self._render(atom, variants).operand(Binding.COMPARISON)
        rest = self._choice(others, variants & ~applies)
        return Code(
            f"{first} if {self._condition(applies, variants)} else {rest}", Binding.CONDITIONAL
        )

    def _condition(self, wanted: VariantSet, among: VariantSet) -> str:
        def literal(flag: str, sense: bool) -> str:
            given = self._argument_names.get(self._flags.inputs.get(flag, -1))
            if given:
                return f"{given} is {'not ' * sense}None"
            return "not " * (not sense) + (
                "self.training" if flag == TRAINING else self._named(flag)
            )

        return self._flags.condition(wanted, among, literal)

    def _named(self, need: str) -> str:
        if given := self._argument_names.get(self._flags.inputs.get(need, -1)):
            return f"{given} is not None"
        self._needs[need] = None
        return need

    # Sizes and the device

    def _prologue(self) -> tuple[list[str], list[str]]:
        """Return the lines that read sizes off the arguments, and what the caller must pass."""
        values, lines = self._graph.values, []
        missing = [
            name
            for name in (*self._graph.interface.sizes, *self._flags.sets, DEVICE)
            if name in self._needs
        ]
        present = [
            v for v in self._arguments if values[v].shape is not None and not self._is_optional(v)
        ]
        for value in present:
            shape, name = values[value].shape or (), self._argument_names[value]
            axes = {size: shape.index(size) for size in missing if size in shape}
            missing = [size for size in missing if size not in axes]
            if len(axes) > 1 and sorted(axes.values()) == list(range(len(axes))):
                leading = f"[:{len(axes)}]" * (len(axes) < len(shape))
                lines.append(
                    f"{', '.join(sorted(axes, key=axes.__getitem__))} = {name}.shape{leading}"
                )
            else:
                lines += [f"{size} = {name}.shape[{axis}]" for size, axis in axes.items()]
        if DEVICE in missing and present:
            missing.remove(DEVICE)
            lines.append(f"{DEVICE} = {self._argument_names[present[0]]}.device")
        return lines, missing

    def _is_optional(self, value: int) -> bool:
        return bool(self._variants & ~self._presence.get(value, -1))

    def _annotation(self, need: Need) -> str:
        if isinstance(need, str):
            return (
                "torch.device" if need == DEVICE else "bool" if need in self._flags.sets else "int"
            )
        described = self._graph.values[need]
        plain = "Tensor" if described.shape is not None else re.sub(r"\W", "", described.dtype)
        return plain + " | None" * self._is_optional(need)


def _outputs(item: Op | Frame) -> Sequence[int]:
    return item.results if isinstance(item, Frame) else item.outputs
