"""Moving all that follows from coupled rows to the end of the graph.

Under `--coupled exact` those ops are the *gathered stage*. It runs once, on what the microbatches
have made, and so gives the whole batch's loss.
"""

import math
from collections.abc import Set

from msgspec.structs import replace

from autopart.ir.graph import SELECT, TOTAL, Graph, Op
from autopart.ir.interface import Join, Variant

_MOST_WEIGHTS = 0.1  # the share of the model's matrices that the gathered stage may hold


def with_coupled_ops_last(graph: Graph, coupling: Set[int]) -> Graph:
    """Set `gathered_from`, unless layers follow the values in `coupling`. Drop the unused joins."""
    variants = [
        _with_selected_joins(graph, index) for index in range(len(graph.interface.variants))
    ]
    gathered = _gathered_ops(graph, variants, coupling)
    moved = _moved_to_the_end(graph, gathered) if _is_small(graph, gathered) else None
    late = set(gathered) if moved else set()
    taken = {value for index in late for value in graph.ops[index].inputs()}
    totals = {op.outputs[0] for op in graph.ops if op.target == TOTAL}
    placed = (op for at, op in enumerate(graph.ops) if at not in late and op.scope != "local")
    made_early = {value for op in placed for value in op.outputs}
    for index, variant in enumerate(variants):
        if variant.splitting:
            results = {*variant.output.values(), *filter(None, [variant.loss])}
            needed = ((taken & made_early) | totals | results) - {*variant.row_axes, variant.loss}
            joins = {v: join for v, join in variant.splitting.joins.items() if v in needed}
            # The last stage also returns what no stage makes, such as an input.
            own = tuple(sorted(results - made_early)) if moved else ()
            splitting = replace(variant.splitting, joins=joins, gathered=own)
            variants[index] = replace(variant, splitting=splitting)
    return replace(moved or graph, interface=replace(graph.interface, variants=tuple(variants)))


def _with_selected_joins(graph: Graph, index: int) -> Variant:
    variant = graph.interface.variants[index]
    if variant.splitting is None:
        return variant
    joins = dict(variant.splitting.joins)
    for op in (op for op in graph.ops if op.target == SELECT):
        for option in op.operands(1 << index):
            if join := Join("same") if option in graph.interface.state else joins.get(option):
                joins[op.outputs[0]] = join
    return replace(variant, splitting=replace(variant.splitting, joins=joins))


def _gathered_ops(graph: Graph, variants: list[Variant], coupling: Set[int]) -> list[int]:
    """Return the ops that depend on coupled values, and those that cannot be parted from them."""
    if not coupling:
        return []
    unsendable, values = graph.unsendable(), set(coupling)
    bound = {
        value
        for op in graph.ops
        for value in op.outputs
        if op.scope != "local" and (value in unsendable or not _joins(graph, variants, op, value))
    }
    while True:
        gathered = _following(graph, values)
        taken = {v for index in gathered for v in graph.ops[index].inputs() if v in bound} - values
        if not taken:
            return [index for index in gathered if graph.ops[index].scope != "local"]
        values |= taken


def _following(graph: Graph, values: set[int]) -> list[int]:
    """Add to `values` all that follows from them, and return the ops that make or read those."""
    found, read = [], set[int]()
    for index, op in enumerate(graph.ops):
        overwrites = read.intersection(map(graph.root, op.writes))
        if op.target != TOTAL and (overwrites or values.intersection([*op.inputs(), *op.outputs])):
            found.append(index)
            values.update(op.outputs, op.writes if graph.interface.state.keys() & op.writes else ())
            read.update(map(graph.root, op.inputs()))
    return found


def _joins(graph: Graph, variants: list[Variant], maker: Op, value: int) -> bool:
    running = (variant for index, variant in enumerate(variants) if maker.variants >> index & 1)
    has_joins = all(variant.splitting and value in variant.splitting.joins for variant in running)
    return has_joins and graph.values[value].has_known_shape


def _is_small(graph: Graph, gathered: list[int]) -> bool:
    """Say whether the gathered ops are a loss, with at most a small head, and not the model."""
    matrices = {
        value: math.prod(tensor.shape)
        for value, tensor in graph.interface.state.items()
        if tensor.kind == "parameter" and len(tensor.shape) > 1
    }
    read = {graph.root(value) for index in gathered for value in graph.ops[index].inputs()}
    held = sum(matrices[value] for value in matrices.keys() & read)
    placed = sum(op.scope != "local" for op in graph.ops)
    return 0 < len(gathered) < placed and held <= _MOST_WEIGHTS * sum(matrices.values())


def _moved_to_the_end(graph: Graph, gathered: list[int]) -> Graph | None:
    """Return the graph with these ops last, or None if one of them cannot leave its place."""
    late = set(gathered)
    after = range(gathered[0], len(graph.ops))
    if all(index in late or graph.ops[index].scope == "local" for index in after):
        return replace(graph, gathered_from=gathered[0])

    needed: set[int] = set()  # by the ops that stay
    for index, op in reversed(list(enumerate(graph.ops))):
        is_repeated = op.scope == "local" and op.target != TOTAL and op.outputs
        if is_repeated and needed.isdisjoint(op.outputs):
            late.add(index)
        elif index not in late:
            needed.update(op.inputs())
    early = [op for index, op in enumerate(graph.ops) if index not in late]
    begun = {call for op in early for call in graph.call_chain(op.call)[1:]}
    ops = []
    for op in (graph.ops[index] for index in sorted(late)):
        # A module's call is one stretch of ops, so one that has ended hands the rest to the model.
        has_ended = begun.intersection(graph.call_chain(op.call))
        if has_ended and op.opaque:
            return None
        ops.append(replace(op, call=0) if has_ended else op)
    return replace(graph, ops=(*early, *ops), gathered_from=len(early))
