"""A quick estimate of when each device finishes, for thousands of choices of stages at once."""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from autopart.solve.cost.costed_pipeline import StageSpec
from autopart.solve.cost.update import update_seconds, update_work
from autopart.solve.partition.segments import Segments
from autopart.solve.schedule.fitting import ENOUGH_SLACK, QUEUEING
from autopart.solve.schedule.orders import ScheduleSettings, named_in_flight

OVERFLOW = 1.5  # the least factor on the time of a device whose stages do not fit
_EXPOSED = 0.15  # of a transfer's time, so that among equal cuts the one that sends less wins
_TRACKED = 4  # groups of shared weights that a device is charged for once, and not for each stage


class Holdings(NamedTuple):
    """Columns of one device's stages, in order. A device with fewer has empty ones at the end."""

    device: np.ndarray  # [column]
    stage: np.ndarray  # [row, column], as are the next two
    start: np.ndarray  # points of a `Segments`
    stop: np.ndarray


class StageTables:
    """What any run of segments sends, repeats and needs, by its start and its stop."""

    def __init__(self, segments: Segments) -> None:
        self.segments, model, self._size = segments, segments.model, len(segments) + 1
        values = [(users, size) for users, size, _ in segments.values]
        self.inputs = self._with_any((users[1:], size, users[0]) for users, size in values)
        outputs = self._sums((0, u[0], u[0] + 1, u[-1], size) for u, size in values)
        self.traffic = self.inputs + outputs  # each way, since values arrive as gradients leave
        by_stop = np.tile(np.append(0, segments.working), (self._size, 1))
        self.working = np.maximum.accumulate(np.triu(by_stop, 1), axis=1)

        groups: collections.Counter[tuple[int, ...]] = collections.Counter()
        for users, size in segments.shared:
            groups[users] += size
        ranked, points = groups.most_common(), np.arange(self._size)
        self.tracked = [  # the next user from each point on, and the bytes
            (np.append(users, self._size)[np.searchsorted(users, points)], size)
            for users, size in ranked[:_TRACKED]
        ]
        resident = _running(segments.resident)
        self.resident = self._with_any((users, size, -1) for users, size in ranked[_TRACKED:])
        self.resident += resident - resident[:, None]

        needed_by = collections.defaultdict(list)
        for segment, (first, last) in enumerate(itertools.pairwise(segments.points)):
            for index in frozenset().union(*set(model.chain.local_needs[first:last])):
                needed_by[index].append(segment)
        seconds = model.seconds(segments.cluster.devices[0]).sum(axis=1)
        repeated: dict[tuple[int, ...], float] = collections.defaultdict(float)
        for index, needing in sorted(needed_by.items()):
            repeated[tuple(needing)] += seconds[index]
        self.repeated_seconds = self._with_any((u, time, -1) for u, time in repeated.items())
        starts = [model.chain.spans[block].start for block in model.recomputable]
        self.blocks_before = np.searchsorted(starts, segments.points)

    def _with_any(self, amounts: Iterable[tuple[Sequence[int], float, int]]) -> np.ndarray:
        """Add each amount to the runs that have any of its segments, and start after a point."""
        return self._sums(
            (before + 1, user, user + 1, self._size - 1, amount)
            for users, amount, after in amounts
            for before, user in itertools.pairwise([after, *users])
        )

    def _sums(self, boxes: Iterable[tuple[int, int, int, int, float]]) -> np.ndarray:
        """Add each amount from a first to a last start, and from a first to a last stop."""
        *corners, amount = np.array([*boxes], float).reshape(-1, 5).T
        top, bottom, left, right = (corner.astype(int) for corner in corners)
        table = np.zeros((self._size + 1, self._size + 1))
        for rows, sign in ((top, amount), (bottom + 1, -amount)):
            np.add.at(table, (rows, left), sign)
            np.add.at(table, (rows, right + 1), -sign)
        return np.ascontiguousarray(table.cumsum(axis=0).cumsum(axis=1)[:-1, :-1])


