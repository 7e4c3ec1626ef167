"""First values for a Transformers model's tensors, one at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autopart.compat import internals
from autopart.errors import AutopartError, first_line
from autopart.frontend.empty_weights import only_weights
from autopart.ir.files import digest
from autopart.process.quiet import quietly


class Initialised(Mapping[str, Tensor]):
    """A state dict whose tensors are drawn as they are read.

    Each has a seed made from its name, so no two draw the same numbers, and neither the split nor
    the rank changes it.
    """

    def __init__(self, skeleton: Any, seed: int) -> None:
        self._model, self._seed = skeleton, seed
        self._empty = skeleton.state_dict()

    def __getitem__(self, name: str) -> Tensor:
        if not self._empty[name].is_meta:
            return self._empty[name]
        reason = "the model leaves it empty"
        for draw in (self._by_its_rule, self._by_building):
            try:
                with torch.random.fork_rng([]), torch.no_grad():
                    torch.default_generator.manual_seed(int(digest([self._seed, name]), 16))
                    drawn = draw(name).detach()
                if not drawn.is_meta and not drawn.isnan().any():
                    return drawn
            except RuntimeError as error:
                reason = first_line(error)
        raise AutopartError(
            f"Cannot initialise {name} by itself: {reason}. "
            "Build the model once, save it, and give that as the weights."
        )

    def _by_its_rule(self, name: str) -> Tensor:
        """Run `_init_weights` on the modules around a tensor. All other tensors stay empty."""
        *path, key = name.split(".")
        chain = [self._model.get_submodule(".".join(path[:n])) for n in range(len(path) + 1)]
        own = next(each for each in internals.own_tensors(chain[-1]) if key in each)
        before = own[key]
        own[key] = nn.Parameter(torch.full(before.shape, math.nan), requires_grad=False)
        try:
            if hasattr(chain[-1], "reset_parameters"):
                chain[-1].reset_parameters()
            for depth in reversed(range(len(chain))):
                owner = next(each for each in chain[depth::-1] if hasattr(each, "_init_weights"))
                owner._init_weights(chain[depth])
            return own[key]
        finally:
            own[key] = before

    def _by_building(self, name: str) -> Tensor:
        """For what only a constructor sets: build the model again, with this one tensor real."""
        kind, config = type(self._model), self._model.config
        made: list[Tensor] = []
        with only_weights(made.append), quietly():
            wanted = kind(config).get_parameter(name)
        choices = (parameter is wanted for parameter in made)
        with only_weights(lambda _: next(choices)), quietly():
            return kind(config).get_parameter(name)

    def __contains__(self, name: object) -> bool:
        return name in self._empty

    def __iter__(self) -> Iterator[str]:
        return iter(self._empty)

    def __len__(self) -> int:
        return len(self._empty)
