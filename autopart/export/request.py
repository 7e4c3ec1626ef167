"""What each exporter is given, and what it returns."""

import dataclasses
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
