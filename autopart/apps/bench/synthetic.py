"""A batch and weights to time a bundle with, where nobody gives any."""

import ast
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.errors import AutopartError
from autopart.frontend import sources
from autopart.frontend.batches import as_call, by_name
from autopart.frontend.example_batches import in_plain_containers, with_rows
from autopart.ir.interface import Interface
from autopart.ir.sizes import evaluate_shape
from autopart.ops.dtypes import dtype_named
from autopart.runtime.loading.bundle import Bundle


def whole_batch(bundle: Bundle, example: Any = None) -> dict[str, Any]:
    """Return a step's rows, made from an example: the one given, or else the source's."""
    interface, source = bundle.interface, bundle.source
    if example is None and source.kind != "object":
        example = sources.build(source, weights=False).batch
    if example is None:
        named = _synthetic_batch(interface)
    else:
        named = by_name(*as_call(example), interface.positional)
    return in_plain_containers(with_rows(interface, named, bundle.plan.rows))


def _synthetic_batch(interface: Interface) -> dict[str, Any]:
    """Ones suit masks, indices and labels alike, and numbers from 0 to 1 suit most losses."""
    variant, draw = interface.variants[0], torch.Generator().manual_seed(0)
    named = {path: _literal(path, text) for path, text in variant.constants.items()}
    for given in variant.inputs:
        shape, dtype = evaluate_shape(given.shape, interface.sizes), dtype_named(given.dtype)
        values = torch.rand(shape, generator=draw) if dtype.is_floating_point else torch.ones(shape)
        named[given.path] = values.to(dtype)
    return named


def _literal(path: str, text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise AutopartError(
            f"Cannot make up the argument {path}. Call autopart.bench(folder, batch)."
        ) from None


class RandomWeights(Mapping[str, Tensor]):
    """A state dict that draws each tensor as it is read: small, and alike on every rank."""

    def __init__(self, interface: Interface) -> None:
        self._state = {t.name: t for t in interface.state.values() if t.in_checkpoint}

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __contains__(self, name: object) -> bool:
        return name in self._state

    def __getitem__(self, name: str) -> Tensor:
        state = self._state[name]
        tensor = torch.zeros(state.shape, dtype=dtype_named(state.dtype))
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        draw = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if tensor.dim() < 2:  # perhaps a variance
            return tensor.uniform_(0.1, 0.2, generator=draw)
        return tensor.normal_(0, tensor[0].numel() ** -0.5 / 4, generator=draw)
