"""The solver's entry: choose the replicas, search, compare with the baselines, write the Plan."""

import dataclasses
import math
import time

from msgspec.structs import replace

from autopart.collector import without_collection
from autopart.errors import AutopartError
from autopart.schema.cluster import Cluster
from autopart.schema.plan import Plan
from autopart.schema.profile import Profile
from autopart.schema.units import format_seconds
from autopart.solve.baselines import baselines
from autopart.solve.blocks import find_blocks
from autopart.solve.bounds import lower_bound
from autopart.solve.chain import Chain
from autopart.solve.costs import CostModel
from autopart.solve.cuts import CutPoints, find_cut_points
from autopart.solve.fitting import Candidate, rank
from autopart.solve.options import PlanOptions
from autopart.solve.replicas import Replicas
from autopart.solve.search import WORTH_IT, Search, plainest
from autopart.solve.shortfall import does_not_fit, larger_counts
from autopart.solve.summary import to_plan

_EFFORT = 1_500_000
_NOTICEABLE = 0.05  # of a device's time for a microbatch


@without_collection()
def plan(profile: Profile, cluster: Cluster, options: PlanOptions) -> Plan:
    """Return the fastest plan found that fits, or raise `DoesNotFitError`."""
    if profile.inference:
        options = dataclasses.replace(options, inference=True)
    planner = _Planner(profile, cluster, options)
    chosen = planner.best()
    found = baselines(
        planner.plain_model, chosen.replicas, planner.plain_cuts.between_blocks, options.recompute
    )
    fitting = [c for c in found.values() if c and not c.shortfall and planner.permits(c)]
    chosen = min([*fitting, chosen], key=rank)
    if chosen.shortfall:
        raise does_not_fit(chosen, options, planner.fitting_count(chosen))
    times = {name: c.step_time if c and not c.shortfall else None for name, c in found.items()}
    bound = lower_bound(
        planner.bounding_model, cluster, planner.microbatches, chosen.replicas.count
    )
    return to_plan(chosen, options, bound, times, planner.notes(chosen))


class _Planner:
    def __init__(self, profile: Profile, cluster: Cluster, options: PlanOptions) -> None:
        self._cluster, self._options = cluster, options
        self.microbatches = options.microbatches or 4 * len(cluster.devices)
        self._deadline = time.monotonic() + (options.time_limit or math.inf)
        self.plain_model, self.plain_cuts = self._prepare(Chain(profile))
        self._model, self._cuts = self.plain_model, self.plain_cuts
        if self._sending_is_costly(profile):
            self._model, self._cuts = self._prepare(Chain(profile, repeat_small_layers=True))
        self.bounding_model = self._model

    def _prepare(self, chain: Chain) -> tuple[CostModel, CutPoints]:
        blocks = find_blocks(chain)
        model = CostModel(
            chain, blocks, None if self._options.inference else self._options.optimizer
        )
        return model, find_cut_points(chain, blocks, self._options)

    def _sending_is_costly(self, profile: Profile) -> bool:
        """Say whether a value made from a small parameter is better made again than sent around."""
        chain, count = self.plain_model.chain, len(self._cluster.devices)
        if not any(node.scope == "placed" for node in chain.nodes):
            return False
        widely_read = [
            profile.activations[value].bytes * min(len(readers), 2 * count)
            for value, readers in chain.readers.items()
            if chain.nodes[chain.producer[value]].scope == "repeatable"
            and sum(chain.nodes[reader].scope == "placed" for reader in readers) > 2
        ]
        bandwidth = self._cluster.link(0, count - 1).bandwidth
        period = self.plain_model.seconds(self._cluster.devices[0]).sum() / count
        return count > 2 and sum(widely_read) / bandwidth > _NOTICEABLE * period

    def _replicas(self, cluster: Cluster, count: int) -> Replicas:
        return Replicas(cluster, count, self.microbatches, lambda d: self._model.seconds(d).sum())

    def _search(
        self, replicas: Replicas, effort: int, options: PlanOptions | None = None
    ) -> Candidate:
        search = Search(
            self._model, replicas, self._cuts, options or self._options, effort, self._deadline
        )
        return plainest(search.run())

    def best(self) -> Candidate:
        devices, asked = len(self._cluster.devices), self._options.replicas
        if asked != "auto":
            if devices % asked or asked > self.microbatches:
                raise AutopartError(
                    f"--replicas {asked} must divide the {devices} devices, "
                    f"and be at most the {self.microbatches} microbatches."
                )
            return self._search(self._replicas(self._cluster, asked), _EFFORT)

        # From shallow pipelines to deep ones, briefly, until going deeper has stopped paying.
        counts = [r for r in range(min(devices, self.microbatches), 0, -1) if devices % r == 0]
        resident = sum(map(sum, self._model.weight_bytes.values()))
        stages = len(self._cuts.allowed[self._options.granularity]) + 1
        tried: list[Candidate] = []
        for count in counts:
            replicas = self._replicas(self._cluster, count)
            usable = sum(device.usable_memory for device in replicas.cluster.devices)
            if replicas.depth > stages and tried:
                break
            if usable >= resident or count == counts[-1]:
                tried.append(self._search(replicas, _EFFORT // 8))
                if len(tried) > 1 and tried[-1].step_time > min(c.step_time for c in tried[:-1]):
                    break
        leader = plainest(tried)
        return min(leader, self._search(leader.replicas, _EFFORT), key=rank)

    def permits(self, baseline: Candidate) -> bool:
        """Say whether a baseline keeps to the user's limits, so that it could be the plan."""
        cuts = {piece.start for piece in baseline.pieces[1:]}
        allowed = self.plain_cuts.allowed[self._options.granularity]
        in_style = self._options.schedule in ("auto", "1f1b")
        return in_style and set(self.plain_cuts.forced) <= cuts <= set(allowed)

    def _on(self, count: int, replicas: int) -> Candidate | None:
        """Search briefly on another number of devices."""
        devices = self._cluster.devices
        devices = devices[:count] + (replace(devices[-1]),) * (count - len(devices))
        try:
            return self._search(
                self._replicas(Cluster(devices, self._cluster.network), replicas), 0
            )
        except AutopartError:  # too few places to cut
            return None

    def fitting_count(self, nearest: Candidate) -> int | None:
        replicas = nearest.replicas.count
        for depth in larger_counts(self._model, nearest):
            if (found := self._on(depth * replicas, replicas)) and not found.shortfall:
                return depth * replicas
        return None

    def notes(self, chosen: Candidate) -> list[str]:
        notes = []
        if time.monotonic() > self._deadline:
            notes.append("The time limit ended the search, so another run may find another plan.")
        devices = self._cluster.devices
        counts = {1, len(devices) // 2, len(devices) - 1} - {0, len(devices)}
        faster = []
        short_of_memory = any(stage.recomputation for stage in chosen.pipeline.stages)
        for count in sorted(counts) if chosen.replicas.count == 1 and not short_of_memory else ():
            fewer = Cluster(devices[:count], self._cluster.network)
            # Only where the plan is far from its bound is there any point in looking.
            if lower_bound(self._model, fewer, self.microbatches, 1) < 0.75 * chosen.step_time:
                found = self._on(count, 1)
                if found and found.step_time < WORTH_IT * chosen.step_time:
                    faster.append((found.step_time, count))
        if faster:
            seconds, count = min(faster)
            notes.append(
                f"Fewer devices would be faster: {format_seconds(seconds)} a step with -n {count}."
            )
        return notes
