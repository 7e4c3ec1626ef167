"""One model at one microbatch size, with all that the solver asks about it for given replicas."""

import contextlib
import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from autopart.errors import AutopartError
from autopart.ir.cluster import Cluster
from autopart.ir.mesh import Shard
from autopart.ir.named_schedules import GPIPE, ONE_F_ONE_B
from autopart.ir.plan import check_size
from autopart.ir.profile import Profile
from autopart.ir.resizing import resized
from autopart.ir.targets import TARGETS
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.gathered_stage import cannot_be_exact
from autopart.solve.cost.op_times import as_run
from autopart.solve.cost.replicas import Replicas
from autopart.solve.deadline import Deadline
from autopart.solve.explain.baselines import baselines
from autopart.solve.explain.bounds import lower_bound
from autopart.solve.partition.cuts import CutPoints, find_cut_points
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import Candidate, fit, score
from autopart.solve.schedule.orders import ScheduleSettings
from autopart.solve.search import Search, plainest
from autopart.solve.targets import module_hooks
from autopart.solve.targets.layer_stack import check_stack
from autopart.solve.targets.limits import broken_limit
from autopart.solve.vocabulary_search import VocabularySearch

EFFORT = 1_200_000  # of a whole search: see `Search`
_CROWDED, _HOPELESS = 0.8, 0.2  # of the usable memory, and of a peak
_NOTICEABLE = 0.05  # of a device's time for a microbatch


class Baseline(NamedTuple):
    name: str
    candidate: Candidate
    may_be_chosen: bool  # it keeps to the user's limits and the target's


def profile_for(profile: Profile, rows: int, cluster: Cluster, options: PlanOptions) -> Profile:
    """Return a profile with the costs of microbatches of so many rows, as the options run them."""
    found = as_run(resized(profile, rows), options.compile, options.autocast, cluster.devices)
    return replace(found, gathers=profile.gathers)


