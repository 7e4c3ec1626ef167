"""Two ops of our own, which mark in an exported graph what export cannot follow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

DECISION, OPAQUE = "autopart.decision.default", "autopart.opaque.default"

_LIBRARY = torch.library.Library("autopart", "FRAGMENT")
_LIBRARY.define("decision(int key, Tensor[] tensors, Scalar[] numbers) -> Tensor")
_LIBRARY.define(
    "opaque(int key, Tensor[] tensors, Scalar[] numbers, Tensor[] state, Tensor[] like) -> Tensor[]"
)
torch.library.register_fake("autopart::decision", lambda *_: torch.empty(()), lib=_LIBRARY)
torch.library.register_fake(
    "autopart::opaque", lambda *args: list(map(torch.empty_like, args[4])), lib=_LIBRARY
)


def decision(key: int, condition: Any) -> Tensor:
    """Return a token, which the trace must return so that the marker stays in its graph."""
    operands = ([condition], []) if isinstance(condition, Tensor) else ([], [condition])
    return torch.ops.autopart.decision(key, *operands)


def opaque(
    key: int, tensors: list[Tensor], numbers: Sequence[Any], state: list[Tensor], like: list[Tensor]
) -> list[Tensor]:
    return torch.ops.autopart.opaque(key, tensors, numbers, state, like)
