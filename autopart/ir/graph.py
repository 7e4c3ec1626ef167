"""The model as a list of ops.

A *variant* is one way of calling the model, such as in training with labels. One list holds them
all, and each op says which variants run it. So they share their cuts and their placement.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import ClassVar, Literal

from msgspec import field

from autopart.ir.divisions import Part
from autopart.ir.files import Document, Record
from autopart.ir.interface import Constant, Interface, OtherShapes, VariantSet
from autopart.ir.opaque import OpaqueCall
from autopart.ir.sizes import UNKNOWN, Size

SELECT = "select"  # picks the value that the running variant made
TOTAL = "total"  # its argument, taken over the whole batch instead of one microbatch
EITHER = "either"  # `taken` where its `when` holds, or else `otherwise`
GUARD = "guard"  # raises unless its condition is as it was in the trace
OPAQUE = "whole"  # calls code that could not be captured
OPTIONAL_TENSOR = "optional tensor"  # the dtype of a value that may be None, and has no shape
NO_REDUCTION, MEAN, SUM = range(3)  # ATen's codes for a loss's `reduction`
TO_THE_END = 2**63 - 1  # ATen's `end` of a slice that has none
# No device's autocast changes these, which include all that the rewrites of a graph add.
_NEVER_AUTOCAST = {
    *("to", "clone", "detach", "full", "zeros", "ones", "arange", "embedding", "index"),
    *("add", "sub", "mul", "div", "neg", "eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__"),
    *("view", "reshape", "expand", "slice", "select", "unsqueeze", "transpose", "permute"),
}


class Ref(Record, frozen=True, tag=True):
    value: int


class Expression(Record, frozen=True, tag=True):
    """A number that follows from the symbolic sizes."""

    text: str


class TorchName(Record, frozen=True, tag=True):
    """An attribute of `torch`, such as a dtype."""

    name: str


class RunningDevice(Record, frozen=True, tag=True):
    """Whichever device the op runs on."""


Atom = Ref | Expression | TorchName | RunningDevice | Constant


class Choice(Record, frozen=True, tag=True):
    """An argument that differs between variants."""

    options: tuple[tuple[VariantSet, Atom], ...]


Argument = Atom | Choice | tuple[Atom, ...]


class Value(Record, frozen=True):
    name: str  # the variable that held it in the model's source, if one did
    dtype: str
    shape: tuple[Size, ...] | None  # None for a Python number
    order: tuple[int, ...] = ()  # the axes from outermost in memory, if not in their own order
    view_of: int | None = None
    needs_grad: VariantSet = 0  # where a gradient flows through it to a parameter
    other_shapes: OtherShapes = ()

    @property
    def has_known_shape(self) -> bool:
        shapes = (self.shape, *(shape for _, shape in self.other_shapes))
        return all(shape is not None and UNKNOWN not in shape for shape in shapes)

    @property
    def agreed_shape(self) -> tuple[Size, ...]:
        """The shape, unknown along the axes on which the variants differ."""
        each = zip(self.shape or (), *(shape for _, shape in self.other_shapes), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else UNKNOWN for sizes in each)


class Condition(Record, frozen=True):
    """In these variants, a branch on data has gone one way."""

    value: int
    outcome: bool
    variants: VariantSet = 1


class Op(Record, frozen=True):
    target: str  # such as `aten.linear.default`, `operator.add`, `SELECT` or `TOTAL`
    arguments: dict[str, Argument]
    outputs: tuple[int, ...]
    call: int  # the innermost module call that it is in
    variants: VariantSet = 1
    # A `local` op is cheap and depends on the inputs alone, so each stage that needs it runs it.
    # A `repeatable` one also reads a small parameter, and the plan says whether it counts as local.
    scope: Literal["placed", "local", "repeatable"] = "placed"
    # The values changed in place. If that is an activation, the output is its next version.
    writes: tuple[int, ...] = ()
    returns_list: bool = False
    random: bool = False
    when: tuple[Condition, ...] = ()
    opaque: OpaqueCall | None = field(default=None, name="whole")
    autocast: str = ""  # the dtype of the `torch.autocast` that it runs under
    recomputed: bool = False  # by itself in backward; set from a plan, as its stages are written

    @property
    def heeds_autocast(self) -> bool:
        """Whether it may matter which autocast it runs under."""
        namespace = self.target.partition(".")[0]
        if namespace == "aten":
            return self.name not in _NEVER_AUTOCAST
        return namespace not in (SELECT, TOTAL, EITHER, GUARD, "operator", "math", "torch")

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """What must hold for it to run."""
        return () if self.target == EITHER else self.when

    @property
    def name(self) -> str:
        """The target without its overload, and without torch's own namespace."""
        return _name_of(self.target)

    @property
    def is_in_place(self) -> bool:
        """Whether it is one like `add_`, whose result is the operand that it writes to."""
        return bool(self.writes) and self.name.endswith("_")

    def operands(self, variants: VariantSet = -1) -> list[int]:
        """Return the values among its arguments, once for each time that they occur."""
        found = []
        for item in self.arguments.values():  # every pass asks this, so it is written for speed
            if type(item) is Ref:
                found.append(item.value)
            elif type(item) is tuple or type(item) is Choice:
                found += [atom.value for atom in atoms_of(item, variants) if type(atom) is Ref]
        return found

    def inputs(self, variants: VariantSet = -1) -> list[int]:
        """Return the distinct values that it reads, writes or runs under a test of."""
        found = [*self.operands(variants), *self.writes]
        if self.when:
            found += [condition.value for condition in self.when if condition.variants & variants]
        return list(dict.fromkeys(found))


