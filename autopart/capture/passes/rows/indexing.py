"""Rules for ops that take indices, which might name other rows."""

from autopart.capture.passes.rows.along_axes import named_axes
from autopart.capture.passes.rows.layouts import Layout, Operand, RowOp
from autopart.ir.graph import Argument, Ref, atoms_of
from autopart.ir.sizes import UNKNOWN


def embedding(call: RowOp) -> list[Layout] | None:
    if call.named("weight") or call.op.arguments["scale_grad_by_freq"]:
        return None
    return call.each(call.shared_layout())


def embedding_bag(call: RowOp) -> list[Layout] | None:
    """The bags must be of one length, as those of a two-dimensional input are."""
    arguments, offsets = call.op.arguments, call.named("offsets")
    contents = [operand for operand in call.operands if operand.argument != "offsets"]
    layout = call.shared_layout(contents)
    if arguments["scale_grad_by_freq"] or arguments["include_last_offset"] or call.named("weight"):
        return None
    if not layout or not offsets or offsets.rows.step is None:
        return None
    bags = call.algebra.quotient(layout.inner, offsets.rows.step)
    if bags is None or any(operand.rows.is_numbers for operand in contents):
        return None
    return [layout._replace(inner=bags)]


def index_select(call: RowOp) -> list[Layout] | None:
    return named_axes("dim")(call) if call.named("self") else call.each(call.shared_layout())


def gathered(call: RowOp) -> list[Layout] | None:
    """For `gather` and `scatter`: along every axis but `dim`, an index's place is also used."""
    axis, rank = call.results[0].axis, len(call.results[0].shape)
    if axis in call.axes("dim", rank):
        is_lookup = call.name == "gather" and not call.named("self")
        return call.each(call.shared_layout()) if is_lookup else None
    tensors = [Ref(value) for value in call.op.operands() if call.variant.shape(Ref(value))]
    operands = map(call.operand, tensors)
    is_aligned = all(operand and operand.rows.axis == axis for operand in operands)
    return call.each(call.shared_layout()) if is_aligned else None


def masked_select(call: RowOp) -> list[Layout] | None:
    mask = call.named("mask")
    if mask is None or mask.shape != call.shape("self") or not call.shared_layout():
        return None
    return call.each(_selected_by(call, mask))


def index(call: RowOp) -> list[Layout] | None:
    if any(operand.argument == "values" for operand in call.operands):
        return None
    return call.each(_indexed(call))


def index_put(call: RowOp) -> list[Layout] | None:
    """The values must have the rows of `self[indices]`, or be the same for all of them."""
    target, values, chosen = call.named("self"), call.named("values"), _indexed(call)
    if target is None or chosen is None:
        return None
    if values is not None:
        fits = call.are_alike(values.rows.layout, chosen) and not values.rows.is_numbers
    else:
        # No fixed size can broadcast against `batch`, but one might equal a selection's count.
        masks = [i for i in atoms_of(call.op.arguments["indices"]) if _is_mask(call, i)]
        after = len(target.shape) - sum(width for _, width in _index_widths(call))
        leading = call.shape("values")[: len(call.shape("values")) - after]
        fits = chosen.selection is None or (len(masks) <= 1 and set(leading) <= {1})
    return [target.rows.layout] if fits else None


def _indexed(call: RowOp) -> Layout | None:
    """Return the layout of `self[indices]`."""
    source = call.named("self")
    given = [item for item, _ in _index_widths(call) if item is not None]
    with_rows = [operand for operand in map(call.operand, given) if operand]
    own, start = None, 0  # the index that is applied to the rows' axis
    for item, width in _index_widths(call):
        if source and start <= source.rows.axis < start + width:
            own = item
            break
        start += width
    if source and source.rows.is_numbers:
        return None
    if source and own is None:
        return None if with_rows else source.rows.layout
    picker = call.operand(own)
    if any(each.rows.is_numbers and each.value != (picker and picker.value) for each in with_rows):
        return None
    if any(_is_mask(call, item) for item in given):
        if not source or not picker or not _is_mask(call, own) or len(given) > 1:
            return None
        is_aligned = start + picker.rows.axis == source.rows.axis
        is_aligned = is_aligned and call.shared_layout([source, picker]) is not None
        return _selected_by(call, picker) if is_aligned else None
    if source is None:
        return call.shared_layout(with_rows)
    is_own_row = picker is not None and picker.rows.step == 1
    return call.shared_layout([source, *with_rows]) if is_own_row else None


def _index_widths(call: RowOp) -> list[tuple[Argument, int]]:
    """Return each index, with the number of axes that it is applied to."""
    return [
        (item, len(call.variant.shape(item)) if _is_mask(call, item) else 1)
        for item in atoms_of(call.op.arguments["indices"])
    ]


def _is_mask(call: RowOp, item: Argument) -> bool:
    return isinstance(item, Ref) and call.variant.values[item.value].dtype in ("bool", "uint8")


def _selected_by(call: RowOp, mask: Operand) -> Layout:
    is_in_order = mask.rows.layout.repeats == 1 and set(mask.shape[: mask.rows.axis]) <= {1}
    return Layout(1 if is_in_order else UNKNOWN, 1, call.identify(mask.value))
