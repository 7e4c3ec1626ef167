"""What the functions that start ranks have in common."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopart.ir.files import StrPath

if TYPE_CHECKING:
    from autopart.apps.data.run_options import RunOptions


def is_first_rank() -> bool:
    """Say whether this process is to print and write: it is alone, or torchrun's rank 0."""
    return os.environ.get("RANK", "0") == "0"


def on_ranks(work: Any, folder: StrPath, data: list[StrPath | None], running: RunOptions) -> None:
    """Run `work(transport)` on each of a bundle's ranks, once the data files are seen to open."""
    from autopart.apps.data.sources import check_readable
    from autopart.runtime.launch.job import Job
    from autopart.runtime.launch.start import start
    from autopart.runtime.loading.bundle import Bundle

    ranks = len(Bundle(folder).plan.cluster.devices)
    for path in filter(None, data):
        check_readable(Path(path))
    start(Job(work, ranks, running.device, running.timeout, running.threads))
