"""One rank of a verification."""

import warnings
from pathlib import Path
from typing import Any

import torch

from autopart.apps.verify.run_conditions import Conditions
from autopart.apps.verify.trials import Trial, results_of
from autopart.ops.fixed_draws import FixedDraws
from autopart.runtime.comm.transport import Transport
from autopart.runtime.pipeline import Pipeline


def run_trials(
    bundle: Path,
    weights: Path | None,
    trials: list[Trial],
    folder: Path,
    conditions: Conditions,
    transport: Transport,
) -> None:
    warnings.simplefilter("ignore")
    pipeline = Pipeline(bundle, weights, transport=transport)
    pipeline.loss_scale = conditions.loss_scale
    with conditions.kernels():
        for number, trial in enumerate(trials):
            torch.save(_results(pipeline, trial), folder / f"{number}.{pipeline.rank}.pt")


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
