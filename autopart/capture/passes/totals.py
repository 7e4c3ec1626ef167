"""Taking over the whole batch whatever is counted from the inputs and then used by the rows."""

import collections
import functools

from msgspec.structs import replace

from autopart.capture.passes.ragged import counts_items
from autopart.capture.passes.row_tracking import RowTracker, has_rows, uses_row_count
from autopart.capture.trace.variant_graph import VariantGraph, is_float, with_inputs
from autopart.ir.graph import GUARD, TOTAL, Expression, Op, Ref, Value
from autopart.ir.interface import Join
from autopart.ir.sizes import BATCH, UNKNOWN, Size, evaluate

_OPERANDS = ("self", "other", "alpha", "exponent", "fill_value", "value", "min", "max")
_REDUCTIONS = {
    **dict.fromkeys(("sum", "count_nonzero"), Join("sum")),
    **dict.fromkeys(("any", "max", "amax"), Join("max")),
    **dict.fromkeys(("all", "min", "amin"), Join("min")),
}
_COPIES = ("item", "clone", "detach", "view", "reshape", "squeeze", "unsqueeze", "expand")


def shortcuts(variant: VariantGraph) -> set[int]:
    """Return each `mask.any()` that only tells opaque code whether its own rows have such work."""
    producer = variant.producers()
    found: set[int] = set()
    for op in (op for op in variant.ops if op.opaque and op.opaque.has_shortcuts):
        for flag in (value for value in op.inputs() if variant.values[value].shape is None):
            if producer[flag].name == "item" and (source := producer[flag].inputs()[0]) in producer:
                found |= {flag, source} if producer[source].name == "any" else set()
    others = (op for op in variant.ops if not op.opaque and found.isdisjoint(op.outputs))
    return set() if any(found.intersection(op.inputs()) for op in others) else found


def weight_of_mean(variant: VariantGraph, op: Op) -> Size:
    """Return what the number of elements in a mean is proportional to, such as `batch * seq`."""
    averaged = collections.Counter(variant.shape(Ref(op.operands()[0])))
    averaged -= collections.Counter(variant.shape(Ref(op.outputs[0])))
    sizes = [size for size in averaged.elements() if isinstance(size, str)]
    if UNKNOWN in sizes:
        return BATCH
    weight = " * ".join(size if size.isidentifier() else f"({size})" for size in sizes) or "1"
    growing = (BATCH, *variant.splitting.item_counts)
    doubled = variant.sizes | {name: 2 * variant.sizes[name] for name in growing}
    # The shares of a size such as `batch * batch` would not add up to one.
    return weight if evaluate(weight, doubled) == 2 * evaluate(weight, variant.sizes) else BATCH


