"""Generation without a cache: each token costs a pass over all that came before it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.ir.interface import Interface
from autopart.runtime.engine.calls import match
from autopart.runtime.generation.progress import Progress, advance
from autopart.runtime.generation.request import Prompt

Select = Callable[[dict[str, Tensor], str, Callable[[Tensor, range], Tensor]], Tensor]
_MOST_PROMPTS = 64  # at once, since each has its logits kept


class Uncached:
    """All ranks get the last logits, and choose the same tokens."""

    def __init__(self, interface: Interface, select: Select, source: str, strips: bool) -> None:
        """`source` is the input of an encoder. `strips` is for models that are told positions."""
        self._interface, self._select, self._source, self._strips = (
            interface,
            select,
            source,
            strips,
        )
        self._taken = {given.path for variant in interface.variants for given in variant.inputs}
        self._planned = {
            given.path: interface.sizes.get(size, 2) if isinstance(size, str) else size
            for given in interface.variants[0].inputs
            for size in given.shape[1:2]
        }

    def complete(self, prompts: Sequence[Progress], on_finished: Callable[[int], None]) -> None:
        most = len(prompts) if prompts[0].search.in_lockstep else _MOST_PROMPTS
        waiting, texts = list(prompts), dict[Progress, list[list[int]]]()
        while waiting or texts:
            for each in waiting[: most - len(texts)]:
                texts[each] = [[]]
                waiting.pop(0)
                if self._strips:
                    each.prompt = _stripped(each)
            logits = self._last_logits([(each, new) for each, own in texts.items() for new in own])
            starts = itertools.accumulate(map(len, texts.values()), initial=0)
            for (each, own), start in zip(texts.items(), starts, strict=False):
                each.rows = list(range(len(own)))
                each.logits = logits, [start + row for row in each.rows]
            advance(texts)
            before = len(texts)
            texts = {
                each: [
                    [*own[row], token] for row, token in zip(each.rows, each.tokens, strict=True)
                ]
                for each, own in texts.items()
                if not each.is_finished
            }
            on_finished(before - len(texts))

    def _last_logits(self, rows: Sequence[tuple[Progress, list[int]]]) -> Tensor:
        prefix, prompts = "decoder_" if self._source else "", [each.prompt for each, _ in rows]
        for each, _ in rows:
            each.position()  # which refuses a sequence that is too long
        own = {f"{prefix}input_ids": [each.prompt.tokens + new for each, new in rows]}
        masks = [each.prompt.mask + [1] * len(new) for each, new in rows]
        if f"{prefix}attention_mask" in self._taken or not all(map(all, masks)):
            own[f"{prefix}attention_mask"] = masks
        sources: dict[str, Any] = (
            {self._source: [each.source for each in prompts]} if prefix else {}
        )
        if self._source == "input_ids":
            sources["attention_mask"] = [each.source_mask for each in prompts]
        batch = self._padded(own, sources)
        # Counted from the end, since prompt tuning puts positions of its own in front.
        width = batch[f"{prefix}input_ids"].shape[1]
        lasts = [len(mask) - 1 - width for mask in masks]
        return self._select(
            batch,
            "logits",
            lambda logits, some: logits[range(len(some)), lasts[some.start : some.stop]],
        )

    def _padded(self, own: Mapping[str, Any], sources: Mapping[str, Any]) -> dict[str, Tensor]:
        """Pad on the right, to the shortest lengths that the bundle takes."""
        planned = self._planned.get("labels" if self._source else "input_ids", 2)
        choices = itertools.product(
            _lengths_to_try(own, planned),
            _lengths_to_try(sources, self._planned.get("input_ids", 2)),
        )
        for length, source in sorted(choices, key=sum):
            batch = _stacked(own, length) | _stacked(sources, source)
            try:
                match(self._interface, (), batch, training=False)
            except InputError:
                continue
            return batch
        # It may be a call that can be captured now. If not, the pipeline says why.
        return _stacked(own, _longest(own, 2)) | _stacked(sources, _longest(sources, 2))


def _stripped(each: Progress) -> Prompt:
    """Without a cache the stages count positions from 0, and so must the prompt."""
    prompt = each.prompt.without_left_padding()
    if prompt.positions != list(range(len(prompt.tokens))):
        raise InputError(
            "Without a cache, prompts must be padded on the left, with usual positions."
        )
    return prompt


def _longest(columns: Mapping[str, Any], least: int) -> int:
    lengths = (len(row) for rows in columns.values() for row in rows if isinstance(row, list))
    return max([least, *lengths])


def _lengths_to_try(columns: Mapping[str, Any], planned: int) -> set[int]:
    return {_longest(columns, least) for least in (1, 2, planned)}


def _stacked(columns: Mapping[str, Any], length: int) -> dict[str, Tensor]:
    return {
        name: torch.tensor([row + [0] * (length - len(row)) for row in rows])
        if isinstance(rows[0], list)
        else torch.stack(rows)
        for name, rows in columns.items()
    }
