"""Tables for the terminal."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from autopart.schema.plan import Plan
from autopart.schema.profile import Profile
from autopart.schema.targets import TARGETS
from autopart.schema.units import format_bandwidth, format_bytes, format_count, format_seconds
from autopart.schema.verdict import Verdict

WIDTH = 100
_NOTICEABLE_DRIFT = 0.02
_WRAPPING = ("Modules", "Values", "Stages", "Worst", "To")
_LEFT = (*_WRAPPING, "Plan", "Check", "Result", "Op", "Figure", "Link")


def console() -> Console:
    """Return a console for results, on which a model's own text is never read as markup."""
    found = Console(markup=False, emoji=False, highlight=False)
    found.width = min(found.width, WIDTH) if found.is_terminal else WIDTH
    return found


def _print_table(out: Console, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(
            header,
            justify="left" if header in _LEFT else "right",
            no_wrap=header not in _WRAPPING,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(_printable(str(cell))) for cell in row))
    out.print()
    for line in out.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        out.print(text)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def _speed(bandwidth: float, latency: float) -> str:
    return f"{format_bandwidth(bandwidth)} and {latency * 1e6:.0f}us"


def print_summary(out: Console, plan: Plan) -> None:
    """Print the headline, and the plan beside the baselines and the bound."""
    prediction = plan.prediction
    copies = f" ({plan.replicas} replicas of {plan.depth})" * (plan.replicas > 1)
    title = f"{plan.model} on {_counted(len(plan.cluster.devices), 'device')}{copies}"
    out.print(
        _printable(
            f"{title}: {_counted(len(plan.stages), 'stage')}, schedule {plan.schedule.name}"
        ),
        style="bold",
    )
    sizes = ", ".join(f"{name} {size}" for name, size in plan.sizes.items()) or "the example"
    work = "inference" if plan.inference else plan.optimizer
    microbatches = _counted(plan.schedule.microbatches * plan.replicas, "microbatch")
    out.print(_printable(f"A step is {microbatches} of {sizes}; {plan.dtype}, {work}."))
    under = f" for {TARGETS[plan.target].title}" * bool(plan.target)
    out.print(_printable(f"Simulated{under}, with op costs {plan.origin}."))
    if count := len(plan.cluster.devices) - 1:
        links = dict.fromkeys(plan.cluster.link(rank, rank + 1) for rank in range(count))
        texts = (f"{_speed(link.bandwidth, link.latency)}, {link.source}" for link in links)
        out.print(f"Links: {'; '.join(texts)}.")

    times = {
        "this plan": prediction.step_time,
        **prediction.baselines,
        "lower bound": prediction.lower_bound,
    }
    rows = [
        (name, format_seconds(time), f"{time / prediction.step_time:.2f}x")
        if time
        else (name, "does not fit", "")
        for name, time in times.items()
    ]
    _print_table(out, ("Plan", "Step time", "Relative"), rows)
    gap = prediction.step_time / prediction.lower_bound - 1
    out.print(
        f"\nBalance {prediction.balance:.2f}, utilization {prediction.utilization:.2f}, "
        f"{gap:.1%} above the lower bound."
    )
    if plan.coupled:
        out.print(
            _printable(
                f"Rows affect each other in {plan.coupled[0] or 'the model'}, so a step is "
                "gradient accumulation."
            )
        )
    for note in plan.notes:
        out.print(_printable(note))


def print_plan(out: Console, plan: Plan) -> None:
    print_summary(out, plan)
    stages = [
        (
            index,
            stage.device,
            predicted.modules
            + (
                " [recomputed]"
                if stage.recompute
                else f" [{_counted(len(stage.recomputed_blocks), 'block')} recomputed]"
                * bool(stage.recomputed_blocks)
            ),
            format_count(predicted.parameters),
            format_seconds(predicted.forward),
            format_seconds(predicted.backward),
            format_bytes(predicted.saved_bytes),
        )
        for index, (stage, predicted) in enumerate(
            zip(plan.stages, plan.prediction.stages, strict=True)
        )
    ]
    _print_table(
        out, ("Stage", "Device", "Modules", "Params", "Forward", "Backward", "Holds"), stages
    )

    devices = []
    for place, predicted in enumerate(plan.prediction.devices):
        moving = sum(
            predicted.memory.get(kind, 0) for kind in ("activations", "transfers", "temporary")
        )
        usable = min(device.usable_memory for device in plan.cluster.devices[place :: plan.depth])
        devices.append(
            (
                place,
                ", ".join(str(index) for index, home in enumerate(plan.placement) if home == place),
                format_count(predicted.parameters),
                f"{format_seconds(predicted.busy)} "
                f"({predicted.busy / plan.prediction.step_time:.0%})",
                *map(
                    format_bytes,
                    (predicted.peak_memory - moving, moving, predicted.peak_memory, usable),
                ),
            )
        )
    _print_table(
        out,
        ("Device", "Stages", "Params", "Busy", "Resident", "Working", "Peak", "Usable"),
        devices,
    )
    if reserve := max(device.reserve for device in plan.cluster.devices):
        out.print(
            f"Usable memory leaves up to {format_bytes(reserve)} for a GPU's context and allocator."
        )

    returning = {(t.target, t.source): t.bytes for t in plan.transfers if t.source > t.target}
    readers = collections.defaultdict(list)
    for transfer in (t for t in plan.transfers if t.source < t.target):
        back = returning.get((transfer.source, transfer.target), 0)
        readers[transfer.source, transfer.values, transfer.bytes, back].append(str(transfer.target))
    cuts = [
        (
            source,
            ", ".join(targets),
            ", ".join(values),
            format_bytes(size),
            format_bytes(back) if back else "none",
        )
        for (source, values, size, back), targets in readers.items()
    ]
    if cuts:
        _print_table(out, ("From", "To", "Values", "Size", "Gradients"), cuts)


