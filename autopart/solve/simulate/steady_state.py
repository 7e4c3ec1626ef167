"""Playing the period of an asynchronous pipeline over and over, for its steady length."""

import statistics

import numpy as np

from autopart.ir.schedule import CLOSING, FORWARD, NORM, SUM, Action, Event
from autopart.solve.cost.action_table import CODES, SEND, ActionTable
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.simulate.player import Playback, Player

PERIODS = 4
_SHOWN = 2  # periods, since a step lies in two
_STEADY = 1e-4  # the share by which the devices' periods may differ


def play_periods(
    pipeline: CostedPipeline, table: ActionTable, seed: int, jitter: float, record: bool
) -> Playback:
    """All devices start the first period together. No later one waits for the others to end.

    Without jitter, the longest period of any device never grows, so the last is an upper bound.
    """
    periods = _Periods(pipeline, table)
    seconds = periods.seconds(seed, jitter, PERIODS + _SHOWN * record)
    ends = [[0.0] * pipeline.pp_size]
    for own in seconds[:PERIODS]:
        ends.append(periods.play(ends[-1], own.tolist()))
        lengths = np.subtract(ends[-1], ends[-2])
        if not jitter and lengths.max() <= (1 + _STEADY) * lengths.min():
            break
    length = float(lengths.max())
    if jitter:
        length = statistics.fmean(np.subtract(ends[-1], ends[1])) / (PERIODS - 1)
    rows = zip(table.by_device(), periods.times.closing, strict=True)
    busy = [float(seconds[:, own].mean(axis=0).sum()) + sum(closing) for own, closing in rows]
    events, origin = [], min(ends[-1])
    for step, own in enumerate(seconds[PERIODS:].tolist()):
        ends.append(periods.play(ends[-1], own))
        events += periods.events(own, step, origin)
    events.sort(key=lambda event: event.start)
    return Playback(length, busy, [max(length - each, 0.0) for each in busy], [], events)


class _Periods:
    def __init__(self, pipeline: CostedPipeline, table: ActionTable) -> None:
        assert pipeline.period is not None
        self.times, self._table, self._count = pipeline.period, table, pipeline.microbatches
        self._player = Player(pipeline, table)
        self._is_later = table.microbatch >= self._count
        sent = np.flatnonzero(self._is_later & (table.kind == SEND))
        self._carried = [self._player.messages[row] for row in sent]
        self._player.arrivals = dict.fromkeys(self._carried, 0.0)
        self._closing: list[Event] = []

    def seconds(self, seed: int, jitter: float, periods: int) -> np.ndarray:
        table, seconds = self._table, self._player.seconds(seed, jitter, periods)
        is_early = self._is_later & (table.kind == CODES[FORWARD])
        seconds[:, is_early] += np.array(self.times.prediction)[table.subject[is_early]]
        return seconds

    def play(self, now: list[float], seconds: list[float]) -> list[float]:
        """Take when each device starts a period, and return when it has updated."""
        player, times, self._closing = self._player, self.times, []
        player.arrivals = {each - self._count: player.arrivals[each] for each in self._carried}
        firsts, due = self._table.bounds[:-1], [0.0] * len(now)
        for index, kind in enumerate(CLOSING):
            stops = [marks[index] for marks in self._table.closing]
            starts = np.maximum(player.run(firsts, stops, now, seconds), due).tolist()
            now = [start + own[index] for start, own in zip(starts, times.closing, strict=True)]
            spans = enumerate(zip(starts, now, strict=True))
            self._closing += [Event(d, Action(kind), a, b) for d, (a, b) in spans if a < b]
            if kind == SUM and times.sharing:
                summed = max(now[device] for device in times.sharing) + times.sum_latency
                due = [summed * (device in times.sharing) for device in range(len(now))]
            elif kind == NORM:
                due = [max(now) + times.norm_latency] * len(now)
            firsts = stops
        return now

    def events(self, seconds: list[float], earlier: int, origin: float) -> list[Event]:
        """Return those of the last period, with each microbatch numbered within its own step."""
        found = []
        for device, action, start, stop, _ in (*self._player.recorded(seconds)[1], *self._closing):
            is_later = action.microbatch >= self._count
            action = action._replace(microbatch=action.microbatch - is_later * self._count)
            found.append(Event(device, action, start - origin, stop - origin, earlier + is_later))
        return found
