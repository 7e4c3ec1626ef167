"""A plan that someone has edited -> a whole and consistent one with the same decisions."""

import contextlib
import dataclasses

from autopart.errors import suggestion
from autopart.ir.files import require
from autopart.ir.named_schedules import (
    FORWARD_ONLY,
    GPIPE,
    NAMED_SCHEDULES,
    ONE_F_ONE_B,
    SEARCHED,
    SEARCHED_SPLIT,
)
from autopart.ir.plan import Plan, UncheckedPlan, check_size
from autopart.ir.profile import Profile
from autopart.ir.schedule import PostOrderError
from autopart.ir.targets import OWN_RUNTIME, TARGETS
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.explain.resimulation import at_planned_size, parts_of, replayed, simulated
from autopart.solve.plan_options import PlanOptions
from autopart.solve.planner import plan_of
from autopart.solve.schedule.fitting import Candidate, fit_freely, score
from autopart.solve.schedule.orders import GREEDY, ScheduleSettings
from autopart.solve.schedule.post_order import in_global_order
from autopart.solve.schedule.recomputation import blocks_in
from autopart.solve.targets.layer_stack import check_stack
from autopart.solve.targets.limits import broken_limit
from autopart.solve.vocabulary_search import slice_specs

_SLACKS = (1e6, 2.0, 1.0, 0.0)


def revised(edited: UncheckedPlan, profile: Profile) -> Plan:
    """Simulate an edited plan again. Raise `ValueError` if it cannot be carried out."""
    require(not edited.generation, "a plan for generation takes no edits. Use --cut-before")
    remedy = "For another workload, make another profile"
    if edited.graph == profile.graph:
        profile = at_planned_size(profile, edited)
    for key in ("graph", "dtype", "sizes"):
        is_same = getattr(edited, key) == getattr(profile, key)
        require(is_same, f"its `{key}` is not the profile's. {remedy}")
    is_same = profile.autocast in ("", edited.autocast)
    require(is_same, "its `autocast` is not the profile's. For another, make another profile")
    require(edited.inference or not profile.inference, "its profile is for inference only")
    edited.check_outline()
    check_size(edited.pp_size, edited.schedule.microbatches)
    name, target = edited.schedule.name, TARGETS[edited.target]
    names = (*NAMED_SCHEDULES, SEARCHED, SEARCHED_SPLIT, FORWARD_ONLY)
    require(name in names, f"there is no schedule {name!r}.{suggestion(name, names)}")
    has_period = name in (ONE_F_ONE_B, SEARCHED, SEARCHED_SPLIT)
    require(has_period or not edited.stale_rule, f"{name!r} cannot run with a `stale_rule`")
    options = PlanOptions(
        replicas=edited.replicas,
        optimizer=edited.optimizer,
        inference=edited.inference,
        target=edited.target,
        autocast=edited.autocast,
        compile=edited.compiled,
        coupled="exact" if edited.gathers else "",
        shard=edited.shard,
        tensor_parallel=edited.tensor_parallel,
        split_vocabulary=edited.split_vocabulary,
        staleness=edited.staleness,
        stale_rule=edited.stale_rule,
    )
    model, replicas, specs = parts_of(edited, profile)
    if target.cuts == "between layers":
        check_stack(target, model.chain, model.blocks)
    _check_stages(model, replicas, specs)
    if edited.split_vocabulary:
        is_in_slices = set(slice_specs(model.chain)) <= {s.without_recomputation() for s in specs}
        require(is_in_slices, "each slice of the vocabulary must be a stage, on its own device")

    candidate, notes = None, ["This plan has been edited, and simulated again."]
    if edited.has_edited_actions:  # only their receives may be moved, so a mistake is an error
        candidate = _as_written(edited, model, replicas, specs)
    elif not edited.has_edited_name:
        settings = ScheduleSettings(name if name in NAMED_SCHEDULES else GREEDY)
        with contextlib.suppress(ValueError):
            written = _as_written(edited, model, replicas, specs)
            candidate = dataclasses.replace(written, settings=settings)
    if candidate is None:
        candidate = _rescheduled(name, model, replicas, specs)
        notes.append("The schedule's actions no longer suited it, and were made anew.")
        is_as_named = {name, candidate.schedule_name} in ({name}, {SEARCHED, SEARCHED_SPLIT})
        require(is_as_named or not edited.has_edited_name, f"its stages cannot run as {name!r}")
    limit = broken_limit(target, candidate)
    require(not limit, f"{target.title} {limit}")
    plain = [spec.without_recomputation() for spec in specs]
    needless = plain != specs and not replayed(model, replicas, plain, candidate.actions).shortfall
    if needless:
        notes.append("It would fit without recomputing.")
    options = dataclasses.replace(options, recompute="always" if needless else "auto")
    return plan_of(candidate, profile, options, notes).for_tokens(max(edited.tokens, 0))


