"""One rank of `autopart train`."""

import contextlib
import json
import math
import time
import warnings
from pathlib import Path
from typing import Any

import msgspec
import torch

from autopart.apps.data.encoding import Encoded, Encoder
from autopart.apps.data.labels import Labels
from autopart.apps.data.rows import Row, Rows
from autopart.apps.data.run_options import DataOptions, RunOptions, SavingOptions, TrainingOptions
from autopart.apps.data.text_model import CLASSIFICATION, TextModel
from autopart.apps.train.log import LOG_FILE, open_log
from autopart.apps.train.resuming import CHECKPOINT_FOLDER, RunRecord, earlier_run, overlaid
from autopart.apps.train.settings import Settings
from autopart.errors import AutopartError, AutopartWarning
from autopart.ir import files
from autopart.report import progress
from autopart.runtime.checkpoint.saving import check_adapter_covers
from autopart.runtime.checkpoint.shards import make_shared_folder
from autopart.runtime.comm.agreement import alike_on_all
from autopart.runtime.comm.collectives import gather, on_first
from autopart.runtime.comm.transport import Transport
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import local_of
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
) -> None:
    """Train on the rows of `data`, and write the model to `out`. Checks come before any loading."""
    bundle, is_first, weights = Bundle(folder), transport.rank == 0, run_options.weights
    _check_trainable(bundle)
    if saving.from_scratch and weights:
        raise AutopartError("Give either --weights or --from-scratch, not both.")
    stored = on_first(transport, f"checking {out}", lambda: earlier_run(out, saving.resume))
    if earlier := msgspec.convert(stored, RunRecord | None):
        data_options = overlaid(data_options, earlier.data_options)
        saving = overlaid(saving, earlier.saving_options)
    transport.note(f"reading {data}")
    with progress.step(f"Reading {data}", is_first):
        run = TrainingRun(TextModel(bundle, weights, data_options), data, saving, earlier)
    asked = vars(training) | {"batch_size": data_options.batch_size}
    settings = Settings.of(bundle.plan, run.rows, asked, vars(earlier.settings) if earlier else {})
    with alike_on_all(transport, "The ranks have different data files or options.") as compare:
        compare(repr((settings, saving.save_every, saving.eval_every, bool(run.held_out))).encode())
    make_shared_folder(transport, out)

    torch.manual_seed(settings.seed)
    with progress.step("Loading the weights", is_first):
        pipe = Pipeline(
            folder,
            out / CHECKPOINT_FOLDER if earlier else weights,
            from_scratch=saving.from_scratch and not earlier,
            seed=settings.seed,
            transport=transport,
        )
        optimizer = settings.optimizer(pipe)
        if earlier:
            pipe.restore(out / CHECKPOINT_FOLDER, optimizer)
    run.train(pipe, optimizer, settings, out)


def _check_trainable(bundle: Bundle) -> None:
    if bundle.plan.inference:
        raise AutopartError("This bundle was planned for inference. Partition without --inference.")
    if not any(tensor.trainable for tensor in bundle.interface.state.values()):
        raise AutopartError(
            "Every parameter of this model is frozen, so there is nothing to train."
        )
    check_adapter_covers(bundle)


