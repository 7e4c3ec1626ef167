"""Making the batches that ranks are tried on, from one example."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.frontend.batches import flatten, map_leaves
from autopart.ir.interface import Input, Interface
from autopart.ir.sizes import BATCH


def _inputs(interface: Interface) -> dict[str, Input]:
    return {given.path: given for each in reversed(interface.variants) for given in each.inputs}


def with_rows(interface: Interface, named: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Repeat an example's rows, varying the copies so that mixing two up would show.

    An example with images is repeated whole. One with any other ragged input stays as it is.
    """
    inputs, draw = _inputs(interface), torch.Generator().manual_seed(0)
    first, copies = interface.variants[0], 1
    ragged = first.splitting.ragged if first.splitting else ()
    if first.needs_own_split:
        return dict(named)
    if ragged:
        tensors, _ = flatten(named, interface.defaults)
        own = first.sizes_of({path: tensor.shape for path, tensor in tensors.items()})[BATCH]
        copies = math.ceil(rows / own)
        rows = copies * own

    def grown(path: str, leaf: Any) -> Any:
        if (given := inputs.get(path)) is None:
            return leaf
        if given.name in ragged:
            return _repeated(leaf, 0, copies * len(leaf), draw)
        if (axis := given.batch_axis) is None:
            return leaf
        groups = leaf.unflatten(axis, (given.repeats, -1, given.rows_per_example // given.repeats))
        return _repeated(groups, axis + 1, rows, draw, leaf.dim() > 1).flatten(axis, axis + 2)

    return map_leaves(grown, dict(named))


def _repeated(
    tensor: Tensor, axis: int, count: int, draw: torch.Generator, has_positions: bool = False
) -> Tensor:
    originals = tensor.detach().cpu().unbind(axis)
    copies = [originals[row % len(originals)] for row in range(count)]
    is_mask = len(tensor.unique()) <= 2
    for row in range(count if is_mask else len(originals), count):
        if tensor.is_floating_point():
            factors = 1 - 0.1 * torch.rand(copies[row].shape, generator=draw)
            copies[row] = copies[row] * factors.to(tensor.dtype)
        elif has_positions:
            last = -1 if axis + 2 < tensor.dim() else axis - 2
            copies[row] = copies[row].roll(row // len(originals), last)
    return torch.stack(copies, axis)


def in_plain_containers(named: dict[str, Any]) -> dict[str, Any]:
    """Return inputs with the same paths that a process can unpickle without the user's classes."""
    plain: dict[str, Any] = {}

    def place(path: str, leaf: Any) -> None:
        top, dot, rest = path.partition(".")
        if dot:
            plain.setdefault(top, {})[rest] = leaf
        else:
            plain[top] = leaf

    map_leaves(place, named)
    return plain
