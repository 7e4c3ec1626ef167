"""The placement problem that the DP, the ILP and the local search all solve."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Net(NamedTuple):
    """Units that share something: a value and its readers, or the users of a weight."""

    units: tuple[int, ...]  # ascending
    seconds: float = 0.0  # for each device that has some of them but not all
    bytes: float = 0.0  # for each device that has any of them


@dataclasses.dataclass(frozen=True)
class Problem:
    """A device's load is its units' time plus its transfers. Units are in topological order."""

    seconds: np.ndarray  # [device, unit]
    bytes: np.ndarray  # [device, unit]
    nets: Sequence[Net]
    memory: Sequence[float]
    forced: Sequence[int] = ()  # units that must be on another device than the one before

    @property
    def devices(self) -> int:
        return len(self.memory)

    @property
    def units(self) -> int:
        return int(self.seconds.shape[1])

    def loads(self, placement: Sequence[int]) -> tuple[list[float], list[float]]:
        """Return each device's time and memory."""
        seconds, used = [0.0] * self.devices, [0.0] * self.devices
        for unit, device in enumerate(placement):
            seconds[device] += self.seconds[device, unit]
            used[device] += self.bytes[device, unit]
        for net in self.nets:
            touched = {placement[unit] for unit in net.units}
            for device in touched:
                seconds[device] += net.seconds if len(touched) > 1 else 0.0
                used[device] += net.bytes
        return seconds, used

    def bottleneck(self, placement: Sequence[int]) -> float:
        """Return the largest load, or infinity if the placement is not allowed."""
        seconds, used = self.loads(placement)
        fits = all(need <= limit for need, limit in zip(used, self.memory, strict=True))
        apart = all(placement[unit - 1] != placement[unit] for unit in self.forced)
        return max(seconds) if fits and apart else math.inf

    def merged(self, starts: Sequence[int]) -> "Problem":
        """Return the problem whose units are the runs that begin at `starts`."""
        run_of = (np.searchsorted(starts, np.arange(self.units), side="right") - 1).tolist()
        totals: dict[tuple[int, ...], Net] = {}  # nets that become alike are added up
        for net in self.nets:
            runs = tuple(sorted({run_of[unit] for unit in net.units}))
            total = totals.get(runs, Net(runs))
            totals[runs] = Net(runs, total.seconds + net.seconds, total.bytes + net.bytes)
        return Problem(
            np.add.reduceat(self.seconds, starts, axis=1),
            np.add.reduceat(self.bytes, starts, axis=1),
            [net for net in totals.values() if len(net.units) > 1 or net.bytes],
            self.memory,
            [run_of[unit] for unit in self.forced],
        )
