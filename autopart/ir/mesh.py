"""How a job's ranks are arranged in replicas, pipeline positions and tensor-parallel groups."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Shard = Literal["none", "optimizer", "full"]  # what replicas divide: nothing, ZeRO-1, or FSDP
SHARDS: tuple[Shard, ...] = ("none", "optimizer", "full")


class Coordinates(NamedTuple):
    replica: int
    pp_rank: int
    tp_rank: int


class Mesh(NamedTuple):
    """A tensor-parallel group's ranks adjoin, since they talk most. Then come a pipeline's."""

    replicas: int
    pp_size: int
    tp_size: int = 1

    @property
    def size(self) -> int:
        return self.replicas * self.pp_size * self.tp_size

    def rank(self, replica: int, pp_rank: int, tp_rank: int = 0) -> int:
        return (replica * self.pp_size + pp_rank) * self.tp_size + tp_rank

    def coordinates(self, rank: int) -> Coordinates:
        group, tp_rank = divmod(rank, self.tp_size)
        return Coordinates(*divmod(group, self.pp_size), tp_rank)

    def ranks(
        self,
        replicas: Iterable[int] | None = None,
        pp_ranks: Iterable[int] | None = None,
        tp_ranks: Iterable[int] | None = None,
    ) -> tuple[int, ...]:
        """Return the ranks at some coordinates, in order. None stands for all along that axis."""
        outer, middle, inner = (
            range(size) if given is None else sorted(given)
            for given, size in zip((replicas, pp_ranks, tp_ranks), self, strict=True)
        )
        return tuple(self.rank(a, b, c) for a in outer for b in middle for c in inner)
