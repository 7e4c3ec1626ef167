"""Rewriting a variant so that its microbatches add up to the whole batch.

Whatever is counted over the inputs, such as the labels that are not ignored, becomes a *total*: it
is taken once over the whole batch and handed to each microbatch. A mean then becomes this
microbatch's sum over that total, and the loss of a step is the plain sum of its microbatches'.
"""

import enum
import functools

from msgspec.structs import replace

from autopart.capture.control_flow.branches import inherit_conditions
from autopart.capture.passes.dependence import mark_local
from autopart.capture.passes.row_tracking import RowTracker, has_rows, uses_row_count
from autopart.capture.trace.variant_graph import VariantGraph, with_inputs
from autopart.ir.graph import (
    EITHER,
    GUARD,
    TOTAL,
    Argument,
    Atom,
    Expression,
    Op,
    Ref,
    TorchName,
    Value,
)
from autopart.ir.sizes import BATCH, UNKNOWN

_NONE, _MEAN, _SUM = range(3)  # ATen's codes for `reduction`
_CLASSIFYING = ("cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss2d")
_OPERANDS = ("self", "other", "alpha", "exponent", "fill_value", "value", "min", "max")
_LINEAR = {
    *("sum", "mean", "neg", "clone", "detach", "contiguous", "select", "slice", "expand"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"),
}


class Parts(enum.Enum):
    """How the microbatches' versions of a value without rows give the whole batch's."""

    SUMMED = enum.auto()
    AVERAGED = enum.auto()  # weighted by rows


def split_over_microbatches(draft: VariantGraph) -> None:
    if BATCH in draft.sizes:
        _MeanSplitter(draft).run()
        inherit_conditions(draft)
        mark_local(draft)
        _take_totals(draft)
        _Combiner(draft).run()
        inherit_conditions(draft)
        draft.remove_dead_ops()
    mark_local(draft)


class _MeanSplitter:
    """Turns each mean whose count depends on the data into a sum and a count."""

    def __init__(self, draft: VariantGraph) -> None:
        self._draft = draft
        self._producer = {value: op for op in draft.ops for value in op.outputs}

    def run(self) -> None:
        draft = self._draft
        ops, draft.ops = draft.ops, []
        for op in ops:
            self._call, first = op.call, len(draft.ops)
            count = self._count(op)
            if count is None:
                draft.ops.append(op)
                continue
            result = draft.values[op.outputs[0]]
            total = self._sum(op, result)
            division = Op("aten.div.Tensor", {"self": total, "other": count}, op.outputs, op.call)
            if draft.values[total.value].dtype != result.dtype:
                wide = draft.emit(
                    division.target, _scalar("float32"), op.call, **division.arguments
                )
                arguments: dict[str, Argument] = {"self": wide, "dtype": TorchName(result.dtype)}
                division = Op("aten.to.dtype", arguments, op.outputs, op.call)
            draft.ops[first:] = [
                replace(part, autocast=op.autocast) if part.heeds_autocast else part
                for part in (*draft.ops[first:], division)
            ]

    def _emit(self, target: str, result: Value, /, **arguments: Argument) -> Ref:
        return self._draft.emit(f"aten.{target}", result, self._call, **arguments)

    def _sum(self, op: Op, result: Value) -> Ref:
        if op.name == "mean":
            terms = op.arguments["self"]
        elif result.dtype != "float16" or op.name not in _CLASSIFYING:
            summed = op.arguments | {"reduction": _SUM}
            return self._draft.emit(op.target, replace(result, name="loss_sum"), op.call, **summed)
        else:
            each = Value("", result.dtype, self._draft.shape(op.arguments["target"]))
            terms = self._draft.emit(
                op.target, each, op.call, **op.arguments | {"reduction": _NONE}
            )
        # A sum of many losses overflows float16 where their mean does not.
        dtype = "float32" if result.dtype == "float16" else result.dtype
        return self._emit(
            "sum.default", _scalar(dtype, "loss_sum"), self=terms, dtype=TorchName(dtype)
        )

    def _count(self, op: Op) -> Ref | None:
        draft, arguments = self._draft, op.arguments
        is_mean = op.name == "mean" or arguments.get("reduction") == _MEAN
        if not is_mean or len(op.outputs) != 1 or draft.values[op.outputs[0]].shape != ():
            return None
        labels = arguments.get("target")
        if op.name in _CLASSIFYING and isinstance(labels, Ref):
            described = draft.values[labels.value]
            if "int" in described.dtype:
                has_some = any(map(has_rows, described.shape or ()))
                return self._count_labels(op, labels, described.shape) if has_some else None
        operand = next(iter(arguments.values()))
        elementwise = op.name == "mean" or draft.shape(labels) == draft.shape(operand)
        if UNKNOWN in draft.shape(operand) and elementwise and op.name not in _CLASSIFYING:
            return self._count_selected(operand)
        return None

    def _count_labels(self, op: Op, labels: Ref, shape: tuple[int | str, ...] | None) -> Ref:
        ignored, weights = op.arguments["ignore_index"], op.arguments["weight"]
        kept = self._emit("ne.Scalar", Value("", "bool", shape), self=labels, other=ignored)
        dtype = "int64"
        if isinstance(weights, Ref):
            dtype = self._draft.values[weights.value].dtype
            safe = self._emit("mul.Tensor", Value("", "int64", shape), self=labels, other=kept)
            each = self._emit(
                "index.Tensor", Value("", dtype, shape), self=weights, indices=(safe,)
            )
            kept = self._emit("mul.Tensor", Value("", dtype, shape), self=each, other=kept)
        return self._emit("sum.default", _scalar(dtype, "label_count"), self=kept)

    def _count_selected(self, operand: Argument) -> Ref | None:
        """Count the elements of something like `errors[mask]` from the mask."""
        draft, shape = self._draft, self._draft.shape(operand)
        if not isinstance(operand, Ref) or shape.count(UNKNOWN) > 1:
            return None
        op = self._producer[operand.value]
        while selected := [v for v in op.inputs() if UNKNOWN in draft.shape(Ref(v))]:
            if draft.shape(Ref(selected[0])).count(UNKNOWN) > 1 or op.name in (
                "index",
                "cat",
                "slice",
            ):
                return None
            op = self._producer[selected[0]]
            if op.name in ("view", "reshape", "flatten", "repeat", "masked_select"):
                break
        masks = [v for v in replace(op, when=()).inputs() if draft.values[v].dtype == "bool"]
        whole = op.name == "index" or draft.shape(op.arguments.get("self")) == draft.shape(
            op.arguments.get("mask")
        )
        if op.name not in ("index", "masked_select") or len(masks) != 1 or not whole:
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


def _shortcuts(draft: VariantGraph) -> set[int]:
    """Return each `mask.any()` that only tells kept code whether its own rows have such work."""
    producer = {value: op for op in draft.ops for value in op.outputs}
    found: set[int] = set()
    for op in (op for op in draft.ops if op.opaque and op.opaque.has_shortcuts):
        for flag in (value for value in op.inputs() if draft.values[value].shape is None):
            if producer[flag].name == "item" and (source := producer[flag].inputs()[0]) in producer:
                found |= {flag, source} if producer[source].name == "any" else set()
    others = (op for op in draft.ops if not op.opaque and found.isdisjoint(op.outputs))
    return set() if any(found.intersection(op.inputs()) for op in others) else found


def _take_totals(draft: VariantGraph) -> None:
    """Take over the whole batch whatever is counted from the inputs and then used by the rows."""
    rows, shortcuts = RowTracker(draft), _shortcuts(draft)
    counted: set[int] = set()
    totals: dict[Atom, Ref] = {}

    def total(atom: Atom, call: int) -> Atom:
        if isinstance(atom, Ref) and atom.value in counted - shortcuts:
            result = replace(draft.values[atom.value], view_of=None)
        elif isinstance(atom, Expression) and has_rows(atom.text):
            result = Value("total_rows" if atom.text == BATCH else "total_size", "int", None)
        else:
            return atom
        if atom not in totals:
            totals[atom] = draft.emit(
                TOTAL, replace(result, name=result.name or "total"), call, of=atom
            )
        return totals[atom]

    def total_of_value(value: int, call: int) -> int:
        found = total(Ref(value), call)
        return found.value if isinstance(found, Ref) else value

    ops, draft.ops = draft.ops, []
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
            sizes = {
                name: item for name in numbers if isinstance(item := op.arguments[name], Expression)
            }
            op = replace(
                op, arguments=op.arguments | {n: total(item, op.call) for n, item in sizes.items()}
            )
        draft.ops.append(op)
    if draft.loss in counted:
        draft.loss = None  # it depends on no parameter


class _Combiner:
    """Finds how each reduction over rows combines, and scales the loss's terms to add up."""

    def __init__(self, draft: VariantGraph) -> None:
        self._draft = draft
        self._rows = RowTracker(draft)
        self._parts: dict[int, Parts] = {}
        self._share: Ref | None = None

    def run(self) -> None:
        draft = self._draft
        exempt = self._feeding_only_totals(draft.ops) | _shortcuts(draft)
        computed = self._feeding_results(draft.ops)
        ops, draft.ops = draft.ops, []
        for op in ops:
            mixes = self._rows.visit(op)
            # A branch that each microbatch decides for itself couples rows, whatever its sides do.
            tests = {c.value for c in op.when} | {*op.inputs()[: op.target == GUARD]}
            decides = any(value in self._parts for value in tests) and not op.arguments.get(
                "is_check"
            )
            decides |= bool(op.opaque and op.opaque.decides)
            partial = [
                value for value in op.inputs() if value in self._parts and value not in tests
            ]
            keeps_rows = any(value in self._rows.axes for value in op.outputs)
            parts = None
            if (
                op.opaque
                and keeps_rows
                and (rest := [v for v in op.outputs if v not in self._rows.axes])
            ):
                self._parts |= dict.fromkeys(rest, Parts.AVERAGED)
                decides |= self._matters(ops, replace(op, outputs=tuple(rest)))
            if op.target in (TOTAL, GUARD) or exempt.issuperset(op.outputs or [-1]):
                mixes = False
            elif any(draft.root(value) in draft.state for value in op.writes):
                mixes = True  # each microbatch updates it, where the whole batch would once
            elif keeps_rows:
                mixes |= bool(partial)
            elif partial or self._rows.reduces(op):
                if partial and not self._rows.reduces(op):
                    op, parts = self._combine(op, partial)
                elif not partial:
                    parts = self._reduce(op)
                mixes = parts is None
                # The best that can be done for a coupled term is what gradient accumulation does.
                self._parts |= dict.fromkeys(op.outputs, parts or Parts.AVERAGED)
            # A statistic that is only returned needs no warning: `predict` then splits nothing.
            mixes = mixes and bool(keeps_rows or op.writes or self._matters(ops, op))
            path = draft.calls[op.call].path
            draft.coupled += [path] * (mixes or decides)
            # What kept code sums up says nothing of which axis the rows lie along.
            is_summary = op.opaque and not keeps_rows and not op.writes
            if mixes and (op.writes or computed.intersection(op.outputs)) and not is_summary:
                draft.mixing.add(path)
            draft.ops.append(op)
        draft.coupled = list(dict.fromkeys(draft.coupled))

        if draft.loss is not None and self._parts.get(draft.loss) != Parts.SUMMED:
            scaled = self._summed(Ref(draft.loss), 0)
            draft.rename_results({draft.loss: scaled.value})
        for value in draft.output.values():
            found = self._rows.axes.get(value)
            if found and found.repeats == 1 and draft.values[value].has_known_shape:
                draft.row_axes[value] = found.axis

    def _feeding_only_totals(self, ops: list[Op]) -> set[int]:
        used = set(self._draft.results())
        for op in reversed(ops):
            if op.target != TOTAL and (op.scope != "local" or used.intersection(op.outputs)):
                used.update(op.inputs())
        return {value for op in ops if op.scope == "local" for value in op.outputs} - used

    def _feeding_results(self, ops: list[Op]) -> set[int]:
        """Return the values that the results are computed from, and not merely chosen by."""
        used = set(self._draft.results())
        for op in reversed(ops):
            if used.intersection(op.outputs):
                used.update(replace(op, when=()).inputs())
        return used

    def _matters(self, ops: list[Op], source: Op) -> bool:
        reached = set(source.outputs)
        for op in ops:
            if reached.intersection(op.inputs()):
                reached.update(op.outputs)
        return self._draft.loss in reached

    def _reduce(self, op: Op) -> Parts | None:
        reduction = op.arguments.get("reduction")
        if op.name == "sum" or reduction == _SUM or op.name in ("dot", "mm", "matmul", "mv"):
            return Parts.SUMMED
        known = all(self._draft.values[value].has_known_shape for value in op.inputs())
        return Parts.AVERAGED if known and (op.name == "mean" or reduction == _MEAN) else None

    def _combine(self, op: Op, partial: list[int]) -> tuple[Op, Parts | None]:
        """Return an op on partial values, rewritten to combine them like with like."""
        name, first = op.name.rstrip("_"), self._parts[partial[0]]
        operands = [op.arguments.get("self"), op.arguments.get("other")]
        is_partial = [isinstance(item, Ref) and item.value in self._parts for item in operands]
        if name in _LINEAR or (name == "to" and "float" in self._draft.values[op.outputs[0]].dtype):
            return op, first
        if name == "mul" and is_partial.count(True) == 1:
            return op, first
        if name == "div" and is_partial == [True, False] and not op.arguments.get("rounding_mode"):
            return op, first
        if name not in ("add", "sub", "rsub", "stack", "cat", EITHER):
            return op, None
        if all(self._parts[value] == Parts.AVERAGED for value in partial):
            return op, Parts.AVERAGED  # a constant is its own average
        renamed = {
            value: self._summed(Ref(value), op.call).value
            for value in op.inputs()
            if self._parts.get(value) != Parts.SUMMED
            and all(value != condition.value for condition in op.when)
        }
        op = with_inputs(op, lambda value: renamed.get(value, value))
        constant = op.arguments.get("other")
        if isinstance(constant, int | float | Expression):
            number = Value("", "float", None)
            factors = {"0": constant, "1": self._share_of_rows(op.call)}
            scaled = self._draft.emit("operator.mul", number, op.call, **factors)
            op = replace(op, arguments=op.arguments | {"other": scaled})
        return op, Parts.SUMMED

    def _summed(self, averaged: Ref, call: int) -> Ref:
        share = self._share_of_rows(call)
        result = replace(self._draft.values[averaged.value], view_of=None)
        if result.shape is None:
            factors = {"0": averaged, "1": share}
            return self._draft.emit("operator.mul", replace(result, dtype="float"), call, **factors)
        if "float" not in result.dtype:
            result = replace(result, dtype="float32")
        return self._draft.emit("aten.mul.Tensor", result, call, self=averaged, other=share)

    def _share_of_rows(self, call: int) -> Ref:
        if self._share is None:
            draft, rows = self._draft, Expression(BATCH)
            total = draft.emit(TOTAL, Value("total_rows", "int", None), call, of=rows)
            operands: dict[str, Argument] = {"0": rows, "1": total}
            self._share = draft.emit(
                "operator.truediv", Value("share", "float", None), call, **operands
            )
        return self._share
