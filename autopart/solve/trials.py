"""Tuning and simulating layouts for a search, within its effort and its time limit."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.replicas import Replicas
from autopart.solve.deadline import Deadline
from autopart.solve.partition.estimator import Estimator, StageTables
from autopart.solve.partition.layouts import Layout
from autopart.solve.partition.segments import Segments
from autopart.solve.partition.tuning import estimated_time, tune
from autopart.solve.schedule.fitting import Candidate, fit, score, with_best_margin
from autopart.solve.schedule.orders import GREEDY, ScheduleSettings
from autopart.solve.simulate.simulator import simulate

EVENNESS = 2.0  # see `Estimator`
# Effort is counted in actions scheduled. These are what other work takes as long as.
_PER_FIT, _PER_WINDOW, _PER_STAGE = 1000, 500, 40
_WITH_RECOMPUTATION, _WITH_JITTER = 2.1, 2.5  # factors
_SMALL_PERIOD, _RUNS_OF_A_PERIOD = 512, 8  # the first is devices times microbatches
_PER_DEVICE, _PER_FORWARD = 130_000, 400  # the most effort that is of use
_WRITING = 2.5  # finishing, writing and checking a plan take so many times as long as a trial
_BASELINES = 2  # which must be finished too
_OVERTIME = 1.7  # of the time limit, by when all that should be done
_STEADY, _FEWEST_FORWARDS = 24, 1024  # microbatches for each device, and forwards in all
_OPTIMISM = 1.03  # an estimate can be this far above the simulator's time


class Trials:
    """`effort` counts work, not time, so that a search finds one plan on any machine."""

    def __init__(
        self,
        model: CostModel,
        replicas: Replicas,
        recompute: str,
        effort: int,
        deadline: Deadline,
        may_shorten: bool,
    ) -> None:
        """`may_shorten` says that the orders to be tried hold no more for more microbatches."""
        self.model, self._whole = model, replicas
        self.replicas = replicas = _shortened(model, replicas) if may_shorten else replicas
        # Few devices leave few choices, which are soon all tried.
        enough = replicas.pp_size * (_PER_DEVICE + _PER_FORWARD * replicas.microbatches)
        self.effort = float(min(effort, enough))
        self._is_careful = effort > 0 and not replicas.is_large
        self.fastest = math.inf  # the least step time so far
        self._recompute, self.deadline = recompute, deadline
        self._seconds_per_stage = 0.0  # that the last simulation took
        self._known: dict[object, Candidate] = {}
        tables = functools.cache(StageTables)
        self._estimator = functools.cache(
            lambda level, order, evenness: Estimator(
                tables(level), order, replicas.microbatches, recompute, evenness
            )
        )

    def has_time(self, stages: int) -> bool:
        """Say whether so many stages can still be simulated, and written up should they win."""
        each, left = self._seconds_per_stage, _WRITING * stages + _BASELINES * self.replicas.pp_size
        finishing = left * each * self._whole.microbatches / self.replicas.microbatches
        return self.deadline.allows(stages * each) and self.deadline.extended(_OVERTIME).allows(
            finishing
        )

    def may_try(self, stages: int, reserved: float = 0) -> bool:
        """As `has_time`, for a candidate that is worth only the effort above what is `reserved`."""
        return self.effort > max(reserved, 0) and self.has_time(stages)

    def suited(self, settings: ScheduleSettings, layout: Layout) -> ScheduleSettings:
        """Return the settings, or a greedy order in place of one that cannot run this layout."""
        named, count = settings.named, self.replicas.microbatches
        if not named or named.runs_any_placement or named.suits(layout.placement, count):
            return settings
        return ScheduleSettings(GREEDY, named.splits_backward, slack=1.5)

    def estimate(self, segments: Segments, layout: Layout, settings: ScheduleSettings) -> float:
        return estimated_time(self._estimator(segments, settings, EVENNESS), layout)

    def stands_a_chance(
        self, segments: Segments, layout: Layout, settings: ScheduleSettings
    ) -> bool:
        return self.estimate(segments, layout, settings) <= _OPTIMISM * self.fastest

    def tuned(
        self,
        segments: Segments,
        layout: Layout,
        settings: ScheduleSettings,
        passes: int,
        seed: int = 0,
        heat: float = 1.0,
        observed: Sequence[float] | None = None,
        exchanges: bool = False,
        evenness: float = EVENNESS,
    ) -> Layout:
        """See `tune` and `Estimator`."""
        stages = len(layout.placement)
        each = _PER_WINDOW * stages / self.replicas.pp_size + _PER_STAGE * stages
        self.effort -= passes * each * (1.5 if exchanges else 1)
        estimator = self._estimator(segments, settings, evenness)
        return tune(estimator, layout, passes, seed, heat, observed, exchanges)

    def fit(self, segments: Segments, layout: Layout, settings: ScheduleSettings) -> Candidate:
        """Return the layout scheduled. Its time is rough until it is `finished`."""
        start, settings = self.deadline.elapsed, self.suited(settings, layout)._replace(rough=True)
        if (key := (tuple(layout.specs(segments)), settings)) in self._known:
            return self._known[key]
        found = self._known[key] = fit(
            self.model, self.replicas, list(key[0]), settings, self._recompute
        )
        self._seconds_per_stage = (self.deadline.elapsed - start) / len(found.specs)
        weight = _WITH_RECOMPUTATION if found.pipeline.recomputes else 1
        weight *= _WITH_JITTER if found.pipeline.jitter else 1
        if found.pipeline.period:  # it takes many runs, which only a small pipeline can afford
            size = self.replicas.pp_size * self.replicas.microbatches
            weight *= min(max(size / _SMALL_PERIOD, 1), _RUNS_OF_A_PERIOD)
        self.effort -= weight * found.attempts * (found.table.size + _PER_FIT)
        self.fastest = min(self.fastest, found.step_time)
        return found

    def finished(self, candidate: Candidate, tries_margins: bool = True) -> Candidate:
        """Return a candidate with its best margin, on the whole step, as the simulator plays it."""
        stages = len(candidate.specs)
        best = with_best_margin(
            candidate, self._recompute, lambda: tries_margins and self.has_time(stages)
        )
        settings = best.settings._replace(rough=False)
        specs = [spec.without_recomputation() for spec in best.specs]
        if best.replicas.microbatches < self._whole.microbatches:
            return fit(self.model, self._whole, specs, settings, self._recompute)
        if not best.settings.rough:
            return best
        if best.pipeline.period and self._is_careful and self.has_time(stages):
            careful = fit(self.model, self._whole, specs, settings, self._recompute)
            best = min(best, careful, key=score)
        simulation = simulate(best.pipeline, best.table)
        return dataclasses.replace(best, settings=settings, simulation=simulation)

    @property
    def is_shortened(self) -> bool:
        return self.replicas is not self._whole


def _shortened(model: CostModel, replicas: Replicas) -> Replicas:
    """Return a step that is only long enough to tell candidates apart."""
    target, pp_size = model.target, replicas.pp_size
    enough = pp_size * max(_STEADY, _FEWEST_FORWARDS // pp_size**2)
    holds_all = (
        target.keeps_buffers or target.gathers_outputs or model.chain.gathered_from is not None
    )
    if holds_all or replicas.microbatches < 2 * enough:
        return replicas
    return replicas.with_microbatches(enough + replicas.microbatches % pp_size)
