"""Answering for tensors that have no values, when the model's code asks which way to go."""

import collections
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopart.capture.opaque import markers
from autopart.compat import internals
from autopart.errors import CaptureError


class Site(NamedTuple):
    file: str
    line: int
    instruction: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


class EndlessError(CaptureError):
    """The same question keeps coming."""


@dataclasses.dataclass(frozen=True)
class Outcomes:
    usual: frozenset[Site] = frozenset()  # where the answer is yes
    flipped: frozenset[tuple[Site, int]] = frozenset()  # the times that it is the opposite

    def of(self, site: Site, time: int) -> bool:
        return (site in self.usual) != ((site, time) in self.flipped)

    def switched(self, site: Site) -> "Outcomes":
        return Outcomes(self.usual ^ {site})

    def flipping(self, times: Iterable[tuple[Site, int]]) -> "Outcomes":
        return Outcomes(self.usual, frozenset(times))


class Decisions:
    """Those of one trace."""

    def __init__(self, outcomes: Outcomes, most: int) -> None:
        self.made: list[tuple[Site, bool]] = []
        self.tokens: list[Tensor] = []
        self._outcomes, self._most = outcomes, most
        self._times: collections.Counter[Site] = collections.Counter()
        self._answers: dict[Any, tuple[Any, bool]] = {}

    def decide(self, condition: Any, site: Site) -> bool:
        """The same condition gets the same answer, wherever it is asked about."""
        is_tensor = isinstance(condition, Tensor)
        key = (
            (id(condition), internals.version(condition))
            if is_tensor
            else internals.expression_of(condition)
        )
        if key not in self._answers:
            if self._times[site] >= self._most:
                raise EndlessError(
                    "It loops for as long as the values in a tensor say. Move the loop into a "
                    "module of its own, which is then kept whole, or give it a fixed count."
                )
            outcome = self._outcomes.of(site, self._times[site])
            self._times[site] += 1
            self._answers[key] = condition, outcome
            if is_tensor:
                condition = condition.reshape(()) if condition.dim() else condition
                condition = condition if condition.dtype == torch.bool else condition != 0
            self.tokens.append(markers.decision(len(self.made), condition))
            self.made.append((site, outcome))
        return self._answers[key][1]
