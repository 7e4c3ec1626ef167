"""The list scheduler's policies: a fixed order, or a greedy one for any placement."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from autopart.ir.named_schedules import NAMED_SCHEDULES, SEARCHED, NamedSchedule, stages_by_device
from autopart.ir.schedule import BACKWARD, FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Action
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.cost.memory import held_bytes, working_bytes

GREEDY = "greedy"
IsReady = Callable[
    [str, int, int], bool
]  # (FORWARD or BACKWARD, stage, microbatch): has its inputs


class ScheduleSettings(NamedTuple):
    """How to order the work of some stages."""

    order: str  # a key of `NAMED_SCHEDULES`, or `GREEDY`, which the next four are for
    split: bool = False  # backward, into the input gradient and the weight gradient
    slack: float = 1.0  # microbatches in flight, over the fewest that could keep all devices busy
    eager: bool = False  # forward before backward, which suits a pipeline short of memory
    run_ahead: float = 0.0  # by what share a stage that holds little may exceed its cap, if idle
    whole_stages: bool = False  # recompute those rather than blocks, wherever that is enough
    margin: float = 2.0  # for a late device, in standard deviations of its time for a microbatch

    @property
    def named(self) -> NamedSchedule | None:
        return NAMED_SCHEDULES.get(self.order)


class Policy(Protocol):
    def choose(self, device: int, is_ready: IsReady) -> Action | None:
        """Return what an idle device starts now, or None to let it wait."""


class FixedOrder:
    def __init__(self, orders: Sequence[Sequence[Action]]) -> None:
        self._pending = [collections.deque(order) for order in orders]

    def choose(self, device: int, is_ready: IsReady) -> Action | None:
        if not (pending := self._pending[device]):
            return None
        kind, stage, microbatch, _ = pending[0]
        direction = FORWARD if kind == FORWARD else BACKWARD
        return pending.popleft() if is_ready(direction, stage, microbatch) else None


def work_in(actions: Sequence[Sequence[Action]]) -> list[list[Action]]:
    """Return the forwards and backwards alone, from which the list scheduler derives all else."""
    kinds = (FORWARD, BACKWARD, INPUT_GRADIENT, WEIGHT_GRADIENT)
    return [[action for action in own if action.kind in kinds] for own in actions]


def classic_name(pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]) -> str:
    """Return the named schedule that the actions follow, or else `SEARCHED`."""
    work, shape = work_in(actions), (pipeline.placement, pipeline.microbatches)
    for name, named in NAMED_SCHEDULES.items():
        is_of_its_kind = named.has_virtual_stages == (len(pipeline.stages) > pipeline.pp_size)
        if is_of_its_kind and named.suits(*shape) and named.work(*shape) == work:
            return name
    return SEARCHED


class Greedy:
    """Backward before forward, and weight gradients only when idle or short of memory.

    `caps` limit each stage's microbatches in flight, and `room` each device's activations. Stages
    take microbatches in order, and a device keeps room for one on each of its stages that has none.
    So the oldest microbatch can always go on.
    """

    def __init__(
        self,
        pipeline: CostedPipeline,
        settings: ScheduleSettings,
        caps: Sequence[int],
        room: Sequence[float],
    ) -> None:
        self._pipeline, self._caps, self._split = pipeline, caps, settings.split
        by_device = stages_by_device(pipeline.placement)
        self._priorities = []
        for own in by_device:
            forwards = [(FORWARD, stage) for stage in reversed(own)]
            backwards = [(BACKWARD, stage) for stage in own if pipeline.training]
            eager = forwards + backwards[::-1]
            self._priorities.append(eager if settings.eager else backwards + forwards)
        self._forwards = [0] * len(pipeline.stages)  # how many each stage has started
        self._backwards = [0] * len(pipeline.stages)
        self._held = [held_bytes(pipeline, stage) for stage in range(len(pipeline.stages))]
        self._idle_caps: list[float] = list(caps)
        for stage, (held, cost) in enumerate(zip(self._held, pipeline.stages, strict=True)):
            if 4 * held <= cost.memory.saved or 100 * held < room[pipeline.placement[stage]]:
                self._idle_caps[stage] *= 1 + settings.run_ahead
        working = [working_bytes(cost) for cost in pipeline.stages]
        self._working = [max(working[stage] for stage in own) for own in by_device]
        self._split_peak = [
            max(unsplit, working_bytes(cost, (INPUT_GRADIENT, WEIGHT_GRADIENT)))
            for unsplit, cost in zip(working, pipeline.stages, strict=True)
        ]
        self._free = [room[d] - sum(self._held[s] for s in own) for d, own in enumerate(by_device)]
        self._deferred: list[collections.deque[Action]] = [collections.deque() for _ in room]
        self._deferred_bytes = [0] * len(room)

    def choose(self, device: int, is_ready: IsReady) -> Action | None:
        forwards, backwards = self._forwards, self._backwards
        ahead = None
        for direction, stage in self._priorities[device]:
            if direction == BACKWARD:
                oldest = backwards[stage]
                if oldest < forwards[stage] and is_ready(BACKWARD, stage, oldest):
                    return self._backward(device, stage)
                continue
            microbatch = forwards[stage]
            if microbatch == self._pipeline.microbatches or not is_ready(
                FORWARD, stage, microbatch
            ):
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
        return self._weight_gradient(device) or (self._forward(device, *ahead) if ahead else None)

    def _forward(self, device: int, stage: int, extra_bytes: int) -> Action:
        self._free[device] -= extra_bytes
        self._forwards[stage] += 1
        return Action(FORWARD, stage, self._forwards[stage] - 1)

    def _released(self, stage: int) -> int:
        """Return how many microbatches a stage is done with."""
        if self._pipeline.training:
            return self._backwards[stage]
        readers = self._pipeline.targets[FORWARD][stage]
        return min((self._forwards[reader] for reader in readers), default=self._forwards[stage])

    def _backward(self, device: int, stage: int) -> Action | None:
        cost, microbatch, kind = self._pipeline.stages[stage], self._backwards[stage], BACKWARD
        fits = self._split_peak[stage] <= self._free[device] - self._deferred_bytes[device]
        if not fits and self._deferred[device]:
            return self._weight_gradient(device)
        if self._split and fits and cost.weight_gradient > 4 * cost.split_overhead:
            kind = INPUT_GRADIENT
            self._deferred_bytes[device] += cost.memory.deferred
            self._deferred[device].append(Action(WEIGHT_GRADIENT, stage, microbatch))
        self._backwards[stage] += 1
        if self._backwards[stage] < self._forwards[stage]:
            self._free[device] += self._held[stage]
        return Action(kind, stage, microbatch)

    def _weight_gradient(self, device: int) -> Action | None:
        if not self._deferred[device]:
            return None
        action = self._deferred[device].popleft()
        self._deferred_bytes[device] -= self._pipeline.stages[action.stage].memory.deferred
        return action
