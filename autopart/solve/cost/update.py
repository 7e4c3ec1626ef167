"""How long the optimizer's update takes. It is bound by memory traffic, so that is counted."""

import math
from collections.abc import Iterable

from autopart.ir.cluster import Device
from autopart.ir.hardware import Work
from autopart.ir.plan import Optimizer
from autopart.ir.profile import Cost, Profile, Weight

# How many tensors of a weight's size are read or written. Fused SGD reads the weight and its
# gradient and writes the weight, and fused AdamW also reads and writes two moments. Adafactor is
# not fused: it takes four norms, and makes its update in seven more steps.
PASSES = {"sgd": 3, "adamw": 7, "adafactor": 19}
_ADAFACTOR_KERNELS = 20  # for each weight; the fused optimizers take many weights in one


def update_work(profile: Profile, values: Iterable[int], optimizer: Optimizer) -> Work:
    """Return what `runtime.precision.optimizer_for` does in a step, for these weights."""
    is_scaled = "float16" in (profile.dtype, profile.autocast, *profile.inner_autocast)
    is_mixed = is_scaled or profile.dtype == "bfloat16"
    trained = [weight for value in values if (weight := profile.weights[value]).trainable]
    moved = sum(_moved_bytes(weight, optimizer, is_mixed, is_scaled) for weight in trained)
    kernels = _ADAFACTOR_KERNELS * len(trained) if optimizer == "adafactor" else int(bool(trained))
    return Work(0, moved, kernels)


def _moved_bytes(weight: Weight, optimizer: Optimizer, is_mixed: bool, is_scaled: bool) -> int:
    wide = max(weight.bytes, 4 * math.prod(weight.shape))  # its master copy, and its gradient
    moved = PASSES[optimizer] * wide
    if is_mixed:
        moved += wide  # the gradient is checked for an overflow
    if is_scaled:
        moved += 2 * wide  # and divided by the loss scale
    if weight.bytes < wide:
        moved += wide + weight.bytes  # the master copy is rounded into the weight
    return moved  # gradients are dropped and not zeroed, which moves nothing


def update_seconds(profile: Profile, work: Work, device: Device) -> float:
    """Return the time of `update_work` on a device."""
    is_estimated = device.hardware or profile.origin.kind == "estimated"
    if is_estimated and (sheet := device.data_sheet(profile.origin)):
        return sheet.seconds(work, "float32") / device.speed
    return work.bytes / (profile.update_bandwidth or _elementwise_bandwidth(profile)) / device.speed


def moving_cost(profile: Profile, forward: int, backward: int) -> Cost:
    """Return the cost of an op that the profile lacks, and that only moves so many bytes."""
    bandwidth = _elementwise_bandwidth(profile)
    return Cost(
        seconds=(forward / bandwidth, backward / bandwidth, 0.0),
        work=(Work(0, forward, 1), Work(0, backward, int(backward > 0)), Work()),
    )


def is_extrapolated(profile: Profile, devices: Iterable[Device]) -> bool:
    """Say whether the time rests on other ops' speed, as in a profile that timed no update."""
    lacks_update = is_timed(profile, devices) and not profile.update_bandwidth
    return lacks_update and _elementwise_bandwidth(profile) < math.inf


def is_timed(profile: Profile, devices: Iterable[Device]) -> bool:
    """Say whether some device goes by measured times, and not by a data sheet."""
    return profile.origin.kind == "measured" and any(not each.hardware for each in devices)


def _elementwise_bandwidth(profile: Profile) -> float:
    """Return the bytes a second of the measured passes that multiply no matrices."""
    passes = [
        (work.bytes, seconds)
        for cost in profile.costs
        for work, seconds in zip(cost.work, cost.seconds, strict=True)
        if work.bytes and seconds and not any(phase.flops for phase in cost.work)
    ]
    # Each distinct op counts once, so the largest weigh most. Like weights, they outgrow the cache.
    moved, seconds = (sum(column) for column in zip(*passes, strict=True)) if passes else (0, 0)
    return moved / seconds if seconds else math.inf
