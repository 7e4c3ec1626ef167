"""Starting a job's ranks, or being one of those that torchrun has started."""

import os
from typing import Any

import torch

from autopart.errors import AutopartError
from autopart.launch.job import Job
from autopart.launch.local import run_locally
from autopart.runtime.transport import DistributedTransport


def start(job: Job) -> Any:
    if job.device == "cuda" and not torch.cuda.is_available():
        raise AutopartError("There is no GPU here that torch can use. Give --device cpu.")
    if "RANK" not in os.environ:
        return run_locally(job)
    if job.threads:
        torch.set_num_threads(job.threads)
    transport = DistributedTransport(job.ranks, job.device, job.timeout)
    result = job.work(transport)
    transport.close()
    return result
