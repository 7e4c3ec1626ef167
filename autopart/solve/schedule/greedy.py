"""The greedy policy, which finds an order for any placement as the step unfolds."""

import collections
import itertools
import math
from collections.abc import Sequence

from autopart.ir.named_schedules import stages_by_device
from autopart.ir.schedule import BACKWARD, FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.cost.memory import held_bytes, working_bytes
from autopart.solve.schedule.orders import ScheduleSettings
from autopart.solve.schedule.tasks import NO_TASK, Lead, Tasks

# What may wait unread at a later stage: so many microbatches, or this share of its device's room.
_UNREAD, _UNREAD_SHARE = 3, 0.03


class _Device:
    def __init__(self, number: int, room: float) -> None:
        self.number = number
        self.priorities: list[tuple[bool, _Stage]] = []  # whether it is a forward, and of what
        self.free, self.working = room, 0
        self.deferred: collections.deque[tuple[int, _Stage]] = collections.deque()  # with its task
        self.deferred_bytes = 0
        self.queued = 0.0  # the seconds of forwards whose inputs are made, or being made
        self.last_due = -math.inf  # when the gradients of the last microbatch should arrive


class _Stage:
    """A stage's costs, and how far it has come."""

    def __init__(self, pipeline: CostedPipeline, index: int, cap: int, device: _Device) -> None:
        cost, tasks = pipeline.stages[index], Tasks(pipeline)
        self.device, self.seconds = device, cost.durations()
        self.before = self.after = self
        self.readers: list[_Stage] = []
        self.held_back: list[int] = []  # the devices that wait for it to take a microbatch
        # The next task in each direction.
        self.forward, self.backward = tasks.first(index, FORWARD), tasks.first(index, BACKWARD)
        self.last_backward = self.backward + pipeline.microbatches - 1
        self.to_input_gradient = tasks.first(index, INPUT_GRADIENT) - self.backward
        self.to_weight_gradient = tasks.first(index, WEIGHT_GRADIENT) - self.backward
        self.started = 0
        self.most_unread: list[tuple[_Stage, float]] = []  # for the readers at which that matters
        self.in_flight, self.cap, self.idle_cap = 0, cap, float(cap)
        self.queued = cost.forward if index else 0.0  # what each microbatch adds to its device's
        self.held = held_bytes(pipeline, index) if pipeline.training else 0
        self.deferred, self.working = cost.memory.deferred, working_bytes(cost)
        self.split_peak = max(self.working, working_bytes(cost, (INPUT_GRADIENT, WEIGHT_GRADIENT)))
        self.splits = cost.weight_gradient > 4 * cost.split_overhead
        has_way_back = (index, index - 1) in pipeline.edges
        self.way_back = pipeline.transfer_seconds(index, index - 1) if has_way_back else math.inf


