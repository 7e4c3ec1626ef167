"""Giving every rank that holds a weight the sum of all their gradients for it."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from autopart.runtime.comm.buckets import Buckets, Finish, Summed, gradient_dtype, in_buckets
from autopart.runtime.comm.transport import Transport
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import Slices


class GradientExchange:
    """Most gradients are summed during the last backward pass, and the rest after the step.

    The rest are those of tied weights, sparse ones, and any that came after its bucket had gone.
    As under autograd, a sum is sparse if all its terms are, and None if there are none.
    """

    def __init__(
        self,
        bundle: Bundle,
        slices: Slices,
        transport: Transport,
        weights: Mapping[int, Tensor],
        sparse: Collection[Tensor],
    ) -> None:
        """`weights` are those that backward adds to. Some should get `sparse` gradients."""
        self._transport, self._weights, rank = transport, weights, transport.rank
        mesh, held = bundle.plan.mesh, set(slices.held_by(rank))
        self._shared = slices.trained_on_several()  # all ranks compare flags for these
        self._copies = {
            value: slices.copies(value, rank) for value in self._shared if value in held
        }
        self._sharded = set(filter(slices.is_sharded, self._copies))
        self._how: dict[int, Summed] = {}
        # Where stages have collectives on the same ranks, a sum must not start at a point that
        # can differ between those.
        late = set(bundle.manifest.conditional if mesh.tp_size > 1 else ())
        for value in (value for value in self._copies if value in weights):
            copies, is_early = (
                self._copies[value],
                bundle.plan.shard != "full" and value not in late,
            )
            if value in self._sharded:
                replicas, rows = slices.replicas_of(rank), slices.rows(value, rank)
                self._how[value] = Summed(weights[value], replicas, rows, is_early)
            elif copies[1:] and len({mesh.coordinates(each).pp_rank for each in copies}) == 1:
                self._how[value] = Summed(weights[value], copies, None, is_early)
        self._expected = {value for value in self._how if weights[value] not in sparse}

    def is_first_copy(self, value: int) -> bool:
        """Only that one keeps earlier steps' gradients, so that a sum has them once."""
        return self._transport.rank == self._copies.get(value, [self._transport.rank])[0]

    def begin(self, scatter: Callable[[Tensor], Finish] | None) -> Buckets:
        for value in self._copies.keys() & self._weights.keys():
            if not self.is_first_copy(value):
                self._weights[value].grad = None
        expected = {value: how for value, how in self._how.items() if value in self._expected}
        self._scatter = scatter
        return Buckets(self._transport, expected, scatter)

    def flags(self, buckets: Buckets, scattered: Collection[int]) -> list[bool]:
        """Say for each shared weight whether it is in a sum, and has a dense or sparse rest."""
        found = []
        for value in self._shared:
            rest = self._weights[value].grad if value in self._weights else None
            is_sparse = rest is not None and rest.is_sparse
            is_summed = value in buckets.taken or value in scattered
            found += [is_summed, rest is not None and not is_sparse, is_sparse]
        return found

    @torch.no_grad()
    def finish(
        self, buckets: Buckets, anywhere: Sequence[bool], shards: Mapping[int, Tensor]
    ) -> None:
        """Complete the sums. `anywhere` has the `flags` that any rank has set.

        A sharded weight's sum goes to its tensor in `shards`, where FSDP has left its own.
        """
        summed, dense, sparse = (
            {v for v, is_set in zip(self._shared, anywhere[at::3], strict=True) if is_set}
            for at in range(3)
        )
        self._expected = summed | dense
        early = {value: total for value, total in buckets.finish().items() if value in summed}
        own = [
            value
            for value in self._copies
            if value not in self._sharded and self._copies[value][1:]
        ]
        self._sum_over_copies([value for value in own if value in dense], self._weights)
        for value in sorted(sparse.intersection(own) - dense, key=lambda v: (self._copies[v], v)):
            self._weights[value].grad = self._sparse_sum(self._weights[value], self._copies[value])
        late = Buckets(self._transport, self._how, self._scatter)
        rests = sorted(self._sharded & self._how.keys() & (dense | sparse))
        for bucket in in_buckets(rests, self._how):
            late.start(bucket)
        for value, total in (*early.items(), *late.finish().items()):
            holder = shards[value] if value in self._sharded else self._weights[value]
            holder.grad = total if holder.grad is None else total.add_(holder.grad)
        present = self._sharded & (summed | dense | sparse)
        self._sum_over_copies([value for value in present if self._copies[value][1:]], shards)

    def _sum_over_copies(self, values: Collection[int], holders: Mapping[int, Tensor]) -> None:
        """The groups overlap, so every rank takes them in one order."""
        how = {value: Summed(holders[value], self._copies[value]) for value in values}
        sums = Buckets(self._transport, how)
        for ranks in sorted({each.ranks for each in how.values()}):
            alike = sorted(value for value in how if how[value].ranks == ranks)
            for weight in (holders[value] for value in alike):
                weight.grad = None if weight.grad is None else weight.grad.to_dense()
            for bucket in in_buckets(alike, how):
                sums.start(bucket)
        for value, total in sums.finish().items():
            holders[value].grad = total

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
        values = parameter.new_zeros(shape, dtype=gradient_dtype(parameter))
        if own is not None:
            indices.split(counts, 1)[position].copy_(own.indices())
            values.split(counts)[position].copy_(own.values())
        for part in (indices, values) if sum(counts) else ():
            transport.all_reduce(part, ranks)
        summed = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        return summed.coalesce()
