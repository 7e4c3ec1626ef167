"""A run's steps and their records for the log. Under staleness, a record comes a step late."""

import collections
import math
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from autopart.apps.data.rows import Rows
from autopart.apps.tasks.task import Task
from autopart.apps.train import objectives
from autopart.apps.train.settings import Settings
from autopart.errors import AutopartError, AutopartWarning
from autopart.runtime.pipeline import Pipeline
from autopart.runtime.updates import StepResult

Record = dict[str, Any]


class _Started(NamedTuple):
    step: int
    means: dict[str, float]
    sizes: dict[str, int]


class Stepper:
    def __init__(
        self,
        pipe: Pipeline,
        optimizer: torch.optim.Optimizer,
        objective: objectives.Objective,
        task: Task,
        rows: Rows,
        settings: Settings,
    ) -> None:
        self._pipe, self._optimizer, self._objective = pipe, optimizer, objective
        self._task, self._rows, self._settings = task, rows, settings
        self._unfinished: collections.deque[_Started] = collections.deque()
        self._results: collections.deque[StepResult] = collections.deque()
        self._since, self._filling, self._has_warned = 0.0, 0.0, False

    def take(self, step: int, drains: bool) -> Iterator[Record]:
        """Start a step, and yield the records of those that finish. With `drains`, all do."""
        if not self._unfinished:
            self._since = time.perf_counter()
        self._unfinished.append(self._start(step))
        if not self._results:  # this only filled the pipeline, which the step that drains it spares
            self._filling, self._since = time.perf_counter() - self._since, time.perf_counter()
        yield from self._finished()
        if drains:
            self._results += self._pipe.drain()
            yield from self._finished()

    def _start(self, step: int) -> _Started:
        pipe, settings, rows = self._pipe, self._settings, self._rows
        pipe.train(settings.dropout)
        positions, seed = settings.indices(step - 1), settings.seed * 1_000_003 + step
        examples, cut = objectives.encoded(
            self._task, rows.read(positions), rows.shape.is_preference, seed
        )
        if cut and not self._has_warned and pipe.rank == 0:
            self._has_warned = True
            message = (
                f"{cut[0]} is cut to the lengths that were planned, or to --max-length. "
                "The log counts such rows."
            )
            warnings.warn(message, AutopartWarning, stacklevel=2)
        settings.prepare_update(self._optimizer, step - 1)
        means = self._objective(rows, positions, examples, self._learn).means
        collator = self._task.collator
        counts = {"tokens": collator.tokens, "targets": collator.targets}
        sizes = {"cut_rows": len(cut)} if cut else {}
        sizes |= {name: sum(map(count, examples)) for name, count in counts.items()}
        return _Started(step, means, sizes)

    def _learn(self, *batch: Any, **parts: Any) -> None:
        clip = self._settings.clip or None
        self._results += self._pipe.train_step(self._optimizer, *batch, **parts, clip=clip)

    def _finished(self) -> Iterator[Record]:
        pipe = self._pipe
        is_scaled = bool(pipe.precision and pipe.precision.is_scaled)
        while self._results:
            result, (step, means, sizes) = self._results.popleft(), self._unfinished.popleft()
            record: Record = {"step": step, "loss": result.loss, **means}
            loss, norm = record["loss"], result.grad_norm
            can_skip = is_scaled and result.loss_scale > 1  # an overflow then only lowers the scale
            if not math.isfinite(loss) or not (math.isfinite(norm) or can_skip):
                flag = "--autocast" if pipe.plan.autocast == "float16" else "--dtype"
                raise AutopartError(
                    f"At step {step} the loss is {loss:g} and the gradient norm {norm:g}, so the "
                    "run stops before the weights are spoilt. Lower --lr"
                    + (f", or partition with {flag} bfloat16." if is_scaled else ".")
                )
            record |= {"lr": self._settings.rate(step - 1), "grad_norm": norm}
            record |= {"loss_scale": result.loss_scale} if is_scaled else {}
            record |= {} if result.updated else {"skipped": True}
            since, self._since = self._since, time.perf_counter()
            seconds = self._since - since + (0 if self._unfinished else self._filling)
            yield record | sizes | {"tokens_per_second": round(sizes["tokens"] / seconds, 1)}
