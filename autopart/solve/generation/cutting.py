"""The cuts at which generation is fastest, for given sizes of its groups.

An encoder runs only in prefill, so it is spread over all devices, and the decoder over all again.
Such a run of stages, one on each device, is a *lap*.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from autopart.errors import AutopartError
from autopart.solve.generation.estimate import Estimate, Estimator, Sizes, Stages
from autopart.solve.generation.pairing import paired_cuts
from autopart.solve.partition.cuts import find_cut_points
from autopart.solve.partition.placement import Net, Problem
from autopart.solve.partition.placement.contiguous import best_contiguous
from autopart.solve.partition.segments import Segments, narrow
from autopart.solve.plan_options import PlanOptions

_CHEAP_TRANSFER = 0.02  # of a device's time for a pass
_MOST_ROUNDS = 8  # of moving each cut by one place

Starts = tuple[int, ...]  # each stage's first segment


class Cutter:
    def __init__(self, estimator: Estimator, options: PlanOptions) -> None:
        self._estimator, self._count = estimator, len(estimator.cluster.devices)
        prefill, cluster = estimator.prefill, estimator.cluster
        level = "block" if options.granularity == "block" else "module"
        points = find_cut_points(prefill.chain, prefill.blocks, options)
        allowed = Segments(prefill.at(1), cluster, points.allowed[level], points.forced)
        cheap = narrow(allowed, _CHEAP_TRANSFER) if points.allowed[level] else []
        paired = paired_cuts(prefill.chain, estimator.decode.chain, cheap)
        for position in set(points.forced) - paired.keys():
            module = prefill.chain.anchors[position].module
            raise AutopartError(f"Cannot cut before {module}: that parts a cache from its layer.")
        # The cuts of an encoder, and of the others one for each of decode's.
        distinct = {(own or -cut): cut for cut, own in paired.items()}
        self._cuts = sorted({*distinct.values(), *points.forced})
        self._forced = points.forced
        self._of_decode = [0, *(paired[cut] for cut in self._cuts)]
        self._laps = self._laps_of(self._of_decode.count(0) - 1)
        self._forced_starts = {self._cuts.index(cut) + 1 for cut in points.forced}

    def _laps_of(self, first_of_decoder: int) -> list[range]:
        """A short encoder has a shorter lap."""
        decoder = range(first_of_decoder, len(self._of_decode))
        if len(decoder) < self._count:
            raise AutopartError(
                f"The decoder can be cut into at most {len(decoder)} stages, and there are "
                f"{self._count} devices. Use fewer, or allow finer cuts."
            )
        if self._count == 1 or not self._estimator.cache.source:
            return [range(len(self._of_decode))]
        return [lap for lap in (range(first_of_decoder), decoder) if lap]

    def best(self, sizes: Sizes) -> Estimate:
        """Return the fastest cuts that fit, or else those that come nearest to it."""
        firsts = dict.fromkeys(self._balanced(sizes))
        if not firsts:
            raise AutopartError("--cut-before asks for more stages than there are devices.")
        # Groups drain as their sequences end, so the cuts should suit half-empty ones too.
        half = sizes._replace(group_size=math.ceil(sizes.group_size / 2))

        @functools.cache
        def merit(starts: Starts) -> tuple[int, float]:
            full = self._estimate(sizes, starts)
            return full.shortfall, full.seconds + self._estimate(half, starts).seconds

        best = min(firsts, key=merit)
        for _ in range(_MOST_ROUNDS):
            before = best
            for stage in range(1, len(best)):
                best = min([best, *self._moved(best, stage)], key=merit)
            if best == before:
                break
        return self._estimate(sizes, best)

    def _moved(self, starts: Starts, stage: int) -> Iterator[Starts]:
        at, stop = starts[stage], [*starts, len(self._of_decode)][stage + 1]
        if at not in self._forced_starts and all(at != lap.start for lap in self._laps):
            for other in (at - 1, at + 1):
                if starts[stage - 1] < other < stop:
                    yield *starts[:stage], other, *starts[stage + 1 :]

    def _estimate(self, sizes: Sizes, starts: Starts) -> Estimate:
        estimator = self._estimator
        devices = [d for lap in self._laps for d in range(min(self._count, len(lap)))]
        prefill = estimator.prefill.specs([[0, *self._cuts][at] for at in starts], devices)
        decode = estimator.decode.specs([self._of_decode[at] for at in starts], devices)
        return estimator.estimate(sizes, Stages(prefill, decode))

    def _balanced(self, sizes: Sizes) -> Iterator[Starts]:
        """Yield the exact optimum for each of a few loads, whose best is then improved."""
        estimator, cluster = self._estimator, self._estimator.cluster
        prefill, decode = (
            estimator.prefill.at(sizes.prefill_rows),
            estimator.decode.at(sizes.group_size),
        )
        segments = Segments(prefill, cluster, self._cuts, self._forced)
        passes = math.ceil(sizes.group_size / sizes.prefill_rows)
        of_prompts = passes * segments.seconds.sum(axis=2)
        by_op = np.stack([decode.seconds(d)[decode.chain.indices, 0] for d in cluster.devices])
        spans = itertools.pairwise([*self._of_decode, len(decode.chain)])
        of_tokens = np.stack([by_op[:, start:stop].sum(axis=1) for start, stop in spans], axis=1)
        of_tokens *= estimator.new_tokens - 1

        resident = segments.resident.copy()
        for value, size in estimator.cache_bytes.items():
            segment = np.searchsorted(self._cuts, prefill.chain.weight_users[value][0], "right")
            resident[segment] += size * (sizes.sequences + sizes.prefill_rows)
        held = np.tile(resident, (self._count, 1))
        nets = [Net(units, bytes=size) for units, size in segments.shared]
        usable = np.array([device.usable_memory for device in cluster.devices], float)
        room = list(usable - segments.working.max())
        loads = [(of_prompts + of_tokens, room), (of_tokens + 1e-3 * of_prompts, room)]
        loads += [(of_prompts, room), (held / usable[:, None], [math.inf] * self._count)]
        for seconds, memory in loads:
            problem = Problem(seconds, held, nets, memory, segments.forced)
            if starts := self._in_laps(problem):
                yield starts

    def _in_laps(self, whole: Problem) -> Starts | None:
        starts: list[int] = []
        room = list(whole.memory)
        for lap in self._laps:
            problem = _part(whole, lap, room[: len(lap)])
            if (placement := best_contiguous(problem)) is None:
                return None
            starts += [lap.start + placement.index(device) for device in range(problem.devices)]
            for device, used in enumerate(problem.loads(placement)[1]):
                room[device] -= used
        return tuple(starts)


def _part(problem: Problem, units: range, memory: Sequence[float]) -> Problem:
    """Return the problem of some units alone, on the first devices."""

    def inside(numbers: Sequence[int]) -> tuple[int, ...]:
        return tuple(unit - units.start for unit in numbers if unit in units)

    return dataclasses.replace(
        problem,
        seconds=problem.seconds[: len(memory), units.start : units.stop],
        bytes=problem.bytes[: len(memory), units.start : units.stop],
        nets=[net._replace(units=inside(net.units)) for net in problem.nets if inside(net.units)],
        memory=memory,
        forced=[unit for unit in inside(problem.forced) if unit],
    )
