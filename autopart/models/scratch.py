"""First values for a Transformers model's tensors, one at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autopart.common import internals
from autopart.errors import AutopartError, first_line
from autopart.schema.files import digest


class Initialised(Mapping[str, Tensor]):
    """A state dict whose tensors are drawn as they are read.

    Each has a seed made from its name, so no two draw the same numbers, and neither the split nor
    the rank changes it.
    """

    def __init__(self, skeleton: Any, seed: int) -> None:
        self._model, self._seed = skeleton, seed
        self._empty = skeleton.state_dict()

    def __getitem__(self, name: str) -> Tensor:
        empty = self._empty[name]
        if not empty.is_meta:
            return empty
        *path, key = name.split(".")
        chain = [self._model.get_submodule(".".join(path[:n])) for n in range(len(path) + 1)]
        own = next(each for each in internals.own_tensors(chain[-1]) if key in each)
        before = own[key]
        own[key] = nn.Parameter(torch.full(empty.shape, math.nan), requires_grad=False)
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                torch.default_generator.manual_seed(int(digest([self._seed, name]), 16))
                _initialise(chain)
            drawn = own[key].detach()
        except (RuntimeError, NotImplementedError) as error:
            raise _impossible(name, first_line(error)) from error
        finally:
            own[key] = before
        if drawn.is_meta or drawn.isnan().any():
            raise _impossible(name, "the model's `_init_weights` leaves it out")
        return drawn

    def __contains__(self, name: object) -> bool:
        return name in self._empty

    def __iter__(self) -> Iterator[str]:
        return iter(self._empty)

    def __len__(self) -> int:
        return len(self._empty)


def _initialise(chain: list[Any]) -> None:
    """Do what building would to the last of these nested modules. Other tensors stay empty."""
    for depth in reversed(range(len(chain))):
        if depth == len(chain) - 1 and hasattr(chain[depth], "reset_parameters"):
            chain[depth].reset_parameters()
        owner = next(each for each in chain[depth::-1] if hasattr(each, "_init_weights"))
        owner._init_weights(chain[depth])


def _impossible(name: str, reason: str) -> AutopartError:
    return AutopartError(
        f"Cannot initialise {name} by itself: {reason}. "
        "Build the model once, save it, and give that as the weights."
    )
