"""Removing ops that do nothing, and reads of a tensor that only want its shape or dtype."""

import torch
from msgspec.structs import replace

from autopart.capture.trace.variant_graph import VariantGraph, is_float
from autopart.ir.graph import (
    TO_THE_END,
    Argument,
    Expression,
    Op,
    Ref,
    RunningDevice,
    TorchName,
    Value,
)
from autopart.ir.sizes import UNKNOWN
from autopart.ops.dtypes import dtype_named

_FILLS = ("zeros", "ones", "empty", "full")


def simplify(variant: VariantGraph) -> None:
    """An op that has no effect gets a case in `_unchanged_operand`."""
    written = variant.written()
    has_autocast = any(op.autocast for op in variant.ops)
    same: dict[int, int] = {}
    producer: dict[int, Op] = {}
    ranges: dict[tuple[int, str], int] = {}
    # Whether a tensor is contiguous can differ between devices and modes, which `view` would mind.
    variant.ops = [
        _as_reshape(op) if _only_views(variant, op, written) else op for op in variant.ops
    ]
    readers = [(value, op.target) for op in variant.ops for value in op.inputs()]
    needs_layout = {*variant.results(), *(v for v, by in readers if by != "aten.reshape.default")}
    ops, variant.ops = [_canonical(variant, op) for op in variant.ops], []
    for op in ops:
        op = variant.redirected(op, same)
        if not op.target.startswith("aten."):  # a custom op may have the name of one of torch's
            variant.ops.append(op)
            continue
        if op.name == "broadcast_tensors" and _are_alike(variant, op) and not op.when:
            same.update(zip(op.outputs, op.operands(), strict=True))
            continue
        op = _with_literals(variant, op, producer)
        producer |= dict.fromkeys(op.outputs, op)
        operand = _unchanged_operand(variant, op, producer)
        if op.name == "to" and has_autocast and _may_convert_elsewhere(variant, op, written):
            operand = None
        if op.name == "arange" and op.outputs[0] not in written and not op.when:
            first = ranges.setdefault((op.call, repr(op.arguments)), op.outputs[0])
            operand = None if first == op.outputs[0] else first
        if op.name == "contiguous" and op.outputs[0] not in needs_layout:
            operand = op.inputs()[0]
        is_view = operand is not None and variant.values[op.outputs[0]].view_of is not None
        if operand is None or (not is_view and written & {variant.root(operand), *op.outputs}):
            variant.ops.append(op)
            continue
        same[op.outputs[0]] = operand
        if not variant.values[operand].name and operand not in variant.state:
            variant.update(operand, name=variant.values[op.outputs[0]].name)
    for call in variant.calls:
        names = call.argument_names
        names |= {same[value]: name for value, name in names.items() if value in same}
    variant.rename_results(same)
    variant.remove_dead_ops()


def _may_convert_elsewhere(variant: VariantGraph, op: Op, written: set[int]) -> bool:
    """An idle conversion of an activation has work on a device whose autocast has other rules.

    One that is written through must go all the same, since a copy would lose the write.
    """
    root = variant.root(op.inputs()[0])
    return is_float(variant.values[root]) and root not in variant.state and root not in written


def _only_views(variant: VariantGraph, op: Op, written: set[int]) -> bool:
    is_view = op.target in ("aten.view.default", "aten._unsafe_view.default")
    return is_view and variant.root(op.outputs[0]) not in written


def _as_reshape(op: Op) -> Op:
    arguments = {"self": op.arguments["self"], "shape": op.arguments["size"]}
    return replace(op, target="aten.reshape.default", arguments=arguments)


def _are_alike(variant: VariantGraph, op: Op) -> bool:
    shapes = {variant.values[value].shape for value in op.inputs()}
    return len(shapes) == 1 and variant.values[op.outputs[0]].has_known_shape


def _with_literals(variant: VariantGraph, op: Op, producer: dict[int, Op]) -> Op:
    """Turn `x.fill_(torch.full((), 0))` into `x.fill_(0)`."""
    filler = op.arguments.get("value")
    source = producer.get(filler.value) if isinstance(filler, Ref) else None
    if op.target != "aten.fill_.Tensor" or not source or source.name != "full":
        return op
    number, dtype = source.arguments["fill_value"], variant.values[source.outputs[0]].dtype
    is_alike = dtype == variant.values[op.operands()[0]].dtype
    if not is_alike and not _holds_exactly(dtype, number):
        return op
    arguments = op.arguments | {"value": number}
    return replace(op, target="aten.fill_.Scalar", arguments=arguments)


