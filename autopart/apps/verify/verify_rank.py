"""One rank of a verification."""

import warnings
from pathlib import Path

import torch
from torch import Tensor

from autopart.apps.verify import stale_steps
from autopart.apps.verify.run_conditions import Conditions
from autopart.apps.verify.trials import Results, Trial, results_of, step_results
from autopart.ops.dtypes import dtype_named
from autopart.ops.fixed_draws import FixedDraws
from autopart.runtime.comm.transport import Transport
from autopart.runtime.pipeline import Pipeline


def run_trials(
    bundle: Path,
    weights: Path | None,
    trials: list[Trial],
    overlapping: Trial | None,
    folder: Path,
    conditions: Conditions,
    transport: Transport,
) -> None:
    """Run each trial, and save its results in `folder` as TRIAL.RANK.pt."""
    with warnings.catch_warnings(action="ignore"), conditions.kernels():
        pipeline = Pipeline(bundle, weights, transport=transport)
        pipeline.loss_scale = conditions.loss_scale
        for number, trial in enumerate(trials):
            torch.save(_results(pipeline, trial), folder / f"{number}.{pipeline.rank}.pt")
        if overlapping:
            with FixedDraws():
                found = stale_steps.of_pipeline(pipeline, overlapping)
            torch.save(found, folder / f"{len(trials)}.{pipeline.rank}.pt")


def _gradients(pipeline: Pipeline) -> dict[str, Tensor | None]:
    """Return those of this rank's parameters, each whole and with this rank's own elements."""
    own = {name: parameter.grad for name, parameter in pipeline.named_parameters()}
    if not pipeline.plan.layout_flags:
        return own
    dtypes = {
        each.name: dtype_named(each.dtype) for each in pipeline.bundle.interface.state.values()
    }
    whole = pipeline.full_gradients()
    return own | {name: each.to("cpu", dtypes[name]) for name, each in whole if name in own}


def _results(pipeline: Pipeline, trial: Trial) -> Results:
    pipeline.train(trial.training).zero_grad()
    with FixedDraws():
        if trial.backward:
            loss = pipeline.step(trial.inputs)
            return step_results(loss, _gradients(pipeline), pipeline)
        outputs = results_of(pipeline.predict(trial.inputs))
    # Every rank gets the same outputs, and they are large.
    return {"outputs": outputs} if pipeline.rank in (0, pipeline.transport.size - 1) else {}
