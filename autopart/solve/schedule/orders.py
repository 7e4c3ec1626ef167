"""The ways to order a pipeline's work, and the policy for an order that is given."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from autopart.ir.named_schedules import NAMED_SCHEDULES, SEARCHED, NamedSchedule
from autopart.ir.schedule import BACKWARD, FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Action
from autopart.solve.cost.action_table import WORK_KINDS
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.schedule.tasks import NO_TASK, Tasks

GREEDY = "greedy"


class ScheduleSettings(NamedTuple):
    """How to order the work of some stages."""

    order: str  # a key of `NAMED_SCHEDULES`, or `GREEDY`, which all but the last four are for
    split: bool = False  # backward, into the input gradient and the weight gradient
    slack: float = 1.0  # microbatches in flight, over the fewest that could keep all devices busy
    eager: bool = False  # forward before backward, which suits a pipeline short of memory
    run_ahead: float = 0.0  # by what share a stage that holds little may exceed its cap, if idle
    feeds: bool = False  # prefer the forward whose result goes to a device that is about to idle
    exact_warm_up: bool = False  # cap each stage at the forwards that end before a gradient is back
    clears_way: bool = False  # start no weight gradient that would hold up the last microbatch
    deferrals: float = 0.0  # recompute to make room for so many of each stage's weight gradients
    whole_stages: bool = False  # recompute those rather than blocks, wherever that is enough
    margin: float = 2.0  # for a late device, in standard deviations of its time for a microbatch
    rough: bool = False  # let the list scheduler's own times stand in, or try fewer periods

    @property
    def named(self) -> NamedSchedule | None:
        return NAMED_SCHEDULES.get(self.order)


# The search asks for the same few orders again and again.
named_work = functools.lru_cache(maxsize=4)(NamedSchedule.work)
named_in_flight = functools.lru_cache(maxsize=16)(NamedSchedule.in_flight)


class FixedOrder:
    """The policy that follows each device's list of forwards and backwards."""

    def __init__(self, pipeline: CostedPipeline, orders: Sequence[Sequence[Action]]) -> None:
        tasks, stages = Tasks(pipeline), range(len(pipeline.stages))
        first = {kind: [tasks.first(stage, kind) for stage in stages] for kind in WORK_KINDS}
        needs = dict.fromkeys(first, first[BACKWARD]) | {FORWARD: first[FORWARD]}
        self.to_wake: list[int] = []
        self._pending = [
            [(first[kind][stage] + m, needs[kind][stage] + m) for kind, stage, m, _ in order][::-1]
            for order in orders
        ]

    def choose(self, device: int, now: float, ready: list[float]) -> int:
        pending = self._pending[device]
        return pending.pop()[0] if pending and ready[pending[-1][1]] <= now else NO_TASK


def work_in(actions: Sequence[Sequence[Action]]) -> list[list[Action]]:
    """Return the forwards and backwards alone, from which the list scheduler derives all else."""
    kinds = (FORWARD, BACKWARD, INPUT_GRADIENT, WEIGHT_GRADIENT)
    return [[action for action in own if action.kind in kinds] for own in actions]


def classic_name(pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]) -> str:
    """Return the named schedule that the actions follow, or else `SEARCHED`."""
    if pipeline.period:
        return SEARCHED
    work, shape = work_in(actions), (pipeline.placement, pipeline.microbatches)
    is_split = any(action.kind == INPUT_GRADIENT for own in work for action in own)
    for name, named in NAMED_SCHEDULES.items():
        is_of_its_kind = named.has_virtual_stages == (len(pipeline.stages) > pipeline.pp_size)
        is_of_its_kind &= named.splits_backward == is_split
        if is_of_its_kind and named.suits(*shape) and named.work(*shape) == work:
            return name
    return SEARCHED
