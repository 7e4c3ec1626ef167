"""Moving a layout's cuts, by annealing on a quick estimate of when each device finishes."""

import bisect
import functools
import itertools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autopart.ir.named_schedules import stages_by_device
from autopart.solve.partition.layouts import Layout
from autopart.solve.partition.segments import Segments
from autopart.solve.schedule.fitting import ENOUGH_SLACK, QUEUEING
from autopart.solve.schedule.orders import ScheduleSettings

_SHARPNESS = 48  # finishing times are raised to this power and summed, which is a smooth maximum
_EXPOSED = 0.15  # of a transfer's time, so that among equal cuts the one that sends less wins
_UNEVENNESS = 0.5  # the weight of the wait that a stage slower than those beside it causes


class _StageFacts(NamedTuple):
    inputs: float
    traffic: float
    saved: float
    resident: float
    working: float
    blocks: int
    shared: list[int]
    repeated_seconds: float


def _running(values: np.ndarray) -> list[float]:
    return [0.0, *values.cumsum().tolist()]


class Estimator:
    """Guesses from running sums when each device finishes, and whether it fits.

    A move must cost microseconds, which rules out the simulator and the exact memory model. This
    only steers the search: every figure in a plan comes from those two.
    """

    def __init__(
        self, segments: Segments, settings: ScheduleSettings, microbatches: int, recompute: str
    ) -> None:
        self.segments, self._microbatches, self._recompute = segments, microbatches, recompute
        self._split, self._devices = settings.split, segments.cluster.devices
        self._holds_all = bool(settings.named and settings.named.holds_all_microbatches)
        self._queueing = 0.0 if settings.named else QUEUEING * len(self._devices)
        self._slack = min(settings.slack, ENOUGH_SLACK)
        self._forward = [_running(seconds[:, 0]) for seconds in segments.seconds]
        self._total = [_running(seconds.sum(axis=1)) for seconds in segments.seconds]
        mean = segments.seconds.mean(axis=0)
        urgent = mean[:, 1] if settings.split else mean[:, 1] + mean[:, 2]
        self._forward_delay, self._backward_delay = _running(mean[:, 0]), _running(urgent)
        self._resident, self._saved = _running(segments.resident), _running(segments.saved)
        self._working = segments.working.tolist()
        trip = np.add(self._forward_delay, self._backward_delay)
        period = float(mean.sum()) / len(self._devices) or 1.0
        self._periods_beyond = ((trip[-1] - trip) / period).tolist()
        self._crossing: list[list[tuple[tuple[int, ...], int, int]]] = [[] for _ in segments.points]
        for value in segments.values:
            for point in range(value[0][0] + 1, value[0][-1] + 1):
                self._crossing[point].append(value)
        chain = segments.model.chain
        self._block_starts = [chain.spans[block].start for block in segments.model.recomputable]
        self._node_seconds = segments.model.seconds(self._devices[0]).sum(axis=1).tolist()
        self._facts = functools.cache(self._stage_facts)

    def _stage_facts(self, start: int, stop: int) -> _StageFacts:
        def within(segments: tuple[int, ...]) -> bool:
            index = bisect.bisect_left(segments, start)
            return index < len(segments) and segments[index] < stop

        inputs = sum(size for readers, size, _ in self._crossing[start] if within(readers))
        outputs = sum(size for users, size, _ in self._crossing[stop] if users[0] >= start)
        first, last = self.segments.points[start], self.segments.points[stop]
        blocks = [bisect.bisect_left(self._block_starts, position) for position in (first, last)]
        repeated = frozenset().union(*set(self.segments.model.chain.local_needs[first:last]))
        return _StageFacts(
            inputs=inputs,
            traffic=inputs + outputs,  # in each direction, since values arrive as gradients leave
            saved=self._saved[stop] - self._saved[start],
            resident=self._resident[stop] - self._resident[start],
            working=max(self._working[start:stop]),
            blocks=max(blocks[1] - blocks[0], 1),
            shared=[i for i, (users, _) in enumerate(self.segments.shared) if within(users)],
            repeated_seconds=sum(self._node_seconds[index] for index in repeated),
        )

    def _in_flight(self, start: int, stages_beyond: float) -> float:
        if self._holds_all:
            return self._microbatches
        held = self._slack * (self._periods_beyond[start] + self._queueing * stages_beyond + 0.5)
        return 1.0 if held < 1 else held if held < self._microbatches else self._microbatches

    def finish(
        self, device: int, stages: Sequence[int], bounds: Sequence[int], bandwidth: float
    ) -> float:
        """Estimate when a device with these stages is done, far later if they do not fit."""
        forward, total, count = self._forward[device], self._total[device], len(bounds) - 1
        load = traffic = need = working = 0.0
        shared: set[int] = set()
        own = []
        for stage in stages:
            start, stop = bounds[stage], bounds[stage + 1]
            facts, held = self._facts(start, stop), self._in_flight(start, 1 - stage / count)
            own.append((start, forward[stop] - forward[start], held, facts))
            load += total[stop] - total[start] + facts.repeated_seconds
            need += facts.resident + 2 * facts.traffic + held * (facts.saved + facts.inputs)
            traffic += facts.traffic
            working = max(working, facts.working)
            shared.update(facts.shared)
        limit = self._devices[device].usable_memory
        excess = need + working + sum(self.segments.shared[i][1] for i in shared) - limit
        is_tight, rebuilt = excess > -0.1 * limit, 0.0
        always = self._recompute == "always"
        # Recompute blocks until it fits. Each frees `each`, and the largest must be rebuilt.
        for _, seconds, held, facts in own if self._recompute != "never" else ():
            if excess <= 0 and not always:
                break
            blocks = facts.blocks
            each, growth = held * facts.saved / blocks, max(facts.saved / blocks - rebuilt, 0)
            if each and not always:
                blocks = min(math.ceil((excess + growth) / each), blocks)
            if always or blocks * each > growth:
                excess += growth - blocks * each
                rebuilt += growth
                load += seconds * blocks / facts.blocks

        link_time = traffic / bandwidth
        left = self._microbatches * (max(load, link_time) + _EXPOSED * link_time)
        end = 0.0
        for start, seconds, held, _ in own:
            end = max(end, self._forward_delay[start] + left)
            left -= held * seconds
        if is_tight or not self._split:  # no weight gradients are left to fill the wait
            end += self._backward_delay[own[0][0]]
        end += self._unevenness(stages, bounds)
        return end * (1.5 + 4 * excess / limit) if excess > 0 else end

    def _unevenness(self, stages: Sequence[int], bounds: Sequence[int]) -> float:
        """While the pipeline fills, a round of stages moves at the pace of its slowest stage."""
        delay, pp_size, last = self._forward_delay, len(self._devices), len(bounds) - 1
        own = wait = 0.0
        for stage in stages[:-1]:
            round_end = min((stage // pp_size + 1) * pp_size, last)
            own += delay[bounds[stage + 1]] - delay[bounds[stage]]
            wait += abs(own * pp_size - delay[bounds[round_end]])
        return _UNEVENNESS * wait / len(stages)


class _Tuner:
    """A layout being changed, with each device's share of the energy kept up to date."""

    def __init__(
        self, estimator: Estimator, layout: Layout, observed: Sequence[float] | None
    ) -> None:
        self._estimator, self._cluster = estimator, estimator.segments.cluster
        self.bounds, self.placement = list(layout.bounds), list(layout.placement)
        forced = estimator.segments.forced
        self._fixed = {
            0,
            len(self.placement),
            *(i for i, b in enumerate(self.bounds) if b in forced),
        }
        devices = range(len(self._cluster.devices))
        self._stages = stages_by_device(self.placement)
        self._bandwidth = [math.inf for _ in devices]
        for pair in itertools.pairwise(self.placement):
            link = self._cluster.link(*pair)
            for device in pair:
                self._bandwidth[device] = min(self._bandwidth[device], link.bandwidth)
        self._offsets = [0.0 for _ in devices]
        if observed:
            self._offsets = [seen - self._finish(device) for device, seen in enumerate(observed)]
        self._scale = max(map(self._finish, devices)) or 1.0
        self.terms = [self.term(device) for device in devices]

    def _finish(self, device: int) -> float:
        stages, bandwidth = self._stages[device], self._bandwidth[device]
        return (
            self._estimator.finish(device, stages, self.bounds, bandwidth) + self._offsets[device]
        )

    def term(self, device: int) -> float:
        return min(max(self._finish(device), 0.0) / self._scale, 1e4) ** _SHARPNESS + 1e-300

    def shift(self, cuts: range, step: int) -> set[int]:
        """Move some neighbouring cuts if they can go there, and return the devices touched."""
        bounds = self.bounds
        if not self._fixed.isdisjoint(cuts) or cuts.stop >= len(bounds):
            return set()
        first, last = bounds[cuts.start] + step, bounds[cuts[-1]] + step
        if first <= bounds[cuts.start - 1] or last >= bounds[cuts.stop]:
            return set()
        for cut in cuts:
            bounds[cut] += step
        return set(self.placement[cuts.start - 1 : cuts.stop])

    def swap(self, first: int, second: int) -> set[int]:
        """Exchange two stages' devices, if they are on one host."""
        one, other = self.placement[first], self.placement[second]
        if one == other or self._cluster.devices[one].host != self._cluster.devices[other].host:
            return set()
        self.placement[first], self.placement[second] = other, one
        for device, lost, gained in ((one, first, second), (other, second, first)):
            self._stages[device].remove(lost)
            bisect.insort(self._stages[device], gained)
        return {one, other}


def tune(
    estimator: Estimator,
    layout: Layout,
    moves: int,
    seed: int = 0,
    heat: float = 1.0,
    observed: Sequence[float] | None = None,
    swaps: float = 0.0,
) -> Layout:
    """Return the best layout that this many random moves come across.

    `observed` are simulated finishing times for the given layout, which correct the estimates.
    `swaps` is the share of moves that exchange two stages of a round between their devices.
    """
    pp_size, stages = len(estimator.segments.cluster.devices), len(layout.placement)
    if pp_size < 2:
        return layout
    tuner, draw, best = _Tuner(estimator, layout, observed), random.Random(seed), layout
    current = least = math.log(sum(tuner.terms)) / _SHARPNESS
    for move in range(moves):
        first = draw.randrange(1, stages)
        if first >= pp_size and draw.random() < swaps:
            start = first - first % pp_size
            second = draw.randrange(start, min(start + pp_size, stages))
            undo = functools.partial(tuner.swap, first, second)
            touched = undo()
        else:
            # Shifting several cuts at once passes work through the stages between two devices.
            cuts = range(first, first + (1 if draw.random() < 0.6 else draw.randint(2, 4)))
            step = draw.choice((-1, 1)) * int(8 ** (draw.random() ** 2))
            touched, undo = tuner.shift(cuts, step), functools.partial(tuner.shift, cuts, -step)
        if not touched:
            continue
        trial = list(tuner.terms)
        for device in touched:
            trial[device] = tuner.term(device)
        proposed = math.log(sum(trial)) / _SHARPNESS
        temperature = heat * 0.03 / pp_size * 0.02 ** (move / moves)
        if proposed <= current - temperature * math.log(1 - draw.random()):
            current, tuner.terms = proposed, trial
            if current < least:
                least, best = current, Layout(tuple(tuner.bounds), tuple(tuner.placement))
        else:
            undo()
    return best
