"""What a candidate gets done in a second: its update's time, and the terms of its MFU."""

import collections

from autopart.ir.cluster import Device
from autopart.ir.named_schedules import stages_by_device
from autopart.ir.profile import Cost, Profile
from autopart.solve.cost.update import update_seconds, update_work
from autopart.solve.schedule.fitting import Candidate


def update_time(candidate: Candidate) -> float:
    """Return the seconds of the optimizer's update, on the device where it takes longest."""
    profile, pipeline = candidate.model.chain.profile, candidate.pipeline
    if (optimizer := candidate.model.optimizer) is None or pipeline.period:  # that has it inside
        return 0.0
    times = []
    for stages, device in zip(
        stages_by_device(pipeline.placement), pipeline.cluster.devices, strict=True
    ):
        held = frozenset().union(*(pipeline.stages[stage].weights for stage in stages))
        times.append(update_seconds(profile, update_work(profile, held, optimizer), device))
    return max(times) / candidate.model.sharding.replicas


def iteration_time(candidate: Candidate) -> float:
    """Return the seconds of a step and its update, which are infinite if it does not fit."""
    return candidate.step_time + update_time(candidate)


def model_flops(profile: Profile, training: bool) -> int:
    """Return the FLOPs that one microbatch needs in products and attention, recomputing nothing."""
    return sum(_needed_flops(profile.costs[node.cost], training) for node in profile.nodes)


def _needed_flops(cost: Cost, training: bool) -> int:
    forward, *backward = (work.flops for work in cost.work)
    if not training:
        return forward
    if cost.is_attention:  # a fused kernel computes its scores again in backward
        return forward + min(sum(backward), 2 * forward)
    return forward + sum(backward)


def peak_flops(profile: Profile, devices: tuple[Device, ...]) -> float:
    """Return the data sheets' FLOPs a second in all, or 0 if some device has no data sheet.

    They are for the precision in which the model does most of its arithmetic.
    """
    by_precision: collections.Counter[str] = collections.Counter()
    for cost in (profile.costs[node.cost] for node in profile.nodes):
        by_precision[cost.precision or profile.dtype] += cost.work[0].flops
    precision = by_precision.most_common(1)[0][0]
    sheets = [sheet for device in devices if (sheet := device.data_sheet(profile.origin))]
    if len(sheets) < len(devices) or precision == "float64":
        return 0.0
    return sum(sheet.peak_flops(precision) for sheet in sheets)
