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
from autopart.solve.cost.weights import KINDS, WeightTable
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import Candidate


def check_fits(plan: Plan) -> None:
    """Raise for a plan that does not fit, which only an edit can leave."""
    if not plan.fits:
        peak = plan.prediction.devices[plan.fullest].peak_memory
        usable = plan.usable_memory(plan.fullest)
        raise DoesNotFitError(
            f"As edited, the plan does not fit: device {plan.fullest} needs {format_bytes(peak)} "
            f"and has {format_bytes(usable)}. Undo the edit, or solve again with `autopart plan`."
        )


def does_not_fit(
    nearest: Candidate, options: PlanOptions, fitting_count: int | None
) -> DoesNotFitError:
    """Say how short the nearest candidate is, and what would help, such as `-n fitting_count`."""
    devices, simulation = nearest.pipeline.cluster.devices, nearest.simulation
    fullest = max(range(len(devices)), key=lambda d: simulation.peaks[d] - devices[d].usable_memory)
    device, memory, peak = devices[fullest], simulation.memory[fullest], simulation.peaks[fullest]
    model, profile = nearest.model, nearest.model.chain.profile
    stages = zip(nearest.pipeline.placement, nearest.pipeline.stages, strict=True)
    weights = {v: profile.weights[v] for d, stage in stages if d == fullest for v in stage.weights}
    connected = memory.get(COMMUNICATORS, 0)
    working = peak - connected - sum(memory[kind] for kind in KINDS)

    def need(weights: dict[int, Weight], optimizer: Optimizer | None, share: float) -> float:
        """Return the peak with these weights, and this share of the simulated working memory."""
        table = WeightTable(weights, optimizer, model.target)
        return connected + table.total + max(table.update_temporary(weights), share * working)

    changes: dict[str, float] = {}
    lighter: tuple[Optimizer, ...] = ("adafactor", "sgd") if model.training else ()
    for optimizer in lighter:
        changes[f"--optimizer {optimizer}"] = need(weights, optimizer, 1)
    if (rows := profile.sizes.get(BATCH, 1)) > 1:
        changes["--microbatch-size 1"] = need(weights, model.optimizer, 1 / rows)
    if profile.dtype == "float32":
        halved = {value: replace(each, bytes=each.bytes // 2) for value, each in weights.items()}
        if profile.autocast:  # the activations are in 16 bits already
            changes["--dtype bfloat16 in place of --autocast"] = need(halved, model.optimizer, 1)
        else:
            changes["--dtype bfloat16"] = need(halved, model.optimizer, 0.5)

    remedies = []
    if fitting_count:
        remedies.append(f"-n {fitting_count}: a plan fits on that many such devices")
    remedies += [
        f"{change}: about {format_bytes(size)} on that device, "
        + ("which would fit" if size <= device.usable_memory else "still too much by itself")
        for change, size in sorted(changes.items(), key=lambda item: item[1])
        if size < peak
    ]
    has_few_cuts = options.granularity != "op" or bool(options.keep_whole)
    limits = {
        "--recompute auto": options.recompute == "never" and model.training,
        "--schedule auto": options.limits_schedule and model.training,
        "a finer --granularity, or less --keep-whole": has_few_cuts,
        "autopart's own runtime": bool(options.target),
        "fewer --replicas": nearest.replicas.count > 1,
    }
    remedies += [f"{change}: it gives the solver more room" for change in limits if limits[change]]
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
    table = model.weights
    if any(sum(size) + table.update_temporary([v]) > usable for v, size in table.memory.items()):
        return []
    needed = table.total / usable
    counts = {max(math.ceil(needed * f), len(devices) + more) for f, more in ((1.2, 1), (1.6, 2))}
    counts.add(max(2 * len(devices), math.ceil(2.5 * needed)))
    return sorted(count for count in counts if count <= min(MAX_DEVICES, len(model.chain)))
