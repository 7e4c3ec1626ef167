"""A pipeline and its schedule -> the time of a step and each device's peak memory."""

import collections
import dataclasses
import heapq
import itertools
import random
import statistics
from collections.abc import Iterator, Sequence

from autopart.ir.plan import COMMUNICATORS
from autopart.ir.schedule import (
    BACKWARD,
    FORWARD,
    INPUT_HALF,
    RECEIVE,
    RECOMPUTE,
    SEND,
    WAIT,
    WEIGHT_HALF,
    Action,
    Event,
    Message,
)
from autopart.ir.targets import OWN_RUNTIME
from autopart.solve.cost.cost_model import CostedPipeline, StageCost
from autopart.solve.cost.weights import KINDS

_MOST_PAIRS, _JITTERED_ACTIONS = 6, 4000  # a larger schedule averages over more draws by itself


@dataclasses.dataclass(frozen=True)
class Simulation:
    step_time: float
    busy: list[float]
    idle: list[float]  # before each device runs out of work
    memory: list[dict[str, int]]  # by kind, at each device's peak

    @property
    def peaks(self) -> list[int]:
        return [sum(kinds.values()) for kinds in self.memory]


def durations(stage: StageCost) -> dict[str, float]:
    return {
        FORWARD: stage.forward + stage.overhead + stage.copying[0],
        RECOMPUTE: stage.forward + stage.overhead,
        BACKWARD: stage.backward + stage.overhead + stage.copying[1],
        INPUT_HALF: stage.backward - stage.weight_half + stage.overhead + stage.copying[1],
        WEIGHT_HALF: stage.weight_half + stage.split_overhead,
    }


class LinkQueues:
    """Each device, and between hosts each host, sends one transfer and receives one at a time.

    Two GPUs under autopart's runtime share one communicator, whose stream runs the transfers of
    both directions one after another.
    """

    def __init__(self, pipeline: CostedPipeline) -> None:
        devices = pipeline.cluster.devices
        shares_stream = pipeline.is_gpu and pipeline.target == OWN_RUNTIME
        numbers: dict[object, int] = collections.defaultdict(itertools.count().__next__)
        self._routes: dict[tuple[int, int], tuple[int, int, int, float]] = {}
        for source, target in pipeline.edges:
            pair = pipeline.placement[source], pipeline.placement[target]
            hosts = devices[pair[0]].host, devices[pair[1]].host
            level, ends = ("device", pair) if hosts[0] == hosts[1] else ("host", hosts)
            self._routes[source, target] = (
                numbers["out of", level, ends[0]],
                numbers["into", level, ends[1]],
                numbers[frozenset(pair) if shares_stream else pair],
                pipeline.transfer_seconds(source, target),
            )
        self._free_at = [0.0] * len(numbers)

    def carry(self, source: int, target: int, ready: float) -> float:
        """Book a transfer between two stages, and return when it arrives. Call in time order."""
        out, into, stream, seconds = self._routes[source, target]
        free_at = self._free_at
        end = max(ready, free_at[out], free_at[into], free_at[stream]) + seconds
        free_at[out] = free_at[into] = free_at[stream] = end
        return end


def simulate(pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]) -> Simulation:
    """Where actions' times vary, devices wait for each other more, and the step time is a mean."""
    end, busy, idle = _run(pipeline, actions, [itertools.repeat(1.0)] * len(actions))
    memory = [_peak_memory(pipeline, device, own) for device, own in enumerate(actions)]
    limits = (device.usable_memory for device in pipeline.cluster.devices)
    fits = all(sum(kinds.values()) <= most for kinds, most in zip(memory, limits, strict=True))
    if pipeline.jitter and len(actions) > 1 and fits:
        pairs = min(max(_JITTERED_ACTIONS // sum(map(len, actions)), 1), _MOST_PAIRS)
        # Each run has its mirror image, so that every action's mean time stays what was measured.
        runs = itertools.product(range(pairs), (pipeline.jitter, -pipeline.jitter))
        ends = [
            _run(pipeline, actions, [_factors(run, d, spread) for d in range(len(actions))])[0]
            for run, spread in runs
        ]
        end = max(end, statistics.fmean(ends))
    return Simulation(end + pipeline.exchange_seconds, busy, idle, memory)


def steady_end(
    pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]
) -> tuple[float, list[float]]:
    """Return when the last action ends if none varies, and each device's busy time."""
    return _run(pipeline, actions, [itertools.repeat(1.0)] * len(actions))[:2]


def events_of(pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]) -> list[Event]:
    record: list[Event] = []
    _run(pipeline, actions, [itertools.repeat(1.0)] * len(actions), record)
    return record


def messages_as_sent(
    pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]
) -> list[Message]:
    """Return the messages by the time at which their sends are posted."""
    sent: list[Message] = []
    _run(pipeline, actions, [itertools.repeat(1.0)] * len(actions), sent=sent)
    return sent


