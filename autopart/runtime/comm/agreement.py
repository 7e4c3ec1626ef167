"""Checking that all ranks were given the same thing, without waiting for their devices."""

import contextlib
import math
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.runtime.comm.collectives import gather
from autopart.runtime.comm.transport import Transport, all_reduce_on_host, as_bytes

_SAMPLED = 2**16  # elements of each tensor
_MULTIPLIER, _MODULUS = 2654435761, 2**24 - 3  # which scatter the weights of a checksum's bytes
_EXACT = 2**52  # in float64


class Comparison:
    """Data that must be the same on all ranks. Call it with bytes, or `sample` tensors."""

    def __init__(self, transport: Transport, problem: str) -> None:
        self._transport, self._problem = transport, problem
        self._data = bytearray()
        self._samples: list[Tensor] = []
        self._is_deferred = False

    def __call__(self, data: bytes) -> None:
        self._data.extend(data)

    def sample(self, tensors: Iterable[Tensor]) -> None:
        """Add some of their values. If any rank has one on a GPU, `finish` compares those."""
        for tensor in tensors if self._transport.size > 1 else ():
            flat = tensor.detach().flatten()
            self._samples.append(as_bytes(flat[:: math.ceil(len(flat) / _SAMPLED)]))

    def on_host(self, mistake: InputError | None) -> None:
        """Raise on all ranks if one of them has met a mistake, or their data differ."""
        is_on_device = not all(sample.is_cpu for sample in self._samples)
        data, values = -1 if mistake else zlib.crc32(self._data), 0
        for sample in () if is_on_device else self._samples:
            values = zlib.crc32(sample.numpy().data, values)
        extremes = torch.tensor([data, -data, values, -values, is_on_device], device="cpu")
        all_reduce_on_host(self._transport, extremes, largest=True)
        most_data, minus_least_data, most_values, minus_least_values, deferred = extremes.tolist()
        self._is_deferred = bool(deferred)
        values_differ = most_values != -minus_least_values and not deferred
        if mistake or most_data != -minus_least_data or values_differ:
            own = mistake and f"On rank {self._transport.rank}: {mistake}"
            messages = gather(self._transport, own)
            raise mistake or InputError(next(filter(None, messages), self._problem))

    def checksum(self) -> Tensor:
        """Return a number for all the data, on the device, for a caller that compares it later."""
        device, own = self._transport.device, zlib.crc32(self._data)
        terms = (_checksum(sample).to(device, non_blocking=True) for sample in self._samples)
        return sum(terms, torch.full((), own, device=device)) % _EXACT

    def finish(self) -> None:
        """Compare the values that are on a GPU. That reads the device, so call it last."""
        samples, self._samples = self._samples, []
        if not self._is_deferred:
            return
        device = self._transport.device
        checksums = torch.stack([_checksum(sample).to(device) for sample in samples])
        self._transport.all_reduce(extremes := torch.stack([checksums, -checksums]), largest=True)
        if extremes.sum(0).any():
            raise InputError(
                f"{self._problem} A batch on a GPU is compared once the work is done, so clear any "
                "gradients that this call has left."
            )


def _checksum(sample: Tensor) -> Tensor:
    """Return a number that is the same on any device."""
    weights = torch.arange(len(sample), device=sample.device) * _MULTIPLIER % _MODULUS + 1
    return (sample * weights).sum()


@contextlib.contextmanager
def alike_on_all(transport: Transport, problem: str) -> Iterator[Comparison]:
    """Raise on all ranks unless they give the same data to what this yields, with no mistake."""
    comparison, mistake = Comparison(transport, problem), None
    try:
        yield comparison
    except InputError as error:
        mistake = error
    comparison.on_host(mistake)
