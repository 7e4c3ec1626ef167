"""Starting a job's ranks, or being one of those that torchrun has started."""

import os
from typing import Any

import torch

from autopart.process.threads import using_threads
from autopart.runtime.comm.transport import DistributedTransport, check_available
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally


def start(job: Job) -> Any:
    """Return rank 0's result, or under torchrun this rank's."""
    if "RANK" not in os.environ:
        check_available(job.device)  # each rank would refuse it too, but only seconds later
        return run_locally(job)
    with using_threads(job.threads or torch.get_num_threads()):
        transport = DistributedTransport(job.ranks, job.device, job.timeout)
        result = job.work(transport)
        transport.close()
    return result
