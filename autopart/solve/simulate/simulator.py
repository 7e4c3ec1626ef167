"""Playing a written schedule, for the time of a step and each device's peak memory."""

import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autopart.ir.schedule import SEND, WAIT, Action, Event, Message
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.cost.memory import peak_memory
from autopart.solve.simulate.event_engine import EventEngine

_MOST_PAIRS, _JITTERED_ACTIONS = 6, 4000  # a larger schedule averages over more draws by itself


class Simulation(NamedTuple):
    step_time: float
    busy: list[float]  # for each device, as are the next three
    idle: list[float]  # before it runs out of work
    memory: list[dict[str, int]]  # by kind, at its peak
    peaks: list[int]
    shortfall: int  # the bytes that the fullest device lacks


class Playback(NamedTuple):
    end: float  # of the last action
    busy: list[float]
    idle: list[float]
    posts: list[Action]  # the sends, in the order of time; only if recorded, as is the next
    events: list[Event]


def simulate(pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]) -> Simulation:
    """Judge a schedule. Where the ops' times vary, the step time is a mean over several plays."""
    end, busy, idle, *_ = play(pipeline, actions)
    memory = [peak_memory(pipeline, device, own) for device, own in enumerate(actions)]
    peaks = [sum(kinds.values()) for kinds in memory]
    pairs = zip(peaks, pipeline.cluster.devices, strict=True)
    shortfall = max(0, *(peak - device.usable_memory for peak, device in pairs))
    if pipeline.jitter and len(actions) > 1 and not shortfall:
        seeds = min(max(_JITTERED_ACTIONS // sum(map(len, actions)), 1), _MOST_PAIRS)
        # Each play has its mirror image, so that every action's mean time stays what was measured.
        draws = itertools.product(range(seeds), (pipeline.jitter, -pipeline.jitter))
        end = max(end, statistics.fmean([play(pipeline, actions, *draw).end for draw in draws]))
    return Simulation(end + pipeline.exchange_seconds, busy, idle, memory, peaks, shortfall)


def play(
    pipeline: CostedPipeline,
    actions: Sequence[Sequence[Action]],
    seed: int = 0,
    jitter: float = 0.0,
    record: bool = False,
) -> Playback:
    """Run each device's actions in order. A transfer starts once both ends have posted it."""
    engine, devices = EventEngine(pipeline), range(len(actions))
    factors = [_factors(d * _MOST_PAIRS + seed, jitter) for d in devices]
    remaining = [iter(own) for own in actions]
    busy, last_worked, now = [0.0 for _ in devices], [0.0 for _ in devices], 0.0
    half_posted: set[Message] = set()
    arrivals: dict[Message, float] = {}
    blocked: dict[Message, int] = {}
    posts, events = [], []
    for now, device, _ in engine:
        for action in remaining[device]:
            kind, stage, microbatch, target = action
            message, resume = (stage, target, microbatch), now
            if record and kind == SEND:
                posts.append(action)
            if target < 0:
                duration = engine.seconds[stage][kind] * next(factors[device])
                busy[device] += duration
                resume = last_worked[device] = now + duration
                if record:
                    events.append(Event(device, action, now, resume))
            elif kind == WAIT:
                if message not in arrivals:
                    blocked[message] = device
                    break
                resume = arrivals[message]
            elif message not in half_posted:
                half_posted.add(message)
            else:
                arrival = arrivals[message] = engine.transfer(stage, target, now)
                if record:
                    start = arrival - pipeline.transfer_seconds(stage, target)
                    send = action._replace(kind=SEND)
                    events.append(Event(pipeline.placement[stage], send, start, arrival))
                if message in blocked:
                    engine.wake(arrival, blocked.pop(message))
            if resume > now:
                engine.wake(resume, device)
                break
    if blocked:
        raise ValueError("the schedule deadlocks")
    idle = [end - working for end, working in zip(last_worked, busy, strict=True)]
    return Playback(now, busy, idle, posts, events)


def _factors(seed: int, jitter: float) -> Iterator[float]:
    """Return endless draws around 1, by which to multiply a device's times."""
    if not jitter:
        return itertools.repeat(1.0)
    draw = random.Random(seed).random
    width = jitter * 12**0.5  # of a uniform distribution with that standard deviation
    return (1 + width * (draw() - 0.5) for _ in itertools.count())
