"""Moving a layout's cuts, by annealing on a quick estimate of when each device finishes."""

import bisect
import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Sequence

import numpy as np

from autopart.solve.layouts import Layout
from autopart.solve.segments import Segments

_SHARPNESS = 48  # finishing times are raised to this power and summed, which is a smooth maximum
_EXPOSED = 0.1  # of a transfer's time, so that among equal cuts the one that sends less wins


@dataclasses.dataclass(frozen=True)
class Conditions:
    microbatches: int
    slack: float  # as in `fitting.Style`
    split: bool
    recompute: str


def _running(values: np.ndarray) -> list[float]:
    return [0.0, *values.cumsum().tolist()]


class Estimator:
    def __init__(self, segments: Segments, conditions: Conditions) -> None:
        self.segments, self._conditions = segments, conditions
        self._devices = segments.cluster.devices
        self._forward = [_running(seconds[:, 0]) for seconds in segments.seconds]
        self._total = [_running(seconds.sum(axis=1)) for seconds in segments.seconds]
        mean = segments.seconds.mean(axis=0)
        urgent = mean[:, 1] + mean[:, 2] * (not conditions.split)
        self._forward_delay, self._backward_delay = _running(mean[:, 0]), _running(urgent)
        self._resident, self._saved = _running(segments.resident), _running(segments.saved)
        self._working = segments.working.tolist()
        # How many microbatches a stage that starts at each point holds.
        period = float(mean.sum()) / len(self._devices) or 1.0
        trip = np.add(self._forward_delay, self._backward_delay)
        held = np.ceil(conditions.slack * ((trip[-1] - trip) / period + 0.5))
        self._in_flight = np.clip(held, 1, conditions.microbatches).tolist()
        self._crossing: list[list[tuple[tuple[int, ...], int, int]]] = [[] for _ in segments.points]
        for value in segments.values:
            for point in range(value[0][0] + 1, value[0][-1] + 1):
                self._crossing[point].append(value)
        chain = segments.model.chain
        self._block_starts = [chain.spans[block].start for block in segments.model.recomputable]
        self._stage = functools.cache(self._stage_facts)

    def _stage_facts(
        self, start: int, stop: int
    ) -> tuple[float, float, float, float, int, list[int]]:
        def within(segments: tuple[int, ...]) -> bool:
            index = bisect.bisect_left(segments, start)
            return index < len(segments) and segments[index] < stop

        inputs = [value for value in self._crossing[start] if within(value[0])]
        outputs = [value for value in self._crossing[stop] if value[0][0] >= start]
        # Values arrive as gradients leave, and each direction has a link to itself.
        traffic = sum(size for _, size, _ in inputs + outputs)
        points = self.segments.points
        blocks = [bisect.bisect_left(self._block_starts, points[end]) for end in (start, stop)]
        return (
            sum(size for _, size, _ in inputs),
            traffic,
            self._saved[stop] - self._saved[start],
            max(self._working[start:stop]),
            max(blocks[1] - blocks[0], 1),
            [index for index, (users, _) in enumerate(self.segments.shared) if within(users)],
        )

    def finish(self, device: int, spans: Sequence[tuple[int, int]], bandwidth: float) -> float:
        """Estimate when a device with these stages is done, far later if they do not fit."""
        forward, total, conditions = self._forward[device], self._total[device], self._conditions
        load = traffic = need = working = 0.0
        shared: set[int] = set()
        facts = [self._stage(*span) for span in spans]
        for (start, stop), (inputs, sent, saved, peak, _, uses) in zip(spans, facts, strict=True):
            load += total[stop] - total[start]
            need += self._resident[stop] - self._resident[start] + 2 * sent
            need += self._in_flight[start] * (saved + inputs)
            traffic += sent
            working = max(working, peak)
            shared.update(uses)
        limit = self._devices[device].usable_memory
        excess = need + working + sum(self.segments.shared[i][1] for i in shared) - limit
        is_tight, rebuilt = excess > -0.2 * limit, 0.0
        for (start, stop), (_, _, saved, _, blocks, _) in zip(spans, facts, strict=True):
            always = conditions.recompute == "always"
            if not always and (excess <= 0 or conditions.recompute == "never"):
                break
            each, growth = self._in_flight[start] * saved / blocks, max(saved / blocks - rebuilt, 0)
            count = (
                blocks if always or not each else min(math.ceil((excess + growth) / each), blocks)
            )
            if always or count * each > growth:
                excess += growth - count * each
                rebuilt += growth
                load += (forward[stop] - forward[start]) * count / blocks

        link_time = traffic / bandwidth
        left = conditions.microbatches * (max(load, link_time) + _EXPOSED * link_time)
        end = 0.0
        for start, stop in spans:
            end = max(end, self._forward_delay[start] + left)
            left -= self._in_flight[start] * (forward[stop] - forward[start])
        if is_tight or not conditions.split:  # no weight halves are left to fill the wait
            end += self._backward_delay[spans[0][0]]
        return end * (1.5 + 4 * excess / limit) if excess > 0 else end


def tune(estimator: Estimator, layout: Layout, moves: int, seed: int = 0) -> Layout:
    segments, placement, bounds = estimator.segments, layout.placement, list(layout.bounds)
    cluster, depth = segments.cluster, len(segments.cluster.devices)
    movable = [i for i in range(1, len(placement)) if bounds[i] not in segments.forced]
    if not movable or depth < 2:
        return layout
    homes = [[s for s, home in enumerate(placement) if home == device] for device in range(depth)]
    bandwidth = [math.inf] * depth
    for pair in itertools.pairwise(placement):
        for device in pair:
            bandwidth[device] = min(bandwidth[device], cluster.link(*pair).bandwidth)

    def finish(device: int) -> float:
        spans = [(bounds[stage], bounds[stage + 1]) for stage in homes[device]]
        return estimator.finish(device, spans, bandwidth[device])

    finishes = [finish(device) for device in range(depth)]
    scale = max(finishes) or 1.0

    def energy(times: Sequence[float]) -> float:
        terms = (min(time / scale, 1e4) ** _SHARPNESS for time in times)
        return math.log(sum(terms) + 1e-300) / _SHARPNESS

    draw, is_movable = random.Random(seed), set(movable)
    current = least = energy(finishes)
    best = tuple(bounds)
    for move in range(moves):
        # Shifting several cuts at once passes work through the stages between two devices.
        first = draw.choice(movable)
        shifted = range(first, first + (1 if draw.random() < 0.6 else draw.randint(2, 4)))
        step = draw.choice((-1, 1)) * int(8 ** (draw.random() ** 2))
        if not is_movable.issuperset(shifted):
            continue
        if (
            bounds[first] + step <= bounds[first - 1]
            or bounds[shifted[-1]] + step >= bounds[shifted.stop]
        ):
            continue
        for index in shifted:
            bounds[index] += step
        trial = list(finishes)
        for device in set(placement[first - 1 : shifted.stop]):
            trial[device] = finish(device)
        proposed = energy(trial)
        temperature = 0.03 / depth * 0.02 ** (move / moves)
        if proposed <= current - temperature * math.log(1 - draw.random()):
            current, finishes = proposed, trial
            if current < least:
                least, best = current, tuple(bounds)
        else:
            for index in shifted:
                bounds[index] -= step
    return Layout(best, placement)
