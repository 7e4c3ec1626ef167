"""Sentences about a plan, for the terminal and the page alike."""

import collections
import math
from typing import NamedTuple

from autopart.ir.hardware import Link
from autopart.ir.periods import PREDICTION, TWO_VERSIONS
from autopart.ir.plan import Plan, Stage
from autopart.ir.targets import TARGETS
from autopart.ir.units import (
    counted,
    format_bandwidth,
    format_bytes,
    format_count,
    format_hours,
    format_rate,
    format_seconds,
)

CAUSES = {
    "compute": "the model's own work",
    "recomputation": "recomputation",
    "tensor parallelism": "tensor parallelism's exchanges",
    "overhead": "the runtime's overhead",
    "imbalance": "uneven loads",
    "waiting": "waiting for other stages, as while the pipeline fills",
    "transfers": "transfers",
    "jitter": "waiting for a device that is late",
    "gradient sums": "summing the loss and shared gradients",
    "update": "the optimizer's update",
    "prediction": "predicting the weights",
}
_STALE_WEIGHTS = {
    TWO_VERSIONS: "Each step's gradients are taken at the weights of one update earlier.",
    PREDICTION: "Some forwards run on predicted weights, and all backwards on the newest.",
}


class Crossing(NamedTuple):
    """A row of the table of what stages send each other."""

    source: int
    targets: str
    values: str
    forward: str
    back: str


def link_speed(bandwidth: float, latency: float) -> str:
    return f"{format_bandwidth(bandwidth)} and {latency * 1e6:.0f}us"


def headline(plan: Plan) -> str:
    each = len(plan.cluster.devices) // plan.replicas
    copies = f" ({plan.replicas} replicas of {each})" if plan.replicas > 1 else ""
    title = f"{plan.model} on {counted(len(plan.cluster.devices), 'device')}{copies}"
    stale = f", staleness {plan.staleness}" if plan.staleness else ""
    return f"{title}: {counted(len(plan.stages), 'stage')}, schedule {plan.schedule.name}{stale}"


def staleness(plan: Plan) -> list[str]:
    if not plan.stale_rule:
        return []
    return [
        "Steps overlap, so the result is no longer the unsplit model's. "
        f"{_STALE_WEIGHTS[plan.stale_rule]} (--stale-rule {plan.stale_rule})"
    ]


def workload(plan: Plan) -> str:
    sizes = ", ".join(f"{name} {size}" for name, size in plan.sizes.items()) or "the example"
    settings = [f"{plan.dtype} under {plan.autocast} autocast" if plan.autocast else plan.dtype]
    if plan.compiled:
        settings.append("compiled")
    settings.append("inference" if plan.inference else plan.optimizer)
    return f"{sizes}; {', '.join(settings)}"


def provenance(plan: Plan) -> list[str]:
    under = f" for {TARGETS[plan.target].title}" if plan.target else ""
    lines = [f"Simulated{under}, with op costs {plan.origin}."]
    if count := len(plan.cluster.devices) - 1:
        links = dict.fromkeys(plan.cluster.link(rank, rank + 1) for rank in range(count))
        lines.append(f"Links: {'; '.join(map(_link, links))}.")
    return [*lines, *plan.cluster.assumptions()]


def _link(link: Link) -> str:
    return f"{link.kind} {link_speed(link.bandwidth, link.latency)}, {link.source}".strip()


def pace(plan: Plan) -> tuple[float, str]:
    """Return what a plan gets through in a second, and whether those are tokens or rows."""
    if plan.tokens_per_second is None:
        return plan.rows_per_second, "rows"
    if plan.generation:
        return plan.tokens_per_second, "new tokens"
    return plan.tokens_per_second, "input tokens" if "target" in plan.sizes else "tokens"


def throughput(plan: Plan) -> str:
    rate, unit = pace(plan)
    mfu = "" if plan.mfu is None else f", MFU {plan.mfu:.1%}"
    peak = plan.prediction.devices[plan.fullest].peak_memory
    memory = f"{format_bytes(peak)} of {format_bytes(plan.usable_memory(plan.fullest))}"
    return f"{format_rate(rate)} {unit} a second{mfu}, peak memory {memory}."


