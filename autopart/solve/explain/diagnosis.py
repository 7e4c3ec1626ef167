"""Where a plan's step goes, and the change most likely to shorten it."""

import dataclasses
import statistics

from msgspec.structs import replace

from autopart.ir.cluster import Cluster
from autopart.ir.hardware import Link
from autopart.ir.targets import OWN_RUNTIME
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.cost.replicas import Replicas
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import Candidate
from autopart.solve.simulate.simulator import play

_INSTANT = Link(1e30, 0.0)
_NEGLIGIBLE = 0.1  # of a step, for all the losses together
_NEARLY_FULL = 0.9
_MOSTLY_IDLE, _DEEP = 0.3, 32  # a utilization, and a number of devices


def shares(candidate: Candidate, useful: float) -> dict[str, float]:
    """Divide the mean device's step by cause, in seconds. `useful` is its part in compute."""
    pipeline, simulation = candidate.pipeline, candidate.simulation
    each = pipeline.microbatches / pipeline.pp_size
    steady = play(pipeline, candidate.actions).end
    unhindered, busy, *_ = play(_with_instant_links(pipeline), candidate.actions)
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


def _with_instant_links(pipeline: CostedPipeline) -> CostedPipeline:
    devices = tuple(replace(device, link=_INSTANT) for device in pipeline.cluster.devices)
    stages = [
        dataclasses.replace(s, forward_copying=0, backward_copying=0) for s in pipeline.stages
    ]
    return dataclasses.replace(pipeline, cluster=Cluster(devices, _INSTANT), stages=stages)


def advice(candidate: Candidate, options: PlanOptions, found: dict[str, float]) -> tuple[str, str]:
    """Return the cause that costs most beside compute, and a sentence on what to change."""
    losses = {cause: seconds for cause, seconds in found.items() if cause != "compute"}
    is_small = sum(losses.values()) <= _NEGLIGIBLE * candidate.simulation.step_time
    if is_small and not candidate.shortfall:
        return "compute", f"Use {_faster_compute(candidate)}."
    causes = sorted(losses, key=losses.__getitem__, reverse=True)
    remedies = (_remedy(cause, candidate, options, found) for cause in causes)
    return next(iter(causes), "compute"), next(filter(None, remedies), "Use fewer devices.")


def _faster_compute(candidate: Candidate) -> str:
    if _computes_in_float32_on_gpus(candidate):
        return "more devices or --dtype bfloat16"
    can_compile = candidate.model.target == OWN_RUNTIME
    if can_compile and not candidate.model.chain.profile.compiled:
        return "more devices or --compile"
    return "more devices"


def _computes_in_float32_on_gpus(candidate: Candidate) -> bool:
    profile = candidate.model.chain.profile
    return profile.dtype == "float32" and not profile.autocast and candidate.pipeline.is_gpu


def _remedy(cause: str, candidate: Candidate, options: PlanOptions, found: dict[str, float]) -> str:
    """Return a sentence on how to lessen one cause, or nothing if no option would."""
    pipeline = candidate.pipeline
    if candidate.shortfall:
        return "Make it fit first: undo the edit, or solve again."
    if not pipeline.target.schedules:
        return "Use autopart.parallelize, under which the devices work at once."
    if cause == "recomputation" and options.recompute == "always":
        return "Leave out --recompute."
    shorter = ""
    if _replicas_pay(candidate, options, found):
        shorter = "Use --replicas auto, for a shorter pipeline."
    is_mostly_idle = found.get("compute", 0) < _MOSTLY_IDLE * candidate.simulation.step_time
    if shorter and is_mostly_idle and _DEEP <= pipeline.pp_size <= pipeline.microbatches:
        return shorter
    is_short = _is_short_of_memory(candidate, options)
    if is_short and cause in ("recomputation", "imbalance", "waiting"):
        return f"Memory is short, so {_freeing_memory(candidate)}."

    is_ordered = options.limits_schedule and pipeline.training
    limits = {
        "--schedule": is_ordered,
        "--cut-before": options.cut_before,
        "--keep-whole": options.keep_whole,
        "--granularity": options.granularity != "op",
    }
    lifted = " and ".join(flag for flag, applies in limits.items() if applies)
    if cause == "imbalance" and (module := _heaviest(candidate)):
        return f"One op of {module} outweighs a device's share. {shorter or 'Use fewer devices.'}"
    if cause == "imbalance":
        return f"Leave out {lifted}." if lifted else shorter
    if cause == "waiting" and is_ordered:
        return "Leave out --schedule."
    if cause == "transfers":
        return shorter or "Use a faster link."
    if cause == "overhead":
        return "Partition with a larger --microbatch-size."
    microbatches = 2 * pipeline.microbatches * candidate.replicas.count
    return f"Use --microbatches {microbatches}, so that a step's pauses are shared by more rows."


def _replicas_pay(candidate: Candidate, options: PlanOptions, found: dict[str, float]) -> bool:
    """Guess whether half the pipeline's length fits, and saves more than summing costs."""
    pipeline, replicas = candidate.pipeline, candidate.replicas
    if options.replicas == "auto" or pipeline.target.replicas == "none" or pipeline.pp_size % 2:
        return False
    pairs = zip(pipeline.resident, pipeline.cluster.devices, strict=True)
    if any(2 * sum(own) > device.usable_memory for own, device in pairs):
        return False
    gradients = 2 * max(own.gradients for own in pipeline.resident)
    doubled = Replicas(replicas.whole, 2 * replicas.count, 1, candidate.model.total_seconds)
    saved = sum(found.get(cause, 0) for cause in ("imbalance", "waiting", "transfers")) / 2
    return doubled.all_reduce_seconds([0], [gradients]) < saved


def _is_short_of_memory(candidate: Candidate, options: PlanOptions) -> bool:
    pipeline = candidate.pipeline
    pairs = zip(candidate.simulation.peaks, pipeline.cluster.devices, strict=True)
    is_full = any(peak > _NEARLY_FULL * device.usable_memory for peak, device in pairs)
    must_recompute = options.recompute == "auto" and pipeline.recomputes
    return is_full or must_recompute or candidate.settings.slack < 1


def _freeing_memory(candidate: Candidate) -> str:
    kinds, profile = candidate.simulation.memory, candidate.model.chain.profile
    state, activations = (sum(own[kind] for own in kinds) for kind in ("optimizer", "activations"))
    if candidate.model.optimizer == "adamw" and state > activations / 2:
        return "use --optimizer adafactor"
    if profile.sizes.get("batch", 1) > 1:
        return "partition with a smaller --microbatch-size"
    if _computes_in_float32_on_gpus(candidate):
        return "partition with --dtype bfloat16"
    return "use more devices, or ones with more memory"


def _heaviest(candidate: Candidate) -> str:
    """Return the module of an op that no cut can balance, if there is one."""
    profile, pipeline = candidate.model.chain.profile, candidate.pipeline
    seconds = candidate.model.seconds(pipeline.cluster.devices[0]).sum(axis=1)
    if seconds.max() <= seconds.sum() / pipeline.pp_size:
        return ""
    return profile.calls[profile.nodes[int(seconds.argmax())].call].path or "the model"
