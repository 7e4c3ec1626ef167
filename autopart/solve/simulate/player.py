"""Following each device's written actions in time."""

import functools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autopart.ir import schedule
from autopart.ir.schedule import Action, Event
from autopart.solve.cost.action_table import SEND, WAIT, ActionTable
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.simulate.event_engine import EventEngine

MOST_SEEDS = 6


class Playback(NamedTuple):
    end: float  # of the last action, or the length of a steady period
    busy: list[float]
    idle: list[float]
    posts: list[Action]  # the sends, in the order of time; only if recorded, as is the next
    events: list[Event]


class Player:
    """A transfer starts once both ends have posted it."""

    def __init__(self, pipeline: CostedPipeline, table: ActionTable) -> None:
        self._pipeline, self._table, self._engine = pipeline, table, EventEngine(pipeline)
        self._stride = pipeline.microbatch_numbers
        self._kinds = table.kind.tolist()
        self.messages = (table.subject * self._stride + table.microbatch).tolist()  # by row
        self.ends = [0.0] * table.size
        self.arrivals: dict[int, float] = {}  # by message, in the order of their starts

    def seconds(self, seed: int, jitter: float, repeats: int = 1) -> np.ndarray:
        """Return the time of each row, for each of so many plays."""
        table = self._table
        is_work, seconds = table.is_work, np.zeros((repeats, table.size))
        seconds[:, is_work] = self._engine.seconds[table.subject[is_work], table.kind[is_work]]
        for device, own in enumerate(table.by_device() if jitter else ()):
            draws = _draws(device * MOST_SEEDS + seed, repeats * int(is_work[own].sum()))
            seconds[:, own][:, is_work[own]] *= 1 + jitter * draws.reshape(repeats, -1)
        return seconds

    def run(
        self, firsts: Sequence[int], stops: Sequence[int], times: list[float], seconds: list[float]
    ) -> list[float]:
        """Run some rows of each device from its one of `times` on, and return when each is done.

        A device runs ahead until it waits for a message. Only transfers, which compete for links,
        have to go through the queue of events.
        """
        engine, kinds, messages, ends = self._engine, self._kinds, self.messages, self.ends
        add, take, transfer, arrivals = engine.add, engine.take, engine.transfer, self.arrivals
        half_posted: dict[int, int] = {}  # the row that posted it
        blocked: dict[int, list[tuple[int, int, float]]] = {}
        runnable = spans = list(zip(firsts, stops, times, strict=True))
        while True:
            for first, stop, now in runnable:
                for row in range(first, stop):
                    if (kind := kinds[row]) < SEND:
                        now += seconds[row]
                    elif kind == WAIT:
                        if (arrival := arrivals.get(messages[row])) is None:
                            blocked.setdefault(messages[row], []).append((row, stop, now))
                            break
                        if arrival > now:
                            now = arrival
                    elif (other := half_posted.setdefault(messages[row], row)) != row:
                        start = now if now > ends[other] else ends[other]
                        add((start, row if kind == SEND else other, messages[row], 0))
                    ends[row] = now
            if not engine.queue:
                break
            start, _, message, _ = take()
            arrivals[message] = transfer(message // self._stride, start)
            runnable = blocked.pop(message, [])
        if blocked:
            raise ValueError("the schedule deadlocks")
        return [ends[stop - 1] if first < stop else now for first, stop, now in spans]

    def recorded(self, seconds: Sequence[float]) -> tuple[list[Action], list[Event]]:
        """Return the `posts` and the `events` of the rows, as they were last run."""
        table, posts, events = self._table, [], []
        rows = zip(table.device.tolist(), table.rows(), self.ends, strict=True)
        for row, (device, action, end) in enumerate(rows):
            if action.target < 0:
                events.append(Event(device, action, end - seconds[row], end))
            elif action.kind == schedule.SEND:
                posts.append((end, action))
                arrival = self.arrivals[self.messages[row]]
                start = arrival - self._pipeline.transfer_seconds(action.stage, action.target)
                events.append(Event(device, action, start, arrival))
        events.sort(key=lambda event: event.start)
        return [action for _, action in sorted(posts, key=lambda post: post[0])], events


@functools.lru_cache(maxsize=512)
def _draws(seed: int, count: int) -> np.ndarray:
    """Return draws from the uniform distribution with mean 0 and standard deviation 1."""
    draw = random.Random(seed).random
    return 12**0.5 * (np.array([draw() for _ in range(count)]) - 0.5)
