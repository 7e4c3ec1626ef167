"""What each rank is to do."""

from collections.abc import Callable
from typing import Any, NamedTuple

JOB_FILE = "job.pickle"
RESULT_FILE = "result.pickle"
FAILURE_FILE = "failure.pickle"


class Job(NamedTuple):
    work: Callable[[Any], Any]  # takes the rank's transport. It and its result can be pickled.
    ranks: int
    device: str | None
    timeout: float
    threads: int | None = None
