"""Greedy decoding and sampling: one row for each prompt."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from autopart.errors import InputError
from autopart.runtime.generation.request import Choice, Request
from autopart.runtime.generation.rules import Draws, Rules, name_of


class TokenSearch:
    """Rows may be steps apart. The streamer and users' criteria follow behind the slowest."""

    width = 1

    def __init__(self, request: Request, seeds: Sequence[int]) -> None:
        self._request, self.rules, config = request, Rules(request), request.config
        self._draws = Draws(seeds) if config.do_sample else None
        self.prompts = request.prompts()
        rows, self._start = request.input_ids.shape
        self.most_steps = request.max_length - self._start
        self._pad = request.pad_token or 0
        self._tokens = request.input_ids.new_full((rows, request.max_length), self._pad)
        self._tokens[:, : self._start] = request.input_ids
        # Transformers pads a finished row only if it has an end token. Otherwise the row goes on.
        self._pads = any(hasattr(each, "eos_token_id") for each in request.criteria)
        may_stop = any(name_of(each) != "MaxLengthCriteria" for each in request.criteria)
        self._runs_all = self.rules.keeps_scores or (may_stop and not self._pads)
        self.in_lockstep = self.rules.need_whole_batch or self._runs_all
        self.reads_whole_batch = bool(self.rules.batch_criteria or request.streamer)
        self.is_timed = self.rules.is_timed
        self.answers: dict[int, Any] = {}
        self._made: list[list[int]] = [[] for _ in range(rows)]
        self._ends: dict[int, int] = {}  # the new tokens of each finished row
        self._followed = 0  # steps

    def advance(self, prompts: list[int], step: int, logits: Tensor) -> list[Choice]:
        column, scores = self._start + step, logits.float()
        if self.rules.logits is not None:
            self.rules.logits.append(scores)
        scores = self.rules.processed(prompts, self._tokens[:, :column], scores)
        keys = self._draws.raced(prompts, scores) if self._draws else scores
        best, chosen = keys.max(-1)
        if self._pads and (ended := [at for at, row in enumerate(prompts) if row in self._ends]):
            chosen[ended] = self._pad
        self._tokens[prompts, column] = chosen
        stops = self.rules.stops(self._tokens[prompts, : column + 1])
        tokens, is_last, is_nan = torch.stack([chosen, stops, best.isnan()]).tolist()
        if self._draws and any(is_nan):
            raise InputError(
                "The scores of a row hold NaN or rule out all tokens, so none is drawn."
            )
        for row, token, ends in zip(prompts, tokens, is_last, strict=True):
            self._made[row].append(token)
            if ends:
                self._ends.setdefault(row, step + 1)
        if self.reads_whole_batch:
            self._follow()
        if not self._runs_all:
            finished = self._ends if self.reads_whole_batch else self._ends.keys() & prompts
            self.answers |= {row: self._made[row][: self._ends[row]] for row in finished}
        elif len(self._ends) == len(self._made):
            self.answers = dict(enumerate(self._made))
        return [Choice([token], [0]) for token in tokens]

    def _follow(self) -> None:
        """Show the whole batch each step that all its unfinished rows have taken."""
        while self._followed < self._steps_of_all():
            self._followed += 1
            stop = self._start + self._followed
            for row in self.rules.stops_in_batch(self._tokens[:, :stop]).nonzero()[:, 0].tolist():
                if self._ends.get(row, self.most_steps + 1) > self._followed:
                    self._ends[row] = self._followed
                    self._tokens[row, stop:] = self._pad
            if self._request.streamer:
                self._request.streamer.put(self._tokens[:, stop - 1].cpu())

    def _steps_of_all(self) -> int:
        unfinished = (len(made) for row, made in enumerate(self._made) if row not in self._ends)
        return (
            min(unfinished, default=0)
            if len(self._ends) < len(self._made)
            else max(self._ends.values())
        )

    def new_tokens(self, prompt: int) -> list[int]:
        return self._made[prompt][: self._ends[prompt]] if self._runs_all else self.answers[prompt]

    def result(self) -> Any:
        request, answers = self._request, [self.answers[row] for row in range(len(self.prompts))]
        if request.streamer:
            request.streamer.end()
        longest = max(map(len, answers))
        new = request.input_ids.new_tensor([a + [self._pad] * (longest - len(a)) for a in answers])
        sequences = torch.cat([request.input_ids, new], dim=1)
        if not request.config.return_dict_in_generate:
            return sequences
        kind = "DecoderOnly" if request.source is None else "EncoderDecoder"
        output = getattr(transformers.generation, f"Generate{kind}Output")
        return output(sequences=sequences, **self.rules.kept())
