"""Tensors that several ranks hold: tied weights, and all those of a replicated pipeline."""

import collections
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.runtime.bundle import Bundle
from autopart.runtime.together import gather
from autopart.runtime.transport import Transport, as_bytes


def holders(bundle: Bundle) -> dict[int, tuple[int, ...]]:
    """Return the ranks that hold each tensor. One that no stage reads goes with the first stage."""
    plan = bundle.plan
    devices = collections.defaultdict(set)
    for ports, stage in zip(bundle.manifest.stages, plan.stages, strict=True):
        for value in ports.state.values():
            devices[value].add(stage.device)
    return {
        value: tuple(
            replica * plan.depth + device
            for replica in range(plan.replicas)
            for device in sorted(devices[value] or [plan.stages[0].device])
        )
        for value in bundle.interface.state
    }


class SharedGradients:
    def __init__(
        self, ranks: Mapping[int, tuple[int, ...]], own: Mapping[int, Tensor], transport: Transport
    ) -> None:
        """`ranks` has the holders of every parameter, and `own` this rank's parameters."""
        self._own, self._transport = own, transport
        self._shared = sorted((group, value) for value, group in ranks.items() if len(group) > 1)
        self.groups = list(dict.fromkeys(group for group, _ in self._shared))
        self.led = [
            parameter for value, parameter in own.items() if ranks[value][0] == transport.rank
        ]
        self._followed = [
            parameter for value, parameter in own.items() if ranks[value][0] != transport.rank
        ]

    def before_step(self) -> None:
        """Leave earlier steps' gradients on one holder alone, so that the sum has them once."""
        for parameter in self._followed:
            parameter.grad = None

    def sum_with(self, loss: Tensor) -> Tensor:
        """Sum shared gradients over their holders, and return the loss summed over all ranks."""
        has_gradient = [
            value in self._own and self._own[value].grad is not None for _, value in self._shared
        ]
        summary = torch.tensor(
            [0, *has_gradient], dtype=torch.float64, device=self._transport.device
        )
        summary[0] = loss
        self._transport.all_reduce(summary)
        for (group, value), anywhere in zip(self._shared, summary[1:].tolist(), strict=True):
            if anywhere and value in self._own:
                parameter = self._own[value]
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = gradient.contiguous()
                self._transport.all_reduce(parameter.grad, group)
        return summary[0]


def check_copies_equal(copies: Mapping[str, Tensor], transport: Transport) -> None:
    """Only gradients are exchanged later, so copies that start apart would stay so."""
    own = {name: zlib.crc32(as_bytes(t).cpu().numpy().data) for name, t in copies.items()}
    first: dict[str, tuple[int, int]] = {}
    for rank, checksums in enumerate(gather(transport, own)):
        for name, checksum in checksums.items():
            if (known := first.setdefault(name, (rank, checksum)))[1] != checksum:
                raise InputError(
                    f"Ranks {known[0]} and {rank} have different values for {name}. Give all the "
                    "same weights, and build a model under the same seed on each."
                )


def copy_from_first(buffer: Tensor, ranks: tuple[int, ...], transport: Transport) -> None:
    """Give each holder of a buffer the first one's values, so that all predict what is saved."""
    own = buffer.clone(memory_format=torch.contiguous_format)
    transport.all_reduce(as_bytes(own if transport.rank == ranks[0] else own.zero_()), ranks)
    buffer.copy_(own)
