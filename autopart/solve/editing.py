"""A plan that someone has edited -> a whole and consistent one with the same decisions."""

import collections
import contextlib
import dataclasses

from autopart.errors import suggestion
from autopart.schema.files import require
from autopart.schema.plan import Plan, PlanDraft, check_size
from autopart.schema.profile import Profile
from autopart.schema.schedule import PostOrderError
from autopart.schema.targets import OWN_RUNTIME, TARGETS
from autopart.solve.costs import CostModel, Piece
from autopart.solve.cuts import possible_cuts
from autopart.solve.fitting import Candidate, Style, fit_freely, rank
from autopart.solve.layers import check_stack
from autopart.solve.limits import broken_limit
from autopart.solve.options import PlanOptions
from autopart.solve.planner import described
from autopart.solve.post_order import in_global_order
from autopart.solve.recomputation import blocks_in
from autopart.solve.replay import parts_of, replayed, style_of
from autopart.solve.replicas import Replicas
from autopart.solve.simulator import simulate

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
    check_size(draft.depth, draft.schedule.microbatches)
    name, target = draft.schedule.name, TARGETS[draft.target]
    require(name in _ORDERS, f"there is no schedule {name!r}.{suggestion(name, _ORDERS)}")
    model, replicas, pieces = parts_of(draft, profile)
    if target.cuts == "between layers":
        check_stack(target, model.chain, model.blocks)
    _check_pieces(model, replicas, pieces)

    candidate, notes = None, ["This plan has been edited, and simulated again."]
    if draft.has_edited_actions:  # only their receives may be moved, so a mistake is an error
        candidate = _as_written(draft, model, replicas, pieces)
    elif not draft.has_edited_name:
        with contextlib.suppress(ValueError):
            written = _as_written(draft, model, replicas, pieces)
            candidate = dataclasses.replace(written, style=Style(_ORDERS[name]))
    if candidate is None:
        candidate = _rescheduled(name, model, replicas, pieces)
        notes.append("The schedule's actions no longer suited it, and were made anew.")
        is_as_named = candidate.schedule_name.split(",")[0] == name.split(",")[0]
        require(is_as_named or not draft.has_edited_name, f"its stages cannot run as {name!r}")
    limit = broken_limit(target, candidate)
    require(not limit, f"{target.title} {limit}")
    plain = [Piece(piece.start, piece.stop, piece.device) for piece in pieces]
    is_needless = (
        plain != pieces and not replayed(model, replicas, plain, candidate.actions).shortfall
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


def _check_pieces(model: CostModel, replicas: Replicas, pieces: list[Piece]) -> None:
    possible, calls = possible_cuts(model.chain), model.chain.profile.calls
    for number, piece in enumerate(pieces):
        require(
            not number or piece.start in possible,
            f"stage {number} starts inside a layer or a branch, or where a value cannot be sent",
        )
        recomputes = bool(piece.recomputed_blocks) + piece.recompute
        require(recomputes < 2, f"stage {number} has both `recompute` and `recomputed_blocks`")
        require(model.training or not recomputes, "inference has nothing to recompute")
        own = blocks_in(model, piece, replicas.cluster.devices[piece.device])
        for block in (block for block in piece.recomputed_blocks if block not in own):
            raise ValueError(f"stage {number} cannot recompute {calls[block].path}")


def _as_written(
    draft: PlanDraft, model: CostModel, replicas: Replicas, pieces: list[Piece]
) -> Candidate:
    own = CostModel(model.chain, model.blocks, model.optimizer, OWN_RUNTIME)
    pipeline, actions = own.pipeline(pieces, replicas), draft.schedule.actions()
    require(len(actions) == draft.depth, f"the schedule must have {draft.depth} lines of actions")
    try:
        draft.check_actions(pipeline.edges)
    except PostOrderError:
        actions = in_global_order(pipeline, actions)
    if model.target != OWN_RUNTIME:
        return replayed(model, replicas, pieces, actions)
    style = style_of(pipeline, actions)
    return Candidate(model, replicas, style, pieces, pipeline, actions, simulate(pipeline, actions))


def _rescheduled(name: str, model: CostModel, replicas: Replicas, pieces: list[Piece]) -> Candidate:
    placement, depth = [piece.device for piece in pieces], replicas.depth
    laps = max(collections.Counter(placement).values())
    is_in_turn = placement == list(range(depth)) * laps
    split = model.target.splits_backward and name != "searched"
    styles = [Style("greedy", split, slack) for slack in _SLACKS]
    if name == "gpipe" and (is_in_turn or replicas.microbatches == 1):
        styles = [Style("gpipe")]
    elif name in _CLASSIC and is_in_turn and (laps == 1 or replicas.microbatches % depth == 0):
        styles = [Style("1f1b")]
    return min((fit_freely(model, replicas, pieces, style, "never") for style in styles), key=rank)
