"""Where a plan's step goes, and the change most likely to shorten it."""

import dataclasses
import statistics

from msgspec.structs import replace

from autopart.schema.cluster import Cluster
from autopart.schema.hardware import Link
from autopart.solve.costs import Pipeline
from autopart.solve.fitting import Candidate
from autopart.solve.options import PlanOptions
from autopart.solve.simulator import steady_end

_INSTANT = Link(1e30, 0.0)
_NEGLIGIBLE = 0.1  # of a step, for all the losses together
_NEARLY_FULL = 0.9
_MOSTLY_IDLE, _DEEP = 0.3, 32  # a utilization, and a number of devices


def shares(candidate: Candidate, useful: float) -> dict[str, float]:
    """Divide the mean device's step by cause, in seconds. `useful` is its part in compute."""
    pipeline, simulation = candidate.pipeline, candidate.simulation
    each = pipeline.microbatches / pipeline.depth
    steady, _ = steady_end(pipeline, candidate.actions)
    unhindered, busy = steady_end(_with_instant_links(pipeline), candidate.actions)
    recomputation = each * sum(stage.recomputation for stage in pipeline.stages)
    found = {
        "compute": useful,
        "recomputation": recomputation,
        "overhead": statistics.fmean(busy) - useful - recomputation,
        "imbalance": max(busy) - statistics.fmean(busy),
        "waiting": unhindered - max(busy),
        "transfers": steady - unhindered,
        "jitter": simulation.step_time - pipeline.exchange_seconds - steady,
        "gradient sums": pipeline.exchange_seconds,
    }
    return {cause: seconds for cause, seconds in found.items() if seconds > 1e-9 * steady}


def _with_instant_links(pipeline: Pipeline) -> Pipeline:
    devices = tuple(replace(device, link=_INSTANT) for device in pipeline.cluster.devices)
    stages = [dataclasses.replace(stage, copying=(0.0, 0.0)) for stage in pipeline.stages]
    return dataclasses.replace(pipeline, cluster=Cluster(devices, _INSTANT), stages=stages)


def advice(candidate: Candidate, options: PlanOptions, found: dict[str, float]) -> tuple[str, str]:
    """Return the cause that costs most beside compute, and a sentence on what to change."""
    pipeline = candidate.pipeline
    losses = {cause: seconds for cause, seconds in found.items() if cause != "compute"}
    if sum(losses.values()) <= _NEGLIGIBLE * candidate.simulation.step_time:
        is_wide = candidate.model.chain.profile.dtype == "float32" and pipeline.is_gpu
        return "compute", f"Use more devices{' or --dtype bfloat16' * is_wide}."
    cause = max(losses, key=losses.__getitem__)
    if not pipeline.target.schedules:
        return cause, "Use autopart.parallelize, under which the devices work at once."

    more_microbatches = f"Use --microbatches {2 * pipeline.microbatches * candidate.replicas.count}"
    more_replicas = "Use --replicas auto, for a shorter pipeline."
    can_replicate = options.replicas != "auto" and pipeline.target.replicas != "none"
    is_ordered = options.schedule != "auto" and len(pipeline.target.schedules) > 1
    limits = {
        "--schedule": is_ordered and pipeline.training,
        "--cut-before": options.cut_before,
        "--keep-whole": options.keep_whole,
        "--granularity": options.granularity != "op",
    }
    lifted = " and ".join(flag for flag, applies in limits.items() if applies)
    if cause == "recomputation" and options.recompute == "always":
        return cause, "Leave out --recompute."
    is_mostly_idle = found.get("compute", 0) < _MOSTLY_IDLE * candidate.simulation.step_time
    if is_mostly_idle and can_replicate and _DEEP <= pipeline.depth <= pipeline.microbatches:
        return cause, more_replicas
    if cause in ("recomputation", "imbalance", "waiting") and _is_short_of_memory(candidate):
        return cause, f"Memory forces it, so {_freeing_memory(candidate)}."
    if cause == "imbalance" and (module := _heaviest(candidate)):
        remedy = more_replicas if can_replicate else "Use fewer devices."
        return cause, f"One op of {module} outweighs a device's share. {remedy}"
    if cause == "imbalance" and lifted:
        return cause, f"Leave out {lifted}."
    if cause == "waiting" and limits["--schedule"]:
        return cause, "Leave out --schedule."
    if cause in ("imbalance", "transfers"):
        remedy = more_replicas if can_replicate else "Use fewer devices."
        return cause, remedy + " Or use a faster link." * (cause == "transfers")
    if cause == "overhead":
        return cause, "Use a larger --microbatch-size."
    return cause, f"{more_microbatches}, which spreads it over twice the rows."


def _is_short_of_memory(candidate: Candidate) -> bool:
    pairs = zip(candidate.simulation.peaks, candidate.pipeline.cluster.devices, strict=True)
    if candidate.style.slack < 1:
        return True
    return any(peak > _NEARLY_FULL * device.usable_memory for peak, device in pairs) or (
        any(stage.recomputation for stage in candidate.pipeline.stages)
    )


def _freeing_memory(candidate: Candidate) -> str:
    kinds, profile = candidate.simulation.memory, candidate.model.chain.profile
    state, activations = (sum(own[kind] for own in kinds) for kind in ("optimizer", "activations"))
    if candidate.model.optimizer == "adamw" and state > activations / 2:
        return "free some with --optimizer adafactor"
    if profile.sizes.get("batch", 1) > 1:
        return "free some with a smaller --microbatch-size"
    if profile.dtype == "float32" and candidate.pipeline.is_gpu:
        return "free some with --dtype bfloat16"
    return "use more devices, or ones with more memory"


def _heaviest(candidate: Candidate) -> str:
    """Return the module of an op that no cut can balance, if there is one."""
    profile, pipeline = candidate.model.chain.profile, candidate.pipeline
    seconds = candidate.model.seconds(pipeline.cluster.devices[0]).sum(axis=1)
    if seconds.max() <= seconds.sum() / pipeline.depth:
        return ""
    return profile.calls[profile.nodes[int(seconds.argmax())].call].path or "the model"
