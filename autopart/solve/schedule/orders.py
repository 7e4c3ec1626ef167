"""The classic orders of work, and a greedy one for any placement."""

import collections
from collections.abc import Callable, Sequence
from typing import Protocol

from autopart.ir.schedule import BACKWARD, FORWARD, INPUT_HALF, WEIGHT_HALF, Action
from autopart.solve.cost.cost_model import CostedPipeline, StageCost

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


def stages_by_device(pipeline: CostedPipeline) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(pipeline.pp_size)]
    for stage, device in enumerate(pipeline.placement):
        found[device].append(stage)
    return found


def gpipe(pipeline: CostedPipeline) -> list[list[Action]]:
    """All forwards, then all backwards."""
    each = range(pipeline.microbatches)
    return [
        [Action(FORWARD, stage, microbatch) for stage in stages for microbatch in each]
        + [Action(BACKWARD, stage, microbatch) for stage in stages[::-1] for microbatch in each]
        for stages in stages_by_device(pipeline)
    ]


def warm_up(pp_size: int, laps: int, device: int) -> int:
    """Return how many forwards a device runs before 1F1B begins to alternate."""
    later = pp_size - 1 - device
    return later if laps == 1 else 2 * later + (laps - 1) * pp_size


def one_forward_one_backward(pipeline: CostedPipeline) -> list[list[Action]]:
    """1F1B, for stages dealt out to the devices in turn. With several each, it is interleaved.

    Interleaving takes the microbatches in groups of the pipeline's depth, so their count must be a
    multiple of it.
    """
    pp_size, count = pipeline.pp_size, pipeline.microbatches
    orders = []
    for device, stages in enumerate(stages_by_device(pipeline)):
        groups = [range(first, min(first + pp_size, count)) for first in range(0, count, pp_size)]
        forwards = [Action(FORWARD, s, m) for group in groups for s in stages for m in group]
        backwards = [
            Action(BACKWARD, s, m) for group in groups for s in stages[::-1] for m in group
        ]
        ahead = min(warm_up(pp_size, len(stages), device), len(forwards))
        steady = [
            action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair
        ]
        orders.append(forwards[:ahead] + steady + backwards[len(forwards) - ahead :])
    return orders


def work_in(actions: Sequence[Sequence[Action]]) -> list[list[Action]]:
    """Return the forwards and backwards alone, from which `Playout` derives all else."""
    kinds = (FORWARD, BACKWARD, INPUT_HALF, WEIGHT_HALF)
    return [[action for action in own if action.kind in kinds] for own in actions]


def classic_name(pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]) -> str:
    """Return the well-known schedule that the actions follow, or else "searched"."""
    work, pp_size = work_in(actions), pipeline.pp_size
    laps, rest = divmod(len(pipeline.stages), pp_size)
    is_in_turn = not rest and list(pipeline.placement) == list(range(pp_size)) * laps
    has_whole_rounds = laps == 1 or pipeline.microbatches % pp_size == 0
    if is_in_turn and has_whole_rounds and work == one_forward_one_backward(pipeline):
        return "1f1b" if laps == 1 else "interleaved"
    return "gpipe" if is_in_turn and laps == 1 and work == gpipe(pipeline) else "searched"


