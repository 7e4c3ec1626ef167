"""Whether a stored profile or plan suits the model and the options that it is given with."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from autopart.api.options import Devices
from autopart.errors import AutopartError
from autopart.ir.plan import Anchor, Plan, PlanDraft
from autopart.ir.profile import Profile
from autopart.ir.sizes import BATCH
from autopart.solve import PlanOptions
from autopart.solve.editing import revised
from autopart.solve.explain.shortfall import check_fits

if TYPE_CHECKING:
    from autopart.frontend.sources import Original


def check_nothing_to_solve(
    plan: PlanDraft, devices: int | None, hardware: Devices, planning: PlanOptions
) -> None:
    if devices not in (None, len(plan.cluster.devices)):
        raise AutopartError(
            f"That plan is for {len(plan.cluster.devices)} devices, not {devices}. Leave out -n."
        )
    plain = PlanOptions(
        inference=planning.inference,
        target=planning.target and plan.target,
        autocast=planning.autocast and plan.autocast,
        compile=planning.compile and plan.compiled,
    )
    if planning != plain or dataclasses.replace(hardware, hardware="") != Devices():
        raise AutopartError(
            "A given plan is used as it is. Leave out the options for the solver and the devices."
        )


def check_autocast(given: Profile | Plan, autocast: str) -> None:
    if given.autocast != autocast:
        made = f"with --autocast {given.autocast}" if given.autocast else "without --autocast"
        raise AutopartError(
            f"That {given.FORMAT} was made {made}. Make it again with --autocast {autocast}."
        )


def check_outline(given: Profile | Plan, original: Original) -> None:
    """Compare what can be known without capturing the model."""
    source, model = original.source, original.model
    if isinstance(given, Profile):
        shapes = {
            name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)
        }
        stored = {w.name: w.shape for w in given.weights.values() if w.is_parameter}
        is_alike = stored.items() <= shapes.items() and len(stored) == len(list(model.parameters()))
    else:
        paths = dict(model.named_modules(remove_duplicate=False))
        is_alike = all(stage.start.module in paths for stage in given.stages)
    if source.task and not original.has_given_batch:
        asked = {BATCH: source.microbatch_size, "seq": source.seq_len, "target": source.target_len}
        is_alike &= all(given.sizes.get(name, size) == size for name, size in asked.items() if size)
    if not is_alike:
        raise _of_another(given)


def check_graph(given: Profile | Plan, fingerprint: str) -> None:
    if given.graph != fingerprint:
        raise _of_another(given)


def carried_over(plan: Plan, plain: Profile, profile: Profile) -> Plan:
    """Give a plan that was made from a profile without autocast to the profile with it."""
    stages = [replace(stage, start=_moved(stage.start, plain, profile)) for stage in plan.stages]
    draft = replace(PlanDraft(**asdict(plan)), graph=profile.graph, stages=tuple(stages))
    try:
        moved = revised(draft, profile)
    except ValueError as error:
        raise AutopartError(
            f"The plan's cuts do not suit the model under autocast: {error}. "
            f"Partition with --autocast {profile.autocast}, and without a plan."
        ) from error
    check_fits(moved)
    return moved


def _moved(start: Anchor, plain: Profile, profile: Profile) -> Anchor:
    """Under autocast a graph has the same ops, and also conversions that were idle without it."""

    def paths(of: Profile) -> list[str]:
        return [of.calls[node.call].path for node in of.nodes]

    old = [at for at, path in enumerate(paths(plain)) if path == start.module][start.position]
    others_before = sum(node.op != "to" for node in plain.nodes[:old])
    others = [at for at, node in enumerate(profile.nodes) if node.op != "to"]
    bounds = [-1, *others, len(profile.nodes) - 1][min(others_before, len(others)) :]
    new_paths = paths(profile)
    alike = (
        at
        for at in range(bounds[0] + 1, bounds[1])
        if (new_paths[at], profile.nodes[at].scope) == (start.module, plain.nodes[old].scope)
    )
    new = next(alike, bounds[1])
    return Anchor(new_paths[new], new_paths[:new].count(new_paths[new]))


def _of_another(given: Profile | Plan) -> AutopartError:
    sizes = ", ".join(f"{name} {size}" for name, size in given.sizes.items())
    return AutopartError(
        f"That {given.FORMAT} is of another model or workload: {given.model}, {sizes}, "
        f"{given.dtype}. Give the same model and options as it was made with, or make it again."
    )
