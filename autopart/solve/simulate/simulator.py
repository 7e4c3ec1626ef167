"""Playing a written schedule, for the time of a step and each device's peak memory."""

import itertools
import statistics
from typing import NamedTuple

import numpy as np

from autopart.solve.cost.action_table import Actions, ActionTable
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.cost.memory import peak_memory
from autopart.solve.simulate.player import MOST_SEEDS, Playback, Player
from autopart.solve.simulate.steady_state import PERIODS, play_periods

_JITTERED_ACTIONS = 4000  # a larger schedule averages over more draws by itself


class Simulation(NamedTuple):
    step_time: float
    busy: list[float]  # for each device, as are the next three
    idle: list[float]  # before it runs out of work
    memory: list[dict[str, int]]  # by kind, at its peak
    peaks: list[int]
    shortfall: int  # the bytes that the fullest device lacks


def simulate(
    pipeline: CostedPipeline, actions: Actions | ActionTable, played: Playback | None = None
) -> Simulation:
    """Judge a schedule. Where the ops' times vary, the step time is a mean over several plays.

    `played` has its times without that variation, if they are known already.
    """
    table = ActionTable.of(pipeline, actions)
    end, busy, idle, *_ = played or play(pipeline, table)
    memory = peak_memory(pipeline, table)
    peaks = [sum(kinds.values()) for kinds in memory]
    pairs = zip(peaks, pipeline.cluster.devices, strict=True)
    shortfall = max(0, *(peak - device.usable_memory for peak, device in pairs))
    if pipeline.jitter and len(memory) > 1 and not shortfall:
        size = table.size * (PERIODS if pipeline.period else 1)
        seeds = min(max(_JITTERED_ACTIONS // size, 1), MOST_SEEDS)
        # Each play has its mirror image, so that every action's mean time stays what was measured.
        draws = itertools.product(range(seeds), (pipeline.jitter, -pipeline.jitter))
        end = max(end, statistics.fmean([play(pipeline, table, *draw).end for draw in draws]))
    return Simulation(end + pipeline.exchange_seconds, busy, idle, memory, peaks, shortfall)


def play(
    pipeline: CostedPipeline,
    actions: Actions | ActionTable,
    seed: int = 0,
    jitter: float = 0.0,
    record: bool = False,
) -> Playback:
    """Run each device's actions in order."""
    table = ActionTable.of(pipeline, actions)
    if pipeline.period:
        return play_periods(pipeline, table, seed, jitter, record)
    player, is_work = Player(pipeline, table), table.is_work
    (seconds,) = player.seconds(seed, jitter)
    starts, times = [0.0] * pipeline.pp_size, seconds.tolist()
    ends = player.run(table.bounds[:-1], table.bounds[1:], starts, times)

    busy, idle = [], []
    for own in table.by_device():
        busy.append(float(seconds[own].sum()))
        worked = np.flatnonzero(is_work[own])
        idle.append(player.ends[own.start + worked[-1]] - busy[-1] if len(worked) else 0.0)
    posts, events = player.recorded(times) if record else ([], [])
    return Playback(max(ends), busy, idle, posts, events)