class PipelinePlanner:
    def __init__(
        self, profile: Profile, cluster: Cluster, options: PlanOptions, deadline: Deadline
    ) -> None:
        """`profile` is one that `profile_for` gives, and `divided` may then have changed."""
        self.profile = profile
        self.cluster, self.options, self.deadline = cluster, options, deadline
        self._target = TARGETS[options.target]
        # Without and perhaps with small layers repeated. The search uses the last, baselines both.
        self._models = [self._prepare(Chain(profile))]
        if self._target.cuts == "anywhere" and self._sending_is_costly(self._models[0][0]):
            self._models.append(self._prepare(Chain(profile, repeat_small_layers=True)))
        self.model, self.cuts = self._models[-1]

    def sharded(self, kind: Shard, replicas: int) -> "PipelinePlanner":
        """Return the planner for weights that so many replicas divide."""
        if self.model.sharded(kind, replicas) is self.model:
            return self
        other = copy.copy(self)
        other._models = [(model.sharded(kind, replicas), cuts) for model, cuts in self._models]
        other.model = other._models[-1][0]
        return other

    def _prepare(self, chain: Chain) -> tuple[CostModel, CutPoints]:
        if chain.gathered_from not in (None, *chain.possible_cuts):
            raise cannot_be_exact(next(iter(chain.profile.coupled), ""))
        blocks = find_blocks(chain)
        if self._target.cuts == "between layers":
            check_stack(self._target, chain, blocks)
        optimizer = None if self.options.inference else self.options.optimizer
        model = CostModel(
            chain, blocks, optimizer, self._target, stale_rule=self.options.stale_rule
        )
        return model, find_cut_points(chain, blocks, self.options)

    def _sending_is_costly(self, model: CostModel) -> bool:
        """Say whether a value made from a small parameter is better made again than sent around."""
        chain, profile, count = model.chain, model.chain.profile, len(self.cluster.devices)
        widely_read = [
            profile.activations[value].bytes * min(len(readers), 2 * count)
            for value, readers in chain.readers.items()
            if chain.nodes[chain.producer[value]].scope == "repeatable"
            and sum(chain.nodes[reader].scope == "placed" for reader in readers) > 2
        ]
        bandwidth = self.cluster.link(0, count - 1).bandwidth
        period = model.total_seconds(self.cluster.devices[0]) / count
        return count > 2 and sum(widely_read) / bandwidth > _NOTICEABLE * period

    def replicas(self, count: int, microbatches: int, devices: int = 0) -> Replicas:
        """With `devices`, the cluster is cut to so many, or grown with copies of its last."""
        own = self.cluster.devices[: devices or None]
        cluster = Cluster(own + own[-1:] * (devices - len(own)), self.cluster.network)
        return Replicas(
            cluster, count, microbatches, self.model.total_seconds, self.profile.tp_size
        )

    def bound(self, replicas: Replicas) -> float:
        return lower_bound(self.model, replicas)

    def search(self, replicas: Replicas, effort: int = EFFORT) -> Candidate:
        check_size(replicas.pp_size, replicas.microbatches)
        if self._target.cuts == "between modules":
            level = self.options.granularity
            specs = module_hooks.spread(self.model, replicas.cluster, self.cuts, level)
            return fit(self.model, replicas, specs, ScheduleSettings(GPIPE), "never")

        if self.profile.vocabulary_slices:
            search = VocabularySearch(self.model, replicas, self.cuts, self.options, self.deadline)
            return search.run(is_thorough=effort > 0)

        # Where the weights leave little room, first see if there is any hope.
        usable = sum(device.usable_memory for device in replicas.cluster.devices)
        if self.model.weights.total > _CROWDED * usable:
            lean = self._leanest(replicas)
            if lean and is_hopeless(lean):
                return lean

        def best_with(options: PlanOptions, effort: int = effort) -> Candidate:
            search = Search(self.model, replicas, self.cuts, options, effort, self.deadline)
            return plainest(search.run())

        found = best_with(self.options)
        if self.options.staleness and effort and self.deadline.allows():
            # Periods are compared roughly, so a brief search may end on a better one.
            found = plainest([found, best_with(self.options, 0)])
        nearly_fits = 0 < found.shortfall < 0.25 * max(found.simulation.peaks)
        may_recompute_more = self.options.recompute == "auto" and self.model.training
        if nearly_fits and may_recompute_more and self.deadline.allows():
            always = best_with(dataclasses.replace(self.options, recompute="always"))
            return min(found, always, key=score)
        return found

    def baselines(self, replicas: Replicas) -> list[Baseline]:
        found, options, target = [], self.options, self._target
        # For a device map all cuts are as fast, and the search's even ones leave most room.
        may_compete = options.schedule in ("auto", ONE_F_ONE_B) and bool(target.schedules)
        may_compete |= self.model.chain.gathered_from is not None  # then all have GPipe's order
        for model, cuts in self._models:
            allowed = set(cuts.allowed[options.granularity])
            between, recompute = cuts.between_blocks, options.recompute
            for name, best in baselines(model, replicas, between, recompute, self.deadline):
                cuts_well = set(cuts.forced) <= {spec.start for spec in best.specs[1:]} <= allowed
                may_be_chosen = may_compete and cuts_well and not broken_limit(target, best)
                found.append(Baseline(name, best, may_be_chosen))
        return found

    def fitting_count(self, copies: int, pp_sizes: Sequence[int]) -> int | None:
        """Return the devices for the first of these pipelines on which a plan is quickly found."""
        for count in (
            size * copies * self.profile.tp_size for size in pp_sizes if self.deadline.allows()
        ):
            replicas = self.replicas(copies, self.options.microbatches_for(count), count)
            with contextlib.suppress(AutopartError):  # too few places to cut, or too large a job
                check_size(replicas.pp_size, replicas.microbatches)
                if self.fits(replicas):
                    return count
        return None

    def fits(self, replicas: Replicas) -> bool:
        if self._target.cuts == "between modules":
            return not self.search(replicas, 0).shortfall
        return bool((lean := self._leanest(replicas)) and not lean.shortfall)

    def _leanest(self, replicas: Replicas) -> Candidate | None:
        search = Search(self.model, replicas, self.cuts, self.options, 0, self.deadline)
        return search.least_memory(screened=True)


def is_hopeless(candidate: Candidate) -> bool:
    """Say whether the leanest candidate is so far from fitting that no other will."""
    return candidate.shortfall > _HOPELESS * max(candidate.simulation.peaks)
