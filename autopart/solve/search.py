"""Trying cuts, placements and schedules together, for one number of replicas."""

from collections.abc import Sequence

from autopart.errors import AutopartError
from autopart.ir.named_schedules import NAMED_SCHEDULES, ONE_F_ONE_B, SEARCHED
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.replicas import Replicas
from autopart.solve.deadline import Deadline
from autopart.solve.partition import layouts
from autopart.solve.partition.cuts import CutPoints
from autopart.solve.partition.estimator import OVERFLOW
from autopart.solve.partition.layouts import Layout
from autopart.solve.partition.segments import Segments, thinned
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.choices import (
    greedy_orders,
    orders_in_a_line,
    orders_in_a_v,
    overlapping_orders,
)
from autopart.solve.schedule.fitting import ENOUGH_SLACK, Candidate, fit, score
from autopart.solve.schedule.orders import GREEDY, ScheduleSettings
from autopart.solve.targets.limits import broken_limit, check_virtual_stages
from autopart.solve.trials import Trials
from autopart.solve.virtual_stages import VirtualStageSearch

WORTH_IT = 0.99  # a less plain plan must take at most this share of the time

_PASSES = 6
_SPLITTING = 0.87  # of 1F1B's time, which other orders seldom beat on one stage for each device
_FINALISTS = 1.04  # of the least step time. A better margin seldom gains more.