class Greedy:
    """Backward before forward, and weight halves only when idle or short of memory.

    Stages take microbatches in order, and a device keeps room for one on each of its stages that
    has none. So the oldest microbatch can always go on.
    """

    def __init__(
        self,
        pipeline: CostedPipeline,
        caps: Sequence[int],
        room: Sequence[float],
        split: bool,
        eager: bool,
        run_ahead: float,
    ) -> None:
        """`caps` limit each stage's microbatches in flight, and `room` each device's activations.

        `eager` puts forward before backward, which suits a pipeline short of memory.
        A stage that holds little may exceed its cap by `run_ahead` times, if its device is idle.
        """
        self._pipeline, self._caps, self._split = pipeline, caps, split and pipeline.training
        self._stages = stages_by_device(pipeline)
        self._priorities = []
        for own in self._stages:
            forwards = [(False, stage) for stage in reversed(own)]
            backwards = [(True, stage) for stage in own if pipeline.training]
            self._priorities.append(forwards + backwards[::-1] if eager else backwards + forwards)
        self._forwards = [0] * len(pipeline.stages)
        self._backwards = [0] * len(pipeline.stages)
        self._held = [held_bytes(pipeline, stage) for stage in range(len(pipeline.stages))]
        is_light = [
            4 * held <= cost.memory.saved or 100 * held < room[home]
            for held, cost, home in zip(
                self._held, pipeline.stages, pipeline.placement, strict=True
            )
        ]
        self._idle_caps = [
            cap * (1 + run_ahead * light) for cap, light in zip(caps, is_light, strict=True)
        ]
        self._working = [max(pipeline.stages[s].working_bytes for s in own) for own in self._stages]
        self._free = [
            free - sum(self._held[stage] for stage in own)
            for free, own in zip(room, self._stages, strict=True)
        ]
        self._deferred: list[collections.deque[Action]] = [collections.deque() for _ in room]
        self._deferred_bytes = [0] * len(room)
        self._split_peak = [_split_peak(cost) for cost in pipeline.stages]

    def choose(self, device: int, is_ready: IsReady) -> Action | None:
        forwards, backwards = self._forwards, self._backwards
        ahead = None
        for backward, stage in self._priorities[device]:
            if backward:
                if backwards[stage] < forwards[stage] and is_ready(True, stage, backwards[stage]):
                    return self._backward(device, stage)
                continue
            microbatch = forwards[stage]
            if microbatch == self._pipeline.microbatches or not is_ready(False, stage, microbatch):
                continue
            in_flight = microbatch - self._released(stage)
            extra = self._held[stage] if in_flight and self._pipeline.training else 0
            spare = self._free[device] - extra - self._working[device]
            if spare < 0 and extra:
                continue
            if in_flight < self._caps[stage]:
                if spare < self._deferred_bytes[device] and self._deferred[device]:
                    break
                return self._forward(device, stage, extra)
            if in_flight < self._idle_caps[stage]:
                ahead = ahead or (stage, extra)
        return self._weight_half(device) or (self._forward(device, *ahead) if ahead else None)

    def _forward(self, device: int, stage: int, extra_bytes: int) -> Action:
        self._free[device] -= extra_bytes
        self._forwards[stage] += 1
        return Action(FORWARD, stage, self._forwards[stage] - 1)

    def _released(self, stage: int) -> int:
        if self._pipeline.training:
            return self._backwards[stage]
        readers = self._pipeline.targets[stage][0]
        return min((self._forwards[reader] for reader in readers), default=self._forwards[stage])

    def _backward(self, device: int, stage: int) -> Action | None:
        cost, microbatch, kind = self._pipeline.stages[stage], self._backwards[stage], BACKWARD
        fits = self._split_peak[stage] <= self._free[device] - self._deferred_bytes[device]
        if not fits and self._deferred[device]:
            return self._weight_half(device)
        if self._split and fits and cost.weight_half > 4 * cost.split_overhead:
            kind = INPUT_HALF
            self._deferred_bytes[device] += cost.memory.deferred
            self._deferred[device].append(Action(WEIGHT_HALF, stage, microbatch))
        self._backwards[stage] += 1
        if self._backwards[stage] < self._forwards[stage]:
            self._free[device] += self._held[stage]
        return Action(kind, stage, microbatch)

    def _weight_half(self, device: int) -> Action | None:
        if not self._deferred[device]:
            return None
        action = self._deferred[device].popleft()
        self._deferred_bytes[device] -= self._pipeline.stages[action.stage].memory.deferred
        return action


def _split_peak(cost: StageCost) -> int:
    """Return what the two halves of a backward pass need on top of what is held."""
    memory = cost.memory
    peak = max(memory.input_half_peak, memory.deferred + memory.weight_half_peak - memory.saved)
    return max(cost.working_bytes, peak + memory.saved * cost.recompute)


def held_bytes(pipeline: CostedPipeline, stage: int) -> int:
    """Return what a stage holds for each microbatch in flight."""
    cost = pipeline.stages[stage]
    return pipeline.input_bytes(stage) + (0 if cost.recompute else cost.memory.saved)
