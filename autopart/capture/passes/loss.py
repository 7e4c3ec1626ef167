"""Rewriting a variant so that its microbatches add up to the whole batch.

Whatever is counted over the inputs, such as the labels that are not ignored, becomes a *total*: it
is taken once over the whole batch and handed to each microbatch. A mean then becomes this
microbatch's sum over that total, and the loss of a step is the plain sum of its microbatches'.
"""

import enum
import functools

from msgspec.structs import replace

from autopart.capture.passes.dependence import mark_local
from autopart.capture.passes.row_tracking import RowTracker, has_rows, uses_row_count
from autopart.capture.trace.variant_graph import VariantGraph, with_inputs
from autopart.ir.graph import (
    EITHER,
    GUARD,
    MEAN,
    NO_REDUCTION,
    SUM,
    TOTAL,
    Argument,
    Atom,
    Condition,
    Expression,
    Op,
    Ref,
    TorchName,
    Value,
)
from autopart.ir.sizes import BATCH, UNKNOWN

_CLASSIFYING = ("cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss2d")
_OPERANDS = ("self", "other", "alpha", "exponent", "fill_value", "value", "min", "max")
_LINEAR = {
    *("sum", "mean", "neg", "clone", "detach", "contiguous", "select", "slice", "expand"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"),
}


class Combination(enum.Enum):
    """How the microbatches' versions of a value without rows give the whole batch's."""

    SUMMED = enum.auto()
    AVERAGED = enum.auto()  # weighted by rows


def split_over_microbatches(variant: VariantGraph) -> None:
    """Rewrite the loss, and note in `variant.coupled` where microbatches cannot add up."""
    if BATCH in variant.sizes:
        _MeanSplitter(variant).run()
        _inherit_conditions(variant)
        mark_local(variant)
        _take_totals(variant)
        _Combiner(variant).run()
        _inherit_conditions(variant)
        variant.remove_dead_ops()
    mark_local(variant)


def _inherit_conditions(variant: VariantGraph) -> None:
    """Put the ops that have been added for one side of a branch on that side."""
    under: dict[int, tuple[Condition, ...]] = {}
    for at, op in enumerate(variant.ops):
        if op.target != EITHER:
            when = op.when or next((under[v] for v in op.inputs() if v in under), ())
            variant.ops[at] = replace(op, when=when)
            under |= dict.fromkeys(op.outputs if when else (), when)


class _MeanSplitter:
    """Turns each mean whose count depends on the data into a sum and a count."""

    def __init__(self, variant: VariantGraph) -> None:
        self._variant = variant
        self._producer = variant.producers()

    def run(self) -> None:
        variant = self._variant
        ops, variant.ops = variant.ops, []
        for op in ops:
            self._call, first = op.call, len(variant.ops)
            count = self._count(op)
            if count is None:
                variant.ops.append(op)
                continue
            result = variant.values[op.outputs[0]]
            total = self._sum(op, result)
            division = Op("aten.div.Tensor", {"self": total, "other": count}, op.outputs, op.call)
            if variant.values[total.value].dtype != result.dtype:
                wide = variant.emit(
                    division.target, _scalar("float32"), op.call, **division.arguments
                )
                arguments: dict[str, Argument] = {"self": wide, "dtype": TorchName(result.dtype)}
                division = Op("aten.to.dtype", arguments, op.outputs, op.call)
            variant.ops[first:] = [
                replace(part, autocast=op.autocast) if part.heeds_autocast else part
                for part in (*variant.ops[first:], division)
            ]

    def _emit(self, target: str, result: Value, /, **arguments: Argument) -> Ref:
        return self._variant.emit(f"aten.{target}", result, self._call, **arguments)

    def _sum(self, op: Op, result: Value) -> Ref:
        if op.name == "mean":
            terms = op.arguments["self"]
        elif result.dtype != "float16" or op.name not in _CLASSIFYING:
            summed = op.arguments | {"reduction": SUM}
            return self._variant.emit(
                op.target, replace(result, name="loss_sum"), op.call, **summed
            )
        else:
            each = Value("", result.dtype, self._variant.shape(op.arguments["target"]))
            terms = self._variant.emit(
                op.target, each, op.call, **op.arguments | {"reduction": NO_REDUCTION}
            )
        # A sum of many losses overflows float16 where their mean does not.
        dtype = "float32" if result.dtype == "float16" else result.dtype
        return self._emit(
            "sum.default", _scalar(dtype, "loss_sum"), self=terms, dtype=TorchName(dtype)
        )

    def _count(self, op: Op) -> Ref | None:
        variant, arguments = self._variant, op.arguments
        is_mean = op.name == "mean" or arguments.get("reduction") == MEAN
        if not is_mean or len(op.outputs) != 1 or variant.values[op.outputs[0]].shape != ():
            return None
        labels = arguments.get("target")
        if op.name in _CLASSIFYING and isinstance(labels, Ref):
            described = variant.values[labels.value]
            if "int" in described.dtype:
                has_some = any(map(has_rows, described.shape or ()))
                return self._count_labels(op, labels, described.shape) if has_some else None
        operand = next(iter(arguments.values()))
        elementwise = op.name == "mean" or variant.shape(labels) == variant.shape(operand)
        if UNKNOWN in variant.shape(operand) and elementwise and op.name not in _CLASSIFYING:
            return self._count_selected(operand)
        return None

    def _count_labels(self, op: Op, labels: Ref, shape: tuple[int | str, ...] | None) -> Ref:
        ignored, weights = op.arguments["ignore_index"], op.arguments["weight"]
        kept = self._emit("ne.Scalar", Value("", "bool", shape), self=labels, other=ignored)
        dtype = "int64"
        if isinstance(weights, Ref):
            dtype = self._variant.values[weights.value].dtype
            safe = self._emit("mul.Tensor", Value("", "int64", shape), self=labels, other=kept)
            each = self._emit(
                "index.Tensor", Value("", dtype, shape), self=weights, indices=(safe,)
            )
            kept = self._emit("mul.Tensor", Value("", dtype, shape), self=each, other=kept)
        return self._emit("sum.default", _scalar(dtype, "label_count"), self=kept)

    def _count_selected(self, operand: Argument) -> Ref | None:
        """Count the elements of something like `errors[mask]` from the mask."""
        variant, shape = self._variant, self._variant.shape(operand)
        if not isinstance(operand, Ref) or shape.count(UNKNOWN) > 1:
            return None
        op = self._producer[operand.value]
        while selected := [v for v in op.inputs() if UNKNOWN in variant.shape(Ref(v))]:
            changes_count = op.name in ("index", "cat", "slice")
            if changes_count or variant.shape(Ref(selected[0])).count(UNKNOWN) > 1:
                return None
            op = self._producer[selected[0]]
            if op.name in ("view", "reshape", "flatten", "repeat", "masked_select"):
                break
        masks = [v for v in replace(op, when=()).inputs() if variant.values[v].dtype == "bool"]
        source, mask = (variant.shape(op.arguments.get(name)) for name in ("self", "mask"))
        is_counted = op.name == "index" or (op.name == "masked_select" and source == mask)
        if not is_counted or len(masks) != 1:
            return None
        count = self._emit("sum.default", _scalar("int64", "count"), self=Ref(masks[0]))
        for size in shape:
            if size != UNKNOWN:
                factor = size if isinstance(size, int) else Expression(size)
                count = self._emit(
                    "mul.Tensor", _scalar("int64", "count"), self=count, other=factor
                )
        return count


def _scalar(dtype: str, name: str = "") -> Value:
    return Value(name, dtype, ())


def _shortcuts(variant: VariantGraph) -> set[int]:
    """Return each `mask.any()` that only tells opaque code whether its own rows have such work."""
    producer = variant.producers()
    found: set[int] = set()
    for op in (op for op in variant.ops if op.opaque and op.opaque.has_shortcuts):
        for flag in (value for value in op.inputs() if variant.values[value].shape is None):
            if producer[flag].name == "item" and (source := producer[flag].inputs()[0]) in producer:
                found |= {flag, source} if producer[source].name == "any" else set()
    others = (op for op in variant.ops if not op.opaque and found.isdisjoint(op.outputs))
    return set() if any(found.intersection(op.inputs()) for op in others) else found


def _take_totals(variant: VariantGraph) -> None:
    """Take over the whole batch whatever is counted from the inputs and then used by the rows."""
    rows, shortcuts = RowTracker(variant), _shortcuts(variant)
    counted: set[int] = set()
    totals: dict[Atom, Ref] = {}

    def total(atom: Atom, call: int) -> Atom:
        if isinstance(atom, Ref) and atom.value in counted - shortcuts:
            result = replace(variant.values[atom.value], view_of=None)
        elif isinstance(atom, Expression) and has_rows(atom.text):
            result = Value("total_rows" if atom.text == BATCH else "total_size", "int", None)
        else:
            return atom
        if atom not in totals:
            totals[atom] = variant.emit(
                TOTAL, replace(result, name=result.name or "total"), call, of=atom
            )
        return totals[atom]

    def total_of_value(value: int, call: int) -> int:
        found = total(Ref(value), call)
        return found.value if isinstance(found, Ref) else value

    ops, variant.ops = variant.ops, []
    for op in ops:
        rows.visit(op)
        has_none = not any(value in rows.axes for value in op.outputs)
        # The row count as a number to calculate with, and not as a size.
        is_plain = has_none and not rows.reduces(op)
        numbers = [name for name in op.arguments if is_plain or name in _OPERANDS]
        if op.scope == "local" and has_none:
            counts_rows = any(uses_row_count(op.arguments[name]) for name in numbers)
            if rows.reduces(op) or counts_rows or counted.intersection(op.inputs()):
                counted.update(op.outputs)
        else:
            op = with_inputs(op, functools.partial(total_of_value, call=op.call))
            for name in numbers:
                if isinstance(size := op.arguments[name], Expression):
                    op = replace(op, arguments=op.arguments | {name: total(size, op.call)})
        variant.ops.append(op)
    if variant.loss in counted:
        variant.loss = None  # it depends on no parameter


class _Combiner:
    """Finds how each reduction over rows combines, and scales the loss's terms to add up."""

    def __init__(self, variant: VariantGraph) -> None:
        self._variant = variant
        self._rows = RowTracker(variant)
        self._combinations: dict[int, Combination] = {}
        self._share: Ref | None = None

    def run(self) -> None:
        variant = self._variant
        exempt = self._feeding_only_totals(variant.ops) | _shortcuts(variant)
        computed = self._feeding_results(variant.ops)
        ops, variant.ops = variant.ops, []
        for op in ops:
            mixes = self._rows.visit(op)
            # A branch that each microbatch decides for itself couples rows, whatever its sides do.
            tests = {c.value for c in op.when} | set(op.inputs()[:1] if op.target == GUARD else ())
            decides = bool(tests & self._combinations.keys()) and not op.arguments.get("is_check")
            decides |= bool(op.opaque and op.opaque.decides)
            partial = [v for v in op.inputs() if v in self._combinations and v not in tests]
            keeps_rows = any(value in self._rows.axes for value in op.outputs)
            combination = None
            rest = [value for value in op.outputs if value not in self._rows.axes]
            if op.opaque and keeps_rows and rest:
                self._combinations |= dict.fromkeys(rest, Combination.AVERAGED)
                decides |= self._matters(ops, replace(op, outputs=tuple(rest)))
            if op.target in (TOTAL, GUARD) or exempt.issuperset(op.outputs or [-1]):
                mixes = False
            elif any(variant.root(value) in variant.state for value in op.writes):
                mixes = True  # each microbatch updates it, where the whole batch would once
            elif keeps_rows:
                mixes |= bool(partial)
            elif partial or self._rows.reduces(op):
                if partial and not self._rows.reduces(op):
                    op, combination = self._combine(op, partial)
                elif not partial:
                    combination = self._reduce(op)
                mixes = combination is None
                # The best that can be done for a coupled term is what gradient accumulation does.
                self._combinations |= dict.fromkeys(op.outputs, combination or Combination.AVERAGED)
            # A statistic that is only returned needs no warning: `predict` then splits nothing.
            mixes = mixes and bool(keeps_rows or op.writes or self._matters(ops, op))
            path = variant.calls[op.call].path
            if mixes or decides:
                variant.coupled.append(path)
            # What opaque code sums up says nothing of which axis the rows lie along.
            is_summary = op.opaque and not keeps_rows and not op.writes
            if mixes and (op.writes or computed.intersection(op.outputs)) and not is_summary:
                variant.mixing.add(path)
            variant.ops.append(op)
        variant.coupled = list(dict.fromkeys(variant.coupled))

        if variant.loss is not None and self._combinations.get(variant.loss) != Combination.SUMMED:
            scaled = self._summed(Ref(variant.loss), 0)
            variant.rename_results({variant.loss: scaled.value})
        for value in variant.output.values():
            found = self._rows.axes.get(value)
            if found and found.repeats == 1 and variant.values[value].has_known_shape:
                variant.row_axes[value] = found.axis

    def _feeding_only_totals(self, ops: list[Op]) -> set[int]:
        used = set(self._variant.results())
        for op in reversed(ops):
            if op.target != TOTAL and (op.scope != "local" or used.intersection(op.outputs)):
                used.update(op.inputs())
        return {value for op in ops if op.scope == "local" for value in op.outputs} - used

    def _feeding_results(self, ops: list[Op]) -> set[int]:
        """Return the values that the results are computed from, and not merely chosen by."""
        used = set(self._variant.results())
        for op in reversed(ops):
            if used.intersection(op.outputs):
                used.update(replace(op, when=()).inputs())
        return used

    def _matters(self, ops: list[Op], source: Op) -> bool:
        reached = set(source.outputs)
        for op in ops:
            if reached.intersection(op.inputs()):
                reached.update(op.outputs)
        return self._variant.loss in reached

    def _reduce(self, op: Op) -> Combination | None:
        reduction = op.arguments.get("reduction")
        if op.name == "sum" or reduction == SUM or op.name in ("dot", "mm", "matmul", "mv"):
            return Combination.SUMMED
        known = all(self._variant.values[value].has_known_shape for value in op.inputs())
        return Combination.AVERAGED if known and (op.name == "mean" or reduction == MEAN) else None

    def _combine(self, op: Op, partial: list[int]) -> tuple[Op, Combination | None]:
        """Return an op on partial values, rewritten to combine them like with like."""
        name, first = op.name.rstrip("_"), self._combinations[partial[0]]
        operands = [op.arguments.get("self"), op.arguments.get("other")]
        is_partial = [
            isinstance(item, Ref) and item.value in self._combinations for item in operands
        ]
        if name in _LINEAR or (
            name == "to" and "float" in self._variant.values[op.outputs[0]].dtype
        ):
            return op, first
        if name == "mul" and is_partial.count(True) == 1:
            return op, first
        if name == "div" and is_partial == [True, False] and not op.arguments.get("rounding_mode"):
            return op, first
        if name not in ("add", "sub", "rsub", "stack", "cat", EITHER):
            return op, None
        if all(self._combinations[value] == Combination.AVERAGED for value in partial):
            return op, Combination.AVERAGED  # a constant is its own average
        renamed = {
            value: self._summed(Ref(value), op.call).value
            for value in op.inputs()
            if self._combinations.get(value) != Combination.SUMMED
            and all(value != condition.value for condition in op.when)
        }
        op = with_inputs(op, lambda value: renamed.get(value, value))
        constant = op.arguments.get("other")
        if isinstance(constant, int | float | Expression):
            number = Value("", "float", None)
            factors = {"0": constant, "1": self._share_of_rows(op.call)}
            scaled = self._variant.emit("operator.mul", number, op.call, **factors)
            op = replace(op, arguments=op.arguments | {"other": scaled})
        return op, Combination.SUMMED

    def _summed(self, averaged: Ref, call: int) -> Ref:
        share = self._share_of_rows(call)
        result = replace(self._variant.values[averaged.value], view_of=None)
        if result.shape is None:
            factors = {"0": averaged, "1": share}
            return self._variant.emit(
                "operator.mul", replace(result, dtype="float"), call, **factors
            )
        if "float" not in result.dtype:
            result = replace(result, dtype="float32")
        return self._variant.emit("aten.mul.Tensor", result, call, self=averaged, other=share)

    def _share_of_rows(self, call: int) -> Ref:
        if self._share is None:
            variant, rows = self._variant, Expression(BATCH)
            total = variant.emit(TOTAL, Value("total_rows", "int", None), call, of=rows)
            operands: dict[str, Argument] = {"0": rows, "1": total}
            self._share = variant.emit(
                "operator.truediv", Value("share", "float", None), call, **operands
            )
        return self._share
