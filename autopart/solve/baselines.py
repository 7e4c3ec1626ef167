"""The splits that a person would make: whole blocks, one stage on each device, 1F1B."""

import bisect
import itertools
import math
from collections.abc import Iterator

from autopart.solve import layouts
from autopart.solve.costs import CostModel
from autopart.solve.fitting import Candidate, Style, fit, rank
from autopart.solve.layouts import Layout
from autopart.solve.replicas import Replicas
from autopart.solve.segments import Segments
from autopart.solve.tuning import Estimator, tune

_EFFORT = 60_000  # actions to simulate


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
                wholly = Style("1f1b", whole_stages=True)
                found.append(fit(model, replicas, pieces, wholly, recompute))
            judged[layout] = min(found, key=rank)
        return judged[layout]

    def score(layout: Layout) -> tuple[int, float]:
        return rank(judge(layout))

    if len(segments) < depth:
        return {"equal_blocks": None, "best_blocks": None}
    equal, affordable = _equal_blocks(segments), _EFFORT // (6 * depth * replicas.microbatches)
    if math.comb(len(segments) - 1, depth - 1) <= affordable:
        every = itertools.combinations(range(1, len(segments)), depth - 1)
        best = min(
            (Layout((0, *cuts, len(segments)), tuple(range(depth))) for cuts in every), key=score
        )
    else:
        in_flight = [min(depth - device, replicas.microbatches) for device in range(depth)]
        starts = [equal, layouts.leanest(segments)]
        starts += [layouts.contiguous(segments, held, 0.1) for held in (in_flight, [0] * depth)]
        best = min(filter(None, starts), key=score)
        estimator = Estimator(segments, replicas.microbatches, Style("1f1b"), recompute)
        best = min(
            best, *(tune(estimator, best, 200 * depth, seed) for seed in range(2)), key=score
        )
        # The estimates miss how stages hold each other up, so the simulator gets the last moves.
        allowed, before = len(judged) + affordable, None
        while best != before:
            before = best
            affordable_moves = itertools.takewhile(
                lambda _: len(judged) < allowed, _neighbours(best, judge(best))
            )
            best = next((moved for moved in affordable_moves if score(moved) < score(before)), best)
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


def _neighbours(layout: Layout, result: Candidate) -> Iterator[Layout]:
    """Yield layouts in which a device passes one segment on, first from busy ones to idle ones."""
    busy = result.simulation.busy
    pairs = itertools.permutations(range(len(busy)), 2)
    for giver, taker in sorted(pairs, key=lambda pair: (-busy[pair[0]], busy[pair[1]])):
        step, between = (
            (-1 if giver < taker else 1),
            range(min(giver, taker) + 1, max(giver, taker) + 1),
        )
        bounds = [bound + step * (index in between) for index, bound in enumerate(layout.bounds)]
        if bounds == sorted(set(bounds)):
            yield Layout(tuple(bounds), layout.placement)
