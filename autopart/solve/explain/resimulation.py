"""Simulating a stored plan again, or the same work under another target."""

import collections
from collections.abc import Sequence

from autopart.errors import FileError, suggestion
from autopart.ir.plan import Anchor, Plan, PlanDraft
from autopart.ir.profile import Profile
from autopart.ir.schedule import Action
from autopart.ir.targets import TARGETS, Target
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostedPipeline, CostModel, StageSpec
from autopart.solve.cost.op_times import as_planned
from autopart.solve.cost.replicas import Replicas
from autopart.solve.schedule import orders
from autopart.solve.schedule.fitting import Candidate, ScheduleSettings
from autopart.solve.schedule.list_scheduler import ListScheduler
from autopart.solve.simulate.simulator import simulate


def candidate_of(plan: Plan, profile: Profile) -> Candidate:
    if plan.graph != profile.graph:
        raise FileError(
            f"The plan is for {plan.model}, and the profile is of another model or workload: "
            f"{profile.model}. Give the profile that the plan was made from."
        )
    return replayed(*parts_of(plan, profile), plan.schedule.actions())


def parts_of(plan: PlanDraft, profile: Profile) -> tuple[CostModel, Replicas, list[StageSpec]]:
    chain = Chain(as_planned(profile, plan), plan.repeat_small_layers)
    optimizer = None if plan.inference else plan.optimizer
    model = CostModel(chain, find_blocks(chain), optimizer, TARGETS[plan.target])
    microbatches = plan.schedule.microbatches * plan.replicas
    replicas = Replicas(plan.cluster, plan.replicas, microbatches, model.total_seconds)
    return model, replicas, _pieces(plan, model)


def under(target: Target, candidate: Candidate) -> Candidate:
    """Return the same cuts and order of work, with the transfers and the costs of a target."""
    model = candidate.model
    if target == model.target:
        return candidate
    model = CostModel(model.chain, model.blocks, model.optimizer, target)
    return replayed(model, candidate.replicas, candidate.specs, candidate.actions)


def replayed(
    model: CostModel, replicas: Replicas, specs: Sequence[StageSpec], given: list[list[Action]]
) -> Candidate:
    pipeline = model.pipeline(specs, replicas)
    actions = ListScheduler(pipeline, orders.FixedOrder(orders.work_in(given))).actions()
    style = style_of(pipeline, actions)
    return Candidate(model, replicas, style, specs, pipeline, actions, simulate(pipeline, actions))


def style_of(pipeline: CostedPipeline, actions: list[list[Action]]) -> ScheduleSettings:
    name = orders.classic_name(pipeline, actions)
    return ScheduleSettings({"searched": "greedy", "interleaved": "1f1b"}.get(name, name))


def _pieces(plan: PlanDraft, model: CostModel) -> list[StageSpec]:
    chain, calls = model.chain, model.chain.profile.calls
    positions: dict[Anchor, int] = {}
    placed = {index: at for at, index in enumerate(chain.indices)}
    seen: collections.Counter[str] = collections.Counter()
    for index, node in enumerate(chain.profile.nodes):
        path = calls[node.call].path
        if index in placed:
            positions[Anchor(path, seen[path])] = placed[index]
        seen[path] += 1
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
            raise FileError(
                f"stage {number} recomputes {path!r}, which is no block.{suggestion(path, blocks)}"
            )
    starts = [positions[stage.start] for stage in plan.stages]
    if starts[0] or starts != sorted(set(starts)):
        raise FileError("its stages must start at the first op, and follow in the model's order.")
    return [
        StageSpec(
            start, stop, s.device, s.recompute, tuple(map(blocks.__getitem__, s.recomputed_blocks))
        )
        for start, stop, s in zip(starts, [*starts[1:], len(chain)], plan.stages, strict=True)
    ]
