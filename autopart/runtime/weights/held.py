"""The weights of a plan without DTensors, in which the optimizer gets the stages' own."""

import contextlib
from collections.abc import Callable, Container, Iterator

from torch import Tensor, nn

from autopart.runtime.comm.buckets import Finish
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import Slices
from autopart.runtime.loading.tensors import Tensors
from autopart.runtime.weights.gradient_sums import GradientSums


class HeldWeights:
    """One rank's tensors by value, with the hooks through which a step uses them."""

    scatter: Callable[[Tensor], Finish] | None = None  # begins a reduce-scatter over the replicas

    def __init__(self, bundle: Bundle, slices: Slices, tensors: Tensors, rank: int) -> None:
        self.used: dict[int, Tensor] = {}  # by the stages, apart from those that FSDP gathers
        self.shown = self.used  # to the caller
        self.shards: dict[int, Tensor] = {}  # where a sharded weight's gradient ends up
        for value in slices.held_by(rank):
            self.used[value] = tensors.hold(value, slices.take(value, rank, tensors.whole(value)))
        self._sums = GradientSums(t for t in self.used.values() if isinstance(t, nn.Parameter))

    def fill(self, stage: nn.Module, index: int, tensors: Tensors) -> None:
        tensors.fill(stage)

    def spread(self, value: int, own: Tensor) -> Tensor:
        """Return this rank's elements of an optimizer's state, in the form of their weight."""
        return own

    def refresh(self) -> None:
        """Bring the optimizer's latest update to the stages."""

    @contextlib.contextmanager
    def adding(
        self, left_wide: Container[Tensor], is_first_copy: Callable[[int], bool]
    ) -> Iterator[None]:
        """In this scope a step adds to the gradients. Those of `left_wide` stay float32."""
        with self._sums.adding(left_wide):
            yield

    def take_scattered(self) -> list[int]:
        """Move the gradients that FSDP has made to `shards`, and return their values."""
        return []
