"""Applying a request's logits processors and stopping criteria to some of its rows.

Transformers calls them with the whole batch, once for each step. Those of its own that look at each
row by itself can be given any rows at any time. Any other may count its calls or go by a row's
number, so it is called exactly as Transformers would.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.runtime.generation.request import Request

_WARPERS = ("Temperature", "TopK", "TopP", "TopH", "MinP", "Typical", "Epsilon", "Eta")
_BLIND = {  # to the tokens so far
    *(f"{name}LogitsWarper" for name in _WARPERS),
    *("InfNanRemoveLogitsProcessor", "SuppressTokensLogitsProcessor", "LogitNormalization"),
}
_ROW_WISE_PROCESSORS = (
    *("MinLength", "MinNewTokensLength", "ForcedBOSToken", "ForcedEOSToken", "NoRepeatNGram"),
    *("RepetitionPenalty", "EncoderRepetitionPenalty", "SequenceBias", "NoBadWords"),
    *("SuppressTokensAtBegin", "WhisperTimeStamp"),
)
_ROW_WISE = {
    *_BLIND,
    *(f"{name}LogitsProcessor" for name in _ROW_WISE_PROCESSORS),
    "ExponentialDecayLengthPenalty",
    *(f"{name}Criteria" for name in ("MaxLength", "MaxTime", "EosToken", "StopString")),
}
_BY_ROW = ("prompt_ignore_length", "encoder_input_ids")  # attributes that may have one for each
_MOST_SCORES = 2**22  # at once, since sorting them for top-p takes several times their memory


def name_of(rule: object) -> str:
    """Return the class of one of Transformers' own, and nothing for a user's."""
    kind = type(rule)
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


class Rules:
    """`rows` are numbers in the whole batch, and `tokens` has all of that batch's rows."""

    def __init__(self, request: Request) -> None:
        self._processors, config = request.processors, request.config
        self._own_criteria = [each for each in request.criteria if name_of(each) in _ROW_WISE]
        self.batch_criteria = [each for each in request.criteria if name_of(each) not in _ROW_WISE]
        self.reads_tokens = any(name_of(each) not in _BLIND for each in self._processors)
        self.is_timed = "MaxTimeCriteria" in map(name_of, request.criteria)
        wants = config.return_dict_in_generate
        self.scores: list[Tensor] | None = [] if wants and config.output_scores else None
        self.logits: list[Tensor] | None = [] if wants and config.output_logits else None
        self.keeps_scores = self.scores is not None or self.logits is not None
        self.need_whole_batch = self.keeps_scores or not all(
            _takes_any_rows(each, len(request.input_ids)) for each in self._processors
        )

    def processed(self, rows: list[int], tokens: Tensor, scores: Tensor) -> Tensor:
        if self.need_whole_batch:
            whole = scores.new_zeros(len(tokens), scores.shape[1])
            whole[rows] = scores
            for processor in self._processors:
                whole = processor(tokens, whole)
            if self.scores is not None:
                self.scores.append(whole)
            return whole[rows]
        if len(rows) <= (most := max(_MOST_SCORES // scores.shape[1], 1)):
            return self._of_some(rows, tokens, scores)
        for start in range(0, len(rows) if self._processors else 0, most):
            some = slice(start, start + most)
            scores[some] = self._of_some(rows[some], tokens, scores[some])
        return scores

    def _of_some(self, rows: list[int], tokens: Tensor, scores: Tensor) -> Tensor:
        own = tokens[rows] if self._processors else None
        for processor in self._processors:
            scores = _for_rows(processor, rows)(own, scores)
        return scores

    def stops(self, tokens: Tensor) -> Tensor:
        """Say which of any rows are finished, by the criteria that take any rows."""
        return self._met(self._own_criteria, tokens)

    def stops_in_batch(self, tokens: Tensor) -> Tensor:
        """Say which rows of the whole batch are finished, by the other criteria."""
        return self._met(self.batch_criteria, tokens)

    def _met(self, criteria: Sequence[Any], tokens: Tensor) -> Tensor:
        met = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
        for criterion in criteria:
            met = met | criterion(tokens, self.kept()["scores"])
        return met

    def kept(self) -> dict[str, tuple[Tensor, ...] | None]:
        """Return the scores and the logits so far, as fields of Transformers' output."""
        lists = {"scores": self.scores, "logits": self.logits}
        return {name: None if each is None else tuple(each) for name, each in lists.items()}


def _takes_any_rows(processor: Any, rows: int) -> bool:
    """Under beams, an attribute may have a row for each prompt, and not for each of these."""
    own = (getattr(processor, name, None) for name in _BY_ROW)
    counts = {len(each) for each in own if isinstance(each, Tensor) and each.dim()}
    return name_of(processor) in _ROW_WISE and counts <= {rows}


def _for_rows(processor: Any, rows: list[int]) -> Any:
    for name in _BY_ROW:
        if isinstance(each := getattr(processor, name, None), Tensor) and each.dim():
            processor = copy.copy(processor)
            setattr(processor, name, each[rows])
    return processor


class Draws:
    """Gives each prompt its own random numbers, so that no other prompt changes what it draws."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds, self._generators = seeds, dict[int, torch.Generator]()

    def raced(self, prompts: list[int], scores: Tensor) -> Tensor:
        """Return keys whose largest in a row are a sample by its softmax, without replacement.

        Unlike a running sum of the probabilities, a race hardly ever turns on their rounding.
        """
        times = torch.empty_like(scores)
        for prompt, own in zip(prompts, times, strict=True):
            if prompt not in self._generators:
                generator = torch.Generator(scores.device)
                self._generators[prompt] = generator.manual_seed(self._seeds[prompt])
            own.exponential_(generator=self._generators[prompt])
        return torch.div(scores.softmax(-1), times.clamp_(min=1e-30), out=times)
