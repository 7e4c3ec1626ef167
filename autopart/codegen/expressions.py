"""The ops and calls of one method, as expressions over its variables."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from autopart.codegen.code import Binding, Code, negated, parsed
from autopart.codegen.conditions import TRAINING, Flags, flag_test
from autopart.codegen.frames import Frame, Item, own_name
from autopart.codegen.spelling import spell
from autopart.ir import graph as ir
from autopart.ir.graph import Condition, Graph, Op
from autopart.ir.interface import VariantSet
from autopart.ir.opaque import OpaqueCall
from autopart.ir.sizes import names_in
from autopart.pysource.names import quoted, tuple_of

DEVICE = "device"

# A value, or by name a size, a flag or the device.
Need = int | str


@dataclasses.dataclass
class Function:
    parameters: dict[str, Need]
    lines: list[str]  # without the `def` line
    signature: str  # from the opening parenthesis on


class Modules(Protocol):
    """What a method needs to know of the tree of modules around it."""

    def reach(self, start: str, path: str) -> str: ...
    def tensor(self, start: str, name: str, value: int) -> str: ...
    def callee(self, frame: Frame) -> tuple[str, Function | None]: ...
    def siblings(self, path: str) -> list[str]: ...


class Expressions:
    """Writes expressions, and notes in `needs` which sizes and flags they have named."""

    def __init__(self, graph: Graph, flags: Flags, modules: Modules, path: str) -> None:
        self.variables: dict[int, str] = {}
        self.arguments: dict[int, str] = {}  # the variables as they were on entry
        self.inlined: dict[int, Item] = {}
        self.needs: set[str] = set()
        self._graph, self._flags, self._modules, self._path = graph, flags, modules, path

    def operands(self, item: Item) -> list[int]:
        """Return the values that an item's expression names, once for each time."""
        if isinstance(item, Frame):
            return [need for need in self._parameters(item) if isinstance(need, int)]
        arguments = (a for name, a in item.arguments.items() if not item.opaque or name != "state")
        atoms = (atom for argument in arguments for atom in ir.atoms_of(argument))
        return [*(atom.value for atom in atoms if isinstance(atom, ir.Ref)), *item.writes]

    def _parameters(self, frame: Frame) -> list[Need]:
        if function := self._modules.callee(frame)[1]:
            return list(function.parameters.values())
        return [value for value in frame.reads if own_name(self._graph, value, frame.path) is None]

    def of(self, item: Item) -> Code:
        def render(argument: ir.Argument) -> Code:
            return self.render(argument, item.variants)

        if isinstance(item, Frame):
            method = self._modules.callee(item)[0]
            needs = self._parameters(item)
            passed = (self._named(n) if isinstance(n, str) else render(ir.Ref(n)) for n in needs)
            module = self._modules.reach(self._path, item.path)
            callee = module if method == "forward" else f"{module}.{method}"
            return Code(f"{callee}({', '.join(map(str, passed))})")
        if item.opaque:
            return self._opaque_call(item, item.opaque)
        if item.target == ir.EITHER:
            taken, otherwise = (render(option) for option in item.arguments.values())
            if taken.text == otherwise.text:
                return taken
            test = self.test(item.when, item.variants)
            return Code(
                f"{taken.operand(Binding.OR_ELSE)} if {test} else {otherwise}", Binding.CONDITIONAL
            )
        return spell(item, render, lambda value: self._graph.values[value])

    def _opaque_call(self, op: Op, opaque: OpaqueCall) -> Code:
        fields = {
            name: [str(self.render(atom, op.variants)) for atom in op.arguments[name]]  # type: ignore[union-attr]
            for name in ("tensors", "numbers")
        }
        path = opaque.module
        callee = opaque.code.expression if path is None else self._modules.reach(self._path, path)
        return Code(f"{callee}({opaque.arguments.format(**fields)})")

    def test(self, conditions: Sequence[Condition], among: VariantSet) -> Code:
        """Return the test on data that an item of these variants runs under."""
        terms = []
        for condition in conditions:
            value = self.render(ir.Ref(condition.value), condition.variants)
            term = value if condition.outcome else negated(value)
            if untested := among & ~condition.variants:
                term = Code(f"{self.condition(untested, among)} or {term}", Binding.OR_ELSE)
            terms.append(term)
        if len(terms) == 1:
            return terms[0]
        return Code(" and ".join(term.operand(Binding.NOT) for term in terms), Binding.OR_ELSE)

    def render(self, argument: ir.Argument, variants: VariantSet) -> Code:
        match argument:
            case ir.Ref(value) if value in self.inlined:
                return self.of(self.inlined[value])
            case ir.Ref(value) if value in self.variables:
                return Code(self.variables[value])
            case ir.Ref(value):
                name = own_name(self._graph, value, self._path)
                assert name is not None
                return Code(self._modules.tensor(self._path, name, value))
            case ir.Expression(text):
                self.needs |= names_in(text)
                return parsed(text)
            case ir.TorchName(name):
                return Code(f"torch.{name}")
            case ir.RunningDevice():
                return Code(self._named(DEVICE))
            case ir.Choice(options):
                return self._choice(options, variants)
            case tuple():
                return Code(tuple_of(self.render(atom, variants).text for atom in argument))
            case str():
                return Code(quoted(argument))
        return parsed(repr(argument))

    def _choice(self, options: Sequence[tuple[VariantSet, ir.Atom]], variants: VariantSet) -> Code:
        (applies, atom), *others = options
        if not others:
            return self.render(atom, variants)
        if len(others) == 1 and isinstance(atom, bool):
            return parsed(self.condition(applies if atom else others[0][0], variants))
        first = self.render(atom, variants).operand(Binding.COMPARISON)
        rest = self._choice(others, variants & ~applies)
        if first == rest.text:
            return rest
        test = self.condition(applies, variants)
        return Code(f"{first} if {test} else {rest}", Binding.CONDITIONAL)

    def condition(self, wanted: VariantSet, among: VariantSet) -> str:
        """Return the test that picks some variants out of others."""

        def literal(flag: str, sense: bool) -> str:
            given = self.arguments.get(self._flags.inputs.get(flag, -1))
            if not given and flag != TRAINING:
                self.needs.add(flag)
            return flag_test(flag, sense, given)

        return self._flags.condition(wanted, among, literal)

    def _named(self, need: str) -> str:
        if given := self.arguments.get(self._flags.inputs.get(need, -1)):
            return f"{given} is not None"
        self.needs.add(need)
        return need
