"""The classic orders of work, and a greedy one for any placement."""

import collections
from collections.abc import Callable, Sequence
from typing import Protocol

from autopart.schema.schedule import BACKWARD, FORWARD, INPUT_HALF, WEIGHT_HALF, Action
from autopart.solve.costs import Pipeline

IsReady = Callable[[bool, int, int], bool]  # (backward, stage, microbatch) -> its inputs are here


class Policy(Protocol):
    def choose(self, device: int, is_ready: IsReady) -> Action | None:
        """Return what an idle device starts now, or None to let it wait."""


class FixedOrder:
    def __init__(self, orders: Sequence[Sequence[Action]]) -> None:
        self._pending = [collections.deque(order) for order in orders]

    def choose(self, device: int, is_ready: IsReady) -> Action | None:
        pending = self._pending[device]
        if pending and is_ready(
            pending[0].kind != FORWARD, pending[0].stage, pending[0].microbatch
        ):
            return pending.popleft()
        return None


def stages_by_device(pipeline: Pipeline) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(pipeline.depth)]
    for stage, device in enumerate(pipeline.placement):
        found[device].append(stage)
    return found


def gpipe(pipeline: Pipeline) -> list[list[Action]]:
    """All forwards, then all backwards."""
    each = range(pipeline.microbatches)
    return [
        [Action(FORWARD, stage, microbatch) for stage in stages for microbatch in each]
        + [Action(BACKWARD, stage, microbatch) for stage in stages[::-1] for microbatch in each]
        for stages in stages_by_device(pipeline)
    ]


def warm_up(depth: int, laps: int, device: int) -> int:
    """Return how many forwards a device runs before 1F1B begins to alternate."""
    later = depth - 1 - device
    return later if laps == 1 else 2 * later + (laps - 1) * depth


def one_forward_one_backward(pipeline: Pipeline) -> list[list[Action]]:
    """1F1B, for stages dealt out to the devices in turn. With several each, it is interleaved.

    Interleaving takes the microbatches in groups of the pipeline's depth, so their count must be a
    multiple of it.
    """
    depth, count = pipeline.depth, pipeline.microbatches
    orders = []
    for device, stages in enumerate(stages_by_device(pipeline)):
        groups = [range(first, min(first + depth, count)) for first in range(0, count, depth)]
        forwards = [Action(FORWARD, s, m) for group in groups for s in stages for m in group]
        backwards = [
            Action(BACKWARD, s, m) for group in groups for s in stages[::-1] for m in group
        ]
        ahead = min(warm_up(depth, len(stages), device), len(forwards))
        steady = [
            action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair
        ]
        orders.append(forwards[:ahead] + steady + backwards[len(forwards) - ahead :])
    return orders


class Greedy:
    """Backward before forward, and weight halves only when idle or short of memory.

    `in_flight` caps the microbatches that each stage holds. Since each cap is at least 1 and stages
    take microbatches in order, the oldest one can always go on.
    """

    def __init__(
        self, pipeline: Pipeline, in_flight: Sequence[int], room: Sequence[float] | None
    ) -> None:
        """`room` is each device's memory for activations. Without it, backward is never split."""
        self._pipeline, self._caps = pipeline, in_flight
        self._room = None if room is None else list(room)
        self._stages = [stages[::-1] for stages in stages_by_device(pipeline)]
        self._forwards = [0] * len(pipeline.stages)
        self._backwards = [0] * len(pipeline.stages)
        self._deferred: list[collections.deque[Action]] = [
            collections.deque() for _ in self._stages
        ]
        self._held = [held_bytes(pipeline, stage) for stage in range(len(pipeline.stages))]

    def choose(self, device: int, is_ready: IsReady) -> Action | None:
        forwards, backwards, stages = self._forwards, self._backwards, self._stages[device]
        for stage in reversed(stages) if self._pipeline.training else ():
            if backwards[stage] < forwards[stage] and is_ready(True, stage, backwards[stage]):
                return self._backward(device, stage)
        for stage in stages:
            microbatch = forwards[stage]
            if (
                microbatch < self._pipeline.microbatches
                and microbatch - self._released(stage) < self._caps[stage]
                and is_ready(False, stage, microbatch)
            ):
                return self._forward(device, stage)
        return self._weight_half(device)

    def _released(self, stage: int) -> int:
        if self._pipeline.training:
            return self._backwards[stage]
        readers = self._pipeline.targets[stage][0]
        return min((self._forwards[reader] for reader in readers), default=self._forwards[stage])

    def _forward(self, device: int, stage: int) -> Action | None:
        if self._room is not None:
            needed = self._pipeline.stages[stage].memory.forward_peak + self._pipeline.input_bytes(
                stage
            )
            if needed > self._room[device] and self._deferred[device]:
                return self._weight_half(device)
            self._room[device] -= self._held[stage]
        self._forwards[stage] += 1
        return Action(FORWARD, stage, self._forwards[stage] - 1)

    def _backward(self, device: int, stage: int) -> Action | None:
        cost, microbatch, kind = self._pipeline.stages[stage], self._backwards[stage], BACKWARD
        if self._room is not None:
            memory = cost.memory
            peak = max(
                memory.input_half_peak, memory.deferred + memory.weight_half_peak - memory.saved
            )
            fits = backward_bytes(self._pipeline, stage, peak) <= self._room[device]
            if not fits and self._deferred[device]:
                return self._weight_half(device)
            self._room[device] += self._held[stage]
            if fits and cost.weight_half > 4 * cost.split_overhead:
                kind = INPUT_HALF
                self._room[device] -= memory.deferred
                self._deferred[device].append(Action(WEIGHT_HALF, stage, microbatch))
        self._backwards[stage] += 1
        return Action(kind, stage, microbatch)

    def _weight_half(self, device: int) -> Action | None:
        if self._room is None or not self._deferred[device]:
            return None
        action = self._deferred[device].popleft()
        self._room[device] += self._pipeline.stages[action.stage].memory.deferred
        return action


def held_bytes(pipeline: Pipeline, stage: int) -> int:
    """Return what a stage holds for each microbatch in flight."""
    cost = pipeline.stages[stage]
    return pipeline.input_bytes(stage) + (0 if cost.recompute else cost.memory.saved)


def backward_bytes(pipeline: Pipeline, stage: int, peak: int) -> int:
    """Return what a backward pass with this peak needs on top of what is held."""
    cost = pipeline.stages[stage]
    return max(cost.memory.forward_peak, cost.memory.saved + peak) if cost.recompute else peak
