"""One rank of a verification. Its arguments are the folder that holds the job, and its rank."""

import contextlib
import datetime
import pickle
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from autopart.common.fixed_draws import FixedDraws
from autopart.errors import AutopartError
from autopart.runtime.pipeline import Pipeline
from autopart.verification.trials import Trial, results_of

JOB_FILE = "job.pickle"


class Job(NamedTuple):
    bundle: Path
    weights: Path | None
    trials: list[Trial]
    ranks: int
    on_gpu: bool
    timeout: float


def run(folder: Path, rank: int) -> int:
    job: Job = pickle.loads((folder / JOB_FILE).read_bytes())
    warnings.simplefilter("ignore")
    pipeline = None
    try:
        dist.init_process_group(
            "nccl" if job.on_gpu else "gloo",
            init_method=(folder / "rendezvous").as_uri(),
            rank=rank,
            world_size=job.ranks,
            timeout=datetime.timedelta(seconds=job.timeout),
        )
        device = f"cuda:{rank}" if job.on_gpu else "cpu"
        torch.backends.cudnn.allow_tf32 = False  # the original runs on the CPU, in full precision
        pipeline = Pipeline(job.bundle, job.weights, device=device, timeout=job.timeout)
        for number, trial in enumerate(job.trials):
            torch.save(_results(pipeline, trial), folder / f"{number}.{rank}.pt")
    except Exception as error:
        if isinstance(error, AutopartError):
            message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        else:
            message = "".join(traceback.format_exception(error, limit=-3)).strip()
        # Only the first to fail gets to write. The others fail because it has.
        with contextlib.suppress(FileExistsError), (folder / "failure").open("xb") as file:
            pickle.dump((message, pipeline is None), file)
        return 1
    dist.barrier()
    dist.destroy_process_group()
    return 0


def _results(pipeline: Pipeline, trial: Trial) -> dict[str, dict[str, Any]]:
    pipeline.train(trial.training)
    pipeline.zero_grad()
    with FixedDraws():
        if not trial.backward:
            outputs = results_of(pipeline.predict(trial.named))
            return (
                {"outputs": outputs}
                if pipeline.rank in (0, len(pipeline.plan.cluster.devices) - 1)
                else {}
            )
        loss = pipeline.step(trial.named)
    return {
        "loss": results_of({"loss": loss}),
        "gradients": {
            n: p.grad if p.grad is None else p.grad.cpu() for n, p in pipeline.named_parameters()
        },
        "buffers": {name: buffer.cpu() for name, buffer in pipeline.named_buffers()},
    }


def main() -> None:
    sys.exit(run(Path(sys.argv[1]), int(sys.argv[2])))
