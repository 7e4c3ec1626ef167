"""Trying cuts, placements and schedules together, for one number of replicas."""

import dataclasses
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from autopart.errors import AutopartError
from autopart.solve.cost.cost_model import CostModel, StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.partition import layouts
from autopart.solve.partition.cuts import CutPoints
from autopart.solve.partition.layouts import Layout
from autopart.solve.partition.segments import Segments, narrow, thinned
from autopart.solve.partition.tuning import Estimator, tune
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import (
    Candidate,
    ScheduleSettings,
    fit,
    rank,
    with_safety_margin,
)
from autopart.solve.targets.limits import broken_limit

WORTH_IT = 0.99  # a less plain plan must take at most this share of the time

_UNLIMITED_SLACK = 1e6
_LAPS = (4, 3, 2)
_TRANSFER_SHARES = (0.012, 0.035)
_MOST_REFINEMENTS = 24
_NUDGES = (
    ("slack", 1.05),
    ("run_ahead", 1.7),
    ("slack", 0.95),
    ("run_ahead", 0.7),
    ("slack", 1.12),
)


class VirtualStageSettings(NamedTuple):
    """How to make a plan with several stages on each device. See `layouts.in_laps`."""

    segments: Segments
    style: ScheduleSettings
    laps: int
    zigzag: bool
    first_lap: float
    by_memory: float


