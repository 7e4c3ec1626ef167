"""Making in-place ops safe to cut around.

Each write gives the whole storage a new version, and a view that is read after a write is taken
again from that version. No value is then read after it has gone stale, so any of them can be sent
to another device. Buffers are not versioned: all that touches a written one stays in one stage.
"""

import functools

import torch
from msgspec.structs import replace

from autopart.capture.trace.variant_graph import VariantGraph, with_inputs
from autopart.compat import internals
from autopart.errors import CaptureError
from autopart.ir.graph import Argument, Op, Ref, TorchName
from autopart.ops import operators

_RESIZING = ("resize_", "set_", "requires_grad_", "resize_as_")


def version_writes(variant: VariantGraph) -> None:
    ops = _without_buffer_results(variant, [_without_reshaping(variant, op) for op in variant.ops])
    ops = _with_certain_copies(variant, ops)
    written = {variant.root(value) for op in ops for value in op.writes}
    for tensor in (variant.state[root] for root in written & variant.state.keys()):
        if tensor.kind == "parameter":
            raise CaptureError(
                f"The forward pass changes the parameter {tensor.name} in place, so microbatches "
                "would not see the same weights. Change it between steps instead."
            )
        if tensor.kind == "constant":  # equal ones are stored once, so the write would reach all
            raise CaptureError(
                f"The forward pass changes the tensor {tensor.name} in place, which is not among "
                "the model's buffers. Register it with `register_buffer`."
            )
    producer = {value: op for op in ops for value in op.outputs}
    variant.ops = []
    # For each written storage, the values that stand for it and for its views just now.
    fresh: dict[int, dict[int, int]] = {}
    for root in sorted(written & variant.inputs.keys()):
        like = variant.values[root]
        copy = variant.emit("aten.clone.default", like, 0, self=Ref(root), memory_format=None)
        fresh[root] = {root: copy.value}
    roots = {value: variant.root(value) for value in range(len(variant.values))}

    bases = [value.view_of for value in variant.values]

    def current(value: int, call: int) -> int:
        """Return what stands for a value after the writes so far, taking its view anew."""
        views = fresh.get(roots[value])
        if views is None:
            return value
        if value not in views:
            op, base = producer[value], bases[value]
            assert base is not None
            if op.writes:
                return current(base, call)
            again = with_inputs(op, lambda operand: current(operand, call))
            for output in op.outputs:
                view = replace(variant.values[output], view_of=current(base, call))
                views[output] = variant.add(view)
            outputs = tuple(views[output] for output in op.outputs)
            variant.ops.append(replace(again, outputs=outputs, call=call))
        return views[value]

    for original in ops:
        targets = [value for value in original.writes if roots[value] not in variant.state]
        for root in (roots[value] for value in targets):
            # The view that is written through is taken just before, so that no cut parts the two.
            fresh[root] = {root: current(root, original.call)}
        op = with_inputs(original, functools.partial(current, call=original.call))
        for stale in original.inputs():
            variant.pass_names_on(stale, current(stale, original.call))
        if targets:
            if len(op.writes) > 1 or not op.name.endswith("_"):
                where = variant.where(op.call)
                raise CaptureError(f"{where} writes through {op.target}. Use its result instead.")
            root = roots[targets[0]]
            before = current(root, op.call)
            version = variant.add(replace(variant.values[before], view_of=None))
            fresh[root] = {root: version}
            op = replace(op, outputs=(version,), writes=(before,))
        else:
            for output in op.outputs:
                base = variant.values[output].view_of
                if base is not None and roots[output] in fresh:
                    variant.update(output, view_of=current(base, op.call))
                    fresh[roots[output]][output] = output
        variant.ops.append(op)
    variant.rename_results({value: current(value, 0) for value in variant.results()})


def _without_buffer_results(variant: VariantGraph, ops: list[Op]) -> list[Op]:
    """An op that returns the buffer that it writes gets no output. Its readers read the buffer."""
    same: dict[int, int] = {}
    kept = []
    for op in ops:
        op = variant.redirected(op, same)
        if (
            op.writes
            and op.outputs
            and not op.opaque
            and variant.root(op.outputs[0]) in variant.state
        ):
            same[op.outputs[0]] = op.writes[0]
            op = replace(op, outputs=())
        kept.append(op)
    variant.rename_results(same)
    return kept


def _without_reshaping(variant: VariantGraph, op: Op) -> Op:
    """Turn `x.squeeze_()` into a view. Export already has later ops read its result."""
    if not op.writes or not op.target.startswith("aten."):
        return op
    if op.name in _RESIZING:
        where = variant.where(op.call)
        raise CaptureError(f"{where} calls {op.name} on a tensor. Make a new tensor instead.")
    if torch.Tag.inplace_view not in operators.resolve(op.target).tags:
        return op
    # The two forms' overloads need not have the same name, as `transpose.int` shows.
    forms = getattr(torch.ops.aten, op.name.removesuffix("_"))
    overloads = (getattr(forms, name) for name in forms.overloads())
    view = next(o for o in overloads if [f.name for f in internals.formals(o)] == [*op.arguments])
    return replace(op, target=str(view), writes=())


def _with_certain_copies(variant: VariantGraph, ops: list[Op]) -> list[Op]:
    """Copy at all sizes what `reshape` or `contiguous` copies in the trace, if a write follows.

    In a microbatch of one row, or after a cut, they might give a view that shares the write.
    """
    last_write = {variant.root(value): at for at, op in enumerate(ops) for value in op.writes}
    kept = []
    for at, op in enumerate(ops):
        if last_write and _may_view_instead(variant, op):
            source, result = op.operands()[0], op.outputs[0]
            if result in last_write or last_write.get(variant.root(source), -1) > at:
                layout = op.arguments.get("memory_format") or TorchName("contiguous_format")
                order = variant.values[result].order if op.name in ("contiguous", "to") else ()
                like = replace(variant.values[source], name="", view_of=None, order=order)
                arguments: dict[str, Argument] = {"self": Ref(source), "memory_format": layout}
                kept.append(
                    Op("aten.clone.default", arguments, (copy := variant.add(like),), op.call)
                )
                variant.update(result, view_of=copy)
                last_write[copy] = last_write.get(result, -1)
                op = replace(op, arguments=op.arguments | {"self": Ref(copy)})
        kept.append(op)
    return kept


def _may_view_instead(variant: VariantGraph, op: Op) -> bool:
    if op.writes or len(op.outputs) != 1 or not op.target.startswith("aten."):
        return False
    result = variant.values[op.outputs[0]]
    if result.view_of is not None or not operators.resolve(op.target).is_view:
        return False
    if op.name == "to":  # it copies anyway, unless only the memory format changes
        is_alike = variant.values[op.operands()[0]].dtype == result.dtype
        return is_alike and not op.arguments.get("copy") and bool(op.arguments.get("memory_format"))
    return "self" in op.arguments
