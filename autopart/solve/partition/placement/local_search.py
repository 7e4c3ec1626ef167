"""Improving a placement by simulated annealing, with any number of runs on a device."""

import math
import random
from collections.abc import Sequence

from autopart.solve.partition.placement.problem import Problem

_SHARPNESS = 16  # loads are raised to this power and summed, which is a smooth maximum
_HEAT = 0.01  # the relative loss that is readily accepted at the start


class _State:
    """A placement whose loads are kept up to date as units move."""

    def __init__(self, problem: Problem, placement: Sequence[int]) -> None:
        self.placement = list(placement)
        seconds, used = problem.loads(placement)
        self.loads, self.used = list(map(float, seconds)), list(map(float, used))
        self.sizes = [self.placement.count(device) for device in range(problem.devices)]
        self._seconds, self._bytes = problem.seconds.T.tolist(), problem.bytes.T.tolist()
        self.nets_of: list[list[tuple[list[int], int, float, float]]] = [[] for _ in placement]
        self.neighbours: list[list[int]] = [[] for _ in placement]
        for net in problem.nets:
            counts = [0] * problem.devices
            for unit in net.units:
                counts[placement[unit]] += 1
                self.nets_of[unit].append((counts, len(net.units), net.seconds, net.bytes))
                self.neighbours[unit] += net.units[:8] + net.units[-8:]

    def move(self, unit: int, target: int) -> None:
        source, loads, used = self.placement[unit], self.loads, self.used
        self.placement[unit] = target
        self.sizes[source] -= 1
        self.sizes[target] += 1
        loads[source] -= self._seconds[unit][source]
        loads[target] += self._seconds[unit][target]
        used[source] -= self._bytes[unit][source]
        used[target] += self._bytes[unit][target]
        for counts, size, seconds, size_in_bytes in self.nets_of[unit]:
            if counts[source] == size:
                loads[source] += seconds
            counts[source] -= 1
            if not counts[source]:
                loads[source] -= seconds
                used[source] -= size_in_bytes
            if not counts[target]:
                loads[target] += seconds
                used[target] += size_in_bytes
            counts[target] += 1
            if counts[target] == size:
                loads[target] -= seconds


def improve(problem: Problem, placement: Sequence[int], effort: int) -> list[int]:
    """Given a placement that fits, return one that is no worse. `effort` counts the units moved."""
    state, draw = _State(problem, placement), random.Random(0)
    best, least = list(placement), max(state.loads)
    scale, memory, forced = least, problem.memory, problem.forced
    if problem.devices < 2 or not least:
        return best

    def energy() -> float:
        total = sum((load / scale) ** _SHARPNESS for load in state.loads)
        return math.log(total or 1e-300) / _SHARPNESS

    current, spent = energy(), 0
    while spent < effort:
        moves = _propose(state, draw)
        undo = [(unit, state.placement[unit]) for unit, _ in reversed(moves)]
        for unit, device in moves:
            state.move(unit, device)
        spent += len(moves) + 2
        temperature = _HEAT * 0.01 ** (spent / effort)
        proposed = energy()
        if (
            proposed <= current - temperature * math.log(1 - draw.random())
            and all(state.used[device] <= memory[device] for _, device in moves)
            and all(state.sizes[device] for _, device in undo)
            and all(state.placement[unit - 1] != state.placement[unit] for unit in forced)
        ):
            current = proposed
            if max(state.loads) < least:
                best, least = list(state.placement), max(state.loads)
        else:
            for unit, device in undo:
                state.move(unit, device)
    return best


def _propose(state: _State, draw: random.Random) -> list[tuple[int, int]]:
    """Move a short run to another device, and sometimes one of that device's runs elsewhere."""
    placement, loads = state.placement, state.loads
    unit = draw.randrange(len(placement))
    if draw.random() < 0.3:
        unit = _some_unit_on(placement, loads.index(max(loads)), unit)
    source = placement[unit]
    nearby = [placement[other] for other in state.neighbours[unit] if placement[other] != source]
    if nearby and draw.random() < 0.8:
        target = draw.choice(nearby)
    elif draw.random() < 0.5 and loads.index(min(loads)) != source:
        target = loads.index(min(loads))
    else:
        target = (source + draw.randrange(1, len(loads))) % len(loads)
    moves = [(member, target) for member in _run_from(placement, unit, draw)]
    if state.sizes[target] and draw.random() < 0.35:
        other = _some_unit_on(placement, target, draw.randrange(len(placement)))
        moves += [(member, source) for member in _run_from(placement, other, draw)]
    return moves


def _some_unit_on(placement: list[int], device: int, near: int) -> int:
    try:
        return placement.index(device, near)
    except ValueError:
        return placement.index(device)


def _run_from(placement: list[int], unit: int, draw: random.Random) -> list[int]:
    step, length = draw.choice((-1, 1)), int(24 ** (draw.random() ** 2))
    run = [unit]
    while len(run) < length and 0 <= run[-1] + step < len(placement):
        if placement[run[-1] + step] != placement[unit]:
            break
        run.append(run[-1] + step)
    return run
