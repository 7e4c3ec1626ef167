"""Which ops depend on the inputs alone, and which values carry a gradient."""

import math
from typing import Literal

from msgspec.structs import replace

from autopart.capture.passes.row_tracking import has_rows
from autopart.capture.trace.variant_graph import VariantGraph, is_float
from autopart.ir.graph import EITHER, GUARD, TOTAL, Op
from autopart.ir.sizes import BATCH

_COSTLY = ("conv", "linear", "attention", "fft", "stft", "linalg", "sort", "upsample", "pool")
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum")
_BUILT_IN = ("aten", "operator", "math", "torch", TOTAL, EITHER, GUARD)
_WITHOUT_GRADIENT = {
    *("detach", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"),
    *("randint_like", "new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"),
}
_SMALL_CONTRACTION = 8
_SMALL_PARAMETER = 2**16


def mark_local(variant: VariantGraph) -> None:
    """Set each op's scope, which says whether a stage may compute it instead of receiving it."""
    written = variant.written()
    fixed = {value: tensor for value, tensor in variant.state.items() if value not in written}
    local = {*variant.inputs, *(v for v, tensor in fixed.items() if tensor.kind != "parameter")}
    small = {v for v, tensor in fixed.items() if math.prod(tensor.shape) <= _SMALL_PARAMETER}
    repeatable = local | small
    for index, op in enumerate(variant.ops):
        scope: Literal["placed", "local", "repeatable"] = "placed"
        if repeatable.issuperset(op.inputs()) and not op.random and _is_cheap(variant, op):
            sizes = [size for value in op.outputs for size in variant.values[value].shape or ()]
            if op.target == TOTAL or local.issuperset(op.inputs()):
                scope = "local"
                local.update(op.outputs)
            elif BATCH in variant.sizes and op.outputs and not any(map(has_rows, sizes)):
                scope = "repeatable"
        if scope != "placed":
            repeatable.update(op.outputs)
        variant.ops[index] = replace(op, scope=scope)


def _is_cheap(variant: VariantGraph, op: Op) -> bool:
    if op.opaque:  # a helper that works out positions or offsets, whose sizes may be unknown
        return op.opaque.is_pure and not any(is_float(variant.values[v]) for v in op.outputs)
    if op.target.partition(".")[0] not in _BUILT_IN:
        return False
    if op.name in _PRODUCTS:
        # Outer products, as in rotary embeddings, cost no more than an elementwise op.
        widths = [variant.shape(op.arguments.get(name))[-1:] for name in ("self", "mat1", "batch1")]
        inner = max(widths, key=len)
        return bool(inner) and isinstance(inner[0], int) and inner[0] <= _SMALL_CONTRACTION
    return not any(word in op.name for word in _COSTLY)


def mark_gradients(variant: VariantGraph) -> None:
    """Mark the values that lie on a differentiable path from a trained parameter to the loss."""

    def differentiable(op: Op) -> bool:
        return op.name not in _WITHOUT_GRADIENT or not op.target.startswith("aten.")

    trained = {value for value, tensor in variant.state.items() if tensor.trainable}
    for op in filter(differentiable, variant.ops):
        if trained.intersection(op.inputs()):
            trained.update(value for value in op.outputs if is_float(variant.values[value]))
    # With no loss of its own, the model is trained through its outputs.
    needed = trained.intersection(variant.results() if variant.loss is None else [variant.loss])
    for op in filter(differentiable, reversed(variant.ops)):
        if needed.intersection(op.outputs):
            needed |= trained.intersection(op.inputs())
    for value in needed:
        variant.update(value, needs_grad=1)
