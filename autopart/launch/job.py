"""What each rank is to do."""

from collections.abc import Callable
from typing import Any, NamedTuple

JOB_FILE = "job.pickle"
FAILURE_FILE = "failure.pickle"


class Job(NamedTuple):
    work: Callable[[Any], None]  # takes the rank's transport, and can be pickled
    ranks: int
    device: str | None
    timeout: float
    threads: int | None = None