def print_profile(out: Console, profile: Profile) -> None:
    out.print(
        _printable(f"{profile.model}: {len(profile.nodes)} ops, {len(profile.costs) - 1} distinct"),
        style="bold",
    )
    out.print(_printable(f"Costs of one microbatch, {profile.origin}."))
    by_op = collections.defaultdict(list)
    for node in profile.nodes:
        by_op[node.op].append(profile.costs[node.cost].seconds)
    totals = {op: [sum(phase) for phase in zip(*times, strict=True)] for op, times in by_op.items()}
    costliest = sorted(totals, key=lambda op: -sum(totals[op]))[:5]
    rows = [(op, len(by_op[op]), *map(format_seconds, totals[op])) for op in costliest]
    overall = [sum(phase) for phase in zip(*totals.values(), strict=True)]
    rows.append(("all ops", len(profile.nodes), *map(format_seconds, overall)))
    _print_table(out, ("Op", "Count", "Forward", "Backward: inputs", "Backward: weights"), rows)


def print_measurement(out: Console, figures: dict[str, Any]) -> None:
    """`figures` are those of `bench --json`."""

    def beside(item: dict[str, Any], name: str) -> list[str]:
        predicted, measured = item[f"predicted_{name}"], item[f"measured_{name}"]
        formatted = format_bytes if "memory" in name else format_seconds
        error = f"{predicted / measured - 1:+.1%}" if measured else ""
        return [formatted(measured), formatted(predicted), error]

    title = f"{figures['model']} on {_counted(len(figures['devices']), 'rank')}"
    out.print(_printable(f"{title}: {figures['setting']}"), style="bold")
    measured, predicted, error = beside(figures, "step_time")
    times = figures["step_times"]
    out.print(f"A step takes {measured}, and was predicted to take {predicted} ({error}).")
    spread = f"{format_seconds(min(times))} to {format_seconds(max(times))}"
    text = f"That is the median of {len(times)}, from {spread}. " * (len(times) > 1)
    if update := figures["update_time"]:
        text += f"The optimizer's update adds {format_seconds(update)}."
    if text:
        out.print(text.strip())
    if (slowdown := figures["slowdown"]) and abs(slowdown - 1) > _NOTICEABLE_DRIFT:
        out.print(
            f"The processor's speed drifted: fixed work takes {slowdown:.2f}x its profiled time."
        )
    against = ("Predicted", "Error")
    _print_table(
        out,
        ("Stage", "Device", "Forward", *against, "Backward", *against),
        [
            (index, stage["device"], *beside(stage, "forward"), *beside(stage, "backward"))
            for index, stage in enumerate(figures["stages"])
        ],
    )
    _print_table(
        out,
        ("Device", "Idle", "Predicted", "Peak memory", *against, "Reserved"),
        [
            (
                rank,
                *beside(device, "idle_time")[:2],
                *beside(device, "peak_memory"),
                format_bytes(device["reserved_memory"]),
            )
            for rank, device in enumerate(figures["devices"])
        ],
    )
    links = [
        (
            link["name"],
            *(_speed(link[k]["bandwidth"], link[k]["latency"]) for k in ("measured", "predicted")),
        )
        for link in figures["links"]
    ]
    if links:
        _print_table(out, ("Link", "Measured", "In the plan"), links)
    if figures["notes"]:
        out.print("", *map(_printable, figures["notes"]), sep="\n")


def print_verdict(out: Console, verdict: Verdict) -> None:
    out.print(f"The pipeline against the original model: {verdict.setting}", style="bold")
    rows = [
        (
            check.label,
            check.compared,
            f"{check.error:.1e}",
            f"{check.wrong} wrong" if check.wrong else "ok",
            check.worst if check.wrong else "",
        )
        for check in verdict.checks
    ]
    if rows:
        headers = ("Check", "Tensors", "Largest error", "Result", "Worst")[
            : 4 if verdict.passed else 5
        ]
        _print_table(out, headers, [row[: len(headers)] for row in rows])
    if verdict.failure:
        out.print(f"\nA rank failed:\n{verdict.failure}")
    if verdict.passed:
        out.print(
            f"\nPASSED: every relative error is within {verdict.checks[0].tolerance:g}.",
            style="bold green",
        )
    else:
        out.print(
            "\nFAILED: the pipeline does not compute what the original does.", style="bold red"
        )
