"""The splits that a person would make: whole blocks, one stage on each device, 1F1B."""

import bisect
from collections.abc import Iterable

from autopart.solve import layouts
from autopart.solve.costs import CostModel
from autopart.solve.fitting import Candidate, Style, fit, rank
from autopart.solve.layouts import Layout
from autopart.solve.replicas import Replicas
from autopart.solve.segments import Segments
from autopart.solve.tuning import Estimator, tune

_ACTIONS_FOR_POLISHING = 150_000


def baselines(
    model: CostModel, replicas: Replicas, between_blocks: list[int], recompute: str
) -> dict[str, Candidate | None]:
    """Return each baseline, or None where there are too few blocks for it."""
    segments, depth = Segments(model, replicas.cluster, between_blocks), replicas.depth
    judged: dict[Layout, Candidate] = {}

    def judge(layout: Layout) -> Candidate:
        if layout not in judged:
            pieces = layout.pieces(segments)
            found = [fit(model, replicas, pieces, Style("1f1b"), recompute)]
            if any(piece.recomputed_blocks for piece in found[0].pieces) and recompute == "auto":
                found.append(
                    fit(model, replicas, pieces, Style("1f1b", whole_stages=True), recompute)
                )
            judged[layout] = min(found, key=rank)
        return judged[layout]

    def best_of(options: Iterable[Layout | None]) -> Layout | None:
        return min(filter(None, options), key=lambda layout: rank(judge(layout)), default=None)

    equal = _equal_blocks(segments)
    in_flight = [min(depth - device, replicas.microbatches) for device in range(depth)]
    starts = [equal, layouts.leanest(segments)]
    starts += [layouts.contiguous(segments, held, 0.1) for held in (in_flight, [0] * depth)]
    best = best_of(starts)
    if best is None:
        return {"equal_blocks": None, "best_blocks": None}
    estimator = Estimator(segments, replicas.microbatches, Style("1f1b"), recompute)
    best = best_of([best, *(tune(estimator, best, 200 * depth, seed) for seed in range(2))]) or best

    # The estimates miss how the stages hold each other up, so the simulator gets the last moves.
    allowed = len(judged) + _ACTIONS_FOR_POLISHING // (6 * depth * replicas.microbatches)
    improved = True
    while improved:
        improved = False
        for neighbour in _neighbours(best):
            if len(judged) < allowed and rank(judge(neighbour)) < rank(judge(best)):
                best, improved = neighbour, True
                break
    return {"equal_blocks": judge(equal) if equal else None, "best_blocks": judge(best)}


def _equal_blocks(segments: Segments) -> Layout | None:
    model, depth = segments.model, len(segments.cluster.devices)
    each, extra = divmod(len(model.blocks), depth)
    if not each:
        return None
    firsts = [model.blocks[device * each + min(device, extra)] for device in range(1, depth)]
    cuts = [bisect.bisect_left(segments.points, model.chain.spans[block].start) for block in firsts]
    bounds = (0, *cuts, len(segments))
    return Layout(bounds, tuple(range(depth))) if len(set(bounds)) == len(bounds) else None


def _neighbours(layout: Layout) -> Iterable[Layout]:
    """Yield the layouts in which one segment has passed from one device to another."""
    count = len(layout.placement)
    for length in range(1, count):
        for first in range(1, count - length + 1):
            for step in (-1, 1):
                bounds = [
                    b + step * (first <= i < first + length) for i, b in enumerate(layout.bounds)
                ]
                if bounds == sorted(set(bounds)):
                    yield Layout(tuple(bounds), layout.placement)
