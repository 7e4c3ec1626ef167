"""The baselines without a pipeline: `ddp` and `fsdp`, on all devices and for the same rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from autopart.ir.mesh import Shard
from autopart.ir.named_schedules import ONE_F_ONE_B
from autopart.ir.resizing import why_not_resizable
from autopart.solve.cost.costed_pipeline import StageSpec
from autopart.solve.degrees import Degrees, divisors, largest_size
from autopart.solve.explain.throughput import iteration_time
from autopart.solve.planners import Planners
from autopart.solve.schedule.fitting import Candidate, fit
from autopart.solve.schedule.orders import ScheduleSettings

NAMES: dict[str, Shard] = {"ddp": "none", "fsdp": "full"}
_GAIN = 0.995  # a larger microbatch must take at most this share of the time, for more to be tried


class DataParallel(NamedTuple):
    name: str
    degrees: Degrees
    candidate: Candidate | None  # if one fits


def data_parallel(planners: Planners, planned: Degrees) -> Iterator[DataParallel]:
    """Yield each with its best microbatch size and recomputation.

    As people run them, they recompute whole blocks or nothing.
    """
    devices = len(planners.cluster.devices)
    rows = planned.microbatch_size * -(-planned.microbatches // planned.replicas) * planned.replicas
    each, sizes = math.ceil(rows / devices), [planned.microbatch_size]
    if not why_not_resizable(planners.profile):
        most = largest_size(planners.profile, planners.cluster)
        sizes = [size for size in divisors(each) if size <= most]
    for name, shard in NAMES.items():
        choices = [Degrees(devices, n, math.ceil(each / n) * devices, shard=shard) for n in sizes]
        best, fastest = DataParallel(name, choices[0], None), math.inf
        for degrees in choices:
            found = _on_one_device(planners, degrees)
            if found is None or iteration_time(found) > _GAIN * fastest:
                break
            best, fastest = DataParallel(name, degrees, found), iteration_time(found)
            if planners.deadline.has_passed:
                break
        yield best


def _on_one_device(planners: Planners, degrees: Degrees) -> Candidate | None:
    planner, replicas = planners.prepared(degrees)
    model = planner.model.without_single_ops()
    if model.weights.total > replicas.cluster.devices[0].usable_memory:
        return None
    specs, settings = [StageSpec(0, len(model.chain), 0)], ScheduleSettings(ONE_F_ONE_B)
    found = fit(model, replicas, specs, settings, "auto")
    return None if found.shortfall else found