class TrainingRun:
    """Reads and checks the data files when it is made. `train` then runs the steps."""

    def __init__(
        self, model: TextModel, data: Path, saving: SavingOptions, earlier: RunRecord | None
    ) -> None:
        self._model, self._saving, self._done = model, saving, earlier.step if earlier else 0
        names = earlier.classes if earlier else None
        self._labels = Labels(model.config, names) if model.task == CLASSIFICATION else None
        self._encoder, self._has_warned = Encoder(model, self._labels), False
        if earlier:
            model.generation = earlier.generation
        if earlier and not model.options.max_length:
            self._encoder.longest, self._encoder.longest_target = earlier.lengths
        self.rows = self._read(data)
        if self._labels:
            self._labels.settle()
        self.held_out = self._read(Path(saving.eval_data)) if saving.eval_data else None

    def _read(self, path: Path) -> Rows:
        def check(row: Row) -> None:
            self._encoder.check(row.cells[:-1] if self._labels else row.cells)
            if self._labels:
                self._labels.see(row.cells[-1])

        model = self._model
        return Rows(path, model.columns(with_target=True), model.options.encoding, check)

    def train(
        self, pipe: Pipeline, optimizer: torch.optim.Optimizer, settings: Settings, out: Path
    ) -> None:
        self._pipe, self._optimizer, self._settings = pipe, optimizer, settings
        self._print_overview()
        is_first, saving, last = pipe.rank == 0, self._saving, settings.steps
        if self._done > last:
            raise AutopartError(f"The run is at step {self._done}, which is past {last}.")
        log = open_log(out / LOG_FILE, self._done, last) if is_first else contextlib.nullcontext()
        with log as add:
            for step in range(self._done + 1, last + 1):
                record = self._step(step)
                between = saving.eval_every or settings.steps_in_epoch
                if self.held_out and (step % between == 0 or step == last):
                    record |= self._evaluate(self.held_out)
                if add:
                    add(record)
                if saving.save_every and (step % saving.save_every == 0 or step == last):
                    pipe.save(out / CHECKPOINT_FOLDER, optimizer, self._run_record(step))
        with progress.step(f"Writing {out}", is_first):
            pipe.save_pretrained(out)
            on_first(pipe.transport, f"writing to {out}", lambda: self._save_text_settings(out))
        if is_first:
            print(f"Wrote the model to {out}, and each step's figures to {out / LOG_FILE}.")

    def _print_overview(self) -> None:
        pipe, settings = self._pipe, self._settings
        sizes = [(local_of(p).numel(), p.requires_grad) for p in pipe.parameters()]
        own = sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)
        sizes_by_rank = gather(pipe.transport, own)
        if pipe.rank != 0:
            return
        for rank, (held, trained) in enumerate(sizes_by_rank):
            share = f", {trained:,} trained" if trained < held else ""
            print(f"Rank {rank}: {held:,} parameters{share}")
        resumed = f", resumed after step {self._done}" if self._done else ""
        print(
            f"{self._model.task} on {settings.rows:,} rows of {', '.join(self.rows.columns)}: "
            f"{settings.steps:,} steps of {min(settings.batch_size, settings.rows)} rows, "
            f"{pipe.plan.optimizer} at {settings.lr:g}{resumed}",
            flush=True,
        )

    def _encoded(self, file: Rows, rows: list[Row], seed: int) -> Encoded:
        encoded = self._encoder.for_training(file, rows, self._pipe.training, seed)
        if encoded.cut_lines and not self._has_warned and self._pipe.rank == 0:
            self._has_warned = True
            message = (
                f"{file.path}, line {encoded.cut_lines[0]} is cut to the lengths that were "
                "planned, or to --max-length. The log counts such rows."
            )
            warnings.warn(message, AutopartWarning, stacklevel=2)
        return encoded

    def _step(self, step: int) -> dict[str, Any]:
        pipe, settings, start = self._pipe, self._settings, time.perf_counter()
        pipe.train(settings.dropout).zero_grad()
        rows = self.rows.read(settings.indices(step - 1))
        encoded = self._encoded(self.rows, rows, settings.seed * 1_000_003 + step)
        loss = pipe.step(encoded.batch).item()
        norm = pipe.clip_grad_norm_(settings.clip or math.inf).item()
        is_scaled = bool(pipe.precision and pipe.precision.is_scaled)
        can_skip = is_scaled and pipe.loss_scale > 1  # an overflow then only lowers the scale
        if not math.isfinite(loss) or not (math.isfinite(norm) or can_skip):
            flag = "--autocast" if pipe.plan.autocast == "float16" else "--dtype"
            raise AutopartError(
                f"At step {step} the loss is {loss:g} and the gradient norm {norm:g}, so the run "
                "stops before the weights are spoilt. Lower --lr"
                + (f", or partition with {flag} bfloat16." if is_scaled else ".")
            )
        record = {"step": step, "loss": loss, "lr": settings.rate(step - 1), "grad_norm": norm}
        record |= {"loss_scale": pipe.loss_scale} if is_scaled else {}
        settings.prepare_update(self._optimizer, step - 1)
        if self._optimizer.step() is False:
            record["skipped"] = True
        record |= {"cut_rows": len(encoded.cut_lines)} if encoded.cut_lines else {}
        speed = round(encoded.tokens / (time.perf_counter() - start), 1)
        return record | {"tokens": encoded.tokens, "tokens_per_second": speed}

    def _evaluate(self, file: Rows) -> dict[str, float]:
        pipe, total, count, right = self._pipe.eval(), 0.0, 0, 0
        has_classes = self._labels and not self._labels.is_regression
        for index, rows in enumerate(file.in_batches(self._settings.batch_size)):
            batch, _, targets, _ = self._encoded(file, rows, index)
            total, count = total + pipe.loss(batch).item() * targets, count + targets
            if has_classes:
                best = pipe.select(batch, "logits", lambda logits, _: logits.argmax(-1))
                right += int((best.cpu() == batch["labels"]).sum())
        accuracy = {"eval_accuracy": right / count} if has_classes else {}
        return {"eval_loss": total / count} | accuracy

    def _run_record(self, step: int) -> Any:
        model, saving = self._model, self._saving
        eval_data = saving.eval_data and str(Path(saving.eval_data).resolve())
        recorded = RunRecord(
            step,
            self._settings,
            vars(model.options) | {"tokenizer": model.tokenizer_source},
            vars(saving) | {"eval_data": eval_data},
            (self._encoder.longest, self._encoder.longest_target),
            self._labels.names if self._labels else None,
            model.generation,
        )
        return json.loads(msgspec.json.encode(recorded))

    def _save_text_settings(self, out: Path) -> None:
        """Add the tokenizer, the weights' own way of generating, and the names of the classes."""
        self._model.tokenizer.save_pretrained(out)
        if self._model.generation:
            files.write_json(self._model.generation, out / "generation_config.json")
        if self._labels and (path := out / "config.json").exists():
            names = dict(enumerate(self._labels.names))
            config = json.loads(path.read_text())
            config |= {"id2label": names, "label2id": {name: i for i, name in names.items()}}
            files.write_json(config, path)
