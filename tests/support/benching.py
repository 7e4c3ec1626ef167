"""Several benchmarks in one start of real ranks."""

import gc
from unittest import mock

import autopart
from autopart.apps.bench import benchmark


def bench_each(calls, transport):
    """On a rank that is running, return `autopart.bench(**call)` for each call."""
    found = []
    with mock.patch.object(benchmark, "start", lambda job: job.work(transport)):
        for call in calls:
            gc.collect()  # or the last one's tensors would be freed during this one's step
            found.append(autopart.bench(**call))
    return found
