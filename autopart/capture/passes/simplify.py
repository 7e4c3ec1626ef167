"""Removing ops that do nothing, and reads of a tensor that only want its shape or dtype."""

from msgspec.structs import replace

from autopart.capture.trace.variant_graph import VariantGraph, is_float, with_inputs
from autopart.ir.graph import (
    Argument,
    Expression,
    Op,
    Ref,
    RunningDevice,
    TorchName,
    Value,
    atoms_of,
)
from autopart.ir.sizes import UNKNOWN

END = 2**63 - 1
_FILLS = ("zeros", "ones", "empty", "full")


def simplify(draft: VariantGraph) -> None:
    written = {draft.root(value) for op in draft.ops for value in op.writes}
    has_autocast = any(op.autocast for op in draft.ops)
    same: dict[int, int] = {}
    producer: dict[int, Op] = {}
    ranges: dict[tuple[int, str], int] = {}
    # Whether a tensor is contiguous can differ between devices and modes, which `view` would mind.
    draft.ops = [_as_reshape(op) if _only_views(draft, op, written) else op for op in draft.ops]
    readers = [(value, op.name) for op in draft.ops for value in op.inputs()]
    needs_layout = {*draft.results(), *(value for value, name in readers if name != "reshape")}
    ops, draft.ops = [_canonical(draft, op) for op in draft.ops], []
    for op in ops:
        op = with_inputs(op, lambda value: same.get(value, value))
        for output in op.outputs:
            if (base := draft.values[output].view_of) in same:
                draft.values[output] = replace(draft.values[output], view_of=same[base])
        if op.name == "broadcast_tensors" and _are_alike(draft, op) and not op.when:
            operands = (a.value for a in atoms_of(op.arguments["tensors"]) if isinstance(a, Ref))
            same.update(zip(op.outputs, operands, strict=True))
            continue
        op = _with_literals(op, producer)
        producer |= dict.fromkeys(op.outputs, op)
        operand = _unchanged_operand(draft, op, producer)
        if op.name == "to" and has_autocast and _may_convert_elsewhere(draft, op, written):
            operand = None
        if op.name == "arange" and op.outputs[0] not in written and not op.when:
            first = ranges.setdefault((op.call, repr(op.arguments)), op.outputs[0])
            operand = None if first == op.outputs[0] else first
        if op.name == "contiguous" and op.outputs[0] not in needs_layout:
            operand = op.inputs()[0]
        is_view = operand is not None and draft.values[op.outputs[0]].view_of is not None
        if operand is None or (not is_view and written & {draft.root(operand), *op.outputs}):
            draft.ops.append(op)
            continue
        same[op.outputs[0]] = operand
        if not draft.values[operand].name and operand not in draft.state:
            name = draft.values[op.outputs[0]].name
            draft.values[operand] = replace(draft.values[operand], name=name)
    for call in draft.calls:
        names = call.argument_names
        names |= {same[value]: name for value, name in names.items() if value in same}
    draft.rename_results(same)
    draft.remove_dead_ops()


def _may_convert_elsewhere(draft: VariantGraph, op: Op, written: set[int]) -> bool:
    """An idle conversion of an activation has work on a device whose autocast has other rules.

    One that is written through must go all the same, since a copy would lose the write.
    """
    root = draft.root(op.inputs()[0])
    return is_float(draft.values[root]) and root not in draft.state and root not in written


def _only_views(draft: VariantGraph, op: Op, written: set[int]) -> bool:
    is_view = op.target in ("aten.view.default", "aten._unsafe_view.default")
    return is_view and draft.root(op.outputs[0]) not in written


def _as_reshape(op: Op) -> Op:
    arguments = {"self": op.arguments["self"], "shape": op.arguments["size"]}
    return replace(op, target="aten.reshape.default", arguments=arguments)


def _are_alike(draft: VariantGraph, op: Op) -> bool:
    shapes = {draft.values[value].shape for value in op.inputs()}
    return len(shapes) == 1 and draft.values[op.outputs[0]].has_known_shape


def _with_literals(op: Op, producer: dict[int, Op]) -> Op:
    """Turn `x.fill_(torch.full((), 0))` into `x.fill_(0)`."""
    filler = op.arguments.get("value")
    source = producer.get(filler.value) if isinstance(filler, Ref) else None
    if op.target != "aten.fill_.Tensor" or not source or source.name != "full":
        return op
    arguments = op.arguments | {"value": source.arguments["fill_value"]}
    return replace(op, target="aten.fill_.Scalar", arguments=arguments)


def _unchanged_operand(draft: VariantGraph, op: Op, producer: dict[int, Op]) -> int | None:
    arguments, operand = op.arguments, op.arguments.get("input" if op.name == "dropout" else "self")
    source = producer.get(operand.value) if isinstance(operand, Ref) else None
    is_true = bool(
        source and source.name == "ones" and draft.values[source.outputs[0]].dtype == "bool"
    )
    if op.name == "__and__" and is_true:
        operand = arguments["other"]
    if not isinstance(operand, Ref) or len(op.outputs) != 1 or op.writes or op.returns_list:
        return None
    before, after = draft.values[operand.value], draft.values[op.outputs[0]]
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        return None
    match op.name:
        case "to":
            unchanged = not arguments["copy"] and arguments["memory_format"] is None
        case "slice":
            whole = arguments["start"] in (0, None) and arguments["end"] in (END, None)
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


def _canonical(draft: VariantGraph, op: Op) -> Op:
    if not op.target.startswith("aten.") or len(op.outputs) != 1:
        return op
    arguments, result = op.arguments, draft.values[op.outputs[0]]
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
        return rewritten("squeeze.dims", self=operand, dim=_squeezed_axes(draft, op))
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


def _squeezed_axes(draft: VariantGraph, op: Op) -> tuple[int, ...]:
    """Name the axes, so that a microbatch of one row keeps its batch axis as the batch does."""
    shape = draft.shape(op.arguments["self"])
    asked = op.arguments.get("dim", tuple(range(len(shape))))
    axes = [a for a in (asked if isinstance(asked, tuple) else (asked,)) if isinstance(a, int)]
    varying = [shape[axis] for axis in axes if shape and isinstance(shape[axis], str)]
    returned = [value for value in draft.output.values() if value != draft.loss]
    readers = {other.name for other in draft.ops if op.outputs[0] in other.inputs()}
    is_only_assigned = op.outputs[0] not in returned and readers <= {"copy_", "expand"}
    if varying and not is_only_assigned and op.outputs[0] in draft.ancestors(returned):
        draft.guards += [f"{size} != 1" for size in varying if size != UNKNOWN]
    return tuple(axis for axis in axes if shape and shape[axis] == 1)
