"""Examples -> the tensors that a bundle takes: padded as one batch, by length, or packed."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopart.apps.tasks.model import TaskModel
from autopart.errors import InputError
from autopart.ir.sizes import BATCH
from autopart.ir.units import rounded_up
from autopart.ops.dtypes import dtype_named
from autopart.runtime.engine.calls import match
from autopart.runtime.engine.microbatches import evenly, split_rows

IGNORED = -100
_TARGET_SIDE = ("labels", "decoder_input_ids")

Batch = dict[str, Tensor]


class Example(NamedTuple):
    """One row of a batch. Its lists are padded, and its tensors are stacked as they are."""

    inputs: dict[str, Any]
    is_cut: bool = False

    @property
    def length(self) -> int:
        return len(self.inputs.get("input_ids", ()))


class Collator:
    def __init__(self, model: TaskModel) -> None:
        self._plan, self._interface = model.bundle.plan, model.bundle.interface
        self._has_decoder, self._shifts = "seq2seq" in model.task, model.task == "causal-lm"
        variants = self._interface.variants
        self._dtypes = {g.path: dtype_named(g.dtype) for each in variants for g in each.inputs}
        self.planned = {
            given.path: self._interface.sizes.get(size, 2) if isinstance(size, str) else size
            for given in variants[0].inputs
            for size in given.shape[1:2]
        }
        self._fill = {"labels": IGNORED}
        if model.reads_text:
            if "attention_mask" not in self._dtypes and not (self._shifts or model.processor):
                raise InputError(
                    "This bundle takes no attention_mask, so padding would change its results. "
                    "Partition with one in the example batch."
                )
            own = getattr(model.config.get_text_config(), "pad_token_id", None)
            pads = (own, model.tokenizer.pad_token_id, 0)
            pad = next(pad for pad in pads if pad is not None and 0 <= pad < model.vocabulary)
            self._fill |= {"input_ids": pad, "decoder_input_ids": pad}

    def tokens(self, example: Example) -> int:
        """Count those that the model reads. An image is one."""
        return example.length + (len(example.inputs["labels"]) if self._has_decoder else 0) or 1

    def targets(self, example: Example) -> int:
        """Count what the loss is a mean over."""
        if not isinstance(labels := example.inputs.get("labels"), list):
            return 1
        return sum(label != IGNORED for label in labels[1 if self._shifts else 0 :])

    def padded(self, examples: Sequence[Example], training: bool, is_part: bool = False) -> Batch:
        """Return a batch, padded on the right to the shortest lengths that the bundle takes."""
        rows = [example.inputs for example in examples]
        if "attention_mask" in self._dtypes and "input_ids" in rows[0]:
            rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name, []) for row in rows] for name in names}
        stacked = {
            name: torch.stack(columns.pop(name)).to(self._dtypes.get(name))
            for name in names
            if isinstance(rows[0].get(name), Tensor)
        }
        targets = [name for name in columns if self._has_decoder and name in _TARGET_SIDE]

        def lengths_to_try(side: Iterable[str], planned: int) -> Iterable[int]:
            needed = max((len(row) for name in side for row in columns[name]), default=0)
            return dict.fromkeys((needed, max(needed, 2), max(needed, planned)))

        choices = itertools.product(
            lengths_to_try(columns.keys() - targets, self.planned.get("input_ids", 2)),
            lengths_to_try(targets, self.planned.get("labels", 2)),
        )
        errors = []
        for source, target in sorted(choices, key=sum):
            batch = stacked | {
                name: self._stacked(name, column, target if name in targets else source)
                for name, column in columns.items()
            }
            try:
                match(self._interface, (), batch, training, is_part=is_part)
                return batch
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _stacked(self, name: str, rows: Sequence[list[int]], length: int) -> Tensor:
        fill = self._fill.get(name, 0)
        return torch.tensor([row + [fill] * (length - len(row)) for row in rows])

    def by_length(self, examples: Sequence[Example], training: bool) -> list[Batch]:
        """Return microbatches of rows that are about as long, each padded to its own longest."""
        ordered, parts = sorted(examples, key=self.tokens), split_rows(self._plan, len(examples))
        groups = [ordered[part.start : part.stop] for part in parts]
        return self._dealt([self.padded(group, training, is_part=True) for group in groups])

    def packed(self, examples: Sequence[Example], longest: int) -> list[Batch]:
        """Return the planned microbatches with as few rows as will do, or more if need be."""
        size = self._plan.sizes.get(BATCH, 1)
        planned = self._plan.schedule.microbatches * self._plan.replicas
        ordered = sorted(examples, key=self.tokens, reverse=True)
        tight = _tightly(ordered, longest)
        # Equally full rows are better, if they take no larger microbatches.
        count = min(rounded_up(len(tight), planned), len(ordered))
        if len(tight) > planned * size:
            count = len(tight)
        rows = _spread(ordered, count, longest) or tight
        # A schedule that runs once more for a single microbatch would overlap nothing.
        count = min(rounded_up(math.ceil(len(rows) / size), planned), len(rows))
        return self._dealt([self.joined(rows[p.start : p.stop]) for p in evenly(len(rows), count)])

    def joined(self, rows: Sequence[Sequence[Example]]) -> Batch:
        """Each example counts its positions from 0, which tells Transformers to keep them apart."""
        length = max(2, *(sum(each.length for each in row) for row in rows))
        columns: dict[str, list[list[int]]] = {"input_ids": [], "labels": [], "position_ids": []}
        for row in rows:
            lengths = [each.length for each in row]
            lengths.append(length - sum(lengths))  # the padding is one more text
            columns["position_ids"].append([at for own in lengths for at in range(own)])
            columns["input_ids"].append([t for each in row for t in each.inputs["input_ids"]])
            # No text is to predict the first token of the next.
            labels = ([IGNORED, *each.inputs["labels"][1:]] for each in row)
            columns["labels"].append(list(itertools.chain(*labels)))
        return {name: self._stacked(name, column, length) for name, column in columns.items()}

    def _dealt(self, ascending: Sequence[Batch]) -> list[Batch]:
        """Share them fairly among replicas. Each fills and drains its pipeline with short ones."""
        shares = (ascending[at :: self._plan.replicas] for at in range(self._plan.replicas))
        return [batch for own in shares for batch in (*own[::2], *own[1::2][::-1])]


def _tightly(descending: Sequence[Example], longest: int) -> list[list[Example]]:
    """Put each example into the fullest row that has room for it. Return the shortest first."""
    rows: list[tuple[int, list[Example]]] = []  # by the tokens that they hold
    for example in descending:
        fitting = bisect.bisect(rows, longest - example.length, key=lambda row: row[0])
        filled, own = rows.pop(fitting - 1) if fitting else (0, [])
        bisect.insort(rows, (filled + example.length, [*own, example]), key=lambda row: row[0])
    return [own for _, own in rows]


def _spread(descending: Sequence[Example], count: int, longest: int) -> list[list[Example]]:
    """Put each example into the emptiest of `count` rows. Return no rows if one runs over."""
    rows: list[tuple[int, int, list[Example]]] = [(0, number, []) for number in range(count)]
    for example in descending:
        filled, number, own = rows[0]
        if filled and filled + example.length > longest:
            return []
        heapq.heapreplace(rows, (filled + example.length, number, [*own, example]))
    return [own for _, _, own in sorted(rows)]
