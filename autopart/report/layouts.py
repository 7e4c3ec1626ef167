"""Sentences about a plan's layout, and about the others that it was compared with."""

from typing import NamedTuple

from autopart.ir.mesh import Shard
from autopart.ir.plan import Alternative, Plan
from autopart.ir.units import counted, format_seconds
from autopart.report.words import CAUSES

HEADERS = ("Layout", "Rows", "Step and update", "Relative", "Largest loss")
_SHARDS = {"optimizer": "the optimizer's state (ZeRO-1)", "full": "the weights (FSDP)"}
_ABOUT_EQUAL = 1.01
_MOST_ROWS = 8


class Row(NamedTuple):
    layout: str
    microbatch_size: int
    time: str
    ratio: str
    loss: str


def degrees(replicas: int, pp_size: int, tp_size: int, shard: Shard, is_split: bool) -> str:
    """Return a layout in the usual short form, such as `dp 2 x pp 4 x tp 8, shard optimizer`."""
    sizes = {"dp": replicas, "pp": pp_size, "tp": tp_size}
    parts = [" x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "1 device"]
    parts += [f"shard {shard}"] if shard != "none" else []
    return ", ".join([*parts, *(["split vocabulary"] if is_split else [])])


def degrees_of(plan: Plan) -> str:
    return degrees(*plan.mesh, plan.shard, plan.split_vocabulary)


def _named(each: Alternative) -> str:
    sizes = each.replicas, each.pp_size, each.tensor_parallel
    return degrees(*sizes, each.shard, each.split_vocabulary)


def described(plan: Plan) -> list[str]:
    """Say how the devices share the work, unless they are simply one pipeline."""
    if not (plan.layout_flags or plan.prediction.alternatives):
        return []
    parts = ["no pipeline" if plan.pp_size == 1 else f"a pipeline of {plan.pp_size}"]
    if plan.split_vocabulary:
        parts[0] += ", with the vocabulary split over it"
    if plan.tensor_parallel > 1:
        parts.append(f"{plan.tensor_parallel} tensor-parallel devices for each stage")
    if plan.replicas > 1:
        dividing = f", which divide {_SHARDS[plan.shard]}" if plan.shard in _SHARDS else ""
        parts.append(counted(plan.replicas, "replica") + dividing)
    return [f"Layout: {'; '.join(parts)}."]


def rows(plan: Plan) -> list[Row]:
    """Return the layouts that were simulated, fastest first."""
    found = []
    for number, each in enumerate(plan.prediction.alternatives):
        name = _named(each) + (" (this plan)" if each.is_chosen else "")
        if number >= _MOST_ROWS and not each.is_chosen:
            continue
        if each.seconds is None:
            found.append(Row(name, each.microbatch_size, "does not fit", "", ""))
        else:
            times = format_seconds(each.seconds), f"{each.seconds / plan.iteration_time:.2f}x"
            found.append(
                Row(name, each.microbatch_size, *times, f"{each.bottleneck} {each.loss:.0%}")
            )
    return found if found[1:] else []


def why(plan: Plan) -> list[str]:
    """Say what the chosen layout has over the next best."""
    others = [each for each in plan.prediction.alternatives if not each.is_chosen]
    if not others:
        return []
    if (seconds := (best := others[0]).seconds) is None:
        return ["It won since no other layout that was tried fits."]
    ratio = seconds / plan.iteration_time
    if ratio < _ABOUT_EQUAL:
        return [f"It won as the plainer: {_named(best)} is within 1% of it."]
    cause = CAUSES.get(best.bottleneck, best.bottleneck)
    return [
        f"It won since the next best, {_named(best)}, takes {ratio:.2f}x as long. "
        f"That loses {best.loss:.0%} to {cause}."
    ]
