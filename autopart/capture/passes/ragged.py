"""Finding the inputs that belong to certain rows without lining up with them.

A row may have any number of images, or its tokens may lie end to end with the others'. Such an
input meets the rows in a *bridge*: an op that indexes one by the other.
"""

import ast
import dataclasses
from collections.abc import Set

from msgspec.structs import replace

from autopart.capture.passes.row_tracking import RowAxis, RowTracker, has_rows
from autopart.capture.trace.variant_graph import VariantGraph, is_float
from autopart.ir.graph import TOTAL, Argument, Expression, Op, Ref, atoms_of
from autopart.ir.interface import Join
from autopart.ir.sizes import BATCH, UNKNOWN, Size, names_in

_INDEXING = ("scatter", "index", "gather", "take", "put", "embedding_bag", "segment", "interleave")
_ALONG_AN_AXIS = {
    *("softmax", "log_softmax", "_softmax", "_log_softmax", "_safe_softmax", "sort", "topk"),
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "flip", "roll", "diff"),
}
_BROADCASTS = ("expand", "expand_as", "unsqueeze", "to")


def inputs_behind(variant: VariantGraph) -> dict[int, set[str]]:
    """Return the inputs without a batch axis that each value follows from, apart from any row."""
    behind = {v: {given.name} for v, given in variant.inputs.items() if given.batch_axis is None}
    for op in variant.ops:
        if names := {name for value in op.inputs() for name in behind.get(value, ())}:
            for value in op.outputs:
                if not any(has_rows(n) and n != UNKNOWN for n in variant.shape(Ref(value))):
                    behind[value] = names
    return behind


def find_ragged_inputs(variant: VariantGraph) -> set[int]:
    """Note the ragged inputs in `variant.splitting`, and return the results of the bridges."""
    behind, rows = inputs_behind(variant), RowTracker(variant)
    inputs = variant.inputs.values()
    of_rows = {size for given in inputs if given.batch_axis is not None for size in given.shape}
    own_length = {g.name for g in inputs if any(names_in(n) for n in set(g.shape) - of_rows)}
    ragged: set[str] = set()
    bridges: set[int] = set()
    for op in variant.ops if behind else ():
        mixes = rows.visit(op) or bool(op.opaque and op.opaque.decides)
        is_indexing = any(word in op.name for word in _INDEXING)
        for value in behind.keys() & op.inputs() if mixes or rows.reduces(op) else ():
            if is_indexing and mixes:
                found = behind[value]
            else:
                found = (
                    behind[value] & own_length if "int" in variant.values[value].dtype else set()
                )
            ragged |= found
            bridges.update(op.outputs if found else ())
    lengths = (
        [size for size in given.shape if size in variant.sizes and size not in of_rows]
        for given in inputs
        if given.name in ragged
    )
    counts = sorted({str(size) for own in lengths for size in own[:1]})
    variant.splitting = replace(
        variant.splitting, ragged=tuple(sorted(ragged)), item_counts=tuple(counts)
    )
    return bridges


def counts_items(variant: VariantGraph, size: Size) -> bool:
    """Say whether a size grows with the number of a ragged input's items."""
    return not names_in(size).isdisjoint(variant.splitting.item_counts)


def item_axes_of(variant: VariantGraph, value: int) -> list[int]:
    """Return the axes along which a value may hold a ragged input's items."""
    shape = variant.shape(Ref(value)) if variant.splitting.item_counts else ()
    return [at for at, size in enumerate(shape) if size == UNKNOWN or counts_items(variant, size)]


def works_across_items(variant: VariantGraph, op: Op) -> bool:
    """Say whether an op such as softmax runs along the items. No index then says whose they are."""
    if op.name not in _ALONG_AN_AXIS or not is_float(variant.values[op.outputs[0]]):
        return False
    operand = op.operands()[0]
    dims = (dim for name in ("dim", "dims") for dim in atoms_of(op.arguments.get(name, ())))
    axes = {dim % (len(variant.shape(Ref(operand))) or 1) for dim in dims if isinstance(dim, int)}
    return not axes.isdisjoint(item_axes_of(variant, operand))


def scattered_inputs(variant: VariantGraph) -> list[int]:
    """Return the inputs that only fill the places that a mask marks, as images do in a text."""
    found: set[int] = set()
    for op in (op for op in variant.ops if op.name.rstrip("_") == "masked_scatter"):
        *others, source = op.operands()
        found |= variant.ancestors([source]) - variant.ancestors(others)
    return [value for value in variant.inputs if value in found]


def mark_places(variant: VariantGraph, bridges: Set[int]) -> None:
    """Where the mask of a `masked_scatter` shows which items are whose, make it a total."""
    splitting, producer = variant.splitting, variant.producers()
    ops = [producer[value] for value in bridges if value in producer]
    is_one_scatter = [op.name.rstrip("_") for op in ops] == ["masked_scatter"]
    if not is_one_scatter or len(splitting.ragged) != 1 or splitting.ragged[0] in splitting.shared:
        return
    _, mask, source = ops[0].operands()
    while mask in producer and producer[mask].name in _BROADCASTS:
        mask = producer[mask].operands()[0]
    is_local = mask in variant.inputs or (mask in producer and producer[mask].scope == "local")
    items = _item_axes(variant, splitting.ragged[0])
    by_row = variant.shape(Ref(mask))[:1] == (BATCH,)
    if is_local and by_row and not ops[0].when and items.get(source) == RowAxis(0, 1):
        result = replace(variant.values[mask], name="places", view_of=None)
        places = variant.emit(TOTAL, result, 0, of=Ref(mask))
        variant.splitting = replace(splitting, places=places.value)
        for value in items.keys() & variant.output.values():
            splitting.joins[value] = Join("rows", *items[value])


def _item_axes(variant: VariantGraph, name: str) -> dict[int, RowAxis]:
    """Follow an input's first axis as if it held the rows, as far as its items stay apart."""
    ((start, given),) = ((v, each) for v, each in variant.inputs.items() if each.name == name)
    count = given.shape[0]
    if not isinstance(count, str) or count not in variant.sizes:
        return {}
    swapped = {count: BATCH, BATCH: count}

    def size(text: Size) -> Size:
        if isinstance(text, int) or names_in(text).isdisjoint(swapped):
            return text
        tree = ast.parse(text, mode="eval")
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.Name)):
            node.id = swapped.get(node.id, node.id)
        return ast.unparse(tree)

    def argument(item: Argument) -> Argument:
        if isinstance(item, tuple):
            return tuple(map(argument, item))  # type: ignore[arg-type]
        return Expression(str(size(item.text))) if isinstance(item, Expression) else item

    def renamed(op: Op) -> Op:
        return replace(op, arguments={key: argument(item) for key, item in op.arguments.items()})

    items = dataclasses.replace(
        variant,
        sizes={swapped.get(key, key): length for key, length in variant.sizes.items()},
        values=[replace(v, shape=v.shape and tuple(map(size, v.shape))) for v in variant.values],
        inputs={start: replace(given, batch_axis=0, shape=tuple(map(size, given.shape)))},
        ops=[renamed(op) for op in variant.ops],
    )
    tracker, mixed = RowTracker(items), set(variant.inputs) - {start}
    for op in items.ops:
        if tracker.visit(op) or tracker.reduces(op) or mixed.intersection(op.inputs()):
            mixed.update(op.outputs)
    return {value: axis for value, axis in tracker.axes.items() if value not in mixed}