class Search:
    """Its effort is counted in work done and not in time, so it gives one plan on any machine."""

    def __init__(
        self,
        model: CostModel,
        replicas: Replicas,
        cuts: CutPoints,
        options: PlanOptions,
        effort: int,
        deadline: float,
    ) -> None:
        self._model, self._replicas, self._options = model, replicas, options
        self._effort, self._deadline, self._forced = effort, deadline, cuts.forced
        self._estimators: dict[tuple[Segments, ScheduleSettings], Estimator] = {}
        most = max(600, 6 * replicas.pp_size)
        thinner = (
            thinned(model, replicas.cluster, points, cuts.forced, most)
            for points in cuts.allowed.values()
        )
        self._levels = [
            self._segments(points) for points in dict.fromkeys(map(tuple, thinner))
        ]  # coarsest first
        self._finest = max(self._levels, key=len)
        if len(self._finest) < replicas.pp_size:
            raise AutopartError(
                f"The model can be cut into at most {len(self._finest)} stages here, too few for "
                f"{replicas.pp_size} devices. Use fewer devices, --replicas, a finer --granularity "
                "or less --keep-whole."
            )
        target, pp_size = model.target, replicas.pp_size
        self._may_search = options.schedule == "auto" and "searched" in target.schedules
        if len(cuts.forced) >= pp_size and not target.loops:
            raise AutopartError(
                f"--cut-before makes {len(cuts.forced) + 1} stages for {pp_size} devices, and "
                f"{target.title} gives each device one. Cut less, or use more devices."
            )
        must_loop = options.schedule == "interleaved" or len(cuts.forced) >= pp_size
        if must_loop and "searched" not in target.schedules and replicas.microbatches % pp_size:
            raise AutopartError(
                f"For several stages on a device, {target.title} needs a multiple of {pp_size} "
                "microbatches in each replica. Change --microbatches."
            )

    def run(self) -> list[Candidate]:
        """Return the best plan of each kind, plainest first."""
        finest = self._contiguous(self._finest)
        looped = self._looped() if self._may_loop() else []
        # Coarser cuts are a matter of taste, so they are only tried if they stand a chance.
        fastest = min((candidate.step_time for candidate in looped if candidate), default=math.inf)
        is_close = finest is None or (
            0.9 * finest.step_time <= fastest and not self._replicas.is_large
        )
        coarser = [level for level in self._levels if level is not self._finest and is_close]
        found = [*map(self._contiguous, coarser), finest, *looped]
        if all(candidate.shortfall for candidate in filter(None, found)):
            found.append(self.frugal(screened=self._replicas.is_large))
        recompute = self._options.recompute
        target = self._model.target
        limits = [(candidate, broken_limit(target, candidate)) for candidate in filter(None, found)]
        if limits and all(limit for _, limit in limits):
            raise AutopartError(
                f"{target.title} {limits[0][1]}. Change the options that ask for that."
            )
        kept = (candidate for candidate, limit in limits if not limit)
        return [with_safety_margin(c, recompute) if self._has_effort() else c for c in kept]

    def _segments(self, cuts: Sequence[int]) -> Segments:
        return Segments(self._model, self._replicas.cluster, cuts, self._forced)

    def _has_effort(self, more_than: float = 0) -> bool:
        return self._effort > more_than and time.monotonic() < self._deadline

    def _may_loop(self) -> bool:
        is_allowed = self._model.target.loops and self._options.schedule in ("auto", "interleaved")
        return (is_allowed and self._replicas.pp_size > 1) or len(
            self._forced
        ) >= self._replicas.pp_size

    def _fit(self, segments: Segments, layout: Layout, style: ScheduleSettings) -> Candidate:
        candidate = fit(
            self._model,
            self._replicas,
            layout.specs(segments),
            style,
            self._options.recompute,
        )
        # Choosing what to recompute takes about a quarter as long again.
        weight = 1.25 if any(stage.recomputation for stage in candidate.pipeline.stages) else 1
        self._effort -= int(weight * candidate.playouts * sum(map(len, candidate.actions)))
        return candidate

    def _tuned(
        self,
        segments: Segments,
        layout: Layout,
        style: ScheduleSettings,
        seed: int = 0,
        after: Candidate | None = None,
    ) -> Layout:
        """With `after`, which is this layout's own result, only small corrections are made."""
        if (segments, style) not in self._estimators:
            estimator = Estimator(
                segments, self._replicas.microbatches, style, self._options.recompute
            )
            self._estimators[segments, style] = estimator
        estimator = self._estimators[segments, style]
        moves = min(60 * len(segments), 200 * len(layout.placement))
        swaps = 0.3 if style.order == "greedy" and not self._forced else 0.0
        if after is None:
            self._effort -= 4 * moves
            return tune(estimator, layout, moves, seed, heat=3.0, swaps=swaps)
        self._effort -= moves
        # Where devices hold each other up they all end together, and only their loads tell them
        # apart.
        weight = (1.0, 0.3)[seed % 2]
        observed = [
            busy + weight * idle
            for busy, idle in zip(after.simulation.busy, after.simulation.idle, strict=True)
        ]
        return tune(estimator, layout, moves // 4, seed, 0.1, observed, swaps)

    def _styles(self) -> list[ScheduleSettings]:
        """Return the ways to schedule that the options and the memory make worth trying."""
        if not self._model.training:
            return [ScheduleSettings("greedy", slack=2.0)]
        if not self._may_search:
            return [ScheduleSettings("gpipe" if self._options.schedule == "gpipe" else "1f1b")]
        split = self._model.target.splits_backward
        memory = sum(device.usable_memory for device in self._replicas.cluster.devices)
        spare = (memory - self._finest.resident.sum()) / (self._finest.saved.sum() or 1)
        # At a slack of 1, the average stage holds half as many microbatches as there are devices.
        affordable = float(0.8 * spare / (self._replicas.pp_size / 2 + 1))
        if spare > self._replicas.microbatches:
            return [ScheduleSettings("greedy", split, _UNLIMITED_SLACK)]
        if affordable > 2:
            return [ScheduleSettings("greedy", split, affordable, eager) for eager in (False, True)]
        return [
            ScheduleSettings("greedy", split, slack, eager, run_ahead=0.6)
            for slack, eager in ((1.5, True), (1.7, False))
        ]

    def _contiguous(self, segments: Segments) -> Candidate | None:
        pp_size, count = self._replicas.pp_size, self._replicas.microbatches
        if self._options.schedule == "interleaved" and len(self._finest) >= 2 * pp_size > 2:
            return None
        in_flight = [min(pp_size - device, count) for device in range(pp_size)]
        start = (
            layouts.contiguous(segments, in_flight, 0.1)
            or layouts.contiguous(segments, [0] * pp_size, 0.1)
            or layouts.leanest(segments)
        )
        if start is None:
            return None
        styles = self._styles()[:1]
        if self._may_search and self._model.training:
            # Unless backward is split, no other order gains on one stage for each device.
            styles = [ScheduleSettings("1f1b"), *styles * self._model.target.splits_backward]
        found = []
        for style in styles:
            options = [self._tuned(segments, start, style), *[start] * (pp_size * count <= 256)]
            found.append(
                min(
                    (self._fit(segments, layout, style) for layout in dict.fromkeys(options)),
                    key=rank,
                )
            )
        return plainest(found)

    def _looped(self) -> list[Candidate | None]:
        """Vary one ingredient of a recipe at a time, and then refine the best result."""
        pp_size, styles, reserved = self._replicas.pp_size, self._styles(), 0.65 * self._effort
        modules = self._levels[min(1, len(self._levels) - 1)]
        choices = [narrow(modules, share) for share in _TRANSFER_SHARES] + [modules.points[1:-1]]
        cuts = [
            self._segments(points)
            for points in dict.fromkeys(map(tuple, choices))
            if len(points) >= 2 * pp_size
        ]
        cuts = cuts[:2] or [self._finest]
        least = math.ceil((len(self._forced) + 1) / pp_size)
        laps = [n for n in _LAPS if least <= n <= math.ceil(len(cuts[0]) / pp_size)] or [
            max(least, 2)
        ]
        is_free, is_tight = styles[0].order == "greedy", styles[0].eager
        best = VirtualStageSettings(
            cuts[0], styles[0], laps[0], is_free, 0.7 if is_free else 1.0, 0.25 if is_tight else 0.2
        )
        variations: list[tuple[str, Sequence[Any]]] = [
            ("laps", laps),
            ("zigzag", [False]),
            ("style", styles),
            ("segments", cuts),
            ("first_lap", [0.4, 1.0]),
            ("by_memory", [0.0, 0.4]),
        ]
        cooked = {best: self._cook(best)}

        def score(recipe: VirtualStageSettings) -> tuple[float, float]:
            if recipe not in cooked and self._has_effort(reserved):
                cooked[recipe] = self._cook(recipe)
            found = cooked.get(recipe)
            # Each further lap must earn its extra files.
            return (
                (found.shortfall, found.simulation.step_time * 1.002**recipe.laps)
                if found
                else (math.inf, 0)
            )

        for name, values in variations:
            best = min([best, *(best._replace(**{name: value}) for value in values)], key=score)
        if (leader := cooked[best]) is None:
            return []
        free = None if is_tight else self._free(best)  # its model of memory has no recomputation
        leader = self._refined(best.segments, leader)
        coarser, finer = (
            self._cook(best._replace(segments=level))
            if level is not modules and self._has_effort()
            else None
            for level in (self._levels[0], self._levels[-1])
        )
        return [coarser, leader, finer, free]

    def _cook(self, recipe: VirtualStageSettings) -> Candidate | None:
        segments, style, *shape = recipe
        layout, pp_size = layouts.in_laps(segments, *shape), self._replicas.pp_size  # type: ignore[arg-type]
        if layout is None:
            return None
        if style.order == "1f1b" and (
            self._replicas.microbatches % pp_size or len(layout.placement) % pp_size
        ):
            if "searched" not in self._model.target.schedules:
                return None
            style = ScheduleSettings(
                "greedy", slack=1.5
            )  # the classic interleaved order needs whole rounds
        return self._fit(segments, self._tuned(segments, layout, style), style)

    def _refined(self, segments: Segments, best: Candidate) -> Candidate:
        """Move the cuts again, now knowing how long each device really waits."""
        for seed in itertools.takewhile(lambda _: self._has_effort(), range(_MOST_REFINEMENTS)):
            bounds = [segments.points.index(spec.start) for spec in best.specs]
            layout, style = (
                Layout((*bounds, len(segments)), tuple(best.pipeline.placement)),
                best.style,
            )
            is_short = style.order == "greedy" and style.slack < _UNLIMITED_SLACK
            if is_short and seed % 3:
                name, factor = _NUDGES[seed * 2 // 3 % len(_NUDGES)]
                style = dataclasses.replace(style, **{name: getattr(style, name) * factor})
                moved = layout
            else:
                moved = self._tuned(segments, layout, style, seed, after=best)
            if (moved, style) != (layout, best.style):
                best = min(best, self._fit(segments, moved, style), key=rank)
        return best

    def _free(self, recipe: VirtualStageSettings) -> Candidate | None:
        """Try a placement of no fixed pattern, which can suit unequal devices and tied weights."""
        segments, style = recipe.segments, recipe.style
        start = layouts.in_laps(segments, recipe.laps, recipe.zigzag, 1.0, recipe.by_memory)
        if start is None or style.order != "greedy" or not self._has_effort():
            return None
        layout = layouts.free(segments, start, in_flight=1.0)
        return self._fit(segments, self._tuned(segments, layout, style), style) if layout else None

    def frugal(self, screened: bool) -> Candidate | None:
        """Give up speed for memory: the leanest cuts, and ever fewer microbatches in flight.

        With `screened` they are compared on two microbatches, and only the best is run on all.
        """
        starts = [(level, layouts.leanest(level)) for level in self._levels[::-1]]
        if self._may_loop():
            starts.append((self._finest, layouts.in_laps(self._finest, 3, True, 1.0, 0.8)))
        styles = self._styles()[:1]
        if self._may_search:
            styles = [ScheduleSettings("greedy", slack=slack) for slack in (0.8, 0.3, 0.0)]
        replicas, recompute = self._replicas, self._options.recompute
        if screened:
            replicas = Replicas(
                replicas.whole, replicas.count, 2 * replicas.count, self._model.total_seconds
            )
        found = []
        for style in styles[-1:] if screened else styles:
            for segments, layout in starts:
                if layout and (len(layout.placement) == replicas.pp_size or style.order != "1f1b"):
                    for each in dict.fromkeys([layout, self._tuned(segments, layout, style)]):
                        found.append(
                            fit(self._model, replicas, each.specs(segments), style, recompute)
                        )
            if any(not candidate.shortfall for candidate in found):
                break
        best = min(found, key=rank, default=None)
        if best is None or not screened:
            return best
        specs = [StageSpec(spec.start, spec.stop, spec.device) for spec in best.specs]
        for style in styles if self._replicas.is_large else styles[-1:]:
            if not (best := fit(self._model, self._replicas, specs, style, recompute)).shortfall:
                break
        return best


def plainest(candidates: list[Candidate]) -> Candidate:
    """Return the first that is within 1% of the fastest, or the nearest to fitting."""
    if not candidates:
        raise AutopartError("The cuts that are asked for leave no way to use every device.")
    best = min(candidates, key=rank)
    if best.shortfall:
        return best
    return next(c for c in candidates if WORTH_IT * c.step_time <= best.step_time)
