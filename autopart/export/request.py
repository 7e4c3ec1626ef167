"""What each exporter is given, and what it returns."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from autopart.ir.manifest import Manifest
from autopart.ir.plan import Plan
from autopart.solve.schedule.fitting import Candidate


@dataclasses.dataclass(frozen=True)
class ExportRequest:
    folder: Path
    manifest: Manifest
    plan: Plan
    candidate: Candidate  # the plan in the solver's terms, within the target's limits
    out: Path


class Written(NamedTuple):
    text: str
    usage: list[str]  # the lines that show how to use it


def as_flags(options: Mapping[str, object]) -> list[list[str]]:
    """Return each option that is set as the words of a command line."""
    given = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value}
    return [[flag] if value is True else [flag, str(value)] for flag, value in given.items()]
