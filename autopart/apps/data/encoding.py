"""Rows of text -> the tensors that a bundle takes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopart.apps.data.columns import BadRowError
from autopart.apps.data.labels import Labels
from autopart.apps.data.rows import Row, Rows
from autopart.apps.data.text_model import CAUSAL, CLASSIFICATION, MASKED, SEQ2SEQ, TextModel
from autopart.errors import InputError
from autopart.ops.dtypes import dtype_named
from autopart.runtime.engine.calls import match

IGNORED = -100
_MASKED_SHARE = 0.15
_TARGET_SIDE = ("labels", "decoder_input_ids")

Tokens = dict[str, list[int]]  # one row's, by input


class Encoded(NamedTuple):
    batch: dict[str, Tensor]
    tokens: int  # without padding
    targets: int  # that the loss is a mean over
    cut_lines: list[int]  # the lines of rows that were too long


class Encoder:
    """Tokenizes and pads rows, and makes the labels that the model's task needs."""

    def __init__(self, model: TextModel, labels: Labels | None = None) -> None:
        self._model, self._labels, self._tokenizer = model, labels, model.tokenizer
        interface, text = model.bundle.interface, model.config.get_text_config()
        self._taken = {given.path for variant in interface.variants for given in variant.inputs}
        if "attention_mask" not in self._taken and model.task != CAUSAL:
            raise InputError(
                "This bundle takes no attention_mask, so padding would change its results. "
                "Partition with one in the example batch."
            )
        self._planned = {
            given.path: interface.sizes.get(size, 2) if isinstance(size, str) else size
            for given in interface.variants[0].inputs
            for size in given.shape[1:2]
        }
        self._vocabulary, self._tokenizer_size = text.vocab_size, len(self._tokenizer)
        pads = (getattr(text, "pad_token_id", None), self._tokenizer.pad_token_id, 0)
        self._pad = next(pad for pad in pads if pad is not None and 0 <= pad < self._vocabulary)
        self._prefix = model.options.prefix or ""
        self.longest = model.options.max_length or self._planned.get("input_ids", 2)
        self.longest_target = model.options.max_length or self._planned.get("labels", self.longest)

    def _tokens(self, *texts: Any, **options: Any) -> Any:
        return self._tokenizer(*texts, verbose=False, **options)["input_ids"]

    def check(self, cells: Sequence[str], more: Sequence[int] = ()) -> None:
        """Raise if a row, or one of some `more` tokens, is a token that the model lacks."""
        if self._tokenizer_size > self._vocabulary:
            each = self._tokens([self._prefix + cells[0], *cells[1:]])
            if (highest := max(itertools.chain([0], more, *each))) >= self._vocabulary:
                raise BadRowError(
                    f"the tokenizer gives the token {highest}, and the model knows "
                    f"{self._vocabulary}. Give the model's own with --tokenizer."
                )

    def inputs_of(self, cells: Sequence[str], longest: int | None) -> tuple[Tokens, bool]:
        """Return the tokens that the model reads, and whether they had to be cut."""
        texts = self._prefix + cells[0], *cells[1:]
        found = self._tokenizer(*texts, verbose=False)
        if is_cut := longest is not None and len(found["input_ids"]) > longest:
            found = self._tokenizer(*texts, truncation=True, max_length=longest)
        if not found["input_ids"]:
            raise BadRowError("the tokenizer finds no token in this text.")
        tokens = {"input_ids": found["input_ids"]}
        if any(found.get("token_type_ids", ())) and len(texts) > 1:
            tokens["token_type_ids"] = found["token_type_ids"]
        return tokens, is_cut

    def for_training(self, file: Rows, rows: Sequence[Row], training: bool, seed: int) -> Encoded:
        """Return a batch with labels. `seed` picks the tokens that a masked model must guess."""
        task, draw, pairs = self._model.task, torch.Generator().manual_seed(seed), []
        for row in rows:
            try:
                pairs.append(self._with_targets(row.cells, draw))
            except BadRowError as error:
                raise file.mistake(row.line, str(error)) from None
        each, others = [tokens for tokens, _ in pairs], {}
        if self._labels:
            others["labels"] = torch.tensor([self._labels.value(row.cells[-1]) for row in rows])
            if self._labels.is_regression:
                others["labels"] = others["labels"].to(dtype_named(self._model.bundle.plan.dtype))
        batch = self.padded(each, training, **others)
        targets = batch["labels"][:, 1:] if task == CAUSAL else batch["labels"]
        counted = ("input_ids", "labels") if task == SEQ2SEQ else ("input_ids",)
        return Encoded(
            batch,
            sum(len(tokens[name]) for tokens in each for name in counted),
            len(rows) if self._labels else int((targets != IGNORED).sum()),
            [row.line for row, (_, is_cut) in zip(rows, pairs, strict=True) if is_cut],
        )

    def _with_targets(self, cells: Sequence[str], draw: torch.Generator) -> tuple[Tokens, bool]:
        task = self._model.task
        if task == CAUSAL:
            return self._causal(cells)
        tokens, is_cut = self.inputs_of(cells if task == MASKED else cells[:-1], self.longest)
        if task == MASKED:
            return self._masked(tokens["input_ids"], draw), is_cut
        if task == CLASSIFICATION:
            return tokens, is_cut
        labels = self._tokens(text_target=cells[-1])
        if len(labels) > self.longest_target:
            settings = {"truncation": True, "max_length": self.longest_target}
            labels, is_cut = self._tokens(text_target=cells[-1], **settings), True
        return tokens | {"labels": labels}, is_cut

    def _causal(self, cells: Sequence[str]) -> tuple[Tokens, bool]:
        """Learn the whole text, or only the target if it has one. A long prompt loses its start."""
        prompt, learned = [], self.inputs_of(cells[:1], None)[0]["input_ids"]
        if len(cells) > 1:
            text, target = cells
            if not text[-1].isspace() and not target[0].isspace():
                target = f" {target}"
            # Some tokenizers start any text with a space, so the target is read in its context.
            prompt, joined = learned, self._tokens(self._prefix + text + target)
            learned = joined[len(prompt) :]
            if joined[: len(prompt)] != prompt:
                learned = self._tokens(target, add_special_tokens=False)
        if (end := self._tokenizer.eos_token_id) is not None and learned[-1:] != [end]:
            learned = [*learned, end]
        is_cut = len(prompt) + len(learned) > self.longest
        learned = learned[: self.longest - 1 if prompt else self.longest]
        prompt = prompt[max(len(prompt) + len(learned) - self.longest, 0) :]
        return {"input_ids": prompt + learned, "labels": [IGNORED] * len(prompt) + learned}, is_cut

    def _masked(self, tokens: list[int], draw: torch.Generator) -> Tokens:
        """As for BERT: of the chosen tokens 80% are masked, 10% replaced and 10% left."""
        tokenizer, ids = self._tokenizer, torch.tensor(tokens)
        special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        words = torch.tensor([token not in special for token in tokens]).nonzero().flatten()
        count = max(round(_MASKED_SHARE * len(words)), 1)
        chosen = words[torch.randperm(len(words), generator=draw)[:count]]
        labels = torch.full_like(ids, IGNORED)
        labels[chosen] = ids[chosen]
        fate = torch.rand(len(chosen), generator=draw)
        known = min(self._tokenizer_size, self._vocabulary)
        others = torch.randint(known, fate.shape, generator=draw)
        unmasked = torch.where(fate < 0.9, others, ids[chosen])
        ids[chosen] = torch.where(fate < 0.8, tokenizer.mask_token_id, unmasked)
        return {"input_ids": ids.tolist(), "labels": labels.tolist()}

    def padded(self, rows: Sequence[Tokens], training: bool, **others: Tensor) -> dict[str, Tensor]:
        """Return a batch, padded on the right to the shortest lengths that the bundle takes."""
        if "attention_mask" in self._taken:
            rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name, []) for row in rows] for name in names}
        targets = [name for name in names if self._model.task == SEQ2SEQ and name in _TARGET_SIDE]

        def lengths_to_try(side: Iterable[str], planned: int) -> Iterable[int]:
            needed = max((len(row) for name in side for row in columns[name]), default=0)
            return dict.fromkeys((needed, max(needed, 2), max(needed, planned)))

        choices = itertools.product(
            lengths_to_try(names.keys() - targets, self._planned.get("input_ids", 2)),
            lengths_to_try(targets, self._planned.get("labels", 2)),
        )
        fill = {"input_ids": self._pad, "decoder_input_ids": self._pad, "labels": IGNORED}
        errors = []
        for source, target in sorted(choices, key=sum):
            batch = {
                name: _stacked(column, target if name in targets else source, fill.get(name, 0))
                for name, column in columns.items()
            } | others
            try:
                match(self._model.bundle.interface, (), batch, training)
                return batch
            except InputError as error:
                errors.append(error)
        raise errors[0]


def _stacked(rows: Sequence[list[int]], length: int, fill: int) -> Tensor:
    return torch.tensor([row + [fill] * (length - len(row)) for row in rows])
