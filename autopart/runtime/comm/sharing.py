"""Tensors that several ranks hold: tied weights, and all those of a replicated pipeline."""

import collections
import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.ir.communicators import communicators
from autopart.ops.dtypes import dtype_named
from autopart.runtime.comm.collectives import gather
from autopart.runtime.comm.transport import Transport, as_bytes
from autopart.runtime.loading.bundle import Bundle


def holders_of(bundle: Bundle) -> dict[int, tuple[int, ...]]:
    """Return the ranks that hold each tensor. One that no stage reads goes with the first stage."""
    plan = bundle.plan
    pp_ranks = collections.defaultdict(set)
    for ports, stage in zip(bundle.manifest.stages, plan.stages, strict=True):
        for value in ports.state.values():
            pp_ranks[value].add(stage.device)
    return {
        value: tuple(
            replica * plan.pp_size + pp_rank
            for replica in range(plan.replicas)
            for pp_rank in sorted(pp_ranks[value] or [plan.stages[0].device])
        )
        for value in bundle.interface.state
    }


class SharedTensors:
    """Keeps the copies of each such tensor equal."""

    def __init__(self, bundle: Bundle, own: Mapping[int, Tensor], transport: Transport) -> None:
        """Connect the ranks that exchange values or gradients. `own` are this rank's tensors."""
        plan, holders, self._state = bundle.plan, holders_of(bundle), bundle.interface.state
        self._own, self._transport = own, transport
        self._holders = shared = {v: ranks for v, ranks in holders.items() if len(ranks) > 1}
        self._trained = sorted((shared[v], v) for v in shared if self._state[v].trainable)
        self._statistics = [value for value in bundle.manifest.written if value in shared]
        in_first_replica = (
            tuple(rank for rank in ranks if rank < plan.pp_size)
            for value, ranks in holders.items()
            if self._state[value].trainable and not plan.inference
        )
        needed = communicators(plan.placement, plan.edges, in_first_replica, plan.replicas)
        channels, self._groups = needed.of_ranks(plan.pp_size, plan.replicas)
        transport.connect(channels, self._groups)

    def check_copies_equal(self) -> None:
        """Raise if copies start apart. Only gradients are exchanged, so they would stay so."""
        own = {
            self._state[value].name: zlib.crc32(as_bytes(tensor).cpu().numpy().data)
            for value, tensor in self._own.items()
            if value in self._holders
        }
        first: dict[str, tuple[int, int]] = {}
        for rank, checksums in enumerate(gather(self._transport, own)):
            for name, checksum in checksums.items():
                first_rank, expected = first.setdefault(name, (rank, checksum))
                if checksum != expected:
                    raise InputError(
                        f"Ranks {first_rank} and {rank} have different values for {name}. Give all "
                        "the same weights, and build a model under the same seed on each."
                    )

    def before_step(self) -> None:
        """Leave earlier steps' gradients on the first holder only, so that a sum has them once."""
        for ranks, value in self._trained:
            if self._transport.rank in ranks[1:]:
                self._own[value].grad = None

    def gradients_present(self) -> list[bool]:
        """Say whether this rank has a dense gradient, and a sparse one, of each shared weight."""
        gradients = (self._own[v].grad if v in self._own else None for _, v in self._trained)
        return [
            gradient is not None and gradient.is_sparse == is_sparse
            for gradient in gradients
            for is_sparse in (False, True)
        ]

    def sum_gradients(self, present_anywhere: Sequence[bool]) -> None:
        """Sum each gradient over its holders. As under autograd, it is sparse if all terms are.

        One that no rank has stays None.
        """
        kinds = zip(self._trained, present_anywhere[::2], present_anywhere[1::2], strict=True)
        for (ranks, value), has_dense, has_sparse in kinds:
            if value not in self._own:
                continue
            parameter = self._own[value]
            if has_dense:
                if (gradient := parameter.grad) is None:
                    gradient = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
                parameter.grad = gradient.to_dense().contiguous()
                self._transport.all_reduce(parameter.grad, ranks)
            elif has_sparse:
                parameter.grad = self._sparse_sum(parameter, ranks)

    def _sparse_sum(self, parameter: Tensor, ranks: tuple[int, ...]) -> Tensor:
        """Exchange only the places that some holder's gradient has."""
        transport, position = self._transport, ranks.index(self._transport.rank)
        own = None if parameter.grad is None else parameter.grad.coalesce()
        shapes = torch.zeros(len(ranks), 2, dtype=torch.int64, device=parameter.device)
        if own is not None:
            shapes[position] = shapes.new_tensor(own.indices().shape)
        transport.all_reduce(shapes, ranks)
        sparse_axes, counts = shapes.T.tolist()
        indices = shapes.new_zeros(max(sparse_axes), sum(counts))
        shape = sum(counts), *parameter.shape[max(sparse_axes) :]
        values = parameter.new_zeros(shape, dtype=parameter.grad_dtype)
        if own is not None:
            indices.split(counts, 1)[position].copy_(own.indices())
            values.split(counts)[position].copy_(own.values())
        for part in (indices, values) if sum(counts) else ():
            transport.all_reduce(part, ranks)
        summed = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        return summed.coalesce()

    def copy_statistics(self) -> None:
        """Give all holders the first one's values of the buffers that forward updates."""
        transport = self._transport
        for value in self._statistics:
            ranks, state = self._holders[value], self._state[value]
            # A communicator is not worth its memory for these alone, so all ranks may take part.
            group = ranks if ranks in self._groups else None
            if group and value not in self._own:
                continue
            copy = torch.zeros(state.shape, dtype=dtype_named(state.dtype), device=transport.device)
            if transport.rank == ranks[0]:
                copy.copy_(self._own[value])
            transport.all_reduce(as_bytes(copy), group)
            if value in self._own:
                self._own[value].copy_(copy)
