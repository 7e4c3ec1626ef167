"""Making the batches that ranks are tried on, from one example."""

from collections.abc import Mapping
from typing import Any

import torch

from autopart.frontend.batches import map_leaves
from autopart.ir.interface import Interface


def _batch_axes(interface: Interface) -> dict[str, int | None]:
    inputs = (given for variant in reversed(interface.variants) for given in variant.inputs)
    return {given.path: given.batch_axis for given in inputs}


def with_rows(interface: Interface, named: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Repeat an example's rows, varying the copies so that mixing two up would show."""
    axes, draw = _batch_axes(interface), torch.Generator().manual_seed(0)

    def grown(path: str, leaf: Any) -> Any:
        if (axis := axes.get(path)) is None:
            return leaf
        originals = leaf.detach().cpu().unbind(axis)
        copies = [originals[row % len(originals)] for row in range(rows)]
        if len(leaf.unique()) > 2:  # not a mask
            for row in range(len(originals), rows):
                if leaf.is_floating_point():
                    copies[row] = copies[row] * (
                        1 - 0.1 * torch.rand(copies[row].shape, generator=draw)
                    ).to(leaf.dtype)
                elif copies[row].dim():
                    copies[row] = copies[row].roll(row // len(originals), -1)
        return torch.stack(copies, axis)

    return map_leaves(grown, dict(named))


def rows_of(interface: Interface, named: Mapping[str, Any], rows: range) -> dict[str, Any]:
    axes = _batch_axes(interface)

    def part(path: str, leaf: Any) -> Any:
        axis = axes.get(path)
        return leaf if axis is None else leaf.narrow(axis, rows.start, len(rows)).contiguous()

    return map_leaves(part, dict(named))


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
