"""Reading a plan. One that has been edited is checked against its profile and simulated again."""

import warnings
from pathlib import Path

from msgspec.structs import asdict, replace

from autopart.errors import AutopartError, AutopartWarning, FileError
from autopart.schema import files
from autopart.schema.manifest import MANIFEST_FILE, PLAN_FILE, PROFILE_FILE, Manifest
from autopart.schema.plan import Plan, PlanDraft
from autopart.schema.profile import Profile
from autopart.solve.editing import revised
from autopart.solve.shortfall import check_fits


def read_draft(path: Path) -> PlanDraft:
    """`path` is a plan file or a bundle."""
    return files.read(PlanDraft, path / PLAN_FILE if path.is_dir() else path, lenient=True)


def read_plan(path: Path, profile: Profile | None = None) -> Plan:
    """The profile is by default the one that the plan names, or the one beside it."""
    draft, file = read_draft(path), path / PLAN_FILE if path.is_dir() else path
    if draft.is_edited and profile is None:
        places = [file.parent / name for name in (draft.profile, PROFILE_FILE) if name]
        if not (found := next((place for place in places if place.is_file()), None)):
            raise FileError(
                f"{file} has been edited, and simulating it again needs its profile. "
                "Give that with --profile."
            )
        profile = files.read(Profile, found)
    return settled(draft, profile, str(file))


def settled(draft: PlanDraft, profile: Profile | None, name: str) -> Plan:
    try:
        if not draft.is_edited:
            return Plan(**asdict(replace(draft, profile="")))
        assert profile is not None
        plan = revised(draft, profile)
    except (ValueError, AutopartError) as error:
        problem = str(error).rstrip(".")
        raise FileError(f"{name} is not a valid plan: {problem}. {Plan.REMEDY}") from error
    warnings.warn(
        f"{name} has been edited, so it was simulated again.", AutopartWarning, stacklevel=3
    )
    return plan


def read_bundle(folder: Path) -> tuple[Manifest, Plan]:
    if not (folder / MANIFEST_FILE).exists():
        raise FileError(
            f"{folder} is not a bundle. `autopart partition MODEL -n N -o DIR` writes one."
        )
    manifest, plan = files.read(Manifest, folder / MANIFEST_FILE), read_plan(folder)
    if plan.layout != manifest.layout:
        raise FileError(
            f"The cuts in {folder / PLAN_FILE} are not those of the stage files. "
            "Write them again, with `autopart partition MODEL --plan FILE`."
        )
    check_fits(plan)
    return manifest, plan
