"""What to tell the user when nothing fits."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from autopart.errors import DoesNotFitError
from autopart.ir.cluster import MAX_DEVICES, Cluster, Device
from autopart.ir.divisions import TensorSplit
from autopart.ir.periods import PREDICTION, TWO_VERSIONS
from autopart.ir.plan import COMMUNICATORS, Optimizer, Plan
from autopart.ir.profile import Weight
from autopart.ir.sizes import BATCH
from autopart.ir.targets import TARGETS
from autopart.ir.units import format_bytes
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.weights import KINDS, WeightTable
from autopart.solve.explain.adapters import ADVISED_RANK, adapted_weights, may_take_adapters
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


class Simulated(NamedTuple):
    """What other plans have been tried, where none fits."""

    fitting_count: int | None = None  # of devices
    fits_adapted: bool | None = None
    fits_predicting: bool | None = None

    def remedies(self) -> list[str]:
        found = []
        if self.fitting_count:
            found.append(f"-n {self.fitting_count}: a plan fits on that many such devices")
        if self.fits_predicting is not None:
            verdict = "a plan fits" if self.fits_predicting else "still too much by itself"
            found.append(f"--stale-rule {PREDICTION}: {verdict}, with one version of the weights")
        if self.fits_adapted is not None:
            verdict = "a plan fits" if self.fits_adapted else "still too much by itself"
            found.append(
                f"--lora {ADVISED_RANK}: {verdict}, simulated with frozen weights and adapters"
            )
        return found


class _Need(NamedTuple):
    """The bytes that weights take with their gradients and optimizer state, whatever the cuts."""

    total: int
    largest: int  # of one weight, which no cut divides, during its update
    name: str  # of that one

    @classmethod
    def of(cls, weights: Mapping[int, Weight], options: PlanOptions) -> "_Need":
        optimizer = None if options.inference else options.optimizer
        table = WeightTable(
            weights, optimizer, TARGETS[options.target], stale_rule=options.stale_rule
        )
        each = (
            (sum(size) + table.update_temporary([value]), weights[value].name)
            for value, size in table.memory.items()
        )
        largest, name = max(each, default=(0, ""))
        is_divided = options.shard != "none" or options.tensor_parallel != 1
        return cls(table.total, 0 if is_divided or options.split_vocabulary else largest, name)

    def exceeds(self, room: Sequence[int]) -> bool:
        return self.total > sum(room) or self.largest > max(room)


def _room(cluster: Cluster, options: PlanOptions) -> list[int]:
    """Return the usable memory at each `pp_rank` of the longest pipeline that the options allow."""
    copies = (
        options.replicas if isinstance(options.replicas, int) and options.shard == "none" else 1
    )
    pp_size = max(len(cluster.devices) // copies, 1)  # too many replicas are refused later
    return [min(d.usable_memory for d in cluster.devices[at::pp_size]) for at in range(pp_size)]


def weights_rule_out(weights: Mapping[int, Weight], cluster: Cluster, options: PlanOptions) -> bool:
    return _Need.of(weights, options).exceeds(_room(cluster, options))


def check_weights_fit(
    weights: Mapping[int, Weight], cluster: Cluster, options: PlanOptions, task: str = ""
) -> None:
    """Raise if no plan could fit, whatever the ops turn out to cost."""
    if weights_rule_out(weights, cluster, options):
        raise too_many_weights(weights, cluster, options, task, Simulated())


def too_many_weights(
    weights: Mapping[int, Weight],
    cluster: Cluster,
    options: PlanOptions,
    task: str,
    simulated: Simulated,
) -> DoesNotFitError:
    """Say by how much the weights alone are too large, and what would help."""
    need, room = _Need.of(weights, options), _room(cluster, options)
    copies = len(cluster.devices) // len(room)
    state = "" if options.inference else f" with gradients and {options.optimizer}'s state"
    state += ", in two versions," if options.stale_rule == TWO_VERSIONS else ""
    if need.total > sum(room):
        whose = f"a replica's {len(room)}" if copies > 1 else f"the {len(room)}"
        have = f"and {whose} devices have" if len(room) > 1 else "and a device has"
        what, size, most = f"the weights{state} take", need.total, sum(room)
    else:
        what, size, most = f"{need.name}{state} takes", need.largest, max(room)
        have = "no cut divides it, and a device has"

    remedies, least = simulated.remedies(), math.ceil(need.total / max(room))
    if not simulated.fitting_count and need.largest <= max(room):
        remedies.append(f"more devices: the weights alone fill {least * copies} such devices")
    changes = {
        f"--optimizer {name}": _Need.of(weights, dataclasses.replace(options, optimizer=name))
        for name in _lighter_optimizers(options)
    }
    if options.stale_rule == TWO_VERSIONS and simulated.fits_predicting is None:
        predicting = dataclasses.replace(options, stale_rule=PREDICTION)
        changes[f"--stale-rule {PREDICTION}"] = _Need.of(weights, predicting)
    halved = {
        value: replace(each, bytes=min(each.bytes, 2 * math.prod(each.shape)))
        for value, each in weights.items()
    }
    changes["--dtype bfloat16"] = _Need.of(halved, options)
    if (
        simulated.fits_adapted is None
        and not options.inference
        and may_take_adapters(weights, task)
    ):
        changes[f"--lora {ADVISED_RANK}"] = _Need.of(adapted_weights(weights), options)
    for change, less in sorted(changes.items(), key=lambda item: item[1]):
        if less.total < need.total:
            spare = f"which would fit, and leave {format_bytes(sum(room) - less.total)} to work in"
            verdict = "still too much by itself" if less.exceeds(room) else spare
            remedies.append(f"{change}: the weights take {format_bytes(less.total)}, {verdict}")
    if copies > 1:
        remedies.append("fewer --replicas: each holds all the weights")
        if _may_add(options, "shard", "none"):
            remedies.append("--shard full: the replicas then divide the weights")
    each = max(need.total / len(room), need.largest)
    remedies.append(
        f"devices with more --memory: the weights alone fill {format_bytes(each)} of each"
    )
    reserve = " after the reserve" if any(device.reserve for device in cluster.devices) else ""
    return DoesNotFitError(
        f"No plan fits. Any is at least {format_bytes(size - most)} short: {what} "
        f"{format_bytes(size)}, {have} {format_bytes(most)}"
        f"{reserve}.\n"
        "What would help:\n" + "\n".join(f"  {remedy}" for remedy in remedies)
    )


def _lighter_optimizers(options: PlanOptions) -> tuple[Optimizer, ...]:
    is_whole = options.shard in ("none", "auto") and options.tensor_parallel in (1, "auto")
    return ("adafactor", "sgd") if is_whole and options.split_vocabulary is not True else ("sgd",)


def _may_add(options: PlanOptions, name: str, off: object) -> bool:
    flag = "--shard full" if name == "shard" else "--tensor-parallel"
    return getattr(options, name) == off and not options.why_undivided(flag)


def does_not_fit(nearest: Candidate, options: PlanOptions, simulated: Simulated) -> DoesNotFitError:
    """Say how short the nearest candidate is, and what would help."""
    devices, simulation = nearest.pipeline.cluster.devices, nearest.simulation
    fullest = max(range(len(devices)), key=lambda d: simulation.peaks[d] - devices[d].usable_memory)
    device, memory, peak = devices[fullest], simulation.memory[fullest], simulation.peaks[fullest]
    model, profile = nearest.model, nearest.model.chain.profile
    stages = zip(nearest.pipeline.placement, nearest.pipeline.stages, strict=True)
    weights = {v: profile.weights[v] for d, stage in stages if d == fullest for v in stage.weights}
    connected = memory.get(COMMUNICATORS, 0)
    working = peak - connected - sum(memory.get(kind, 0) for kind in KINDS)

    def need(weights: dict[int, Weight], optimizer: Optimizer | None, share: float) -> float:
        """Return the peak with these weights, and this share of the simulated working memory."""
        table = WeightTable(weights, optimizer, model.target, model.sharding, model.stale_rule)
        return connected + table.total + max(table.update_temporary(weights), share * working)

    changes: dict[str, float] = {}
    for optimizer in _lighter_optimizers(options) if model.training else ():
        changes[f"--optimizer {optimizer}"] = need(weights, optimizer, 1)
    if (rows := profile.sizes.get(BATCH, 1)) > 1:
        changes["--microbatch-size 1"] = need(weights, model.optimizer, 1 / rows)
    if profile.dtype == "float32":
        halved = {value: replace(each, bytes=each.bytes // 2) for value, each in weights.items()}
        if profile.autocast:  # the activations are in 16 bits already
            changes["--dtype bfloat16 in place of --autocast"] = need(halved, model.optimizer, 1)
        else:
            changes["--dtype bfloat16"] = need(halved, model.optimizer, 0.5)

    remedies = simulated.remedies()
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
        "--staleness 0": bool(options.staleness),
        "autopart's own runtime": bool(options.target),
        "fewer --replicas": nearest.replicas.count > 1 and options.shard == "none",
        "--shard auto": nearest.replicas.count > 1 and _may_add(options, "shard", "none"),
        "--tensor-parallel auto": isinstance(
            profile.divisions and profile.divisions.tensors, TensorSplit
        )
        and len(devices) > 1
        and _may_add(options, "tensor_parallel", 1),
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


def larger_counts(model: CostModel, devices: Sequence[Device]) -> list[int]:
    """Return a few numbers of such devices that might be enough, smallest first."""
    usable = min(device.usable_memory for device in devices)
    table = model.weights
    if any(sum(size) + table.update_temporary([v]) > usable for v, size in table.memory.items()):
        return []
    needed = table.total / usable
    counts = {max(math.ceil(needed * f), len(devices) + more) for f, more in ((1.2, 1), (1.6, 2))}
    counts.add(max(2 * len(devices), math.ceil(2.5 * needed)))
    return sorted(count for count in counts if count <= min(MAX_DEVICES, len(model.chain)))