def _check_stages(model: CostModel, replicas: Replicas, specs: list[StageSpec]) -> None:
    for number, spec in enumerate(specs):
        require(
            not number or spec.start in model.chain.possible_cuts,
            f"stage {number} starts inside a layer or a branch, or where a value cannot be sent",
        )
        for key in ("recomputed_blocks", "recomputed_ops"):
            has_both = spec.recompute and getattr(spec, key)
            require(not has_both, f"stage {number} has both `recompute` and `{key}`")
        is_plain = spec == spec.without_recomputation()
        require(model.training or is_plain, "inference has nothing to recompute")
        own = blocks_in(model, spec, replicas.cluster.devices[spec.device])
        for block in spec.recomputed_blocks:
            path = model.chain.profile.calls[block].path
            require(block in own, f"stage {number} cannot recompute {path}")
        for at in spec.recomputed_ops:
            anchor, name = model.chain.anchors[at], model.chain.nodes[at].op
            op = f"op {anchor.position} of {anchor.module!r} ({name})"
            obstacle = _obstacle(model, spec, at)
            require(not obstacle, f"stage {number} cannot recompute {op}, since {obstacle}")


def _obstacle(model: CostModel, spec: StageSpec, at: int) -> str:
    """Say why a stage cannot recompute the op at a position by itself, if it cannot."""
    if not spec.start <= at < spec.stop:
        return "that is in another stage"
    if any(at in model.chain.spans[block] for block in spec.recomputed_blocks):
        return "it recomputes the block around that"
    if model.chain.profile.compiled:
        return "compiled stages recompute only blocks"
    if model.fsdp:
        return "under --shard full only blocks are recomputed"
    if not model.recomputes_ops:
        return f"{model.target.title} recomputes no single ops"
    if at not in model.single_ops:
        return "that makes no tensor of its own, or is not safe to run twice"
    return ""


def _as_written(
    edited: UncheckedPlan, model: CostModel, replicas: Replicas, specs: list[StageSpec]
) -> Candidate:
    """The stored actions are always for autopart's runtime, whatever the plan's target."""
    own = model.for_target(OWN_RUNTIME)
    pipeline, actions = own.pipeline(specs, replicas), edited.schedule.actions()
    lines = edited.pp_size
    require(len(actions) == lines, f"the schedule must have {lines} lines of actions")
    try:
        edited.check_actions(pipeline.edges)
    except PostOrderError:
        actions = in_global_order(pipeline, actions)
    if model.target != OWN_RUNTIME:
        return replayed(model, replicas, specs, actions)
    return simulated(model, replicas, specs, pipeline, actions)


def _rescheduled(
    name: str, model: CostModel, replicas: Replicas, specs: list[StageSpec]
) -> Candidate:
    """Make the actions anew: in the named order if the stages allow it, or else in a greedy one."""
    named, count = NAMED_SCHEDULES.get(name), replicas.microbatches
    is_trivial = name == GPIPE and count == 1  # as for a device map, with any placement
    if is_trivial or (named and named.suits([spec.device for spec in specs], count)):
        return fit_freely(model, replicas, specs, ScheduleSettings(name), "never")
    split = model.target.splits_backward and name != SEARCHED
    greedy = (ScheduleSettings(GREEDY, split, slack) for slack in _SLACKS)
    return min((fit_freely(model, replicas, specs, each, "never") for each in greedy), key=score)
