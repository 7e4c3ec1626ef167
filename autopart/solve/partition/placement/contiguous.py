"""The exact optimum with one run of units on each device, by dynamic programming."""

from collections.abc import Sequence

import numpy as np

from autopart.solve.partition.placement.problem import Problem


def evenly_filled(
    sizes: np.ndarray, memory: Sequence[float], forced: Sequence[int]
) -> list[int] | None:
    """As `best_contiguous`, with the share of its memory that a device fills as its load."""
    fullness = np.outer(1 / np.array(memory, dtype=float), sizes)
    return best_contiguous(Problem(fullness, np.zeros_like(fullness), [], memory, forced))


def best_contiguous(problem: Problem) -> list[int] | None:
    """Return each unit's device, with every device used and in order, or None if nothing fits."""
    count = problem.units
    transfers, shared = _net_tables(problem)
    start, stop = np.ogrid[: count + 1, : count + 1]
    barred = start >= stop
    for unit in problem.forced:
        barred = barred | ((start < unit) & (unit < stop))

    # best[stop] is the least bottleneck of the units before `stop` on the devices so far.
    best = np.full(count + 1, np.inf)
    best[0] = 0.0
    starts = []
    for device in range(problem.devices):
        seconds = np.concatenate([[0.0], problem.seconds[device].cumsum()])
        used = np.concatenate([[0.0], problem.bytes[device].cumsum()])
        load = seconds[None, :] - seconds[:, None] + transfers
        too_big = used[None, :] - used[:, None] + shared > problem.memory[device]
        load[barred | too_big] = np.inf
        worst = np.maximum(load, best[:, None])
        best = worst.min(axis=0)
        starts.append(worst.argmin(axis=0))
    if not np.isfinite(best[count]):
        return None

    placement, end = [0] * count, count
    for device in reversed(range(problem.devices)):
        begin = int(starts[device][end])
        placement[begin:end] = [device] * (end - begin)
        end = begin
    return placement


def _net_tables(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Return the nets' time and memory for every run [start, stop), from running sums."""
    size = problem.units + 2
    transfers, shared = np.zeros((size, size)), np.zeros((size, size))
    for units, seconds, size_in_bytes in problem.nets:
        previous = -1
        for unit in units:  # the runs in which this is the net's first unit
            for table, amount in ((transfers, seconds), (shared, size_in_bytes)):
                table[previous + 1, unit + 1] += amount
                table[unit + 1, unit + 1] -= amount
            previous = unit
        transfers[0, units[-1] + 1] -= seconds  # the runs that hold all of it
        transfers[units[0] + 1, units[-1] + 1] += seconds
    return (
        transfers.cumsum(axis=0).cumsum(axis=1)[:-1, :-1],
        shared.cumsum(axis=0).cumsum(axis=1)[:-1, :-1],
    )
