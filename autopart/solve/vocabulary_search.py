"""Placing the layers between the slices of a split vocabulary.

Each device has a slice of the embedding and one of the head, all about as costly. So the layers
are simply shared evenly, and what matters is the order: each microbatch visits every device twice
more, and must not wait there for long.
"""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from autopart.errors import AutopartError
from autopart.ir.divisions import embedding_slice_path, head_slice_path
from autopart.ir.named_schedules import NAMED_SCHEDULES
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.deadline import Deadline
from autopart.solve.partition.cuts import CutPoints
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import Candidate, fit
from autopart.solve.schedule.orders import GREEDY, ScheduleSettings
from autopart.solve.search import plainest

_SLACKS = (2.0, 3.0, 1.4, 1.0, 0.5, 0.0)  # the last are tried only while nothing fits
_NEARBY = 40  # places on each side of an even cut, among which it may move


def slice_specs(chain: Chain) -> list[StageSpec]:
    """Return the stages that hold the slices, in the chain's order."""
    spans = {chain.profile.calls[call].path: span for call, span in chain.spans.items()}
    return [
        StageSpec(spans[path(device)].start, spans[path(device)].stop, device)
        for path in (embedding_slice_path, head_slice_path)
        for device in range(chain.profile.vocabulary_slices)
        if path(device) in spans  # a model may have a head and no embedding
    ]


class VocabularySearch:
    def __init__(
        self,
        model: CostModel,
        replicas: Replicas,
        cuts: CutPoints,
        options: PlanOptions,
        deadline: Deadline,
    ) -> None:
        self._model, self._replicas, self._cuts = model, replicas, cuts
        self._options, self._deadline = options, deadline
        self._slices, pp_size = slice_specs(model.chain), replicas.pp_size
        has_embedding = len(self._slices) > pp_size
        self._start = self._slices[pp_size - 1].stop if has_embedding else 0
        self._stop = self._slices[-pp_size].start

    def run(self, is_thorough: bool) -> Candidate:
        """Return the plainest candidate within 1% of the fastest."""
        found: list[Candidate] = []
        for specs in self._layouts(is_thorough):
            own: list[Candidate] = []
            for number, settings in enumerate(self._orders()):
                is_enough = number >= (4 if is_thorough else 1) and any(
                    not c.shortfall for c in own
                )
                if is_enough or ((found or own) and self._deadline.has_passed):
                    break
                own.append(
                    fit(self._model, self._replicas, specs, settings, self._options.recompute)
                )
            found += own
        if not found:
            raise AutopartError(
                f"The layers cannot be cut into {self._replicas.pp_size} stages here, which "
                "--split-vocabulary needs. Use fewer devices, a finer --granularity or less "
                "--keep-whole."
            )
        return plainest(found)

    def _orders(self) -> Iterator[ScheduleSettings]:
        named = NAMED_SCHEDULES.get(self._options.schedule)
        if named and named.holds_all_microbatches:
            yield ScheduleSettings(self._options.schedule)
            return
        split = self._model.splits_backward and (not named or named.splits_backward)
        for slack in _SLACKS:
            yield ScheduleSettings(GREEDY, split, slack, feeds=True)
            yield ScheduleSettings(GREEDY, split, slack, eager=True, feeds=True)

    def _layouts(self, is_thorough: bool) -> Iterator[list[StageSpec]]:
        """Yield the stages with the layers in a line, and then in a V. Coarser cuts come first."""
        line, seen = list(range(self._replicas.pp_size)), set()
        levels = list(self._cuts.allowed.values())
        forced = [at for at in self._cuts.forced if self._start < at < self._stop]
        if forced and (len(forced) + 1) % len(line):
            raise AutopartError(
                f"With --split-vocabulary, --cut-before must give all the cuts between layers: "
                f"{len(line) - 1} for {len(line)} devices. Or leave it out."
            )
        placements = (
            [line * ((len(forced) + 1) // len(line))] if forced else [line, line + line[::-1]]
        )
        levels = [forced] if forced else [levels[0], levels[-1]] if is_thorough else levels[-1:]
        for placement, allowed in itertools.product(placements[: 1 + is_thorough], levels):
            if (bounds := self._even_bounds(allowed, placement)) and tuple(bounds) not in seen:
                seen.add(tuple(bounds))
                layers = map(StageSpec, bounds, bounds[1:], placement)
                loss = StageSpec(self._slices[-1].stop, len(self._model.chain), placement[-1])
                yield sorted([*self._slices, *layers, loss])

    def _even_bounds(self, allowed: list[int], placement: list[int]) -> list[int] | None:
        """Cut where each device gets work in proportion to its speed, and little has to be sent."""
        model, chain, cluster = self._model, self._model.chain, self._replicas.cluster
        places = [at for at in allowed if self._start < at < self._stop]
        if len(places) < len(placement) - 1:
            return None
        seconds = model.seconds(cluster.devices[0])[chain.indices].sum(axis=1)
        before = np.concatenate([[0.0], seconds.cumsum()]).tolist()
        speeds = np.cumsum([1 / model.total_seconds(cluster.devices[d]) for d in placement])
        bounds, first, total = [self._start], 0, before[self._stop] - before[self._start]
        for stage, ends in enumerate(itertools.pairwise(placement)):
            even = before[self._start] + total * speeds[stage] / speeds[-1]
            last = len(places) - (len(placement) - 1 - stage)  # the later cuts need places too
            near = min(max(bisect.bisect(places, even, key=before.__getitem__), first), last)
            bandwidth = cluster.link(*ends).bandwidth
            _, best = min(
                (abs(before[places[at]] - even) + chain.crossing_bytes(places[at]) / bandwidth, at)
                for at in range(max(near - _NEARBY, first), min(near + _NEARBY, last) + 1)
            )
            bounds.append(places[best])
            first = best + 1
        return [*bounds, self._stop]
