"""A plan that someone has edited -> a whole and consistent one with the same decisions."""

import collections
import contextlib
import dataclasses

from autopart.errors import suggestion
from autopart.ir.files import require
from autopart.ir.plan import Plan, PlanDraft, check_size
from autopart.ir.profile import Profile
from autopart.ir.schedule import PostOrderError
from autopart.ir.targets import OWN_RUNTIME, TARGETS
from autopart.solve.cost.cost_model import CostModel, StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.explain.resimulation import parts_of, replayed, style_of
from autopart.solve.partition.cuts import possible_cuts
from autopart.solve.plan_options import PlanOptions
from autopart.solve.planner import described
from autopart.solve.schedule.fitting import Candidate, ScheduleSettings, fit_freely, rank
from autopart.solve.schedule.post_order import in_global_order
from autopart.solve.schedule.recomputation import blocks_in
from autopart.solve.simulate.simulator import simulate
from autopart.solve.targets.layer_stack import check_stack
from autopart.solve.targets.limits import broken_limit

_CLASSIC = ("1f1b", "gpipe", "interleaved")
_ORDERS = {"1f1b": "1f1b", "gpipe": "gpipe", "interleaved": "1f1b"} | dict.fromkeys(
    ("searched", "searched, backward split", "forward only"), "greedy"
)
_SLACKS = (1e6, 2.0, 1.0, 0.0)


def revised(draft: PlanDraft, profile: Profile) -> Plan:
    """Raise `ValueError` for decisions that cannot be carried out."""
    for name in ("graph", "dtype", "sizes"):
        require(
            getattr(draft, name) == getattr(profile, name),
            f"its `{name}` is not the profile's. For another workload, make another profile",
        )
    require(
        profile.autocast in ("", draft.autocast),
        "its `autocast` is not the profile's. For another, make another profile",
    )
    require(draft.inference or not profile.inference, "its profile is for inference only")
    draft.check_outline()
    check_size(draft.pp_size, draft.schedule.microbatches)
    name, target = draft.schedule.name, TARGETS[draft.target]
    require(name in _ORDERS, f"there is no schedule {name!r}.{suggestion(name, _ORDERS)}")
    model, replicas, specs = parts_of(draft, profile)
    if target.cuts == "between layers":
        check_stack(target, model.chain, model.blocks)
    _check_pieces(model, replicas, specs)

    candidate, notes = None, ["This plan has been edited, and simulated again."]
    if draft.has_edited_actions:  # only their receives may be moved, so a mistake is an error
        candidate = _as_written(draft, model, replicas, specs)
    elif not draft.has_edited_name:
        with contextlib.suppress(ValueError):
            written = _as_written(draft, model, replicas, specs)
            candidate = dataclasses.replace(written, style=ScheduleSettings(_ORDERS[name]))
    if candidate is None:
        candidate = _rescheduled(name, model, replicas, specs)
        notes.append("The schedule's actions no longer suited it, and were made anew.")
        is_as_named = candidate.schedule_name.split(",")[0] == name.split(",")[0]
        require(is_as_named or not draft.has_edited_name, f"its stages cannot run as {name!r}")
    limit = broken_limit(target, candidate)
    require(not limit, f"{target.title} {limit}")
    plain = [StageSpec(spec.start, spec.stop, spec.device) for spec in specs]
    is_needless = (
        plain != specs and not replayed(model, replicas, plain, candidate.actions).shortfall
    )
    options = PlanOptions(
        recompute="always" if is_needless else "auto",
        replicas=draft.replicas,
        optimizer=draft.optimizer,
        inference=draft.inference,
        target=draft.target,
        autocast=draft.autocast,
        compile=draft.compiled,
    )
    return described(candidate, options, notes)


def _check_pieces(model: CostModel, replicas: Replicas, specs: list[StageSpec]) -> None:
    possible, calls = possible_cuts(model.chain), model.chain.profile.calls
    for number, spec in enumerate(specs):
        require(
            not number or spec.start in possible,
            f"stage {number} starts inside a layer or a branch, or where a value cannot be sent",
        )
        recomputes = bool(spec.recomputed_blocks) + spec.recompute
        require(recomputes < 2, f"stage {number} has both `recompute` and `recomputed_blocks`")
        require(model.training or not recomputes, "inference has nothing to recompute")
        own = blocks_in(model, spec, replicas.cluster.devices[spec.device])
        for block in (block for block in spec.recomputed_blocks if block not in own):
            raise ValueError(f"stage {number} cannot recompute {calls[block].path}")


def _as_written(
    draft: PlanDraft, model: CostModel, replicas: Replicas, specs: list[StageSpec]
) -> Candidate:
    own = CostModel(model.chain, model.blocks, model.optimizer, OWN_RUNTIME)
    pipeline, actions = own.pipeline(specs, replicas), draft.schedule.actions()
    require(
        len(actions) == draft.pp_size, f"the schedule must have {draft.pp_size} lines of actions"
    )
    try:
        draft.check_actions(pipeline.edges)
    except PostOrderError:
        actions = in_global_order(pipeline, actions)
    if model.target != OWN_RUNTIME:
        return replayed(model, replicas, specs, actions)
    style = style_of(pipeline, actions)
    return Candidate(model, replicas, style, specs, pipeline, actions, simulate(pipeline, actions))


def _rescheduled(
    name: str, model: CostModel, replicas: Replicas, specs: list[StageSpec]
) -> Candidate:
    placement, pp_size = [spec.device for spec in specs], replicas.pp_size
    laps = max(collections.Counter(placement).values())
    is_in_turn = placement == list(range(pp_size)) * laps
    split = model.target.splits_backward and name != "searched"
    styles = [ScheduleSettings("greedy", split, slack) for slack in _SLACKS]
    if name == "gpipe" and (is_in_turn or replicas.microbatches == 1):
        styles = [ScheduleSettings("gpipe")]
    elif name in _CLASSIC and is_in_turn and (laps == 1 or replicas.microbatches % pp_size == 0):
        styles = [ScheduleSettings("1f1b")]
    return min((fit_freely(model, replicas, specs, style, "never") for style in styles), key=rank)
