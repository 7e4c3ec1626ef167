"""How far one prompt has got, and taking many of them a step further."""

import collections
import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.runtime.generation.request import Prompt, Search


@dataclasses.dataclass(eq=False)
class Progress:
    search: Search
    number: int  # of the prompt in its search
    prompt: Prompt
    last_position: float  # that the model has an embedding for
    step: int = 0  # the new tokens that it has
    length: int = 0  # the tokens that the model has been given
    rows: list[int] = dataclasses.field(default_factory=lambda: [0])  # that its beams continue
    tokens: list[int] = dataclasses.field(default_factory=list)  # each beam's newest
    logits: tuple[Tensor, list[int]] | None = None  # of a pass, and which rows of them are its own

    @property
    def is_finished(self) -> bool:
        return self.number in self.search.answers

    @property
    def source_length(self) -> int:
        return len(self.prompt.source) if isinstance(self.prompt.source, list) else 0

    def take(self, logits: Tensor, rows: list[int]) -> None:
        """Keep a pass's logits, unless the prompt itself has further tokens to be read."""
        if self.length >= len(self.prompt.tokens):
            self.logits = logits, rows

    def next_tokens(self) -> dict[int, tuple[int, int, int]]:
        """Go on by one token. Return by row that token, its mask and its position."""
        prompt, at = self.prompt, self.length
        self.length += 1
        if at < len(prompt.tokens):
            return {self.rows[0]: (prompt.tokens[at], prompt.mask[at], prompt.positions[at])}
        position = self.position()
        return {
            row: (token, 1, position) for row, token in zip(self.rows, self.tokens, strict=True)
        }

    def position(self) -> int:
        """Return that of the newest token."""
        position = self.prompt.positions[-1] + self.step
        if position > self.last_position:
            raise InputError(
                f"A sequence is longer than the model's {self.last_position + 1:,} positions. "
                "Shorten its prompt, or ask for fewer new tokens."
            )
        return position


def advance(prompts: Iterable[Progress]) -> None:
    """Let the searches choose for those that have logits, for all at the same step at once."""
    alike: dict[tuple[int, int], list[Progress]] = collections.defaultdict(list)
    for each in (each for each in prompts if each.logits is not None):
        alike[id(each.search), each.step].append(each)
    for together in alike.values():
        if not (going_on := [each for each in together if not each.is_finished]):
            continue
        search, step = going_on[0].search, going_on[0].step
        # In the order of their rows, the logits seldom have to be copied.
        going_on.sort(key=lambda each: each.number if search.in_lockstep else each.rows[0])
        logits = _logits_of(going_on)
        choices = search.advance([each.number for each in going_on], step, logits)
        for each, choice in zip(going_on, choices, strict=True):
            each.rows = [each.rows[parent] for parent in choice.parents]
            each.tokens, each.step, each.logits = choice.tokens, step + 1, None


def _logits_of(prompts: list[Progress]) -> Tensor:
    """Return their rows in order, as a tensor that the search may change."""
    runs: list[tuple[Tensor, list[int]]] = []
    for logits, rows in filter(None, (each.logits for each in prompts)):
        if runs and runs[-1][0] is logits:
            runs[-1][1].extend(rows)
        else:
            runs.append((logits, list(rows)))
    parts = [own if rows == list(range(len(own))) else own[rows] for own, rows in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
