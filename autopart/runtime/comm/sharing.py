"""Connecting the ranks, and keeping the copies of a tensor equal where no gradient does."""

import zlib
from collections.abc import Container, Iterable, Mapping

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.ir.communicators import communicators
from autopart.ops.dtypes import dtype_named
from autopart.runtime.comm.collectives import gather
from autopart.runtime.comm.transport import Transport, as_bytes
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import Slices, local_of


def connect(
    bundle: Bundle, slices: Slices, transport: Transport, more: Iterable[tuple[int, int]] = ()
) -> list[tuple[int, ...]]:
    """Connect the ranks that exchange values, weights or gradients, and return the groups.

    `more` are further senders and receivers, by `pp_rank`.
    """
    plan, mesh, state = bundle.plan, bundle.plan.mesh, bundle.interface.state
    # Weights that are held and divided alike have the same groups.
    divided = bundle.manifest.divided
    kinds = {
        (slices.pp_ranks[v], slices.is_sharded(v), v in divided and 1 + divided[v].is_vocabulary): v
        for v in state
        if state[v].trainable and not plan.inference
    }
    groups = {
        slices.copies(value, rank)
        for value in kinds.values()
        for rank in mesh.ranks(pp_ranks=slices.pp_ranks[value])
    }
    groups.update(map(slices.tensor_group_of, mesh.ranks()))
    if plan.shard != "none" or (plan.staleness and bundle.manifest.written):
        groups.update(map(slices.replicas_of, mesh.ranks()))
    neighbours = sorted({*communicators(plan.placement, plan.edges, (), 1).channels, *more})
    channels = [
        (mesh.rank(replica, sender, tp_rank), mesh.rank(replica, receiver, tp_rank))
        for replica in range(mesh.replicas)
        for sender, receiver in neighbours
        for tp_rank in range(mesh.tp_size)
    ]
    transport.connect(channels, ordered := sorted(group for group in groups if group[1:]))
    return ordered


class SharedTensors:
    """Tensors that several ranks hold: tied weights, and all those of a replicated pipeline."""

    def __init__(
        self,
        bundle: Bundle,
        slices: Slices,
        own: Mapping[int, Tensor],
        transport: Transport,
        groups: list[tuple[int, ...]],
    ) -> None:
        self._state, self._slices = bundle.interface.state, slices
        self._own, self._transport, self._groups = own, transport, groups
        holders = {
            v: bundle.plan.mesh.ranks(pp_ranks=slices.pp_ranks[v]) for v in bundle.manifest.written
        }
        self._statistics = {value: ranks for value, ranks in holders.items() if ranks[1:]}

    def check_copies_equal(self) -> None:
        """Raise if copies start apart. Only gradients are exchanged, so they would stay so."""
        own = []
        for value, tensor in self._own.items():
            if (copies := self._slices.copies(value, self._transport.rank))[1:]:
                checksum = zlib.crc32(as_bytes(local_of(tensor)).cpu().numpy().data)
                own.append((self._state[value].name, copies[0], checksum))
        first: dict[tuple[str, int], int] = {}
        for rank, checksums in enumerate(gather(self._transport, own)):
            for name, first_rank, checksum in checksums:
                if checksum != first.setdefault((name, first_rank), checksum):
                    raise InputError(
                        f"Ranks {first_rank} and {rank} have different values for {name}. Give all "
                        "the same weights, and build a model under the same seed on each."
                    )

    def copy_statistics(self, only: Container[int] | None = None) -> None:
        """Give all holders the first one's values of the buffers that forward updates."""
        transport = self._transport
        for value, ranks in self._statistics.items():
            state = self._state[value]
            # A communicator is not worth its memory for these alone, so all ranks may take part.
            group = ranks if ranks in self._groups else None
            if (group and value not in self._own) or (only is not None and value not in only):
                continue
            copy = torch.zeros(state.shape, dtype=dtype_named(state.dtype), device=transport.device)
            if transport.rank == ranks[0]:
                copy.copy_(self._own[value])
            transport.all_reduce(as_bytes(copy), group)
            if value in self._own:
                self._own[value].copy_(copy)
