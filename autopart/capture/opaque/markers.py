"""Two ops of our own, which mark in an exported graph what export cannot follow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

DECISION, OPAQUE = "autopart.decision.default", "autopart.opaque.default"

_LIBRARY = torch.library.Library("autopart", "FRAGMENT")
_LIBRARY.define("decision(int key, Tensor[] tensors, Scalar[] numbers) -> Tensor")
_LIBRARY.define(
    "opaque(int key, Tensor[] tensors, Scalar[] numbers, Tensor[] state, Tensor[] like, "
    "int[] unknown) -> Tensor[]"
)
torch.library.register_fake("autopart::decision", lambda *_: torch.empty(()), lib=_LIBRARY)


def _results(*args: Any) -> list[Tensor]:
    *_, like, unknown = args
    sizes = [size for tensor in like for size in tensor.shape]
    for index in unknown:
        sizes[index] = torch.library.get_ctx().new_dynamic_size()
    remaining = iter(sizes)
    return [tensor.new_empty([next(remaining) for _ in tensor.shape]) for tensor in like]


torch.library.register_fake("autopart::opaque", _results, lib=_LIBRARY)


def decision(key: int, condition: Any) -> Tensor:
    """Return a token, which the trace must return so that the marker stays in its graph."""
    operands = ([condition], []) if isinstance(condition, Tensor) else ([], [condition])
    return torch.ops.autopart.decision(key, *operands)


def opaque(
    key: int,
    tensors: list[Tensor],
    numbers: Sequence[Any],
    state: list[Tensor],
    results: Sequence[tuple[torch.dtype, list[Any]]],
) -> list[Tensor]:
    """`results` are the dtype and shape of each, with None for a size that depends on data."""
    sizes = [size for _, shape in results for size in shape]
    unknown = [index for index, size in enumerate(sizes) if size is None]
    like = [torch.empty([0 if n is None else n for n in shape], dtype=d) for d, shape in results]
    return torch.ops.autopart.opaque(key, tensors, numbers, state, like, unknown)
