"""Buffers that a call fills before it reads them, as a long rotary embedding does."""

from autopart.capture.trace.variant_graph import VariantGraph, is_float
from autopart.ir.graph import Op, Ref


def bypass_scratch_buffers(variant: VariantGraph) -> set[str]:
    """Read what is copied into such a buffer in its place, and return the buffers' names.

    Left in, the write would count as one that couples rows. Only a buffer that no checkpoint holds
    is taken, and only for values that follow from sizes and whole numbers.
    """
    found = set()
    for buffer in sorted(variant.written() & variant.state.keys()):
        uses = [op for op in variant.ops if buffer in map(variant.root, op.inputs())]
        writes = [op for op in uses if buffer in map(variant.root, op.writes)]
        is_scratch = variant.state[buffer].kind == "unsaved_buffer" and uses[0] is writes[0]
        if not is_scratch or not all(_fills(variant, op, buffer) for op in writes):
            continue
        ops, variant.ops = variant.ops, []
        same: dict[int, int] = {}
        for op in ops:
            if any(op is write for write in writes):
                same[buffer] = op.operands()[1]
            else:
                variant.ops.append(variant.redirected(op, same))
        variant.rename_results(same)
        found.add(variant.state[buffer].name)
    return found


def _fills(variant: VariantGraph, op: Op, buffer: int) -> bool:
    """Say whether an op copies over all of a buffer something that follows from positions."""
    source = op.arguments.get("src")
    if op.name != "copy_" or op.writes != (buffer,) or op.when or not isinstance(source, Ref):
        return False
    held, given = variant.values[buffer], variant.values[source.value]
    behind = variant.ancestors([source.value])
    learned = {value for value, state in variant.state.items() if state.kind == "parameter"}
    features = {value for value in variant.inputs if is_float(variant.values[value])}
    return (
        (held.shape, held.dtype) == (given.shape, given.dtype)
        and behind.isdisjoint(learned | features | variant.written())
        and not any(other.random for other in variant.ops if behind.intersection(other.outputs))
    )
