"""One call of `generate` once Transformers has prepared it, and what a search does with it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor

from autopart.errors import InputError


class Prompt(NamedTuple):
    tokens: list[int]  # that the decoder starts from
    mask: list[int]
    positions: list[int]
    source: list[int] | Tensor | None  # an encoder's tokens or features
    source_mask: list[int] | None

    def without_left_padding(self) -> "Prompt":
        start = next((at for at, is_seen in enumerate(self.mask) if is_seen), 0)
        positions = self.positions[start:]
        return self._replace(
            tokens=self.tokens[start:], mask=self.mask[start:], positions=positions
        )


@dataclasses.dataclass(frozen=True)
class Request:
    """Its tensors have a row for each beam, and for each further sequence that is to be drawn."""

    input_ids: Tensor
    mask: Tensor | None = None
    positions: Tensor | None = None
    source: Tensor | None = None
    source_mask: Tensor | None = None
    config: Any = None  # a `GenerationConfig`
    processors: Sequence[Any] = ()
    criteria: Sequence[Any] = ()
    streamer: Any = None

    @property
    def max_length(self) -> int:
        """A caller's own `MaxLengthCriteria` takes the place of the config's, and may be longer."""
        own = (each for each in self.criteria if isinstance(each, transformers.MaxLengthCriteria))
        return max([self.config.max_length, *(each.max_length for each in own)])

    @property
    def end_tokens(self) -> list[int]:
        ends = self.config.eos_token_id
        if isinstance(ends, Tensor):
            return ends.flatten().tolist()
        return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)

    @property
    def pad_token(self) -> int | None:
        pad = self.config.pad_token_id
        return next(iter(self.end_tokens), None) if pad is None else int(pad)

    def check(self, words: int, source_words: int | None) -> None:
        """Refuse what would make a stage raise, which the ranks could not go on from."""
        for tokens, mask, known in (
            (self.input_ids, self.mask, words),
            (self.source, self.source_mask, source_words),
        ):
            if tokens is None or tokens.dim() > 2:
                continue
            if tokens.dim() < 2 or tokens.is_floating_point() or not tokens.numel():
                raise InputError(
                    "The prompts must be whole numbers, as [batch, length], and not empty."
                )
            if mask is not None and mask.shape != tokens.shape:
                raise InputError(
                    f"The attention_mask has the shape {list(mask.shape)}, and its tokens have "
                    f"{list(tokens.shape)}."
                )
            for token in map(int, tokens.aminmax()):
                if token < 0 or (known and token >= known):
                    raise InputError(
                        f"A prompt has the token {token}, and the model knows {known}."
                    )

    def prompts(self, every: int = 1) -> list[Prompt]:
        """Return every so many rows. An encoder's tokens lose the padding on their right."""
        tokens = self.input_ids[::every].tolist()

        def rows_of(tensor: Tensor | None) -> list[Any]:
            if tensor is None:
                return [None] * len(tokens)
            own = tensor.expand(len(self.input_ids), *tensor.shape[1:])[::every].cpu()
            return list(own) if own.dim() > 2 else own.long().tolist()

        found = []
        others = map(rows_of, (self.mask, self.positions, self.source, self.source_mask))
        for own, mask, positions, source, source_mask in zip(tokens, *others, strict=True):
            if isinstance(source, list):
                source_mask = source_mask or [1] * len(source)
                stop = 1 + max((at for at, is_seen in enumerate(source_mask) if is_seen), default=0)
                source, source_mask = source[:stop], source_mask[:stop]
            positions = positions or list(range(len(own)))
            found.append(Prompt(own, mask or [1] * len(own), positions, source, source_mask))
        return found


class Choice(NamedTuple):
    """How the rows of one prompt go on: each with a token, after one of the rows so far."""

    tokens: list[int]
    parents: list[int]


class Search(Protocol):
    """Chooses the tokens for a request. Its prompts are known by their numbers."""

    prompts: list[Prompt]
    width: int  # the rows of a prompt after its first step, in which it has one
    most_steps: int
    in_lockstep: bool  # whether each step must have all unfinished prompts at once
    reads_whole_batch: bool  # whether it follows all prompts as they grow, and should have them
    is_timed: bool  # whether the clock can end it
    answers: dict[int, Any]  # of those that are finished, as JSON data

    def advance(self, prompts: list[int], step: int, logits: Tensor) -> list[Choice]:
        """Take the logits of these prompts' rows. Some may be among the `answers` afterwards."""

    def result(self) -> Any:
        """Return what `generate` does, once all `answers` are there."""


class Probe:
    """A search that chooses nothing: its result is the logits after some fixed tokens."""

    width, in_lockstep, reads_whole_batch, is_timed = 1, False, True, False

    def __init__(self, request: Request, continuation: Sequence[int] = ()) -> None:
        self.prompts, self.most_steps = request.prompts(), len(continuation) + 1
        self._continuation = continuation
        self.answers: dict[int, Any] = {}

    def advance(self, prompts: list[int], step: int, logits: Tensor) -> list[Choice]:
        if step == len(self._continuation):
            self.answers |= zip(prompts, logits, strict=True)
        return [Choice(list(self._continuation[step : step + 1]), [0])] * len(prompts)

    def result(self) -> Tensor:
        return torch.stack([self.answers[prompt] for prompt in range(len(self.prompts))])