def _factors(run: int, device: int, spread: float) -> Iterator[float]:
    draw = random.Random(device * _MOST_PAIRS + run).random
    width = spread * 12**0.5  # of a uniform distribution with that standard deviation
    while True:
        yield 1 + width * (draw() - 0.5)


def _run(
    pipeline: CostedPipeline,
    actions: Sequence[Sequence[Action]],
    factors: Sequence[Iterator[float]],
    record: list[Event] | None = None,
    sent: list[Message] | None = None,
) -> tuple[float, list[float], list[float]]:
    """Return when the last action ends, and each device's busy and idle time."""
    seconds = [durations(stage) for stage in pipeline.stages]
    links = LinkQueues(pipeline)
    busy, last_worked, finished = ([0.0] * len(actions) for _ in range(3))
    positions = [0] * len(actions)
    half_posted: set[Message] = set()
    arrivals: dict[Message, float] = {}
    blocked: dict[Message, int] = {}
    events = [(0.0, device) for device in range(len(actions))]
    while events:
        now, device = heapq.heappop(events)
        own = actions[device]
        while positions[device] < len(own):
            kind, stage, microbatch, target = own[positions[device]]
            message = (stage, target, microbatch)
            resume = now
            if sent is not None and kind == SEND:
                sent.append(message)
            if kind == WAIT:
                if message not in arrivals:
                    blocked[message] = device
                    break
                resume = arrivals[message]
            elif kind not in (SEND, RECEIVE):
                duration = seconds[stage][kind] * next(factors[device])
                busy[device] += duration
                resume = last_worked[device] = now + duration
                if record is not None:
                    record.append(Event(device, own[positions[device]], now, resume))
            elif message not in half_posted:
                half_posted.add(message)
            else:
                arrivals[message] = links.carry(stage, target, now)
                if record is not None:
                    start = arrivals[message] - pipeline.transfer_seconds(stage, target)
                    send = Action(SEND, stage, microbatch, target)
                    record.append(Event(pipeline.placement[stage], send, start, arrivals[message]))
                if message in blocked:
                    heapq.heappush(events, (now, blocked.pop(message)))
            positions[device] += 1
            if resume > now:
                heapq.heappush(events, (resume, device))
                break
        finished[device] = now
    if blocked:
        raise ValueError("the schedule deadlocks")
    idle = [end - working for end, working in zip(last_worked, busy, strict=True)]
    return max(finished), busy, idle


def _peak_memory(
    pipeline: CostedPipeline, device: int, actions: Sequence[Action]
) -> dict[str, int]:
    """Memory follows from the order of a device's actions, whatever their timing."""
    placement, edges = pipeline.placement, pipeline.edges
    activations = transfers = 0
    update = pipeline.update_temporary[device] if pipeline.update_temporary else 0
    peak, at_peak = update, (0, 0, update)
    traffic = {
        stage: [
            (
                sum(edges[source, stage].bytes for source in pipeline.sources[stage][back]),
                sum(
                    edges[stage, t].bytes
                    for t in pipeline.targets[stage][back]
                    if placement[t] == device
                ),
            )
            for back in (False, True)
        ]
        for stage, home in enumerate(placement)
        if home == device
    }
    for kind, stage, _, target in actions:
        temporary = kept = 0
        if kind in (SEND, RECEIVE):
            transfers += edges[stage, target].bytes
        elif kind == WAIT:
            transfers -= edges[stage, target].bytes if placement[stage] == device else 0
        else:
            cost = pipeline.stages[stage]
            memory, (inputs, handed_on) = cost.memory, traffic[stage][0]
            consumed = 0
            if kind == FORWARD:
                temporary, consumed = memory.forward_peak, inputs
                kept = inputs * pipeline.training + (0 if cost.recompute else memory.saved)
            elif kind == RECOMPUTE:
                temporary, kept, handed_on = memory.forward_peak, memory.saved, 0
            elif kind == WEIGHT_HALF:
                temporary, kept, handed_on = memory.weight_half_peak, -memory.deferred, 0
            else:
                split = kind == INPUT_HALF
                temporary = memory.input_half_peak if split else memory.backward_peak
                kept = memory.deferred * split - memory.saved - inputs
                consumed, handed_on = traffic[stage][1]
        if activations + transfers + temporary > peak:
            peak, at_peak = activations + transfers + temporary, (activations, transfers, temporary)
        if target < 0:
            activations += kept
            transfers += handed_on - consumed
    resident = pipeline.resident[device] if pipeline.resident else (0,) * len(KINDS)
    names = (*KINDS, "activations", "transfers", "temporary")
    kinds = dict(zip(names, (*resident, *at_peak), strict=True))
    kinds["transfers"] += pipeline.standing_bytes(device)
    if pipeline.communicator_bytes:
        kinds[COMMUNICATORS] = pipeline.communicator_bytes[device]
    return kinds