@functools.cache
def _name_of(target: str) -> str:
    parts = target.split(".")
    if len(parts) > 2 and parts[0] != "aten":  # or `mine.mean` would pass for torch's
        return f"{parts[0]}_{parts[1]}"
    return parts[1] if len(parts) > 1 else target


class GraphCall(Record, frozen=True):
    """One call of a module."""

    path: str
    parent: int | None
    argument_names: dict[int, str]


class Module(Record, frozen=True):
    class_name: str
    layer: str = ""  # for a standard `torch.nn` layer, the source that builds it
    sizes: dict[str, int] = field(default_factory=dict)  # its attributes that are whole numbers


class Graph(Document, frozen=True):
    """A captured model. Its ops are in the order in which they run, and name values by number."""

    FORMAT: ClassVar[str] = "graph"
    REMEDY: ClassVar[str] = "Capture the model again."

    interface: Interface
    inputs: dict[int, str]  # the name of the `Input` behind each such value
    values: dict[int, Value]
    ops: tuple[Op, ...]
    calls: tuple[GraphCall, ...]
    modules: dict[str, Module]
    gathered_from: int | None = None  # the ops from here on couple rows, and can run once for all
    parts: dict[int, Part] = field(default_factory=dict)  # set as stage files are written

    @property
    def opaque_calls(self) -> list[OpaqueCall]:
        return [op.opaque for op in self.ops if op.opaque]

    def producers(self) -> dict[int, int]:
        return {value: index for index, op in enumerate(self.ops) for value in op.outputs}

    def root(self, value: int) -> int:
        """Return the value that owns the storage that a value views."""
        while (base := self.values[value].view_of) is not None:
            value = base
        return value

    def call_chain(self, call: int) -> list[int]:
        """Return the calls that enclose one, from the model's own down to that one."""
        chain = [call]
        while (parent := self.calls[chain[-1]].parent) is not None:
            chain.append(parent)
        return chain[::-1]

    def unsendable(self) -> set[int]:
        """Return the values inside a branch, and the views that are written or read by address."""
        found: set[int] = set()
        tests = {condition.value for op in self.ops for condition in op.when}
        for op in reversed(self.ops):
            if tests.intersection(op.outputs):  # a test on data stays with its branch
                tests.update(v for v in op.inputs() if set(self.values[v].shape or ()) <= {1})
            found.update(op.outputs if op.conditions else ())
            value = op.inputs()[0] if op.name == "as_strided" or op.is_in_place else None
            while value is not None and self.values[value].view_of is not None:
                found.add(value)
                value = self.values[value].view_of
        return found | tests

    def results(self) -> list[int]:
        """Return the values that some variant returns or uses as its loss."""
        variants = self.interface.variants
        losses = [variant.loss for variant in variants if variant.loss is not None]
        returned = [value for variant in variants for value in variant.output.values()]
        return list(dict.fromkeys(losses + returned))


def atoms_of(argument: Argument, variants: VariantSet = -1) -> Iterator[Atom]:
    if isinstance(argument, Choice):
        return (atom for applies, atom in argument.options if applies & variants)
    return iter(argument if isinstance(argument, tuple) else (argument,))


def after_autocast(ops: Iterable[Op]) -> set[int]:
    """Return the values whose dtypes may differ between devices, as their autocast's rules do."""
    found: set[int] = set()
    for op in ops:
        if (op.autocast and op.heeds_autocast) or (found and not found.isdisjoint(op.inputs())):
            found.update(op.outputs)
    return found


def united(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """Merge the conditions that differ only in their variants."""
    variants: dict[tuple[int, bool], int] = {}
    for condition in conditions:
        key = condition.value, condition.outcome
        variants[key] = variants.get(key, 0) | condition.variants
    return tuple(Condition(*key, members) for key, members in variants.items())
