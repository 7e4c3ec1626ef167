"""Reading a plan. One that has been edited is checked against its profile and simulated again."""

import contextlib
import warnings
from pathlib import Path

from msgspec.structs import replace

from autopart.errors import AutopartError, AutopartWarning, FileError
from autopart.ir import files
from autopart.ir.manifest import MANIFEST_FILE, PLAN_FILE, PROFILE_FILE, Manifest
from autopart.ir.plan import Plan, PlanDraft
from autopart.ir.profile import Profile
from autopart.ir.schedule import PostOrderError, Schedule
from autopart.ir.targets import OWN_RUNTIME, TARGETS
from autopart.solve.cost.weights import sums_in_float32
from autopart.solve.editing import revised
from autopart.solve.explain.shortfall import check_fits
from autopart.solve.explain.timeline import stored_pipeline
from autopart.solve.schedule.post_order import in_global_order


def read_draft(path: Path) -> PlanDraft:
    """`path` is a plan file or a bundle."""
    return files.read(PlanDraft, path / PLAN_FILE if path.is_dir() else path, lenient=True)


def own_profile(draft: PlanDraft, path: Path) -> Profile | None:
    """Return the profile that a plan names, or the one beside it, if that is still its own."""
    folder = path if path.is_dir() else path.parent
    places = (folder / name for name in (draft.profile, PROFILE_FILE) if name)
    profiles = (files.read(Profile, place) for place in places if place.is_file())
    return next((profile for profile in profiles if profile.graph == draft.graph), None)


def read_plan(path: Path, profile: Profile | None = None) -> Plan:
    draft = read_draft(path)
    if draft.is_edited:
        profile = profile or own_profile(draft, path)
    return settled(draft, profile, str(path / PLAN_FILE if path.is_dir() else path))


def check_unedited(path: Path, remedy: str, but_for: PlanDraft | None = None) -> None:
    """Raise if writing a plan there would lose someone's edits."""
    if not path.is_file() or not path.stat().st_size:
        return
    with contextlib.suppress(FileError):
        if not (draft := read_draft(path)).is_edited or draft == but_for:
            return
    raise FileError(f"{path} has been edited. {remedy}")


def settled(draft: PlanDraft, profile: Profile | None, name: str) -> Plan:
    if draft.is_edited and profile is None:
        raise FileError(
            f"{name} has been edited, and simulating it again needs its profile. "
            "Give that with --profile."
        )
    try:
        if not draft.is_edited:
            _warn_if_gradients_outgrow(plan := _as_stored(draft), name)
            return plan
        assert profile is not None
        plan = revised(draft, profile)
    except (ValueError, AutopartError) as error:
        problem = str(error).rstrip(".")
        problem += "." * (not problem.endswith("?"))
        raise FileError(
            f"{name} is not a valid plan: {problem} Mend that, or undo the edit."
        ) from error
    warnings.warn(
        f"{name} has been edited, so it was simulated again.", AutopartWarning, stacklevel=3
    )
    return plan


def _as_stored(draft: PlanDraft) -> Plan:
    """A plan without one global order of posts gets it. Its work and its prediction stay."""
    with contextlib.suppress(PostOrderError):
        return draft.sealed()
    schedule = draft.schedule
    pipeline = stored_pipeline(draft, draft.transfers, OWN_RUNTIME)
    actions = in_global_order(pipeline, schedule.actions())
    ordered = Schedule.of(schedule.name, schedule.microbatches, actions)
    return replace(draft, schedule=ordered).sealed()


def _warn_if_gradients_outgrow(plan: Plan, name: str) -> None:
    """A plan of format version 1 counts a 16-bit weight's gradient at half its master copy."""
    if not sums_in_float32(TARGETS[plan.target]):
        return
    for place, device in enumerate(plan.prediction.devices):
        gradients, masters = (device.memory.get(k, 0) for k in ("gradients", "master copies"))
        if gradients < masters and device.peak_memory + masters // 2 > plan.usable_memory(place):
            message = (
                f"{name} counts 16-bit gradients, and they add up in float32, for which device "
                f"{place} may have no room. Plan it again."
            )
            warnings.warn(message, AutopartWarning, stacklevel=4)
            return


def read_bundle(folder: Path) -> tuple[Manifest, Plan]:
    if not (folder / MANIFEST_FILE).exists():
        raise FileError(
            f"{folder} is not a bundle. `autopart partition MODEL -n N -o DIR` writes one."
        )
    manifest, plan = files.read(Manifest, folder / MANIFEST_FILE), read_plan(folder)
    if plan.layout != manifest.layout:
        raise FileError(
            f"The cuts or recomputed blocks in {folder / PLAN_FILE} are not the stage files'. "
            "Write them again, with `autopart partition MODEL --plan FILE`."
        )
    if plan.autocast != manifest.interface.autocast:
        raise FileError(
            f"The `autocast` in {folder / PLAN_FILE} is not the stage files'. "
            "Undo the edit, and partition again with --autocast."
        )
    check_fits(plan)
    return manifest, plan
