"""Simulating a stored plan again, or the same work under another target."""

from collections.abc import Sequence

from autopart.errors import FileError, suggestion
from autopart.ir.named_schedules import SEARCHED
from autopart.ir.plan import Anchor, Plan, UncheckedPlan
from autopart.ir.profile import Profile
from autopart.ir.resizing import resized
from autopart.ir.schedule import Action
from autopart.ir.sizes import BATCH
from autopart.ir.targets import TARGETS, Target
from autopart.solve.cost.action_table import ActionTable
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import CostedPipeline, StageSpec
from autopart.solve.cost.divided import as_divided
from autopart.solve.cost.op_times import as_planned
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.weights import Sharding
from autopart.solve.schedule.fitting import Candidate
from autopart.solve.schedule.orders import GREEDY, ScheduleSettings, classic_name
from autopart.solve.schedule.overlapping import with_transfers
from autopart.solve.simulate.simulator import simulate


def candidate_of(plan: Plan, profile: Profile) -> Candidate:
    """Return a plan as the solver saw it."""
    if plan.graph != profile.graph:
        raise FileError(
            f"The plan is for {plan.model}, and the profile is of another model or workload: "
            f"{profile.model}. Give the profile that the plan was made from."
        )
    return replayed(*parts_of(plan, profile), plan.schedule.actions())


def at_planned_size(profile: Profile, plan: UncheckedPlan) -> Profile:
    return resized(profile, max(plan.sizes.get(BATCH, 1), 1)) if plan.profiled_rows else profile


def parts_of(plan: UncheckedPlan, profile: Profile) -> tuple[CostModel, Replicas, list[StageSpec]]:
    profile = as_divided(as_planned(at_planned_size(profile, plan), plan), plan)
    chain, sharding = (
        Chain(profile, plan.repeat_small_layers),
        Sharding.of(profile, plan.shard, plan.replicas),
    )
    optimizer = None if plan.inference else plan.optimizer
    model = CostModel(
        chain, find_blocks(chain), optimizer, TARGETS[plan.target], sharding, plan.stale_rule
    )
    microbatches = plan.schedule.microbatches * plan.replicas
    replicas = Replicas(
        plan.cluster, plan.replicas, microbatches, model.total_seconds, plan.tensor_parallel
    )
    return model, replicas, _specs(plan, model)


def under(target: Target, candidate: Candidate) -> Candidate:
    """Return the same cuts and order of work, with the transfers and the costs of a target."""
    model = candidate.model
    if target == model.target:
        return candidate
    model = model.for_target(target)
    return replayed(model, candidate.replicas, candidate.specs, candidate.actions)


def replayed(
    model: CostModel, replicas: Replicas, specs: Sequence[StageSpec], given: list[list[Action]]
) -> Candidate:
    """Return the candidate that does the given forwards and backwards, with new transfers."""
    pipeline = model.pipeline(specs, replicas)
    return simulated(model, replicas, specs, pipeline, with_transfers(pipeline, given))


def simulated(
    model: CostModel,
    replicas: Replicas,
    specs: Sequence[StageSpec],
    pipeline: CostedPipeline,
    actions: list[list[Action]],
) -> Candidate:
    """Return the candidate that does exactly these actions."""
    name = classic_name(pipeline, actions)
    order = ScheduleSettings(GREEDY if name == SEARCHED else name)
    table = ActionTable.of(pipeline, actions)
    return Candidate(model, replicas, order, specs, pipeline, table, simulate(pipeline, table))


def _specs(plan: UncheckedPlan, model: CostModel) -> list[StageSpec]:
    chain, calls = model.chain, model.chain.profile.calls
    positions = {anchor: at for at, anchor in enumerate(chain.anchors)}
    # A module's path alone stands for its first op.
    for call, span in chain.spans.items():
        positions.setdefault(Anchor(calls[call].path), span.start)
    blocks = {calls[block].path: block for block in model.recomputable}
    for number, stage in enumerate(plan.stages):
        if stage.start not in positions:
            module, position = stage.start.module, stage.start.position
            known = sorted(anchor.position for anchor in positions if anchor.module == module)
            modules = {anchor.module for anchor in positions}
            raise FileError(
                f"stage {number} starts at op {position} of {module!r}, where there is none."
                + (f" Its positions are {known}" if known else suggestion(module, modules))
            )
        for path in (path for path in stage.recomputed_blocks if path not in blocks):
            nearest = suggestion(path, blocks)
            raise FileError(f"stage {number} recomputes {path!r}, which is no block.{nearest}")
        for op in (op for op in stage.recomputed_ops if op not in positions):
            raise FileError(
                f"stage {number} recomputes op {op.position} of {op.module!r}, where there is none."
            )
    starts = [positions[stage.start] for stage in plan.stages]
    if starts[0] or starts != sorted(set(starts)):
        raise FileError("its stages must start at the first op, and follow in the model's order.")
    if plan.gathers and starts[-1] != chain.gathered_from:
        raise FileError("with `gathers`, its last stage must start where the rows become coupled.")
    return [
        StageSpec(
            start,
            stop,
            stage.device,
            stage.recompute,
            tuple(blocks[path] for path in stage.recomputed_blocks),
            tuple(sorted({positions[op] for op in stage.recomputed_ops})),
        )
        for start, stop, stage in zip(starts, [*starts[1:], len(chain)], plan.stages, strict=True)
    ]
