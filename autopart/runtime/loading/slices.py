"""Which elements of each of the model's tensors a rank has."""

import collections
import functools

import torch
from torch import Tensor

from autopart.ir.module_paths import is_within
from autopart.runtime.loading.bundle import Bundle


def local_of(tensor: Tensor) -> Tensor:
    """Return this rank's elements of a DTensor, or a plain tensor as it is."""
    if not hasattr(tensor, "to_local"):  # DTensor is slow to import
        return tensor
    with torch.no_grad():
        return tensor.to_local()


class Slices:
    """A stage may have only a *part* of a weight. Replicas may divide that again, into *shards*."""

    def __init__(self, bundle: Bundle) -> None:
        self._plan, self._manifest, self._state = (
            bundle.plan,
            bundle.manifest,
            bundle.interface.state,
        )
        self._mesh, self._divided = bundle.plan.mesh, bundle.manifest.divided
        pp_ranks = collections.defaultdict(set)
        for ports, stage in zip(self._manifest.stages, self._plan.stages, strict=True):
            for value in ports.state.values():
                pp_ranks[value].add(stage.device)
        # A tensor that no stage reads goes with the first stage.
        first = {self._plan.stages[0].device}
        self.pp_ranks = {value: tuple(sorted(pp_ranks[value] or first)) for value in self._state}
        self._ranks = functools.cache(self._mesh.ranks)

    def held_by(self, rank: int) -> list[int]:
        pp_rank = self._mesh.coordinates(rank).pp_rank
        return [value for value, holders in self.pp_ranks.items() if pp_rank in holders]

    def trained_on_several(self) -> list[int]:
        """Return the trained weights that more than one rank holds, in one order for all ranks."""
        state, mesh = self._state, self._mesh
        trained = (value for value in state if state[value].trainable)
        return [value for value in trained if mesh.size > mesh.pp_size or self.pp_ranks[value][1:]]

    def is_sharded(self, value: int) -> bool:
        state, shard = self._state[value], self._plan.shard
        is_divided = shard == "full" or (shard == "optimizer" and state.trainable)
        return is_divided and state.kind == "parameter" and bool(state.shape)

    def is_whole(self, value: int) -> bool:
        return value not in self._divided and not self.is_sharded(value)

    def copies(self, value: int, rank: int) -> tuple[int, ...]:
        """Return the ranks that have the same elements of a tensor as one that holds it."""
        replica, pp_rank, tp_rank = self._mesh.coordinates(rank)
        division = self._divided.get(value)
        return self._ranks(
            (replica,) if self.is_sharded(value) else None,
            (pp_rank,) if division and division.is_vocabulary else self.pp_ranks[value],
            (tp_rank,) if division and not division.is_vocabulary else None,
        )

    def replicas_of(self, rank: int) -> tuple[int, ...]:
        _, pp_rank, tp_rank = self._mesh.coordinates(rank)
        return self._ranks(None, (pp_rank,), (tp_rank,))

    def tensor_group_of(self, rank: int) -> tuple[int, ...]:
        replica, pp_rank, _ = self._mesh.coordinates(rank)
        return self._ranks((replica,), (pp_rank,), None)

    def gathered_by_fsdp(self, rank: int) -> set[int]:
        """Return the weights that `fully_shard` can take: each within one block or one stage."""
        plan, units = self._plan, collections.defaultdict(set)
        for index, (ports, stage) in enumerate(
            zip(self._manifest.stages, plan.stages, strict=True)
        ):
            if plan.shard == "full" and stage.device == self._mesh.coordinates(rank).pp_rank:
                for name, value in ports.state.items():
                    blocks = (path for path in stage.sharded_blocks if is_within(name, path))
                    units[value].add((index, next(blocks, "")))
        alone = {value for value, own in units.items() if len(own) == 1}
        usual = (value for value in alone if self._state[value].dtype == plan.dtype)
        return set(filter(self.is_sharded, usual)).difference(self._manifest.conditional)

    def _positions(self, value: int, rank: int) -> tuple[int, Tensor] | None:
        """Return the axis along which a rank's stages have a part of a tensor, and where."""
        if (division := self._divided.get(value)) is None:
            return None
        _, pp_rank, tp_rank = self._mesh.coordinates(rank)
        place = (
            (pp_rank, self._mesh.pp_size)
            if division.is_vocabulary
            else (tp_rank, self._mesh.tp_size)
        )
        spans = (
            torch.arange(each.start, each.stop, device="cpu") for each in division.ranges(*place)
        )
        return division.axis, torch.cat(list(spans))

    def part_shape(self, value: int, rank: int) -> tuple[int, ...]:
        shape = list(self._state[value].shape)
        if found := self._positions(value, rank):
            shape[found[0]] = len(found[1])
        return tuple(shape)

    def rows(self, value: int, rank: int) -> slice:
        """Return a shard's rows of its part. They are divided as by `torch.chunk`, as FSDP does."""
        if not self.is_sharded(value):
            return slice(None)
        each = -(-self.part_shape(value, rank)[0] // self._mesh.replicas)
        start = each * self._mesh.coordinates(rank).replica
        return slice(start, start + each)

    def take(self, value: int, rank: int, whole: Tensor) -> Tensor:
        """Return a rank's elements of a tensor of the model's shape, and read no others."""
        if self.is_whole(value):
            return whole
        rows, (axis, positions) = self.rows(value, rank), self._positions(value, rank) or (0, None)
        if positions is None:
            return whole[rows]
        positions = positions.to(whole.device)
        return whole[rows].index_select(axis, positions) if axis else whole[positions[rows]]

    def place(self, value: int, rank: int, own: Tensor, whole: Tensor) -> None:
        """Write a rank's elements into a tensor of the model's shape."""
        rows, (axis, positions) = self.rows(value, rank), self._positions(value, rank) or (0, None)
        if positions is None:
            (whole[rows] if whole.dim() else whole).copy_(own)
        elif axis:
            whole[rows].index_copy_(axis, positions.to(whole.device), own)
        else:
            whole.index_copy_(0, positions[rows].to(whole.device), own)
