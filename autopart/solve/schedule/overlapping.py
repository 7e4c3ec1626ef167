"""Scheduling the period of an asynchronous pipeline: see `ir/periods.py`.

A few runs let the later step go as far as it can, each from where the last left off. Where it
stands once the earlier step is closed is its *lead*. The period takes each stage from that lead to
the same place one step later.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from autopart.ir.periods import PREDICTION
from autopart.ir.schedule import BACKWARD, FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Action
from autopart.solve.cost.action_table import CODES, ActionTable
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.schedule.list_scheduler import ListScheduler
from autopart.solve.schedule.orders import FixedOrder, work_in
from autopart.solve.schedule.tasks import Lead, Policy, Progress
from autopart.solve.simulate.simulator import simulate

PolicyFor = Callable[[Lead, bool, bool], Policy]  # see `OverlappingGreedy`

# For each run, the share of a step by which its lead is taken after the norm has been posted.
_REACHES = (0.1, 0.1, 0.0, 0.1, 0.2, 0.05, 0.0, 0.15, 0.05, 0.25, 0.1, 0.0)
_ROUGH_TRIES, _NEAR = 4, 1.003
_DIRECTIONS = ((FORWARD,), (BACKWARD, INPUT_GRADIENT))  # as in `Progress`


def period_for(
    pipeline: CostedPipeline, policy_for: PolicyFor, margin: float, is_rough: bool
) -> ActionTable:
    """Return the best period of several leads, or with `is_rough` of a few."""
    count, tried = pipeline.microbatches, list[tuple[int, float, ActionTable]]()
    played = dataclasses.replace(pipeline, jitter=0.0) if is_rough else pipeline

    @functools.cache
    def attempt(lead: Lead, hurries: bool) -> bool:
        """Say whether no other could be much better."""
        bounds = lead.progress, lead.progress.after(count)
        scheduler = _PeriodScheduler(pipeline, policy_for(lead, True, hurries), margin, bounds)
        if not scheduler.is_complete:  # memory leaves no way from this lead to the next
            return False
        found = simulate(played, table := scheduler.table())
        # Closing early leaves room for a device that is later than the simulator expects.
        tried.append((found.shortfall, found.step_time / (_NEAR if hurries else 1), table))
        return not found.shortfall and found.step_time <= _NEAR * max(found.busy)

    none = lead = Lead(Progress.even(pipeline, 0, 0))
    backwards = count if pipeline.stale_rule == PREDICTION else 2 * count
    furthest = Progress.even(pipeline, 2 * count, backwards)
    for reach in _REACHES[: _ROUGH_TRIES if is_rough else None]:
        policy, bounds = policy_for(lead, False, False), (lead.progress, furthest)
        lead = _PeriodScheduler(pipeline, policy, margin, bounds).lead(reach)
        if (not is_rough and attempt(lead, True)) or attempt(lead, False):
            break
    if not tried:
        attempt(none, False)
    return min(tried, key=lambda each: each[:2])[2]


def with_transfers(pipeline: CostedPipeline, actions: list[list[Action]]) -> list[list[Action]]:
    """Return the same forwards and backwards, with the transfers that this pipeline needs."""
    work = work_in(actions)
    if not pipeline.period:
        return ListScheduler(pipeline, FixedOrder(pipeline, work)).actions()
    lead = _lead_in(pipeline, ActionTable.of(pipeline, work)[:3])
    bounds = lead, lead.after(pipeline.microbatches)
    return _PeriodScheduler(pipeline, FixedOrder(pipeline, work), 0.0, bounds).actions()


def _lead_in(pipeline: CostedPipeline, columns: Sequence[np.ndarray]) -> Progress:
    """Count the later step's work, given the kinds, the stages and the microbatches of some."""
    kind, stage, microbatch = columns
    is_later = microbatch >= pipeline.microbatches
    chosen = (is_later & np.isin(kind, [CODES[k] for k in kinds]) for kinds in _DIRECTIONS)
    counts = (np.bincount(stage[each], minlength=len(pipeline.stages)) for each in chosen)
    return Progress(*(tuple(each.tolist()) for each in counts))


class _PeriodScheduler(ListScheduler):
    def _added_seconds(self) -> dict[int, float]:
        pipeline, count = self._pipeline, self._pipeline.microbatches
        assert pipeline.period is not None
        return {
            self._tasks.first(stage, FORWARD) + microbatch: seconds
            for stage, seconds in enumerate(pipeline.period.prediction)
            for microbatch in (range(count, 2 * count) if seconds else ())
        }

    @property
    def is_complete(self) -> bool:
        kind = self._tasks.parts(_flat(self._work, int))[1]
        passes = np.isin(kind, [CODES[each] for kinds in _DIRECTIONS for each in kinds]).sum()
        return bool(passes == 2 * len(self._pipeline.stages) * self._pipeline.microbatches)

    def lead(self, reach: float) -> Lead:
        """Return how much of the later step has started by the time that the earlier is closed."""
        pipeline = self._pipeline
        tasks, starts, ends = _flat(self._work, int), _flat(self._starts), _flat(self._ends)
        stage, kind, microbatch = self._tasks.parts(tasks)
        closed = self._norm_time(ends[microbatch < pipeline.microbatches].max(initial=0.0))
        loads = sum(cost.forward + cost.backward for cost in pipeline.stages)
        is_begun = starts < closed + reach * pipeline.microbatches * loads / pipeline.pp_size
        is_split = (
            is_begun & (kind == CODES[INPUT_GRADIENT]) & (microbatch >= pipeline.microbatches)
        )
        owed = self._tasks.number(stage, CODES[WEIGHT_GRADIENT], microbatch)[is_split]
        deferred = owed[~np.isin(owed, tasks[is_begun])] - pipeline.microbatches
        progress = _lead_in(pipeline, [each[is_begun] for each in (kind, stage, microbatch)])
        return Lead(progress, tuple(deferred.tolist()))

    def _norm_time(self, summed_from: float) -> float:
        """Return when the last device can post its share, without waiting for any sum."""
        times = self._pipeline.period
        assert times is not None
        if not times.sharing:
            return summed_from
        due = latest = summed_from + times.sum_latency + max(each[0] for each in times.closing)
        for device in times.sharing:
            if begun := bisect.bisect_left(self._starts[device], due):
                latest = max(latest, self._ends[device][begun - 1])
        return latest

    def table(self) -> ActionTable:
        """All devices post each reduction at one moment of this run, as they do each message."""
        table, times = self._timed_table()
        is_work, spans = table.is_work, list(table.by_device())
        is_earlier = is_work & (table.microbatch < self._pipeline.microbatches)
        # A receive that is posted early may be for a message from after a device's last such work.
        summed = max(times[own][: _after_last(is_earlier[own])].max(initial=0.0) for own in spans)

        def row_at(moment: float, own: slice) -> int:
            passed = _after_last((times[own] >= 0) & (times[own] <= moment))
            ahead = np.flatnonzero(~is_work[own] & (times[own] > moment))
            return int(own.start + ahead.min(initial=passed))

        moments = summed, self._norm_time(summed)
        closing = [[*(row_at(each, own) for each in moments), own.stop] for own in spans]
        return table._replace(closing=closing)


def _flat(by_device: Iterable[Iterable[float]], kind: type = float) -> np.ndarray:
    return np.fromiter(itertools.chain(*by_device), kind)


def _after_last(flags: np.ndarray) -> int:
    return int(np.flatnonzero(flags).max(initial=-1)) + 1
