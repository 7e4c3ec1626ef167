"""Plans with a given kind of schedule, whether or not the search would choose it."""

import random
from unittest import mock

from msgspec.structs import asdict, replace

import autopart
from autopart import solve as solver
from autopart.api.options import Devices
from autopart.ir.plan import UncheckedPlan
from autopart.solve import PlanOptions
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.replicas import Replicas
from autopart.solve.editing import revised
from autopart.solve.explain.resimulation import parts_of
from autopart.solve.explain.summary import to_plan
from autopart.solve.partition import layouts
from autopart.solve.partition.cuts import find_cut_points
from autopart.solve.partition.segments import Segments
from autopart.solve.schedule.fitting import fit
from tests.support.shared import sharing_captures


def forced_plan(
    model, batch, devices, virtual_stages, settings, recompute="never", repeat=False, stale_rule=""
):
    """Return a plan and its profile. The costs are slowed down, so that splitting backward pays."""
    with sharing_captures():
        profile = autopart.profile(model, batch, hardware="t4")
    chain, cluster = Chain(profile, repeat), Devices().resolve(devices, profile.origin)
    costs = CostModel(chain, find_blocks(chain), "sgd", stale_rule=stale_rule)
    costs.seconds(cluster.devices[0])[:] *= 1000
    cuts = find_cut_points(chain, costs.blocks, PlanOptions()).allowed["op"]
    segments = Segments(costs, cluster, cuts)
    layout = layouts.with_virtual_stages(
        segments, virtual_stages, v_placement=not settings.named or settings.named.has_v_placement
    )
    specs = (layout or layouts.leanest(segments)).specs(segments)
    candidate = fit(
        costs, Replicas(cluster, 1, 2 * devices, lambda _: 0), specs, settings, recompute
    )
    return to_plan(candidate, PlanOptions(), 1e-9, {}, []), profile


def kinds(plan):
    return {action.kind for own in plan.schedule.actions() for action in own}


def recomputing_ops(share=1.0, seed=0):
    """In this scope, each new plan recomputes a random share of the ops that can be."""
    solve = solver.plan

    def with_ops(profile, *args, **kwargs):
        return with_recomputed_ops(solve(profile, *args, **kwargs), profile, share, seed)

    return mock.patch.object(solver, "plan", with_ops)


def with_recomputed_ops(plan, profile, share=1.0, seed=0):
    costs, _, specs = parts_of(plan, profile)
    draw, stages = random.Random(seed), []
    for stage, spec in zip(plan.stages, specs, strict=True):
        own = sorted(costs.single_ops.intersection(range(spec.start, spec.stop)))
        ops = tuple(costs.chain.anchors[at] for at in own if draw.random() < share)
        stages.append(replace(stage, recomputed_ops=ops))
    assert any(stage.recomputed_ops for stage in stages)
    return revised(UncheckedPlan(**asdict(plan) | {"stages": tuple(stages)}), profile)