class Search:
    """Proposes layouts, tunes them on estimates, and has each scheduled and simulated.

    `effort` is that of `Trials`. With none, it tries one layout of each kind.
    """

    def __init__(
        self,
        model: CostModel,
        replicas: Replicas,
        cuts: CutPoints,
        options: PlanOptions,
        effort: int,
        deadline: Deadline,
    ) -> None:
        named = NAMED_SCHEDULES.get(options.schedule)
        may_shorten = not (named and named.holds_all_microbatches)
        self._trials = Trials(model, replicas, options.recompute, effort, deadline, may_shorten)
        self._model, self._options, self._cuts = model, options, cuts
        self._replicas, self._microbatches = self._trials.replicas, replicas.microbatches
        self._is_thorough = effort > 0
        target, pp_size = model.target, replicas.pp_size
        most = max(600, 6 * pp_size)
        levels = (
            thinned(model, replicas.cluster, p, cuts.forced, most) for p in cuts.allowed.values()
        )
        # One for each granularity, coarsest first.
        self._levels = [self._segments(points) for points in dict.fromkeys(map(tuple, levels))]
        self._finest = max(self._levels, key=len)
        if len(self._finest) < pp_size:
            raise AutopartError(
                f"The model can be cut into at most {len(self._finest)} stages here, too few for "
                f"{pp_size} devices. Use fewer devices, --replicas, a finer --granularity "
                "or less --keep-whole."
            )
        self._may_search = not named and SEARCHED in target.schedules
        self._wants_virtual = bool(named and named.has_virtual_stages)
        is_forced = len(cuts.forced) >= pp_size
        if is_forced or self._wants_virtual:
            check_virtual_stages(target, replicas, len(cuts.forced))
        is_allowed = self._wants_virtual if named else target.has_virtual_stages
        self._tries_virtual = is_forced or (is_allowed and pp_size > 1)
        self._starts: dict[Segments, Layout | None] = {}

    def run(self) -> list[Candidate]:
        """Return the best candidate of each kind that comes near the fastest, plainest first."""
        trials, (first, *others) = self._trials, self._orders_in_a_line()
        # One plain candidate comes before all else, so that a time limit always leaves a plan.
        finest = [self._contiguous(self._finest, first)]
        virtual = self._with_virtual_stages() if self._tries_virtual else []
        plain = finest[0].simulation.step_time if finest[0] else 0.0
        if _SPLITTING * plain <= trials.fastest or trials.effort > 0:
            finest += [self._contiguous(self._finest, settings) for settings in others]
        # Coarser cuts are a matter of taste, so they are only tried if they stand a chance.
        is_close = not any(finest) or any(0.9 * c.step_time <= trials.fastest for c in finest if c)
        levels = self._levels if is_close and not self._replicas.is_large else []
        coarser = [
            self._contiguous(level, settings)
            for level in levels
            for settings in (first, *others)
            if level is not self._finest
        ]
        found = [candidate for candidate in (*coarser, *finest, *virtual) if candidate]
        if all(candidate.shortfall for candidate in found):
            is_screened = self._replicas.is_large or trials.deadline.has_passed
            found += filter(None, [self._leanest(is_screened)])
        target = self._model.target
        limits = [(candidate, broken_limit(target, candidate)) for candidate in found]
        if limits and all(limit for _, limit in limits):
            remedy = "Change the options that ask for that."
            raise AutopartError(f"{target.title} {limits[0][1]}. {remedy}")
        return self._finalists([candidate for candidate, limit in limits if not limit])

    def _finalists(self, found: list[Candidate]) -> list[Candidate]:
        if not found:
            return []
        best = min(found, key=score)
        varies = self._is_thorough and best.pipeline.jitter and not self._replicas.is_large
        limit = best.step_time * (_FINALISTS if varies else 1 / WORTH_IT)
        near = [best] if best.shortfall else [c for c in found if c.step_time <= limit]
        distinct = list({id(candidate): candidate for candidate in near}.values())
        if self._trials.is_shortened or self._trials.deadline.was_reached:  # finishing is dear
            distinct = [plainest(distinct)]
        done = [self._trials.finished(candidate, bool(varies)) for candidate in distinct]
        if not best.shortfall and all(each.shortfall for each in done):  # only a short step fitted
            done += filter(None, [self.least_memory(screened=True)])
        return done

    def _segments(self, cuts: Sequence[int]) -> Segments:
        return Segments(self._model, self._replicas.cluster, cuts, self._cuts.forced)

    def _microbatches_that_fit(self) -> float:
        """Return for how many all devices together have room, with nothing recomputed."""
        memory = sum(device.usable_memory for device in self._replicas.cluster.devices)
        return float((memory - self._finest.resident.sum()) / (self._finest.saved.sum() or 1))

    def _schedules(self) -> list[ScheduleSettings]:
        """Return the ways to schedule that the options and the memory make worth trying."""
        if not self._model.training:
            return [ScheduleSettings(GREEDY, slack=2.0)]
        if not self._may_search:
            asked = self._options.schedule
            return [ScheduleSettings(ONE_F_ONE_B if asked == "auto" else asked)]
        shape = self._replicas.pp_size, self._microbatches
        if self._model.stale_rule:
            return overlapping_orders(self._microbatches_that_fit(), *shape)
        return greedy_orders(self._microbatches_that_fit(), *shape, self._model.splits_backward)

    def _orders_in_a_line(self) -> list[ScheduleSettings]:
        first = self._schedules()[0]
        if not (self._may_search and self._model.training):
            return [first]
        orders = orders_in_a_line(first)
        if self._model.stale_rule:
            return [orders[0], *self._schedules()[: None if self._is_thorough else 1]]
        if self._is_thorough and self._replicas.pp_size > 1 and not self._replicas.is_large:
            return orders
        # The greedy order comes first where a try is dear, since it keeps within memory by itself.
        if self._replicas.is_large:
            return [first, orders[0]]
        return [settings for settings in orders if settings in (orders[0], first)]

    def _contiguous(self, segments: Segments, settings: ScheduleSettings) -> Candidate | None:
        """Return the best candidate with one stage on each device, unless it stands no chance."""
        trials, pp_size, count = self._trials, self._replicas.pp_size, self._replicas.microbatches
        if self._wants_virtual and len(self._finest) >= 2 * pp_size > 2:
            return None
        if self._starts and not trials.has_time(pp_size):
            return None
        if segments not in self._starts:
            start = layouts.contiguous(segments, count) or layouts.contiguous(segments, 0)
            self._starts[segments] = start or layouts.leanest(segments)
        if not (start := self._starts[segments]):
            return None
        settings = self._with_affordable_slack(segments, start, settings)
        tuned = trials.tuned(segments, start, settings, _PASSES)
        if not trials.stands_a_chance(segments, tuned, settings):
            return None
        tried = [tuned, start] if tuned != start and pp_size * count <= 256 else [tuned]
        return min((trials.fit(segments, each, settings) for each in tried), key=score)

    def _with_affordable_slack(
        self, segments: Segments, layout: Layout, settings: ScheduleSettings
    ) -> ScheduleSettings:
        """Aim for fewer microbatches in flight where no recomputation would make room for all."""
        if settings.named or not self._model.training:
            return settings
        choices = [settings._replace(slack=min(settings.slack, ENOUGH_SLACK) / n) for n in (2, 4)]
        times = {
            each: self._trials.estimate(segments, layout, each) for each in (settings, *choices)
        }
        return next(each for each in times if times[each] <= OVERFLOW * min(times.values()))

    def _with_virtual_stages(self) -> list[Candidate | None]:
        schedules, pp_size, forced = self._schedules(), self._replicas.pp_size, self._cuts.forced
        may_split = schedules[0].split and len(forced) < 2 * pp_size and not self._replicas.is_large
        may_split &= not self._model.stale_rule
        in_a_v = orders_in_a_v(self._microbatches_that_fit(), pp_size) if may_split else []
        every_cut = self._cuts.allowed[self._options.granularity]
        return VirtualStageSearch(self._trials, self._levels, every_cut, forced).run(
            schedules, in_a_v
        )

    def least_memory(self, screened: bool) -> Candidate | None:
        """Give up speed for memory: the leanest cuts, and ever fewer microbatches in flight.

        With `screened` they are compared on two microbatches, and only the best is run on all.
        It gives nothing if the time limit does not leave room for that.
        """
        found = self._leanest(screened, is_optional=True)
        return found and self._trials.finished(found, tries_margins=False)

    def _leanest(self, screened: bool, is_optional: bool = False) -> Candidate | None:
        model, replicas, recompute = self._model, self._replicas, self._options.recompute
        trials, schedules = self._trials, self._schedules()[:1]
        if self._may_search:
            schedules = [ScheduleSettings(GREEDY, slack=slack) for slack in (0.8, 0.3, 0.0)]
        trial = replicas.with_microbatches(2) if screened else replicas
        found: list[Candidate] = []
        starts, start = self._lean_layouts(schedules[0]), trials.deadline.elapsed
        for settings in schedules[-1:] if screened else schedules:
            for segments, layout in starts:
                # Past the limit, only the order that holds the least is still tried, and once.
                is_last = settings == schedules[-1]
                if trials.deadline.has_passed and not (is_last and layout is starts[0][1]):
                    continue
                for each in dict.fromkeys(
                    [layout, trials.tuned(segments, layout, settings, _PASSES)]
                ):
                    suited = trials.suited(settings, each)
                    found.append(fit(model, trial, each.specs(segments), suited, recompute))
            if any(not candidate.shortfall for candidate in found):
                break
        best = min(found, key=score, default=None)
        if best is None or not screened:
            return best
        seconds = (trials.deadline.elapsed - start) / len(found) * self._microbatches / 2
        if is_optional and not trials.deadline.allows(seconds):
            return None
        specs = [spec.without_recomputation() for spec in best.specs]
        is_worth_it = replicas.is_large and self._may_search and not trials.deadline.has_passed
        for settings in schedules if is_worth_it else [best.settings]:
            if not (best := fit(model, replicas, specs, settings, recompute)).shortfall:
                break
        return best

    def _lean_layouts(self, settings: ScheduleSettings) -> list[tuple[Segments, Layout]]:
        named, finest = settings.named, self._finest
        if (
            named
            and named.has_v_placement
            and (v := layouts.with_virtual_stages(finest, 2, True, 1, 0.8))
        ):
            return [(finest, v)]
        starts = [(level, layouts.leanest(level)) for level in self._levels[::-1]]
        if self._tries_virtual and (not named or named.runs_any_placement):
            starts.append((finest, layouts.with_virtual_stages(finest, 3, True, 1, 0.8)))
        return [(level, start) for level, start in starts if start]


def plainest(candidates: list[Candidate]) -> Candidate:
    """Return the first that is within 1% of the fastest, or the nearest to fitting."""
    if not candidates:
        raise AutopartError("The cuts that are asked for leave no way to use every device.")
    best = min(candidates, key=score)
    if best.shortfall:
        return best
    return next(c for c in candidates if WORTH_IT * c.step_time <= best.step_time)