def duration(plan: Plan) -> list[str]:
    """Say how long a step takes, and a whole run if its length is known."""
    step, update = plan.prediction.step_time, plan.prediction.update_time
    text = f"A step of {counted(plan.rows, 'row')} takes {format_seconds(step)}"
    if plan.staleness:
        text += " in the steady state, with its update"
    elif update:
        text += f", and the optimizer's update {format_seconds(update)} more"
    elif update is None and not plan.inference:
        text += ". The optimizer's update is not counted"
    if plan.hours is None:
        return [f"{text}."]
    rate, unit = pace(plan)
    steps = math.ceil(plan.tokens / (rate * plan.iteration_time) - 1e-9)
    whole = f"{format_count(plan.tokens)} {unit} take {format_hours(plan.hours)}"
    why = " This model has no tokens, so --tokens counts rows." if unit == "rows" else ""
    return [f"{whole}, in {steps:,} step{'' if steps == 1 else 's'}.{why}", f"{text}."]


def setting(plan: Plan) -> list[str]:
    microbatches = counted(plan.schedule.microbatches * plan.replicas, "microbatch")
    return [f"A step is {microbatches} of {workload(plan)}.", *provenance(plan)]


def fit(plan: Plan) -> str:
    peak, usable = (
        plan.prediction.devices[plan.fullest].peak_memory,
        plan.usable_memory(plan.fullest),
    )
    return (
        f"It {'fits' if plan.fits else 'does not fit'}: device {plan.fullest} is the fullest, "
        f"with {format_bytes(peak)} of {format_bytes(usable)}."
    )


def step_times(plan: Plan) -> list[tuple[str, float | None, str, str]]:
    """Return a row for the plan, each baseline and the bound: name, seconds, time and ratio."""
    prediction = plan.prediction
    times = {
        "this plan": prediction.step_time,
        **prediction.baselines,
        "lower bound": prediction.lower_bound,
    }
    return [
        (name, time, format_seconds(time), f"{time / prediction.step_time:.2f}x")
        if time
        else (name, None, "does not fit", "")
        for name, time in times.items()
    ]


def efficiency(plan: Plan) -> str:
    prediction = plan.prediction
    return (
        f"Balance {prediction.balance:.2f}, utilization {prediction.utilization:.2f}, "
        f"{prediction.step_time / prediction.lower_bound - 1:.1%} above the lower bound."
    )


def bottleneck(plan: Plan) -> str:
    cause = plan.prediction.bottleneck
    share = plan.prediction.shares.get(cause, 0.0) / plan.prediction.step_time
    return f"Bottleneck: {CAUSES.get(cause, cause)}, {share:.0%} of the step."


def notes(plan: Plan) -> list[str]:
    coupled = [
        f"Rows affect each other in {module or 'the model'}, so a step is gradient accumulation."
        for module in plan.coupled[:1]
    ]
    if plan.gathers:
        last = len(plan.stages) - 1
        coupled = [f"Rows affect each other in stage {last}, so it runs once, on all of them."]
    return [*coupled, *plan.notes]


def recomputed(stage: Stage) -> str:
    """Say what a stage recomputes, if anything."""
    counts = {"block": len(stage.recomputed_blocks), "op": len(stage.recomputed_ops)}
    if parts := [counted(count, noun) for noun, count in counts.items() if count]:
        return f"{' and '.join(parts)} recomputed"
    return "recomputed" if stage.recompute else ""


def crossings(plan: Plan) -> list[Crossing]:
    """Return what stages hand on. One row serves all the stages that get the same."""
    transfers = plan.simulated_transfers
    returning = {(t.target, t.source): t.bytes for t in transfers if t.source > t.target}
    readers = collections.defaultdict(list)
    for transfer in (t for t in transfers if t.source < t.target):
        back = returning.get((transfer.source, transfer.target), 0)
        readers[transfer.source, transfer.values, transfer.bytes, back].append(transfer.target)
    return [
        Crossing(
            source,
            listed(targets),
            ", ".join(values),
            format_bytes(size),
            format_bytes(back) if back else "none",
        )
        for (source, values, size, back), targets in readers.items()
    ]


def listed(numbers: list[int]) -> str:
    if len(numbers) > 3 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))


def stages_on(plan: Plan) -> list[list[int]]:
    """Return the numbers of the stages on each device."""
    found: list[list[int]] = [[] for _ in range(plan.pp_size)]
    for index, pp_rank in enumerate(plan.placement):
        found[pp_rank].append(index)
    return found
