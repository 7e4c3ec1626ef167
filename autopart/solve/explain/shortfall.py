"""What to tell the user when nothing fits."""

import math

from msgspec.structs import replace

from autopart.errors import DoesNotFitError
from autopart.ir.cluster import MAX_DEVICES
from autopart.ir.plan import COMMUNICATORS, Optimizer, Plan
from autopart.ir.profile import Weight
from autopart.ir.sizes import BATCH
from autopart.ir.units import format_bytes
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.weights import KINDS, sums_in_float32, update_temporary, weight_memory
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import Candidate


def check_fits(plan: Plan) -> None:
    """Only an edit can leave a plan that does not."""
    if not plan.fits:
        peak, usable = (
            plan.prediction.devices[plan.fullest].peak_memory,
            plan.usable_memory(plan.fullest),
        )
        raise DoesNotFitError(
            f"As edited, the plan does not fit: device {plan.fullest} needs {format_bytes(peak)} "
            f"and has {format_bytes(usable)}. Undo the edit, or solve again with `autopart plan`."
        )


def does_not_fit(
    nearest: Candidate, options: PlanOptions, fitting_count: int | None
) -> DoesNotFitError:
    """`fitting_count` is a number of devices on which a plan was found to fit."""
    devices, simulation = nearest.pipeline.cluster.devices, nearest.simulation
    fullest = max(range(len(devices)), key=lambda d: simulation.peaks[d] - devices[d].usable_memory)
    device, memory, peak = devices[fullest], simulation.memory[fullest], simulation.peaks[fullest]
    profile = nearest.model.chain.profile
    held = {
        v
        for p, s in zip(nearest.specs, nearest.pipeline.stages, strict=True)
        if p.device == fullest
        for v in s.weights
    }
    connected = memory.get(COMMUNICATORS, 0)
    resident = sum(memory[kind] for kind in KINDS) + connected

    weights, model = [profile.weights[value] for value in held], nearest.model

    def need(weights: list[Weight], optimizer: Optimizer | None, share: float) -> float:
        """`share` scales the activations. The optimizer's update does not shrink with them."""
        update = max((update_temporary(weight, optimizer) for weight in weights), default=0)
        is_wide = sums_in_float32(model.target)
        fixed = connected + sum(sum(weight_memory(each, optimizer, is_wide)) for each in weights)
        return fixed + max(update, share * (peak - resident))

    changes: dict[str, float] = {}
    lighter: tuple[Optimizer, ...] = ("adafactor", "sgd") if model.training else ()
    for optimizer in lighter:
        changes[f"--optimizer {optimizer}"] = need(weights, optimizer, 1)
    if (rows := profile.sizes.get(BATCH, 1)) > 1:
        changes["--microbatch-size 1"] = need(weights, model.optimizer, 1 / rows)
    if profile.dtype == "float32":
        halved = [replace(weight, bytes=weight.bytes // 2) for weight in weights]
        if profile.autocast:  # the activations are in 16 bits already
            changes["--dtype bfloat16 in place of --autocast"] = need(halved, model.optimizer, 1)
        else:
            changes["--dtype bfloat16"] = need(halved, model.optimizer, 0.5)

    remedies = (
        [f"-n {fitting_count}: a plan fits on that many such devices"] if fitting_count else []
    )
    remedies += [
        f"{change}: about {format_bytes(size)} on that device, "
        + ("which would fit" if size <= device.usable_memory else "still too much by itself")
        for change, size in sorted(changes.items(), key=lambda item: item[1])
        if size < peak
    ]
    limits = {
        "--recompute auto": options.recompute == "never" and model.training,
        "--schedule auto": options.schedule != "auto"
        and model.training
        and len(model.target.schedules) > 1,
        "a finer --granularity, or less --keep-whole": options.granularity != "op"
        or options.keep_whole,
        "autopart's own runtime": bool(options.target),
        "fewer --replicas": nearest.replicas.count > 1,
    }
    remedies += [
        f"{change}: it gives the solver more room" for change, applies in limits.items() if applies
    ]
    reserve = f" after a reserve of {format_bytes(device.reserve)}" if device.reserve else ""
    kinds = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in memory.items() if size)
    return DoesNotFitError(
        f"No plan fits. The nearest is {format_bytes(nearest.shortfall)} short: "
        f"device {fullest} needs "
        f"{format_bytes(peak)} ({kinds}) and has {format_bytes(device.usable_memory)}{reserve}.\n"
        "What would help:\n"
        + "\n".join(f"  {remedy}" for remedy in [*remedies, "devices with more --memory"])
    )


def larger_counts(model: CostModel, nearest: Candidate) -> list[int]:
    """Return a few device counts that might be enough, smallest first."""
    devices = nearest.pipeline.cluster.devices
    usable = min(device.usable_memory for device in devices)
    weights = model.chain.profile.weights
    alone = (
        sum(own) + update_temporary(weights[v], model.optimizer)
        for v, own in model.weight_bytes.items()
    )
    if max(alone, default=0) > usable:
        return []
    needed = sum(map(sum, model.weight_bytes.values())) / usable
    counts = {
        max(math.ceil(needed * factor), len(devices) + step)
        for step, factor in enumerate((1.2, 1.6), 1)
    }
    counts.add(max(2 * len(devices), math.ceil(2.5 * needed)))
    return sorted(count for count in counts if count <= min(MAX_DEVICES, len(model.chain)))