def _running(values: np.ndarray) -> np.ndarray:
    """Return the sums up to each point, along the last axis."""
    return np.concatenate([np.zeros((*values.shape[:-1], 1)), values.cumsum(axis=-1)], axis=-1)


class Estimator:
    """Guesses from running sums when each device finishes, and whether it fits.

    A guess must cost less than a microsecond, which rules out the simulator and the exact memory
    model. This only steers the search: every figure in a plan comes from those two.
    """

    def __init__(
        self,
        tables: StageTables,
        settings: ScheduleSettings,
        microbatches: int,
        recompute: str,
        evenness: float,
    ) -> None:
        """`evenness` weighs the wait that a stage slower than those beside it causes."""
        self._evenness = evenness
        self.segments = segments = tables.segments
        self._tables, self._settings = tables, settings
        self._microbatches, self._recompute = microbatches, recompute
        devices, model = segments.cluster.devices, segments.model
        self._split = settings.named.splits_backward if settings.named else settings.split
        self._limits = np.array([device.usable_memory for device in devices], float)
        mean, total = segments.seconds.mean(axis=0), segments.seconds.sum(axis=2)
        whole = model.stage(StageSpec(0, len(model.chain), 0), devices[0])
        self._overhead = 2 * whole.overhead
        if self._split and segments.deferrable.any():
            total = total + whole.split_overhead * segments.deferrable / segments.deferrable.sum()
        self._forward, self._total = _running(segments.seconds[:, :, 0]), _running(total)
        urgent = mean[:, 1] if self._split else mean[:, 1] + mean[:, 2]
        self._forward_delay, self._backward_delay = _running(mean[:, 0]), _running(urgent)
        self._saved = _running(segments.saved)
        self._deferred = settings.deferrals * _running(segments.deferred)
        self._cheap = _running(segments.cheap_bytes), _running(segments.cheap_seconds)
        trip = self._forward_delay + self._backward_delay
        self._periods_beyond = (trip[-1] - trip) / (float(mean.sum()) / len(devices) or 1.0)
        self._update_rate = None  # seconds for each resident byte
        if model.stale_rule and model.optimizer:
            profile = model.chain.profile
            work = update_work(profile, profile.weights, model.optimizer)
            seconds = update_seconds(profile, work, devices[0])
            self._update_rate = seconds / (model.weights.total or 1)

    @functools.cached_property
    def progress(self) -> np.ndarray:
        """The share of all work that lies before each point."""
        done: np.ndarray = self._total.mean(axis=0) + 1e-12 * np.arange(len(self.segments) + 1)
        return done / float(done[-1])

    def _in_flight(self, held: Holdings, placement: tuple[int, ...]) -> np.ndarray:
        named, count = self._settings.named, self._microbatches
        if named and (named.runs_any_placement or named.suits(placement, count)):
            return np.array([*named_in_flight(named, placement, count), 0])[held.stage]
        queueing = QUEUEING * len(self._limits) * (1 - held.stage / len(placement))
        slack = min(self._settings.slack, ENOUGH_SLACK)
        return np.clip(slack * (self._periods_beyond[held.start] + queueing + 0.5), 1, count)

    def finish(
        self, held: Holdings, bounds: np.ndarray, placement: tuple[int, ...], bandwidth: np.ndarray
    ) -> np.ndarray:
        """Estimate when each column's device is done, far later if its stages do not fit.

        `bounds` and `placement` are the layout that the columns vary. `bandwidth` is by device.
        """
        tables, (device, stage, start, stop) = self._tables, held
        size = len(self.segments) + 1
        run, own_start, own_stop = start * size + stop, device * size + start, device * size + stop
        in_flight, limit = self._in_flight(held, placement), self._limits[device]
        forward = self._forward.take(own_stop) - self._forward.take(own_start)
        loads = self._total.take(own_stop) - self._total.take(own_start)
        is_real = stage < len(placement)
        load = (loads + tables.repeated_seconds.take(run) + self._overhead * is_real).sum(axis=0)
        traffic, saved = (
            tables.traffic.take(run).sum(axis=0),
            self._saved[stop] - self._saved[start],
        )
        weights = tables.resident.take(run).sum(axis=0)
        for next_user, size_in_bytes in tables.tracked:
            weights += size_in_bytes * (next_user[start] < stop).any(axis=0)
        need = in_flight * (saved + tables.inputs.take(run))
        if self._settings.deferrals:
            need += self._deferred[stop] - self._deferred[start]
        excess = (
            weights + need.sum(axis=0) + 2 * traffic + tables.working.take(run).max(axis=0) - limit
        )
        is_tight, is_forced = excess > -0.1 * limit, self._recompute == "always"
        if is_forced or (self._recompute == "auto" and excess.max() > 0):
            seconds, excess = self._recomputed(held, in_flight, forward, saved, excess)
            load += seconds

        link_time = traffic / bandwidth[device]
        # No stage can start before a microbatch reaches it, by when only so much else is done.
        ahead = in_flight * forward
        reached = (self._forward_delay[start] - ahead.cumsum(axis=0) + ahead) * is_real
        end = self._microbatches * (np.maximum(load, link_time) + _EXPOSED * link_time)
        if self._update_rate is not None:  # a period neither fills nor drains, and it updates
            end += self._update_rate * weights
        else:
            end += reached.max(axis=0)
            # Unless weight gradients are left to fill the wait.
            end += self._backward_delay[start[0]] * (is_tight | (not self._split))
            if len(stage) > 1:
                end += self._unevenness(held, bounds, is_real)
        return np.where(excess > 0, end * (OVERFLOW + 4 * excess / limit), end)

    def _recomputed(
        self,
        held: Holdings,
        in_flight: np.ndarray,
        forward: np.ndarray,
        saved: np.ndarray,
        excess: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the seconds that recomputing until it fits takes, and the excess that remains."""
        added, rebuilt = np.zeros(len(excess)), np.zeros(len(excess))
        blocks = np.maximum(
            np.diff(self._tables.blocks_before[[held.start, held.stop]], axis=0)[0], 1
        )
        is_forced = self._recompute == "always"
        has_single_ops = bool(self._cheap[0][-1]) and not is_forced
        if has_single_ops:  # any share of those can be had, and they come first
            freed, seconds = (sums[held.stop] - sums[held.start] for sums in self._cheap)
            for gain, cost in zip(in_flight * freed, seconds, strict=True):
                share = np.clip(excess / (gain + 1), 0, 1)
                added, excess = added + share * cost, excess - share * (gain + 2)
            forward, saved = forward - seconds, np.maximum(saved - freed, 0)
        # Each block frees `each`, and the largest must be rebuilt.
        for count, size, seconds, times in zip(
            blocks, saved / blocks, forward, in_flight, strict=True
        ):
            each, growth = times * size + 1, np.maximum(size - rebuilt, 0)
            chosen = count
            if not is_forced:
                wanted = (excess + growth + 1) / each
                chosen = np.minimum(wanted if has_single_ops else np.ceil(wanted), count)
                chosen *= (excess > 0) & (chosen * each > growth)
            growth *= chosen > 0
            excess, rebuilt = excess + growth - chosen * each, rebuilt + growth
            added += seconds * chosen / count
        return added, excess

    def _unevenness(self, held: Holdings, bounds: np.ndarray, is_real: np.ndarray) -> np.ndarray:
        """While the pipeline fills, a round of stages moves at the pace of its slowest stage."""
        delay, pp_size = self._forward_delay, len(self._limits)
        round_ends = np.minimum((np.arange(len(bounds)) // pp_size + 1) * pp_size, len(bounds) - 1)
        own = (delay[held.stop[:-1]] - delay[held.start[:-1]]).cumsum(axis=0)
        reached = delay[bounds[round_ends]][held.stage[:-1]] + 1e-12
        over = own * pp_size / reached - 1
        window = np.diff(reached, axis=0, prepend=0)
        wait: np.ndarray = self._evenness * (window * np.maximum(over, 0) ** 2 * is_real[1:]).sum(
            axis=0
        )
        return wait