class Greedy:
    """Backward before forward, and weight gradients only when idle or short of memory.

    Of several forwards it takes the furthest stage's, except as `ScheduleSettings.feeds` says.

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
        self._training, self._clears_way = pipeline.training, settings.clears_way
        self._devices = [_Device(number, free) for number, free in enumerate(room)]
        self.to_wake: list[int] = []
        homes = zip(caps, pipeline.placement, strict=True)
        stages = [_Stage(pipeline, i, cap, self._devices[d]) for i, (cap, d) in enumerate(homes)]
        self._stages = stages
        for before, after in itertools.pairwise(stages):
            before.after, after.before = after, before
        for index, (stage, cost) in enumerate(zip(stages, pipeline.stages, strict=True)):
            stage.readers = [stages[reader] for reader in pipeline.targets[FORWARD][index]]
            stage.splits &= settings.split
            for target, reader in zip(pipeline.targets[FORWARD][index], stage.readers, strict=True):
                fitting = (
                    _UNREAD_SHARE * reader.device.free / (pipeline.edges[index, target].bytes or 1)
                )
                most = max(_UNREAD, fitting, stage.cap - reader.cap + 1)
                if pipeline.training and most < min(stage.cap, pipeline.microbatch_numbers):
                    stage.most_unread.append((reader, most))
            held = held_bytes(pipeline, index)
            if 4 * held <= cost.memory.saved or 100 * held < room[pipeline.placement[index]]:
                stage.idle_cap *= 1 + settings.run_ahead
        for device, own in zip(self._devices, stages_by_device(pipeline.placement), strict=True):
            forwards = [(True, stages[index]) for index in reversed(own)]
            backwards = [(False, stages[index]) for index in own if pipeline.training]
            device.priorities = (
                forwards + backwards[::-1] if settings.eager else backwards + forwards
            )
            device.free -= sum(stages[index].held for index in own)
            device.working = max(stages[index].working for index in own)
        # A device with less than this much to do is about to idle.
        self._little = (
            sum(stage.queued for stage in stages) / len(stages) if settings.feeds else math.inf
        )

    def choose(self, device: int, now: float, ready: list[float]) -> int:
        own, furthest, ahead = self._devices[device], None, None
        for is_forward, stage in own.priorities:
            if not is_forward:
                if ready[stage.backward] <= now and stage.in_flight and not furthest:
                    return self._backward(stage, now)
                continue
            if ready[stage.forward] > now:
                continue
            in_flight = stage.in_flight
            if not self._training:
                in_flight = _unread(stage)
            elif stage.most_unread and _is_held_back(stage):
                continue
            extra = stage.held if in_flight else 0
            spare = own.free - extra - own.working
            if spare < 0 and extra:
                continue
            if in_flight < stage.cap:
                if spare < own.deferred_bytes and own.deferred:
                    return self._forward(furthest) if furthest else _weight_gradient(own)
                if stage.after is stage or stage.after.device.queued < self._little:
                    return self._forward(stage)
                furthest = furthest or stage
            elif in_flight < stage.idle_cap:
                ahead = ahead or stage
        if furthest:
            return self._forward(furthest)
        if not own.deferred:
            return self._forward(ahead) if ahead else NO_TASK
        if now < own.last_due < now + own.deferred[0][1].seconds[WEIGHT_GRADIENT]:
            return NO_TASK
        return _weight_gradient(own)

    def _backward(self, stage: _Stage, now: float) -> int:
        device, task = stage.device, stage.backward
        fits = stage.split_peak <= device.free - device.deferred_bytes
        if not fits and device.deferred:
            return _weight_gradient(device)
        stage.backward += 1
        stage.in_flight -= 1
        if stage.in_flight:
            device.free += stage.held
        if not (fits and stage.splits):
            return task
        if self._clears_way and task == stage.last_backward:
            stage.before.device.last_due = now + stage.seconds[INPUT_GRADIENT] + stage.way_back
        device.deferred_bytes += stage.deferred
        device.deferred.append((task + stage.to_weight_gradient, stage))
        return task + stage.to_input_gradient

    def _forward(self, stage: _Stage) -> int:
        if stage.in_flight:
            stage.device.free -= stage.held
        stage.device.queued -= stage.queued
        if stage.after is not stage:
            stage.after.device.queued += stage.after.queued
        if stage.held_back:
            self.to_wake += stage.held_back
            stage.held_back = []
        stage.started += 1
        stage.in_flight += 1
        stage.forward += 1
        return stage.forward - 1


class OverlappingGreedy(Greedy):
    """The same for a period, which starts from a `lead`.

    It first takes the microbatch that has the furthest to go in this period. With `repeats` that
    ends at the same lead. Otherwise the later step aims for the middle of its way, and may pass it.
    """

    def __init__(
        self,
        pipeline: CostedPipeline,
        settings: ScheduleSettings,
        caps: Sequence[int],
        room: Sequence[float],
        lead: Lead,
        repeats: bool,
        hurries: bool,
    ) -> None:
        """With `hurries`, a device finishes the earlier step as soon as it can."""
        super().__init__(pipeline, settings._replace(clears_way=False), caps, room)
        tasks, stages = Tasks(pipeline), self._stages
        self._count, self._stride = pipeline.microbatches, tasks.stride
        for stage, forwards, backwards in zip(stages, *lead.progress, strict=True):
            stage.forward, stage.backward = stage.forward + forwards, stage.backward + backwards
            stage.started, stage.in_flight = forwards, forwards - backwards
            stage.device.free -= stage.held * max(stage.in_flight - 1, 0)
            stage.device.queued += stage.queued * (stage.before.started - forwards)
        for task in lead.deferred:
            stage = stages[tasks.parts(task)[0]]
            stage.device.deferred.append((task, stage))
            stage.device.deferred_bytes += stage.deferred
        self._hurries = hurries
        self._left_deferred = {task + self._count for task in lead.deferred if repeats}

        way = [*((True, each) for each in stages), *((False, each) for each in reversed(stages))]
        back = {True: INPUT_GRADIENT, False: BACKWARD}
        seconds = (each.seconds[FORWARD if on else back[each.splits]] for on, each in way)
        marks = list(itertools.accumulate(seconds, initial=0.0))
        self._reached = dict(zip(way, marks, strict=False))
        counts = [*lead.progress.forwards, *reversed(lead.progress.backwards)]
        later = [
            marks[sum(count > microbatch for count in counts)] if repeats else marks[-1] / 2
            for microbatch in range(self._count)
        ]
        self._goals = [*[marks[-1]] * self._count, *later, 0.0]

    def choose(self, device: int, now: float, ready: list[float]) -> int:
        own = self._devices[device]
        is_due = self._hurries and any(self._is_earlier(task) for task, _ in own.deferred)
        if is_due and not any(self._is_earlier(stage.backward) for _, stage in own.priorities):
            return _weight_gradient(own)
        own.priorities.sort(key=self._minus_way_left)
        return super().choose(device, now, ready)

    def _is_earlier(self, task: int) -> bool:
        return task % self._stride < self._count

    def _minus_way_left(self, work: tuple[bool, _Stage]) -> float:
        is_forward, stage = work
        microbatch = (stage.forward if is_forward else stage.backward) % self._stride
        return self._reached[work] - self._goals[microbatch]

    def _backward(self, stage: _Stage, now: float) -> int:
        device, task = stage.device, stage.backward
        is_first = task % self._stride == self._count
        if is_first and any(each is stage for _, each in device.deferred):
            return _weight_gradient(device)  # a stage has room to add to only one step's gradients
        chosen = super()._backward(stage, now)
        if stage.backward == task or task + stage.to_weight_gradient not in self._left_deferred:
            return chosen
        if chosen == task:  # it must be split all the same
            device.deferred_bytes += stage.deferred
        else:
            device.deferred.pop()
        return task + stage.to_input_gradient


def _weight_gradient(device: _Device) -> int:
    task, stage = device.deferred.popleft()
    device.deferred_bytes -= stage.deferred
    return task


def _is_held_back(stage: _Stage) -> bool:
    """Say whether a reader is so far behind that more inputs would crowd its memory."""
    for reader, most in stage.most_unread:
        if stage.started - reader.started >= most:
            reader.held_back.append(stage.device.number)
            return True
    return False


def _unread(stage: _Stage) -> int:
    """Return how many of a stage's microbatches some reader has yet to take, in inference."""
    if not stage.readers:
        return 0
    slowest = min(stage.readers, key=lambda reader: reader.started)
    slowest.held_back.append(stage.device.number)
    return stage.started - slowest.started
