"""One pass of generation at any number of rows, and the Plan for its stage files."""

import functools
import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from autopart.ir.cluster import Cluster
from autopart.ir.named_schedules import GPIPE
from autopart.ir.plan import Plan, Stage
from autopart.ir.profile import OtherSize, Profile
from autopart.ir.resizing import other_profile, resized, with_other_size
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.explain.summary import to_plan
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import fit_freely
from autopart.solve.schedule.orders import ScheduleSettings


class Pass:
    """A position in its chain is the same op at every size."""

    def __init__(self, of_one_row: Profile, larger: Sequence[OtherSize] = ()) -> None:
        first = replace(of_one_row, generation=None)
        others = {each.rows: other_profile(replace(first, other_size=each)) for each in larger}
        self._profiled = {1: first} | others
        self.most_rows = max(self._profiled)
        self.chain = Chain(first)
        self.blocks = find_blocks(self.chain)
        self.at = functools.cache(self._at)

    def _at(self, rows: int) -> CostModel:
        """Return the costs on the line through the two profiled sizes that are nearest."""
        profile = self._profiled.get(rows)
        if profile is None:
            pairs = list(itertools.pairwise(self._profiled))
            low, high = next((pair for pair in pairs if rows < pair[1]), pairs[-1])
            profile = resized(with_other_size(self._profiled[low], self._profiled[high]), rows)
        profile = replace(profile, profiled_rows=0 if rows == 1 else 1)
        return CostModel(Chain(profile), self.blocks, None)

    def specs(self, starts: Sequence[int], devices: Sequence[int]) -> list[StageSpec]:
        """Return the stages that begin at these positions, without those that have no op."""
        spans = zip(itertools.pairwise([*starts, len(self.chain)]), devices, strict=True)
        return [StageSpec(start, stop, device) for (start, stop), device in spans if start < stop]

    def plan(
        self,
        rows: int,
        specs: Sequence[StageSpec],
        cluster: Cluster,
        count: int = 1,
        groups: int = 1,
    ) -> Plan:
        """Return this pass by itself as a plan for inference, for `count` replicas."""
        model = self.at(rows)
        replicas = Replicas(cluster, count, count * groups, model.total_seconds)
        found = fit_freely(model, replicas, specs, ScheduleSettings(GPIPE), "never")
        options = PlanOptions(inference=True, autocast=model.chain.profile.autocast)
        return to_plan(found, options, found.simulation.step_time, {}, [])


def passes_of(profile: Profile) -> tuple[Pass, Pass]:
    """Return prefill and decode."""
    costs = profile.generation
    assert costs is not None
    return Pass(profile, costs.larger_prefills), Pass(costs.decode, costs.larger_decodes)


def decode_plan(profile: Profile, plan: Plan) -> Plan:
    """Return the plan of the one-token pass that a plan for generation holds."""
    assert plan.generation is not None
    stages: Sequence[Stage] = plan.generation.decode_stages
    decode = passes_of(profile)[1]
    starts = [decode.chain.anchors.index(stage.start) for stage in stages]
    specs = decode.specs(starts, [stage.device for stage in stages])
    return decode.plan(plan.generation.group_size, specs, plan.cluster, plan.replicas)
