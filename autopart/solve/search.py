"""Trying cuts, placements and schedules together, for one number of replicas."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from autopart.errors import AutopartError
from autopart.solve import layouts
from autopart.solve.costs import CostModel
from autopart.solve.cuts import CutPoints
from autopart.solve.fitting import Candidate, Style, fit, rank
from autopart.solve.layouts import Layout
from autopart.solve.options import PlanOptions
from autopart.solve.replicas import Replicas
from autopart.solve.segments import Segments, thinned
from autopart.solve.tuning import Conditions, Estimator, tune

WORTH_IT = 0.99  # a less plain plan must take at most this share of the time

_ROOMY_SLACK = 64.0
_LAPS = (2, 3, 4, 6)


class Recipe(NamedTuple):
    laps: int
    zigzag: bool
    first_lap: float
    by_memory: float
    style: Style
    seed: int = 0


class Search:
    """Its effort is counted in actions scheduled, so that it gives the same plan on any machine."""

    def __init__(
        self,
        model: CostModel,
        replicas: Replicas,
        cuts: CutPoints,
        options: PlanOptions,
        effort: int,
        deadline: float,
    ) -> None:
        self.model, self.replicas, self._options = model, replicas, options
        self._effort, self._deadline = effort, deadline
        self._recipes: dict[Recipe, Candidate] = {}
        cluster, most = replicas.cluster, max(600, 6 * replicas.depth)
        self._levels = {
            level: Segments(
                model, cluster, thinned(model, cluster, points, cuts.forced, most), cuts.forced
            )
            for level, points in cuts.allowed.items()
        }
        self._finest = self._levels[options.granularity]
        if len(self._finest) < replicas.depth:
            raise AutopartError(
                f"The model can be cut into at most {len(self._finest)} stages here, too few for "
                f"{replicas.depth} devices. Use fewer devices, --replicas, a finer --granularity "
                "or less --keep-whole."
            )

    def run(self) -> list[Candidate]:
        """Return the best plan of each kind, plainest first."""
        found = [self._contiguous(segments) for segments in self._levels.values()]
        if self._may_loop():
            found += self._looped()
        found = [candidate for candidate in found if candidate]
        if not any(candidate and not candidate.shortfall for candidate in found):
            found += self._frugal()
        return [candidate for candidate in found if candidate]

    @property
    def _exhausted(self) -> bool:
        return self._effort <= 0 or time.monotonic() > self._deadline

    def _may_loop(self) -> bool:
        needed = len(self._finest.forced) >= self.replicas.depth
        return needed or (
            self.replicas.depth > 1 and self._options.schedule in ("auto", "interleaved")
        )

    def _fit(self, segments: Segments, layout: Layout, style: Style) -> Candidate:
        pieces = layout.pieces(segments)
        candidate = fit(self.model, self.replicas, pieces, style, self._options.recompute)
        self._effort -= candidate.playouts * sum(map(len, candidate.actions))
        return candidate

    def _tuned(self, segments: Segments, layout: Layout, style: Style, seed: int = 0) -> Layout:
        slack = {"gpipe": math.inf, "1f1b": 1.0}.get(style.order, style.slack)
        conditions = Conditions(
            self.replicas.microbatches, slack, style.split, self._options.recompute
        )
        moves = min(30 * len(segments), 150 * len(layout.placement))
        self._effort -= 4 * moves
        return tune(Estimator(segments, conditions), layout, moves, seed)

    def _styles(self) -> list[Style]:
        """Return the ways to schedule that the options and the memory make worth trying."""
        if not self.model.training:
            return [Style("greedy", slack=2.0)]
        if self._options.schedule != "auto":
            return [Style("gpipe" if self._options.schedule == "gpipe" else "1f1b")]
        memory = sum(device.usable_memory for device in self.replicas.cluster.devices)
        spare = (memory - self._finest.resident.sum()) / (self._finest.saved.sum() or 1)
        # At a slack of 1, the average stage holds about a third as many microbatches as there are devices.
        affordable = 0.8 * spare / (self.replicas.depth / 3 + 1)
        if spare > self.replicas.microbatches:
            slacks = [_ROOMY_SLACK]
        else:
            slacks = [affordable] if affordable > 3 else [max(affordable, 1.6), 1.2, 2.2]
        return [Style("greedy", True, slack) for slack in slacks]

    def _contiguous(self, segments: Segments) -> Candidate | None:
        depth, count = self.replicas.depth, self.replicas.microbatches
        if self._options.schedule == "interleaved" and len(segments) >= 2 * depth > 2:
            return None
        in_flight = [min(depth - device, count) for device in range(depth)]
        start = (
            layouts.contiguous(segments, in_flight, 0.1)
            or layouts.contiguous(segments, [0] * depth, 0.1)
            or layouts.leanest(segments)
        )
        if start is None:
            return None
        styles = self._styles()[:1]
        if self._options.schedule == "auto" and self.model.training and not self._exhausted:
            styles.insert(0, Style("1f1b"))
        found = []
        for style in styles:
            options = dict.fromkeys([self._tuned(segments, start, style), start])
            cheap = depth * count <= 256
            tried = [self._fit(segments, layout, style) for layout in list(options)[: 1 + cheap]]
            found.append(min(tried, key=rank))
        return plainest(found)

    def _looped(self) -> list[Candidate | None]:
        styles = self._styles()
        least = math.ceil((len(self._finest.forced) + 1) / self.replicas.depth)
        laps = [count for count in _LAPS if count >= least] or [least]
        zigzag = styles[0].order == "greedy"
        memory = sum(device.usable_memory for device in self.replicas.cluster.devices)
        by_memory = 0.5 if self._finest.resident.sum() > memory / 4 else 0.15
        best = Recipe(
            laps[min(1, len(laps) - 1)], zigzag, 0.5 if zigzag else 1.0, by_memory, styles[0]
        )
        if self._cook(best, self._finest) is None:
            best = best._replace(laps=laps[0])

        def variations(recipe: Recipe) -> Iterator[list[Recipe]]:
            yield [recipe._replace(laps=count) for count in laps]
            yield [recipe._replace(style=style) for style in styles]
            yield [recipe._replace(zigzag=False)]
            yield [recipe._replace(first_lap=share) for share in (0.25, 1.0)]
            yield [recipe._replace(by_memory=share) for share in (0.0, 0.3)]
            yield [recipe._replace(seed=seed) for seed in (1, 2, 3)]

        def score(recipe: Recipe) -> tuple[float, float]:
            known = self._recipes.get(recipe) or (
                None if self._exhausted and self._recipes else self._cook(recipe, self._finest)
            )
            if known is None:
                return math.inf, math.inf
            # Each further lap must earn its extra files.
            return known.shortfall, known.simulation.step_time * 1.002**recipe.laps

        for dimension in range(len(list(variations(best)))):
            best = min([best, *list(variations(best))[dimension]], key=score)
        if best not in self._recipes:
            return []
        coarser = [segments for segments in self._levels.values() if segments is not self._finest]
        found = [self._cook(best, segments, keep=False) for segments in coarser]
        return [*found, self._recipes[best], self._free(best)]

    def _cook(self, recipe: Recipe, segments: Segments, keep: bool = True) -> Candidate | None:
        layout = layouts.in_laps(
            segments, recipe.laps, recipe.zigzag, recipe.first_lap, recipe.by_memory
        )
        if layout is None:
            return None
        style, depth = recipe.style, self.replicas.depth
        if style.order == "1f1b" and (
            self.replicas.microbatches % depth or len(layout.placement) % depth
        ):
            style = Style("greedy", slack=1.5)  # the classic interleaved order needs whole rounds
        candidate = self._fit(segments, self._tuned(segments, layout, style, recipe.seed), style)
        if keep:
            self._recipes[recipe] = candidate
        return candidate

    def _free(self, recipe: Recipe) -> Candidate | None:
        """Try a placement of no fixed pattern, which can suit unequal devices and tied weights."""
        segments = self._finest
        start = layouts.in_laps(segments, recipe.laps, recipe.zigzag, 1.0, recipe.by_memory)
        if start is None or recipe.style.order != "greedy" or time.monotonic() > self._deadline:
            return None
        layout = layouts.free(segments, start, in_flight=1.0)
        return layout and self._fit(
            segments, self._tuned(segments, layout, recipe.style), recipe.style
        )

    def _frugal(self) -> list[Candidate | None]:
        """Give up speed for memory: the leanest cuts, and ever fewer microbatches in flight."""
        segments, found = self._finest, []
        options = [layouts.leanest(segments)]
        if self._may_loop():
            options.append(layouts.in_laps(segments, 3, True, 1.0, 0.8))
        styles = self._styles()[:1]
        if self._options.schedule == "auto":
            styles = [Style("greedy", slack=slack) for slack in (0.8, 0.4, 0.0)]
        for style in styles:
            for layout in filter(None, options):
                if len(layout.placement) == self.replicas.depth or style.order != "1f1b":
                    for each in dict.fromkeys([layout, self._tuned(segments, layout, style)]):
                        found.append(self._fit(segments, each, style))
            if any(not candidate.shortfall for candidate in found):
                break
        return [min(found, key=rank, default=None)]


def plainest(candidates: list[Candidate]) -> Candidate:
    """Return the first that is within 1% of the fastest, or the nearest to fitting."""
    best = min(candidates, key=rank)
    if best.shortfall:
        return best
    return next(c for c in candidates if WORTH_IT * c.step_time <= best.step_time)