def _holds_exactly(dtype: str, number: Argument) -> bool:
    if not isinstance(number, int | float):
        return False
    return torch.tensor(number, device="cpu").to(dtype_named(dtype)).item() == number


def _unchanged_operand(variant: VariantGraph, op: Op, producer: dict[int, Op]) -> int | None:
    arguments, operand = op.arguments, op.arguments.get("input" if op.name == "dropout" else "self")
    source = producer.get(operand.value) if isinstance(operand, Ref) else None
    is_true = bool(
        source and source.name == "ones" and variant.values[source.outputs[0]].dtype == "bool"
    )
    if op.name == "__and__" and is_true:
        operand = arguments["other"]
    if not isinstance(operand, Ref) or len(op.outputs) != 1 or op.writes or op.returns_list:
        return None
    before, after = variant.values[operand.value], variant.values[op.outputs[0]]
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        return None
    match op.name:
        case "to":
            unchanged = not arguments["copy"] and arguments["memory_format"] is None
        case "slice":
            whole = arguments["start"] in (0, None) and arguments["end"] in (TO_THE_END, None)
            unchanged = whole and arguments["step"] == 1
        case "add" | "sub":
            unchanged = arguments["other"] == 0
        case "mul":
            unchanged = arguments["other"] == 1
        case "dropout":
            unchanged = arguments["p"] == 0
        case "__and__":
            unchanged = is_true and before.dtype == "bool"
        case "view" | "reshape" | "expand" | "squeeze":
            unchanged = after.has_known_shape
        case name:
            unchanged = name == "alias"
    return operand.value if unchanged else None


def _canonical(variant: VariantGraph, op: Op) -> Op:
    if not op.target.startswith("aten.") or len(op.outputs) != 1:
        return op
    arguments, result = op.arguments, variant.values[op.outputs[0]]
    operand, dtype = arguments.get("self"), TorchName(result.dtype)

    def rewritten(target: str, /, **changed: Argument) -> Op:
        return replace(op, target=f"aten.{target}", arguments=changed)

    if op.name in ("to", "type_as", "_to_copy"):
        layout = arguments.get("memory_format")
        return rewritten(
            "to.dtype",
            self=operand,
            dtype=dtype,
            non_blocking=False,
            copy=arguments.get("copy", op.name == "_to_copy"),
            memory_format=None if layout == TorchName("preserve_format") else layout,
        )
    if op.name == "lift_fresh_copy":
        return rewritten("clone.default", self=operand, memory_format=None)
    if op.name == "squeeze":
        return rewritten("squeeze.dims", self=operand, dim=_squeezed_axes(variant, op))
    if not result.has_known_shape:
        return op
    if op.name in ("view_as", "reshape_as", "expand_as"):
        name = op.name.removesuffix("_as")
        size = {"shape" if name == "reshape" else "size": _size(result)}
        return rewritten(f"{name}.default", self=operand, **size)
    fill = op.name.removeprefix("new_").removesuffix("_like")
    if fill in _FILLS and fill != op.name and not result.order:
        target = f"{fill}.memory_format" if fill == "empty" else f"{fill}.default"
        value = {"fill_value": arguments["fill_value"]} if fill == "full" else {}
        return rewritten(target, size=_size(result), **value, dtype=dtype, device=RunningDevice())
    return op


def _size(value: Value) -> Argument:
    return tuple(size if isinstance(size, int) else Expression(size) for size in value.shape or ())


def _squeezed_axes(variant: VariantGraph, op: Op) -> tuple[int, ...]:
    """Name the axes, so that a microbatch of one row keeps its batch axis as the batch does."""
    shape = variant.shape(op.arguments["self"])
    asked = op.arguments.get("dim", tuple(range(len(shape))))
    axes = [a for a in (asked if isinstance(asked, tuple) else (asked,)) if isinstance(a, int)]
    varying = [shape[axis] for axis in axes if shape and isinstance(shape[axis], str)]
    returned = [value for value in variant.output.values() if value != variant.loss]
    readers = {other.name for other in variant.ops if op.outputs[0] in other.inputs()}
    is_only_assigned = op.outputs[0] not in returned and readers <= {"copy_", "expand"}
    if varying and not is_only_assigned and op.outputs[0] in variant.ancestors(returned):
        variant.guards += [f"{size} != 1" for size in varying if size != UNKNOWN]
    return tuple(axis for axis in axes if shape and shape[axis] == 1)
