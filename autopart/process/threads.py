"""The number of CPU threads that torch uses."""

import contextlib
import os
from collections.abc import Iterator

import torch


def cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


def threads_for(ranks: int) -> int:
    """Return a rank's share of this host's cores."""
    return max(cores() // ranks, 1)


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
