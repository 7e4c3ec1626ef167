"""Reading an attention mask as a conjunction of terms over the tokens' positions and padding."""

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autopart.ir.graph import TOTAL, Argument, Ref, atoms_of
from autopart.ir.interface import VariantSet
from autopart.ir.sizes import UNKNOWN
from autopart.kernels.rewrite import Rewrite

_CONJUNCTIONS = ("__and__", "bitwise_and", "logical_and")
_SWAPPED = {"ge": "le", "gt": "lt"}


class Rule(enum.Enum):
    """What a term's operands must satisfy for it to need no mask."""

    ALL_TRUE = enum.auto()
    CAUSAL = enum.auto()  # keys <= queries
    LE = enum.auto()
    LT = enum.auto()
    EQ = enum.auto()


class Term(NamedTuple):
    rule: Rule
    operands: tuple[int, ...]
    # For abs(first - second) <= distance, which is the same rule in both directions.
    distance: int = 0


class UnknownMaskError(Exception):
    """No rule vouches for the mask."""


def has_causal_term(terms: Iterable[Term]) -> bool:
    return any(term.rule == Rule.CAUSAL for term in terms)


class MaskReader:
    """Reads masks as one variant makes them. No term's operand is as large as the dense mask."""

    def __init__(self, rewrite: Rewrite, variant: VariantSet) -> None:
        self._rewrite, self._values, self._variant = rewrite, rewrite.graph.values, variant

    def terms(self, value: int) -> Iterator[Term]:
        is_written = self._rewrite.is_written(value)
        value = self._rewrite.chosen(value, self._variant)
        if is_written or self._rewrite.is_written(value) or self._values[value].dtype != "bool":
            raise UnknownMaskError
        if not self._spans_both_axes(value):
            yield Term(Rule.ALL_TRUE, (self._checked(value),))
            return
        op = self._rewrite.producer(Ref(value))
        if op is None or op.when:
            raise UnknownMaskError
        refs = (a for item in op.arguments.values() for a in atoms_of(item, self._variant))
        operands = [atom.value for atom in refs if isinstance(atom, Ref)]
        if op.name in _CONJUNCTIONS and len(operands) == 2:
            for operand in operands:
                yield from self.terms(operand)
        elif op.name == "expand":
            inner = list(self.terms(operands[0]))
            if has_causal_term(inner) and self._last_two(operands[0]) != self._last_two(value):
                raise UnknownMaskError
            yield from inner
        elif op.name in ("le", "lt", "ge", "gt", "eq") and len(operands) == 2:
            first, second = operands[::-1] if op.name in _SWAPPED else operands
            yield self._comparison(_SWAPPED.get(op.name, op.name), first, second)
        elif op.name in ("le", "lt") and type(distance := op.arguments["other"]) is int:
            pair = self._difference_under_abs(op.arguments["self"])
            yield Term(Rule[op.name.upper()], pair, distance)
            yield Term(Rule[op.name.upper()], pair[::-1], distance)
        else:
            raise UnknownMaskError

    def _comparison(self, name: str, first: int, second: int) -> Term:
        operands = self._positions(first), self._positions(second)
        (rows, keys), (queries, columns) = map(self._last_two, operands)
        if name == "le" and rows == columns == 1 and keys == queries:
            return Term(Rule.CAUSAL, operands)
        return Term(Rule[name.upper()], operands)

    def _difference_under_abs(self, argument: Argument) -> tuple[int, ...]:
        outer = self._rewrite.producer(argument)
        inner = outer and self._rewrite.producer(outer.arguments.get("self"))
        if not outer or not inner or (outer.name, inner.name) != ("abs", "sub"):
            raise UnknownMaskError
        if len(inner.inputs()) != 2 or inner.arguments["alpha"] != 1:
            raise UnknownMaskError
        return tuple(map(self._positions, inner.inputs()))

    def _positions(self, value: int) -> int:
        value = self._rewrite.chosen(value, self._variant)
        if self._values[value].dtype not in ("int64", "int32") or self._spans_both_axes(value):
            raise UnknownMaskError
        return self._checked(value)

    def _checked(self, value: int) -> int:
        """Raise unless the value can be made again, before everything else."""
        if self._values[value].shape is None or self._rewrite.is_written(value):
            raise UnknownMaskError
        for op in self._rewrite.ancestors(value, self._variant):
            if op.when or op.writes or op.target == TOTAL or op.scope != "local":
                raise UnknownMaskError
        return value

    def _last_two(self, value: int) -> tuple[int | str, ...]:
        if UNKNOWN in (shape := self._rewrite.shape(value, self._variant)):
            raise UnknownMaskError
        return (1, 1, *shape)[-2:]

    def _spans_both_axes(self, value: int) -> bool:
        return 1 not in self._last_two(value)
