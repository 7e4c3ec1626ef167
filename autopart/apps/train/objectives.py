"""What a step minimises: the model's own loss, or that of direct preference optimization."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopart.apps.data.columns import BadRowError
from autopart.apps.data.rows import Row, Rows
from autopart.apps.tasks.batches import IGNORED, Batch, Example
from autopart.apps.tasks.task import Task
from autopart.errors import AutopartError, FileError, InputError
from autopart.runtime.pipeline import Pipeline

Learn = Callable[..., object]  # takes a batch as `Pipeline.step` does


class Encoded(NamedTuple):
    examples: list[Example]
    cut_places: list[str]  # of the rows that were too long


def encoded(task: Task, rows: Sequence[Row], is_preference: bool, seed: int) -> Encoded:
    """A pair gives two examples, the better first. `seed` picks what a masked model must guess."""
    draw, found = torch.Generator().manual_seed(seed), Encoded([], [])
    for row in rows:
        sides = [row._replace(cells=cells) for cells in row.cells] if is_preference else [row]
        try:
            own = [example for side in sides for example in task.examples(side, draw)]
        except BadRowError as error:
            raise FileError(f"{row.place}: {error}") from None
        found.examples.extend(own)
        if any(example.is_cut for example in own):
            found.cut_places.append(row.place)
    return found


class Figures(NamedTuple):
    means: dict[str, float]
    terms: int  # that they are means over


class OwnLoss:
    def __init__(self, pipe: Pipeline, task: Task, packs: bool) -> None:
        self._pipe, self._task, self._collator, self._packs = pipe, task, task.collator, packs
        # Where rows affect each other, the result would depend on which share a microbatch.
        self._groups = not (task.pads_alike or pipe.plan.coupled)
        if packs:
            self._check_packing()

    def __call__(
        self, _: Rows, __: Sequence[int], examples: list[Example], learn: Learn | None = None
    ) -> Figures:
        """A step goes to `learn`, which reports its loss once the step has finished."""
        count = sum(map(self._collator.targets, examples))
        loss = self._given_to(learn or self._pipe.loss, examples)
        return Figures({} if learn else {"loss": loss.item()}, count)

    def _given_to(self, run: Callable[..., Any], examples: list[Example]) -> Any:
        collator, training = self._collator, self._pipe.training
        if self._packs:
            return run(
                microbatches=map(self._as_call, collator.packed(examples, self._task.longest))
            )
        if self._groups:
            try:
                return run(microbatches=collator.by_length(examples, training))
            except InputError:  # before any work, and on all ranks: this model needs equal lengths
                self._groups = False
        return run(collator.padded(examples, training))

    def _as_call(self, batch: Batch) -> dict[str, Any]:
        """Transformers keeps packed texts apart only without a cache."""
        has_cache = "use_cache" in self._pipe.bundle.interface.defaults
        return {**batch, "use_cache": False} if has_cache else dict(batch)

    def _check_packing(self) -> None:
        """Try whether a text's loss is its own, whatever stands before it in a row."""
        pipe, draw = self._pipe, torch.Generator().manual_seed(0)
        length, known = max(min(self._task.longest // 4, 8), 2), len(self._task.model.tokenizer)
        shape = 3, length
        *before, text = torch.randint(
            min(known, self._task.model.vocabulary), shape, generator=draw
        ).tolist()
        learned = Example({"input_ids": text, "labels": text})
        rows = [
            [Example({"input_ids": ids, "labels": [IGNORED] * length}), learned] for ids in before
        ]
        packed = [self._as_call(self._collator.joined([row])) for row in rows]
        first, second = pipe.eval().losses(packed).tolist()
        alone = pipe.losses([self._collator.padded([learned], False, is_part=True)] * 2)[0].item()
        # The two packed rows have the same shape, and so the same rounding.
        tolerance = 3e-2 if pipe.plan.is_half or pipe.plan.autocast else 1e-4
        is_apart = math.isclose(first, second, rel_tol=tolerance / 30)
        if not (is_apart and math.isclose(first, alone, rel_tol=tolerance)):
            raise AutopartError(
                f"{pipe.plan.model} does not keep packed texts apart: one that has the loss "
                f"{alone:.5f} alone has {first:.5f} and {second:.5f} after two others. "
                "Leave out --pack."
            )


@dataclasses.dataclass
class Preferences:
    """DPO, against the weights that a run starts from.

    A pair's gradient is that of its two rows' own losses, each times a factor. So one pass finds
    the factors, and a step with those as weights needs no other stage files.
    """

    _pipe: Pipeline
    _task: Task
    _beta: float
    _references: dict[Rows, Tensor] = dataclasses.field(default_factory=dict)

    def remember(
        self, rows: Rows, positions: list[int], size: int, advance: Callable[[int, int], None]
    ) -> None:
        """Record the log-probabilities of some pairs, while the weights are still the first."""
        self._references[rows] = known = torch.full((len(rows), 2), math.nan)
        for start in range(0, len(positions), size):
            examples = encoded(
                self._task, rows.read(own := positions[start : start + size]), True, 0
            )
            known[own] = self._log_probabilities(*self._prepared(examples.examples))
            advance(start + len(own), len(positions))

    def _prepared(self, examples: Sequence[Example]) -> tuple[list[Batch], Tensor]:
        collator = self._task.collator
        batches = [collator.padded([example], False, is_part=True) for example in examples]
        return batches, torch.tensor(list(map(collator.targets, examples))).view(-1, 2)

    def _log_probabilities(self, batches: list[Batch], counts: Tensor) -> Tensor:
        return -self._pipe.eval().losses(batches).cpu().view(-1, 2) * counts

    def __call__(
        self,
        rows: Rows,
        positions: Sequence[int],
        examples: list[Example],
        learn: Learn | None = None,
    ) -> Figures:
        batches, counts = self._prepared(examples)
        gains = self._log_probabilities(batches, counts) - self._references[rows][list(positions)]
        margins = self._beta * (gains[:, 0] - gains[:, 1])
        if learn:
            slopes = self._beta * torch.sigmoid(-margins) / len(margins)
            weights = slopes[:, None] * counts * torch.tensor([1, -1])
            learn(microbatches=batches, loss_weights=weights.flatten().tolist())
        each = {
            "loss": -F.logsigmoid(margins),
            "accuracy": (margins > 0).float(),
            "margin": margins,
        }
        return Figures({name: own.mean().item() for name, own in each.items()}, len(margins))


Objective = OwnLoss | Preferences


def check_objective(task: Task, rows: Rows, packs: bool, has_beta: bool) -> None:
    plan, is_preference = task.model.bundle.plan, rows.shape.is_preference
    if has_beta and not is_preference:
        raise AutopartError(f"--beta is for preference pairs, and {rows.path} has none.")
    if packs and (is_preference or task.model.task != "causal-lm"):
        what = "preference pairs" if is_preference else f"the task {task.model.task}"
        raise AutopartError(f"--pack is for a causal model's own loss, and not for {what}.")
    if plan.staleness and is_preference:
        raise AutopartError(
            "Preference pairs need a forward pass before each step, so no two steps can overlap. "
            "Partition without --staleness."
        )
    if plan.coupled and (packs or is_preference):
        raise AutopartError(
            f"Rows affect each other in {plan.coupled[0] or 'this model'}, so it cannot learn "
            f"{'with --pack' if packs else 'preference pairs'}."
        )
