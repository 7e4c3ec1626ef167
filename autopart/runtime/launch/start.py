"""Starting a job's ranks, or being one of those that torchrun has started."""

import os
from typing import Any

import torch

from autopart.runtime.comm.transport import DistributedTransport, check_available
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally


def start(job: Job) -> Any:
    check_available(job.device)
    if "RANK" not in os.environ:
        return run_locally(job)
    if job.threads:
        torch.set_num_threads(job.threads)
    transport = DistributedTransport(job.ranks, job.device, job.timeout)
    result = job.work(transport)
    transport.close()
    return result
