"""Rules for ops that can change how the rows lie along their axis."""

from autopart.capture.passes.rows.along_axes import named_axes
from autopart.capture.passes.rows.layouts import Layout, RowOp
from autopart.capture.passes.rows.size_algebra import product, total, uses_row_count
from autopart.ir.graph import atoms_of
from autopart.ir.sizes import BATCH, UNKNOWN, Size, evaluate


def filled(call: RowOp) -> list[Layout] | None:
    """The op makes a tensor from sizes, with no regard to the place."""
    inner = call.algebra.quotient(call.results[0].size, BATCH)
    return None if inner is None else call.each(Layout(1, inner))


def expanded(call: RowOp) -> list[Layout] | None:
    return call.each(call.shared_layout()) if call.operands else filled(call)


def reshaped(call: RowOp) -> list[Layout] | None:
    source, (result,) = call.named("self"), call.results
    if source is None:
        return None
    axis, (repeats, inner, selection) = source.rows.axis, source.rows.layout
    quotient = call.algebra.quotient
    new_inner = quotient(
        product(inner, *source.shape[axis + 1 :]), product(*result.shape[result.axis + 1 :])
    )
    factor = 1 if repeats == UNKNOWN else repeats
    outer = quotient(product(factor, *source.shape[:axis]), product(*result.shape[: result.axis]))
    if outer is None or new_inner is None or (repeats == UNKNOWN and outer != 1):
        return None
    return [Layout(UNKNOWN if repeats == UNKNOWN else outer, new_inner, selection)]


def concatenated(call: RowOp) -> list[Layout] | None:
    (result,) = call.results
    parts = [
        call.operand(tensor)
        for tensor in atoms_of(call.op.arguments["tensors"])
        if call.variant.shape(tensor) != (0,)  # which `cat` passes over
    ]
    layouts = [part.rows.layout for part in parts if part and part.rows.axis == result.axis]
    if len(layouts) < len(parts):
        return None
    if result.axis not in call.axes("dim", len(result.shape)):
        return call.each(call.shared_layout())
    first = layouts[0]._replace(repeats=1)
    if not all(call.are_alike(first, layout._replace(repeats=1)) for layout in layouts):
        return None
    repeats = total(*(layout.repeats for layout in layouts))
    return None if repeats == UNKNOWN else [first._replace(repeats=repeats)]


def tiled(call: RowOp) -> list[Layout] | None:
    (result,), source = call.results, call.named("self")
    from_end = result.axis - len(result.shape)
    if source is None:
        return filled(call)  # each row gets whole copies
    counts = call.sizes("repeats" if call.name == "repeat" else "dims")
    times = counts[from_end] if len(counts) >= -from_end else 1
    layout = source.rows.layout
    if times == 1:
        return [layout]
    repeats = product(layout.repeats, times)
    return None if repeats == UNKNOWN else [layout._replace(repeats=repeats)]


def split(call: RowOp) -> list[Layout] | None:
    """The results follow each other along `dim`. Along the rows, each must be of whole groups."""
    if not _cuts_rows(call):
        return _along_another_axis(call)
    layout = call.operands[0].rows.layout
    counts = [_groups_in(call, result.size) for result in call.results]
    whole = [count for count in counts if count is not None]
    if len(whole) < len(counts) or not call.algebra.equal(total(*whole), layout.repeats):
        return None
    return [layout._replace(repeats=count) for count in whole]


def sliced(call: RowOp) -> list[Layout] | None:
    """Along the rows it must take whole groups, or with a step the same places of each row."""
    if not _cuts_rows(call):
        return _along_another_axis(call)
    source, (result,) = call.operands[0], call.results
    layout, length = source.rows.layout, source.shape[source.rows.axis]
    (start,), (step,) = call.sizes("start") or [0], call.sizes("step") or [1]
    if UNKNOWN in (start, step):
        return None
    if step != 1:
        inner = call.algebra.quotient(layout.inner, step)
        is_early = isinstance(start, int) and isinstance(step, int) and 0 <= start < step
        # The tracker's check of the size shows that it goes on to the end.
        return [layout._replace(inner=inner)] if is_early and inner is not None else None
    if length != UNKNOWN and evaluate(start, call.algebra.traced) < 0:
        start = total(start, length)
    count = _groups_in(call, result.size)
    if count is None or (start != 0 and _groups_in(call, start) is None):
        return None
    return [layout._replace(repeats=count)]


def _along_another_axis(call: RowOp) -> list[Layout] | None:
    """There the number of rows is no size, and would shift what is taken."""
    is_shifted = any(map(uses_row_count, call.op.arguments.values()))
    return None if is_shifted else named_axes("dim")(call)


def _cuts_rows(call: RowOp) -> bool:
    source = call.named("self")
    is_alone = source is not None and len(call.operands) == 1
    return is_alone and call.operands[0].rows.axis in call.axes("dim", len(call.shape("self")))


def _groups_in(call: RowOp, length: Size) -> Size | None:
    """Return how many whole groups of the operand's rows fit in a length."""
    layout = call.operands[0].rows.layout
    if layout.selection is not None:
        return None
    return call.algebra.quotient(length, product(BATCH, layout.inner))