class TotalTaker:
    """Adds the totals, and notes how each follows from those of microbatches that differ in shape.

    That is why the total of `mask.sum().clamp(min=1)` is the sum, and each stage clamps it.
    """

    def __init__(self, variant: VariantGraph) -> None:
        self._variant = variant
        self._rows, self._shortcuts = RowTracker(variant), shortcuts(variant)
        self._counted: dict[int, Join | None] = {}
        self._totals: dict[Ref | Expression, Ref] = {}
        self._of_all_rows: set[int] = set()  # values that no single microbatch could compute
        # What ends as a number or a branch stays in totals.py, where reading it waits for no GPU.
        numbers = [op.outputs[0] for op in variant.ops if op.name == "item"]
        tests = [condition.value for op in variant.ops for condition in op.when]
        tests += [op.inputs()[0] for op in variant.ops if op.target == GUARD]
        self._for_host = variant.ancestors(numbers + tests)

    def run(self) -> None:
        variant, rows = self._variant, self._rows
        ops, variant.ops = variant.ops, []
        for op in ops:
            self._visit(op)
            has_none = not any(value in rows.axes for value in op.outputs)
            # The row count as a number to calculate with, and not as a size.
            is_plain = has_none and not rows.reduces(op)
            numbers = [name for name in op.arguments if is_plain or name in _OPERANDS]
            if op.scope != "local" or not has_none or not self._stays_in_totals(op, numbers):
                op = self._reading_totals(op, numbers)
            if self._of_all_rows.intersection(op.inputs()):
                self._of_all_rows.update(op.outputs)
            variant.ops.append(op)
        if variant.loss in self._counted:
            variant.loss = None  # it depends on no parameter

    def _visit(self, op: Op) -> None:
        # With ragged inputs, the caller vouches for each microbatch.
        if self._rows.visit(op) and not self._variant.splitting.ragged:
            self._of_all_rows.update(op.outputs)

    def _stays_in_totals(self, op: Op, numbers: list[str]) -> bool:
        """Note a local op without rows, or say that it should read its operands' totals."""
        counted = [self._counted[value] for value in op.inputs() if value in self._counted]
        sizes = [op.arguments[name] for name in numbers if uses_row_count(op.arguments[name])]
        if op.target == GUARD:
            # If all microbatches agree on `mask.any()`, so does the whole batch.
            agrees = all(join and join.kind in ("max", "min") for join in counted)
            agrees &= self._of_all_rows.isdisjoint(op.inputs())
            if not agrees and not op.arguments.get("is_check"):
                self._note_undivided(op.call)
        elif self._rows.reduces(op):
            is_direct = not counted and not sizes and self._of_all_rows.isdisjoint(op.inputs())
            self._counted |= dict.fromkeys(op.outputs, self._reduction(op) if is_direct else None)
        elif counted or sizes:
            join = None if sizes else self._carried_through(op, counted)
            can_wait = all(counted) and all(isinstance(size, Expression) for size in sizes)
            if join is None and can_wait and self._for_host.isdisjoint(op.outputs):
                return False
            self._counted |= dict.fromkeys(op.outputs, join)
        return True

    def _reduction(self, op: Op) -> Join | None:
        if op.name == "mean" and UNKNOWN not in self._variant.shape(op.arguments["self"]):
            return Join("mean", weight=weight_of_mean(self._variant, op))
        return _REDUCTIONS.get(op.name) if len(op.outputs) == 1 else None

    def _carried_through(self, op: Op, counted: list[Join | None]) -> Join | None:
        """Return how an op's result joins, if that is how its operands do."""
        join = counted[0]
        if join is None or set(counted) != {join} or len(counted) != len(op.inputs()):
            return None
        is_cast = op.name == "to" and "float" in self._variant.values[op.outputs[0]].dtype
        if op.name in _COPIES or is_cast:
            return join
        operands = len(op.operands())
        is_linear = (op.name, operands) in (("mul", 1), ("add", 2), ("sub", 2), ("sum", 1))
        return join if is_linear and join.kind == "sum" else None

    def _reading_totals(self, op: Op, numbers: list[str]) -> Op:
        op = with_inputs(op, functools.partial(self._total_of_value, call=op.call))
        for name in numbers:
            if isinstance(size := op.arguments[name], Expression) and self._grows(op, size):
                result = Value("total_rows" if size.text == BATCH else "total_size", "int", None)
                total = self._total(size, result, Join("size", weight=size.text), op.call)
                op = replace(op, arguments=op.arguments | {name: total})
        return op

    def _grows(self, op: Op, size: Expression) -> bool:
        """Say whether a number counts the whole batch. Offsets count a microbatch's own items."""
        is_scaling = op.name.rstrip("_") in ("mul", "div") and is_float(
            self._variant.values[op.outputs[0]]
        )
        return has_rows(size.text) or (is_scaling and counts_items(self._variant, size.text))

    def _total_of_value(self, value: int, call: int) -> int:
        if value not in self._counted or value in self._shortcuts:
            return value
        result = self._variant.values[value]
        result = replace(result, name=result.name or "total", view_of=None)
        return self._total(Ref(value), result, self._counted[value], call).value

    def _total(self, part: Ref | Expression, result: Value, join: Join | None, call: int) -> Ref:
        if part not in self._totals:
            total = self._totals[part] = self._variant.emit(TOTAL, result, call, of=part)
            self._of_all_rows.add(total.value)
            if join:
                self._variant.splitting.joins[total.value] = join
            else:
                self._note_undivided(call)
        return self._totals[part]

    def _note_undivided(self, call: int) -> None:
        variant = self._variant
        paths = dict.fromkeys([*variant.splitting.undivided, variant.calls[call].path])
        variant.splitting = replace(variant.splitting, undivided=tuple(paths))
