"""The splits that a person would make: whole blocks, one stage on each device, 1F1B."""

import bisect
import itertools
import math
from collections.abc import Iterator

from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.replicas import Replicas
from autopart.solve.partition import layouts
from autopart.solve.partition.layouts import Layout
from autopart.solve.partition.segments import Segments
from autopart.solve.partition.tuning import Estimator, tune
from autopart.solve.schedule.fitting import Candidate, ScheduleSettings, fit, rank

_EFFORT = 60_000  # actions to simulate


def baselines(
    model: CostModel, replicas: Replicas, between_blocks: list[int], recompute: str
) -> dict[str, Candidate | None]:
    """Return each baseline, or None where there are too few blocks for it."""
    segments, pp_size = Segments(model, replicas.cluster, between_blocks), replicas.pp_size
    judged: dict[Layout, Candidate] = {}

    def judge(layout: Layout) -> Candidate:
        if layout not in judged:
            specs = layout.specs(segments)
            found = [fit(model, replicas, specs, ScheduleSettings("1f1b"), recompute)]
            if any(spec.recomputed_blocks for spec in found[0].specs) and recompute == "auto":
                wholly = ScheduleSettings("1f1b", whole_stages=True)
                found.append(fit(model, replicas, specs, wholly, recompute))
            judged[layout] = min(found, key=rank)
        return judged[layout]

    def score(layout: Layout) -> tuple[int, float]:
        return rank(judge(layout))

    if len(segments) < pp_size:
        return {"equal_blocks": None, "best_blocks": None}
    equal, affordable = _equal_blocks(segments), _EFFORT // (6 * pp_size * replicas.microbatches)
    if math.comb(len(segments) - 1, pp_size - 1) <= affordable:
        every = itertools.combinations(range(1, len(segments)), pp_size - 1)
        best = min(
            (Layout((0, *cuts, len(segments)), tuple(range(pp_size))) for cuts in every), key=score
        )
    else:
        in_flight = [min(pp_size - device, replicas.microbatches) for device in range(pp_size)]
        starts = [equal, layouts.leanest(segments)]
        starts += [layouts.contiguous(segments, held, 0.1) for held in (in_flight, [0] * pp_size)]
        best = min(filter(None, starts), key=score)
        estimator = Estimator(segments, replicas.microbatches, ScheduleSettings("1f1b"), recompute)
        best = min(
            best, *(tune(estimator, best, 200 * pp_size, seed) for seed in range(2)), key=score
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
    model, pp_size = segments.model, len(segments.cluster.devices)
    each, extra = divmod(len(model.blocks), pp_size)
    if not each:
        return None
    firsts = [model.blocks[device * each + min(device, extra)] for device in range(1, pp_size)]
    cuts = [bisect.bisect_left(segments.points, model.chain.spans[block].start) for block in firsts]
    bounds = (0, *cuts, len(segments))
    return Layout(bounds, tuple(range(pp_size))) if len(set(bounds)) == len(bounds) else None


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
