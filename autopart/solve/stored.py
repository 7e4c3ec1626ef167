"""Reading a plan. One that has been edited is checked against its profile and simulated again."""

import contextlib
import warnings
from pathlib import Path

from msgspec.structs import replace

from autopart.errors import AutopartError, AutopartWarning, FileError
from autopart.ir import files
from autopart.ir.manifest import MANIFEST_FILE, PLAN_FILE, PROFILE_FILE, Manifest
from autopart.ir.plan import Plan, UncheckedPlan
from autopart.ir.profile import Profile
from autopart.ir.schedule import PostOrderError, Schedule
from autopart.ir.targets import OWN_RUNTIME, TARGETS
from autopart.solve.editing import revised
from autopart.solve.explain.shortfall import check_fits
from autopart.solve.explain.timeline import stored_pipeline
from autopart.solve.schedule.post_order import in_global_order


def read_unchecked(path: Path) -> UncheckedPlan:
    """Return a plan as it is written. `path` is a plan file or a bundle."""
    return files.read(UncheckedPlan, _plan_file(path), lenient=True)


def own_profile(plan: UncheckedPlan, path: Path) -> Profile | None:
    """Return the profile that a plan names, or the one beside it, if that is still its own."""
    profiles = (files.read(Profile, each) for each in profile_paths(plan, path))
    return next((profile for profile in profiles if profile.graph == plan.graph), None)


def profile_paths(plan: UncheckedPlan, path: Path) -> list[Path]:
    """Return the files that may be the profile of the plan at `path`."""
    paths = (_plan_file(path).parent / name for name in (plan.profile, PROFILE_FILE) if name)
    return [each for each in paths if each.is_file()]


def read_plan(path: Path, profile: Profile | None = None) -> Plan:
    """Return the checked plan in a file or a bundle. Only an edited one needs a profile."""
    plan, name = read_unchecked(path), str(_plan_file(path))
    if not plan.is_edited:
        return _as_stored(plan, name)
    return _as_edited(plan, profile or own_profile(plan, path), name)


def checked(plan: UncheckedPlan, profile: Profile | None, name: str) -> Plan:
    """As `read_plan`, for one that has been read already. Messages call it `name`."""
    return _as_edited(plan, profile, name) if plan.is_edited else _as_stored(plan, name)


def check_unedited(path: Path, remedy: str, but_for: UncheckedPlan | None = None) -> None:
    """Raise if writing a plan there would lose someone's edits."""
    if not path.is_file() or not path.stat().st_size:
        return
    with contextlib.suppress(FileError):
        if not (plan := read_unchecked(path)).is_edited or plan == but_for:
            return
    raise FileError(f"{path} has been edited. {remedy}")


def _plan_file(path: Path) -> Path:
    return path / PLAN_FILE if path.is_dir() else path


def _invalid(name: str, error: Exception) -> FileError:
    problem = str(error).rstrip(".")
    stop = "" if problem.endswith("?") else "."
    return FileError(f"{name} is not a valid plan: {problem}{stop} Mend that, or undo the edit.")


def _as_edited(edited: UncheckedPlan, profile: Profile | None, name: str) -> Plan:
    if profile is None:
        raise FileError(
            f"{name} has been edited, and simulating it again needs its profile. "
            "Give that with --profile."
        )
    try:
        plan = revised(edited, profile)
    except (ValueError, AutopartError) as error:
        raise _invalid(name, error) from error
    message = f"{name} has been edited, so it was simulated again."
    warnings.warn(message, AutopartWarning, stacklevel=4)
    return plan


def _as_stored(stored: UncheckedPlan, name: str) -> Plan:
    try:
        plan = stored.checked()
    except PostOrderError:  # an older plan gets the global order; its work and prediction stay
        pipeline, old = stored_pipeline(stored, stored.transfers, OWN_RUNTIME), stored.schedule
        ordered = Schedule.of(old.name, old.microbatches, in_global_order(pipeline, old.actions()))
        plan = replace(stored, schedule=ordered).sealed()
    except ValueError as error:
        raise _invalid(name, error) from error
    if (pp_rank := _short_of_float32_gradients(plan)) is not None:
        message = (
            f"{name} counts 16-bit gradients, and they add up in float32, for which device "
            f"{pp_rank} may have no room. Plan it again."
        )
        warnings.warn(message, AutopartWarning, stacklevel=4)
    return plan


def _short_of_float32_gradients(plan: Plan) -> int | None:
    """Return a device that only fits with 16-bit gradients, as format version 1 counted them.

    The version cannot tell: `partition --plan` writes those old figures under the newest one.
    """
    for pp_rank, device in enumerate(plan.prediction.devices):
        gradients, masters = (device.memory.get(k, 0) for k in ("gradients", "master copies"))
        is_undercounted = TARGETS[plan.target].sums_in_float32 and gradients < masters
        if is_undercounted and device.peak_memory + masters // 2 > plan.usable_memory(pp_rank):
            return pp_rank
    return None


def read_bundle(folder: Path) -> tuple[Manifest, Plan]:
    """Return a bundle's manifest and plan, or raise if the plan no longer suits its stage files."""
    if not (folder / MANIFEST_FILE).exists():
        remedy = "`autopart partition MODEL -n N -o DIR` writes one."
        raise FileError(f"{folder} is not a bundle. {remedy}")
    manifest, plan = files.read(Manifest, folder / MANIFEST_FILE), read_plan(folder)
    if plan.layout != manifest.layout:
        raise FileError(
            f"The cuts, the layout or the recomputation in {folder / PLAN_FILE} are not the stage "
            "files'. Write them again, with `autopart partition MODEL --plan FILE`."
        )
    if plan.autocast != manifest.interface.autocast:
        raise FileError(
            f"The `autocast` in {folder / PLAN_FILE} is not the stage files'. "
            "Undo the edit, and partition again with --autocast."
        )
    check_fits(plan)
    return manifest, plan
