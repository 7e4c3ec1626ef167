"""How rows lie along an axis, and what a rule is told about an op."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from autopart.capture.passes.rows.size_algebra import SizeAlgebra, product
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.ir.graph import Argument, Expression, Op, Ref, atoms_of
from autopart.ir.sizes import BATCH, UNKNOWN, Size
from autopart.ops.operators import is_custom


class Layout(NamedTuple):
    """An axis that can be viewed as [repeats, batch, inner].

    After `x[mask]` the selected elements stand where `batch` does. If those of different rows take
    turns, `repeats` is `UNKNOWN`.
    """

    repeats: Size = 1
    inner: Size = 1
    selection: Hashable = None  # stands for the mask

    @property
    def per_row(self) -> Size:
        return product(self.repeats, self.inner)

    @property
    def size(self) -> Size:
        return product(self.repeats, BATCH, self.inner) if self.selection is None else UNKNOWN


class Rows(NamedTuple):
    """Where a tensor has its rows."""

    axis: int
    layout: Layout
    # Set if it is the same every so many places, as `zeros(batch * seq)` is at each. It then suits
    # any layout whose `inner` is a multiple of that.
    period: Size | None = None
    # Set if each place holds its own number times this, as in `arange(0, batch * step, step)`.
    step: Size | None = None

    @property
    def is_numbers(self) -> bool:
        return self.step is not None


class Operand(NamedTuple):
    argument: str  # its name in the op's schema
    value: int
    shape: tuple[Size, ...]
    rows: Rows


class Result(NamedTuple):
    shape: tuple[Size, ...]
    axis: int  # that has the rows

    @property
    def size(self) -> Size:
        return self.shape[self.axis]


@dataclasses.dataclass(frozen=True)
class RowOp:
    """An op, with those of its operands and results that have rows."""

    op: Op
    operands: list[Operand]
    results: list[Result]
    variant: VariantGraph
    algebra: SizeAlgebra
    identify: Callable[[int], Hashable]  # the same for values that hold the same elements in order

    @property
    def name(self) -> str:
        """The op's name, without the underscore of one in place. A custom op's is in full."""
        return self.op.target if is_custom(self.op.target) else plain_name(self.op.name)

    def shape(self, argument: str) -> tuple[Size, ...]:
        return self.variant.shape(self.op.arguments.get(argument))

    def operand(self, argument: Argument) -> Operand | None:
        """Return what is known of an argument, if it has rows."""
        value = argument.value if isinstance(argument, Ref) else None
        return next((operand for operand in self.operands if operand.value == value), None)

    def named(self, argument: str) -> Operand | None:
        return self.operand(self.op.arguments.get(argument))

    def sizes(self, argument: str) -> list[Size]:
        """Return an argument's numbers, with `UNKNOWN` for each that depends on data."""
        atoms = (atom for atom in atoms_of(self.op.arguments.get(argument)) if atom is not None)
        return [
            atom.text
            if isinstance(atom, Expression)
            else atom
            if isinstance(atom, int)
            else UNKNOWN
            for atom in atoms
        ]

    def axes(self, argument: str, rank: int) -> set[int]:
        """Return the axes that an argument such as `dim` names. To name none is to name all."""
        dims = self.sizes(argument)
        if not dims or not all(isinstance(dim, int) for dim in dims):
            return set(range(rank))
        return {int(dim) % rank for dim in dims}

    def shared_layout(self, operands: Iterable[Operand] | None = None) -> Layout | None:
        """Return the layout of the operands, if they have one and the same."""
        layouts = [each.rows.layout for each in (self.operands if operands is None else operands)]
        is_shared = layouts and all(self.are_alike(layouts[0], other) for other in layouts)
        return layouts[0] if is_shared else None

    def are_alike(self, first: Layout, second: Layout) -> bool:
        return first == second or (
            first.selection == second.selection
            and self.algebra.equal(first.repeats, second.repeats)
            and self.algebra.equal(first.inner, second.inner)
        )

    def each(self, layout: Layout | None) -> list[Layout] | None:
        """Return a rule's answer that all results have one layout."""
        return None if layout is None else [layout] * len(self.results)


# Returns each result's layout, or None if the op mixes rows. The tracker checks the sizes.
Rule = Callable[[RowOp], list[Layout] | None]


def plain_name(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")
