"""One rank of `autopart train`."""

import contextlib
import importlib.util
from pathlib import Path
from typing import Any

import msgspec

from autopart.apps.data.run_options import DataOptions, RunOptions, SavingOptions, TrainingOptions
from autopart.apps.tasks.model import TaskModel
from autopart.apps.train.output_folder import CHECKPOINT_FOLDER, OutputFolder
from autopart.apps.train.resuming import RunRecord, overlaid
from autopart.apps.train.training_run import TrainingRun
from autopart.errors import AutopartError
from autopart.ir.files import StrPath
from autopart.report import progress
from autopart.runtime.checkpoint.merging import check_can_merge
from autopart.runtime.checkpoint.saving import check_adapter_covers
from autopart.runtime.checkpoint.shards import make_shared_folder
from autopart.runtime.comm.agreement import alike_on_all
from autopart.runtime.comm.collectives import on_first
from autopart.runtime.comm.transport import Transport
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.pipeline import Pipeline


def train(
    folder: Path,
    data: Path,
    out: Path,
    data_options: DataOptions,
    run_options: RunOptions,
    training: TrainingOptions,
    saving: SavingOptions,
    transport: Transport,
    pipeline: type[Pipeline] = Pipeline,
) -> None:
    """Train on the rows of `data`, and write the model to `out`. Checks come before any loading."""
    is_first, output = transport.rank == 0, OutputFolder(out, saving.resume)
    with contextlib.closing(output):
        stored = on_first(transport, f"checking {out}", output.earlier_run)
        transport.note(f"reading {data}")
        with progress.step(f"Reading {data}", is_first):
            run = _prepared(folder, data, data_options, run_options, training, saving, stored)
        with alike_on_all(transport, "The ranks have different data files or options.") as compare:
            compare(run.fingerprint())
        if is_first:
            run.print_overview()
        make_shared_folder(transport, out)
        on_first(transport, f"claiming {out}", output.claim)
        run.load(pipeline, out / CHECKPOINT_FOLDER, transport)
        run.train(out)


def check_only(
    folder: Path,
    data: Path,
    out: Path,
    data_options: DataOptions,
    run_options: RunOptions,
    training: TrainingOptions,
    saving: SavingOptions,
) -> None:
    """Do what `train` does before it loads the weights."""
    with contextlib.closing(OutputFolder(out, saving.resume)) as output:
        stored = output.earlier_run()
    with progress.step(f"Reading {data}", True):
        run = _prepared(folder, data, data_options, run_options, training, saving, stored)
    run.print_overview()


def _prepared(
    folder: Path,
    data: Path,
    data_options: DataOptions,
    run_options: RunOptions,
    training: TrainingOptions,
    saving: SavingOptions,
    stored: Any,
) -> TrainingRun:
    bundle, weights = Bundle(folder), run_options.weights
    if earlier := msgspec.convert(stored, RunRecord | None):
        data_options = overlaid(data_options, earlier.data_options)
        saving = overlaid(saving, earlier.saving_options)
    _check_options(bundle, saving, weights)
    model = TaskModel(bundle, weights, data_options)
    return TrainingRun(model, data, training, saving, earlier, weights)


def _check_options(bundle: Bundle, saving: SavingOptions, weights: StrPath | None) -> None:
    if bundle.plan.inference:
        raise AutopartError("This bundle was planned for inference. Partition without --inference.")
    if not any(tensor.trainable for tensor in bundle.interface.state.values()):
        raise AutopartError(
            "Every parameter of this model is frozen, so there is nothing to train."
        )
    check_adapter_covers(bundle)
    if saving.from_scratch and weights:
        raise AutopartError("Give either --weights or --from-scratch, not both.")
    if saving.from_scratch and bundle.source.lora:
        raise AutopartError(
            "An adapter needs the weights that it adapts. Leave out --from-scratch."
        )
    if saving.merge:
        check_can_merge(bundle)
    if saving.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise AutopartError("--tensorboard needs that package. Run `pip install tensorboard`.")
