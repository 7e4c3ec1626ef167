"""Tensors that several ranks hold: tied weights, and all those of a replicated pipeline."""

import collections
import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.ir.communicators import Communicators, communicators
from autopart.ops.dtypes import dtype_named
from autopart.runtime.comm.collectives import gather
from autopart.runtime.comm.transport import Transport, as_bytes
from autopart.runtime.loading.bundle import Bundle


def holders(bundle: Bundle) -> dict[int, tuple[int, ...]]:
    """Return the ranks that hold each tensor. One that no stage reads goes with the first stage."""
    plan = bundle.plan
    devices = collections.defaultdict(set)
    for ports, stage in zip(bundle.manifest.stages, plan.stages, strict=True):
        for value in ports.state.values():
            devices[value].add(stage.device)
    return {
        value: tuple(
            replica * plan.pp_size + device
            for replica in range(plan.replicas)
            for device in sorted(devices[value] or [plan.stages[0].device])
        )
        for value in bundle.interface.state
    }


def communicators_of(bundle: Bundle) -> Communicators:
    plan, state = bundle.plan, bundle.interface.state
    trained = (
        tuple(rank for rank in ranks if rank < plan.pp_size)
        for value, ranks in holders(bundle).items()
        if state[value].trainable and not plan.inference
    )
    needed = communicators(plan.placement, plan.edges, trained, plan.replicas)
    return needed.of_ranks(plan.pp_size, plan.replicas)


class SharedGradients:
    def __init__(
        self, ranks: Mapping[int, tuple[int, ...]], own: Mapping[int, Tensor], transport: Transport
    ) -> None:
        """`ranks` has the holders of every trained parameter, and `own` this rank's."""
        self._own, self._transport = own, transport
        self._shared = sorted((group, value) for value, group in ranks.items() if len(group) > 1)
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

    def present(self) -> list[bool]:
        """Say for each shared parameter whether this rank has a gradient for it."""
        return [v in self._own and self._own[v].grad is not None for _, v in self._shared]

    def sum(self, present_anywhere: Sequence[bool]) -> None:
        """Sum each gradient over its holders. One that no rank has stays None."""
        for (group, value), has_gradient in zip(self._shared, present_anywhere, strict=True):
            if has_gradient and value in self._own:
                parameter = self._own[value]
                if (gradient := parameter.grad) is None:
                    gradient = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
                parameter.grad = gradient.contiguous()
                self._transport.all_reduce(parameter.grad, group)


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


class SharedStatistics:
    """Buffers that the forward pass updates on several ranks, such as those of BatchNorm."""

    def __init__(self, bundle: Bundle, own: Mapping[int, Tensor], transport: Transport) -> None:
        self._own, self._transport, self._state = own, transport, bundle.interface.state
        ranks, self._groups = holders(bundle), communicators_of(bundle).groups
        self._shared = {v: ranks[v] for v in bundle.manifest.written if len(ranks[v]) > 1}

    def copy_from_first(self) -> None:
        """Give each holder the first one's values, so that all predict what is saved."""
        transport = self._transport
        for value, ranks in self._shared.items():
            # A communicator is not worth its memory for these alone, so all ranks may take part.
            group = ranks if ranks in self._groups else None
            if group and value not in self._own:
                continue
            state = self._state[value]
            copy = torch.zeros(state.shape, dtype=dtype_named(state.dtype), device=transport.device)
            if transport.rank == ranks[0]:
                copy.copy_(self._own[value])
            transport.all_reduce(as_bytes(copy), group)
            if value in self._own:
                self._own[value].copy_(copy)
