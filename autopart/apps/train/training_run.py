"""A training run: its data, its steps and its checkpoints."""

import contextlib
import json
from pathlib import Path
from typing import Any

import msgspec
import torch

from autopart.apps.data.run_options import SavingOptions, TrainingOptions
from autopart.apps.data.sources import DataName
from autopart.apps.tasks.choice import task_for
from autopart.apps.tasks.model import TaskModel
from autopart.apps.train import objectives, overview
from autopart.apps.train.evaluation import Evaluation
from autopart.apps.train.log import LOG_FILE, open_log
from autopart.apps.train.output_folder import BEST_FOLDER, CHECKPOINT_FOLDER
from autopart.apps.train.resuming import RunRecord, located
from autopart.apps.train.settings import Settings
from autopart.apps.train.stepping import Stepper
from autopart.apps.train.writing import Writer, base_of
from autopart.errors import AutopartError
from autopart.ir.files import StrPath
from autopart.report import progress
from autopart.runtime.comm.transport import Transport
from autopart.runtime.pipeline import Pipeline

_PACKED_SHARE = 0.9  # of the planned rows that a usual step fills, so that few need more


class TrainingRun:
    """Reads and checks the data when it is made. `load` and `train` follow."""

    def __init__(
        self,
        model: TaskModel,
        data: Path,
        training: TrainingOptions,
        saving: SavingOptions,
        earlier: RunRecord | None,
        weights: StrPath | None,
    ) -> None:
        self._saving, self._earlier, self._done = saving, earlier, earlier.step if earlier else 0
        self._start = earlier.start if earlier else located(weights)
        self._base = (
            earlier.base if earlier else base_of(weights) if model.bundle.source.lora else ""
        )
        if earlier:
            model.generation = earlier.generation
            model.config.id2label = dict(enumerate(earlier.classes or ())) or model.config.id2label
        self._task = task = task_for(model)
        if earlier and not model.options.max_length:
            task.longest, task.longest_target = earlier.lengths
        options = model.options
        self._rows = task.read(DataName(data, options.subset, options.split, "train"))
        may_abstain = model.may_abstain
        self._evaluation = self._evaluation_of(data)
        model.may_abstain = may_abstain  # held-out rows teach it nothing
        self._sample = overview.Sample(task, self._rows)
        self._settings = self._settled(training)
        if self._done > self._settings.steps:
            raise AutopartError(
                f"The run is at step {self._done}, which is past {self._settings.steps}."
            )

    def _evaluation_of(self, data: Path) -> Evaluation | None:
        saving, rows = self._saving, self._rows
        if not (saving.eval_data or saving.eval_split):
            return None
        path = Path(saving.eval_data or data)
        subset = self._task.options.subset if located(path) == located(data) else None
        held_out = self._task.read(
            DataName(path, subset, saving.eval_split, "validation", "--eval-split")
        )
        if held_out.shape.is_preference != rows.shape.is_preference:
            raise AutopartError(
                f"{path} has {held_out.shape.name}, and {data} has {rows.shape.name}."
            )
        return Evaluation(self._task, held_out, saving)

    def _settled(self, training: TrainingOptions) -> Settings:
        task, plan = self._task, self._task.model.bundle.plan
        asked = vars(training) | {"batch_size": task.options.batch_size}
        if training.pack and not (self._earlier or task.options.batch_size):
            room = _PACKED_SHARE * plan.rows * task.longest
            asked["batch_size"] = max(int(room / max(self._sample.mean_length, 1)), plan.rows)
        earlier = vars(self._earlier.settings) if self._earlier else {}
        settings = Settings.of(plan, self._rows, asked, earlier)
        objectives.check_objective(task, self._rows, settings.pack, training.beta is not None)
        return settings

    def fingerprint(self) -> bytes:
        """Return what all ranks must agree on."""
        saving, held_out = self._saving, self._evaluation and self._evaluation.rows.checksum
        return repr((self._settings, vars(saving) | {"eval_data": held_out})).encode()

    def print_overview(self) -> None:
        held_out = self._evaluation.rows if self._evaluation else None
        overview.print_data(self._task, self._sample, self._rows, held_out)
        overview.print_steps(self._task, self._rows, self._settings, self._done)

    def load(self, pipeline: type[Pipeline], checkpoint: Path, transport: Transport) -> None:
        """DPO needs the weights that the run began with, also when it is resumed."""
        settings, earlier, is_preference = (
            self._settings,
            self._earlier,
            self._rows.shape.is_preference,
        )
        is_at_start = is_preference or not earlier
        torch.manual_seed(settings.seed)
        with progress.step("Loading the weights", transport.rank == 0):
            self._pipe = pipe = pipeline(
                self._task.model.bundle.folder,
                (self._start or None) if is_at_start else checkpoint,
                from_scratch=self._from_scratch and is_at_start,
                seed=settings.seed,
                transport=transport,
            )
        self._objective: objectives.Objective = (
            self._preferences()
            if is_preference
            else objectives.OwnLoss(pipe, self._task, settings.pack)
        )
        self._optimizer = settings.optimizer(pipe)
        if earlier:
            pipe.restore(checkpoint, self._optimizer)
        overview.print_ranks(pipe)

    @property
    def _from_scratch(self) -> bool:
        earlier = self._earlier
        return earlier.saving_options["from_scratch"] if earlier else self._saving.from_scratch

    def _preferences(self) -> objectives.Preferences:
        settings, found = (
            self._settings,
            objectives.Preferences(self._pipe, self._task, self._settings.beta),
        )
        # Two epochs' worth of steps hold one whole epoch.
        steps = range(self._done, min(settings.steps, self._done + 2 * settings.steps_in_epoch))
        needed = {self._rows: sorted({at for step in steps for at in settings.indices(step)})}
        if self._evaluation:
            needed[self._evaluation.rows] = list(range(len(self._evaluation.rows)))
        for rows, positions in needed.items():
            doing = f"Scoring {len(positions):,} pairs with the first weights"
            with progress.step(doing, self._pipe.rank == 0) as advance:
                found.remember(rows, positions, settings.batch_size, advance)
        return found

    def train(self, out: Path) -> None:
        pipe, settings, saving, evaluation = (
            self._pipe,
            self._settings,
            self._saving,
            self._evaluation,
        )
        is_first, last, best = pipe.rank == 0, settings.steps, 0
        writer = Writer(pipe, self._task, self._base, bool(saving.merge))
        stepper = Stepper(pipe, self._optimizer, self._objective, self._task, self._rows, settings)
        log = open_log(out, self._done, last, bool(saving.tensorboard))
        with log if is_first else contextlib.nullcontext() as add:
            for step in range(self._done + 1, last + 1):
                between = saving.eval_every or settings.steps_in_epoch
                scores = bool(evaluation) and (step % between == 0 or step == last)
                saves = bool(saving.save_every and (step % saving.save_every == 0 or step == last))
                for record in stepper.take(step, drains=scores or saves or step == last):
                    if evaluation and scores and record["step"] == step:
                        record |= evaluation.figures(pipe, self._objective, settings.batch_size)
                        keeps = saving.keep_best or saving.best_by
                        if keeps and writer.keep_if_best(out / BEST_FOLDER, evaluation, record):
                            best = step
                    if add:
                        add(record)
                if saves:
                    pipe.save(out / CHECKPOINT_FOLDER, self._optimizer, self._run_record(step))
        with progress.step(f"Writing {out}", is_first):
            writer.write(out)
        if is_first:
            what = "adapter" if pipe.bundle.source.lora and not saving.merge else "model"
            print(f"Wrote the {what} to {out}, and each step's figures to {out / LOG_FILE}.")
            if best and evaluation:
                print(
                    f"Step {best} has the best {evaluation.best_by}. It is in {out / BEST_FOLDER}."
                )

    def _run_record(self, step: int) -> Any:
        task, model, saving = self._task, self._task.model, self._saving
        kept = {"eval_data": located(saving.eval_data) or None, "from_scratch": self._from_scratch}
        recorded = RunRecord(
            step,
            self._settings,
            vars(model.options) | {"tokenizer": model.tokenizer_source},
            vars(saving) | kept,
            (task.longest, task.longest_target),
            task.labels.names if task.labels else None,
            model.generation,
            self._start,
            self._base,
            bool(model.bundle.source.lora),
            model.may_abstain,
        )
        return json.loads(msgspec.json.encode(recorded))
