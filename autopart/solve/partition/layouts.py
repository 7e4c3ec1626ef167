"""First guesses at where to cut and which device gets each stage."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from autopart.solve.cost.cost_model import StageSpec
from autopart.solve.partition.placement import Problem, best_contiguous, improve, solve_ilp
from autopart.solve.partition.segments import Segments

_ILP_BINARIES, _ILP_NODES = 48, 20


@dataclasses.dataclass(frozen=True)
class Layout:
    bounds: tuple[int, ...]  # points of a `Segments`, one more than there are stages
    placement: tuple[int, ...]

    @classmethod
    def of(cls, devices: Sequence[int]) -> "Layout":
        """Build one from each segment's device."""
        starts = [at for at, device in enumerate(devices) if not at or device != devices[at - 1]]
        return cls((*starts, len(devices)), tuple(devices[at] for at in starts))

    def specs(self, segments: Segments) -> list[StageSpec]:
        spans = itertools.pairwise(segments.points[bound] for bound in self.bounds)
        return [
            StageSpec(*span, device) for span, device in zip(spans, self.placement, strict=True)
        ]


def contiguous(segments: Segments, in_flight: Sequence[float], exposed: float) -> Layout | None:
    devices = best_contiguous(segments.problem(in_flight, exposed))
    return None if devices is None else Layout.of(devices)


def leanest(segments: Segments) -> Layout | None:
    """Return the contiguous layout whose fullest device has the most to spare."""
    memory = np.array([device.usable_memory for device in segments.cluster.devices], dtype=float)
    problem = segments.problem([0] * len(memory), exposed=0)
    size = segments.resident + segments.saved / max(len(segments.model.blocks) / len(memory), 1)
    for shared, size_in_bytes in segments.shared:
        size[[shared[0], shared[-1]]] += size_in_bytes
    fullness = np.outer(1 / memory, size)
    devices = best_contiguous(Problem(fullness, 0 * fullness, [], problem.memory, problem.forced))
    return None if devices is None else Layout.of(devices)


def in_laps(
    segments: Segments, laps: int, zigzag: bool, first_lap: float = 1.0, by_memory: float = 0.0
) -> Layout | None:
    """Deal stages out to the devices `laps` times over, looped or back and forth.

    A short first lap gets every device to work sooner. `by_memory` is how far the stages are made
    alike in their weights rather than in their time.
    """
    pp_size = len(segments.cluster.devices)
    placement = [
        pp_size - 1 - place if zigzag and lap % 2 else place
        for lap in range(laps)
        for place in range(pp_size)
    ]
    placement = placement[: len(segments)]
    if len(placement) <= max(pp_size * (laps - 1), len(segments.forced)):
        return None
    seconds = segments.seconds.sum(axis=2)
    speed = 1 / np.maximum(seconds.sum(axis=1), 1e-12)
    shares = np.array(
        [speed[d] * (first_lap if s < pp_size else 1) for s, d in enumerate(placement)]
    )
    size = (1 - by_memory) * seconds[0] / (seconds[0].sum() or 1)
    size = size + by_memory * segments.resident / (segments.resident.sum() or 1)
    reached = size.cumsum() - size / 2
    wanted = np.searchsorted(reached, shares.cumsum()[:-1] / shares.sum() * size.sum()).tolist()

    # Each forced cut takes the place of the nearest free one, and the rest make room.
    for point in segments.forced:
        wanted.remove(min(wanted, key=lambda other: abs(other - point)))
    taken = {0, len(segments), *segments.forced}
    for point in wanted:
        free = (other for other in range(len(segments)) if other not in taken)
        taken.add(point if point not in taken else min(free, key=lambda other: abs(other - point)))
    return Layout(tuple(sorted(taken)), tuple(placement))


def free(segments: Segments, pieces_of: Layout, in_flight: float) -> Layout | None:
    """Place another layout's stages anew: by ILP where that is quick, and then by local search."""
    pp_size = len(segments.cluster.devices)
    problem = segments.problem([in_flight] * pp_size, exposed=0.5)
    coarse = problem.merged(pieces_of.bounds[:-1])
    placement: Sequence[int] | None = pieces_of.placement
    if coarse.units * pp_size <= _ILP_BINARIES:
        placement = solve_ilp(coarse, contiguous=False, max_nodes=_ILP_NODES)
    if placement is None or not math.isfinite(coarse.bottleneck(placement)):
        return None
    placement = improve(coarse, placement, effort=300 * coarse.units)
    lengths = np.diff(pieces_of.bounds)
    return Layout.of(np.repeat(placement, lengths).tolist())
