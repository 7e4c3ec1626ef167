"""Opening stored plans and profiles."""

from __future__ import annotations

from pathlib import Path

from autopart.ir import files
from autopart.ir.files import StrPath
from autopart.ir.manifest import PROFILE_FILE
from autopart.ir.plan import Plan
from autopart.ir.profile import Profile
from autopart.solve import stored


def read_plan(path: StrPath, profile: StrPath | None = None) -> Plan:
    """Return the plan in a plan file or in a bundle."""
    return stored.read_plan(Path(path), None if profile is None else read_profile(profile))


def read_profile(given: Profile | StrPath) -> Profile:
    """Return the profile in a profile file or in a bundle."""
    return given if isinstance(given, Profile) else files.read(Profile, profile_file(given))


def profile_file(path: StrPath) -> Path:
    return Path(path, PROFILE_FILE) if Path(path).is_dir() else Path(path)
