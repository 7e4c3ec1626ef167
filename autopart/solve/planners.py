"""The `PipelinePlanner` for each of a search's `Degrees`. They share all that they can."""

import functools

from autopart.ir.cluster import Cluster
from autopart.ir.mesh import Shard
from autopart.ir.profile import Profile
from autopart.solve.cost.divided import divided, is_faster_unchunked, with_whole_logits
from autopart.solve.cost.replicas import Replicas
from autopart.solve.deadline import Deadline
from autopart.solve.degrees import Degrees
from autopart.solve.pipeline_planner import PipelinePlanner, profile_for
from autopart.solve.plan_options import PlanOptions


class Planners:
    def __init__(
        self, profile: Profile, cluster: Cluster, options: PlanOptions, deadline: Deadline
    ) -> None:
        self.profile, self.cluster, self.options, self.deadline = (
            profile,
            cluster,
            options,
            deadline,
        )
        self.sized = functools.cache(self._sized)
        self._divided = functools.cache(self._divided_planner)
        self._sharded = functools.cache(self._sharded_planner)

    def under(self, options: PlanOptions) -> "Planners":
        if options == self.options:
            return self
        return Planners(self.profile, self.cluster, options, self.deadline)

    def prepared(self, degrees: Degrees) -> tuple[PipelinePlanner, Replicas]:
        slices = degrees.pp_size(self.cluster) if degrees.split_vocabulary else 0
        copies = 1 if degrees.shard == "none" else degrees.replicas
        planner = self._sharded(
            degrees.microbatch_size, degrees.tp_size, slices, degrees.shard, copies
        )
        return planner, planner.replicas(degrees.replicas, degrees.microbatches)

    def _sized(self, rows: int) -> Profile:
        """Return the whole model's profile, for microbatches of so many rows."""
        return profile_for(self.profile, rows, self.cluster, self.options)

    def _divided_planner(self, rows: int, tp_size: int, slices: int) -> PipelinePlanner:
        profile, options = self.sized(rows), self.options
        # Under tensor parallelism only a chunked head is divided.
        is_open = options.global_batch and tp_size == 1 and not options.target
        if is_open and is_faster_unchunked(profile, self.cluster):
            profile = with_whole_logits(profile)
        profile = divided(profile, self.cluster, tp_size, slices)
        return PipelinePlanner(profile, self.cluster, self.options, self.deadline)

    def _sharded_planner(
        self, rows: int, tp_size: int, slices: int, shard: Shard, replicas: int
    ) -> PipelinePlanner:
        return self._divided(rows, tp_size, slices).sharded(shard, replicas)
