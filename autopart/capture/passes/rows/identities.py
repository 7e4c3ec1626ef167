"""Telling whether two masks are the same, though the model has computed each by itself."""

from collections.abc import Hashable

from autopart.capture.passes.rows import rules
from autopart.capture.trace.variant_graph import VariantGraph, with_inputs
from autopart.ir.graph import Op, Ref

_KEEPING_ORDER = {*rules.RESHAPES, "contiguous", "clone", "squeeze", "unsqueeze"}


class Identities:
    """Gives one number to values that hold the same elements in order, whatever their shapes."""

    def __init__(self, variant: VariantGraph) -> None:
        self._variant = variant
        self._producers: dict[int, Op] = {}
        self._known: dict[int, int] = {}
        self._computations: dict[Hashable, int] = {}

    def note(self, op: Op) -> None:
        self._producers |= dict.fromkeys(op.outputs, op)

    def of(self, value: int) -> int:
        pending = [value]
        while pending:
            current = pending.pop()
            op = self._producers.get(current)
            if op is None or op.random or op.writes:
                self._known[current] = current
            elif missing := [v for v in op.inputs() if v not in self._known]:
                pending += [current, *missing]
            else:
                self._known[current] = self._computed(current, op)
        return self._known[value]

    def _computed(self, value: int, op: Op) -> int:
        if op.name in _KEEPING_ORDER and rules.rule_for(op):
            return self._known[op.operands()[0]]
        shapes = tuple(self._variant.shape(Ref(operand)) for operand in op.operands())
        # Where shapes are equal they do not matter: `x.view(-1) != 0` is `(x != 0).view(-1)`.
        if rules.is_elementwise(op) and len(set(shapes) - {()}) <= 1:
            shapes = ()
        arguments = repr(with_inputs(op, self._known.__getitem__).arguments)
        key = op.target, arguments, shapes, op.outputs.index(value)
        return self._computations.setdefault(key, value)
