"""Summing gradients over ranks in buckets, each as soon as backward is done with it."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from autopart.ir.communicators import BUCKET_BYTES, SMALL_GRADIENT
from autopart.runtime.comm.transport import Transport, start_all_reduce

_MOST_UNDER_WAY = 2  # each holds a buffer, or a whole gradient of which only a shard will stay

Finish = Callable[[], list[Tensor]]  # waits for a bucket's sums


class Summed(NamedTuple):
    """How one weight's gradient is summed."""

    weight: Tensor
    ranks: tuple[int, ...]
    rows: slice | None = None  # if this rank needs only these rows of the sum
    is_early: bool = True  # whether it may start before the pass has ended


def gradient_dtype(weight: Tensor) -> torch.dtype:
    return weight.grad_dtype or weight.dtype


def is_worth_dividing(tensor: Tensor, ranks: int) -> bool:
    """Say whether to scatter or gather it, and not to sum it whole. Uneven shards take copies."""
    return tensor.nbytes >= SMALL_GRADIENT and len(tensor) % ranks == 0


def in_buckets(values: Iterable[int], how: Mapping[int, Summed]) -> list[list[int]]:
    """Group the small gradients. Each bucket comes where the last of its members does."""
    filling: dict[object, list[int]] = collections.defaultdict(list)
    sizes: collections.Counter[object] = collections.Counter()
    buckets = []
    for value in values:
        weight, ranks, *_ = how[value]
        if (size := weight.numel() * gradient_dtype(weight).itemsize) >= SMALL_GRADIENT:
            buckets.append([value])
            continue
        filling[key := (ranks, gradient_dtype(weight))].append(value)
        sizes[key] += size
        if sizes[key] >= BUCKET_BYTES:
            buckets.append(filling.pop(key))
            del sizes[key]
    return [*buckets, *filling.values()]


def start_sum(transport: Transport, terms: Sequence[Tensor], ranks: tuple[int, ...]) -> Finish:
    """Begin to sum some tensors over ranks, as one. They must not be used until it is finished."""
    flat = torch.cat([each.flatten() for each in terms]) if terms[1:] else terms[0].contiguous()
    pending = start_all_reduce(transport, flat, ranks)

    def finish() -> list[Tensor]:
        pending.wait()
        if not terms[1:]:
            return [flat]
        parts = flat.split([each.numel() for each in terms])
        return [each.copy_(part.view_as(each)) for each, part in zip(terms, parts, strict=True)]

    return finish


class Buckets:
    """One step's sums. It takes each gradient away from its weight, and `finish` returns the sums.

    Every rank of a group starts its buckets in one order, whenever its own gradients are ready.
    """

    def __init__(
        self,
        transport: Transport,
        how: Mapping[int, Summed],
        scatter: Callable[[Tensor], Finish] | None = None,
    ) -> None:
        """`scatter` begins a reduce-scatter over the replicas."""
        self._transport, self._how, self._scatter = transport, how, scatter
        self._value_of = {each.weight: value for value, each in how.items()}
        self._waiting: collections.deque[list[int]] = collections.deque()
        self._ready: set[int] = set()
        self._under_way: collections.deque[tuple[list[int], Finish]] = collections.deque()
        self._sums: dict[int, Tensor] = {}
        self.taken: set[int] = set()  # those for which this rank had a gradient

    @contextlib.contextmanager
    def last_pass(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Sum these weights' gradients, which the work in this scope completes in their order."""
        values = [self._value_of[each] for each in weights if each in self._value_of]
        late = [value for value in values if not self._how[value].is_early]
        values = [value for value in values if self._how[value].is_early]
        self._waiting.extend(in_buckets(values, self._how))
        self._ready.clear()
        # Autograd runs a weight's node once all its uses are done, even if it gets no gradient.
        trained = (self._how[value].weight for value in values)
        nodes = {each: get_gradient_edge(each).node for each in trained if each.requires_grad}
        hooks = [node.register_hook(functools.partial(self.done, w)) for w, node in nodes.items()]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        self._waiting.extend(in_buckets(late, self._how))
        while self._waiting:
            self.start(self._waiting.popleft())

    def done(self, weight: Tensor, *_: object) -> None:
        """Note that nothing more will be added to a gradient."""
        self._ready.add(self._value_of.get(weight, -1))
        while self._waiting and self._ready.issuperset(self._waiting[0]):
            self.start(self._waiting.popleft())

    @torch.no_grad()
    def start(self, bucket: list[int]) -> None:
        if len(self._under_way) >= _MOST_UNDER_WAY:
            self._finish_oldest()
        terms, (_, ranks, rows, _) = [self._taken(value) for value in bucket], self._how[bucket[0]]
        if self._scatter and rows and is_worth_dividing(terms[0], len(ranks)):
            self._under_way.append((bucket, self._scatter(terms[0])))
            return
        finish, wanted = (
            start_sum(self._transport, terms, ranks),
            [self._how[v].rows for v in bucket],
        )

        def own_rows() -> list[Tensor]:
            pairs = zip(finish(), wanted, strict=True)
            return [total[own].clone() if own else total for total, own in pairs]

        self._under_way.append((bucket, own_rows))

    def _taken(self, value: int) -> Tensor:
        """A sparse gradient stays with its weight, unless the sum is to be sharded."""
        weight, _, rows, _ = self._how[value]
        if weight.grad is None or (weight.grad.is_sparse and not rows):
            return torch.zeros_like(weight, dtype=gradient_dtype(weight))
        self.taken.add(value)
        gradient, weight.grad = weight.grad, None
        return gradient.to_dense()

    @torch.no_grad()
    def _finish_oldest(self) -> None:
        bucket, finish = self._under_way.popleft()
        for value, total in zip(bucket, finish(), strict=True):
            self._sums[value] = self._sums[value].add_(total) if value in self._sums else total

    def finish(self) -> dict[int, Tensor]:
        while self._under_way:
            self._finish_oldest()
        return self._sums
