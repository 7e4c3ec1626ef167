"""Turning each mean whose count depends on the data into a sum and a count."""

from msgspec.structs import replace

from autopart.capture.passes.row_tracking import has_rows
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.ir.graph import (
    MEAN,
    NO_REDUCTION,
    SUM,
    Argument,
    Expression,
    Op,
    Ref,
    TorchName,
    Value,
)
from autopart.ir.sizes import UNKNOWN

_CLASSIFYING = ("cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss2d")


class MeanSplitter:
    """Handles cross-entropy with ignored labels, and means of selected elements."""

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
                has_some &= not self._are_row_numbers(labels)
                return self._count_labels(op, labels, described.shape) if has_some else None
        operand = next(iter(arguments.values()))
        elementwise = op.name == "mean" or variant.shape(labels) == variant.shape(operand)
        if UNKNOWN in variant.shape(operand) and elementwise and op.name not in _CLASSIFYING:
            return self._count_selected(operand)
        return None

    def _are_row_numbers(self, labels: Ref) -> bool:
        """A contrastive loss's labels follow from `arange` alone, and are not worth counting."""
        behind = self._variant.ancestors([labels.value])
        makers = {self._producer[value].name for value in behind if value in self._producer}
        return "arange" in makers and behind.isdisjoint(self._variant.inputs)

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
