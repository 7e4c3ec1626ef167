"""A profile, a measurement and a verdict in the terminal."""

import collections
from collections.abc import Callable
from typing import Any

from rich.console import Console

from autopart.ir.profile import Profile
from autopart.ir.units import counted, format_bytes, format_rate, format_seconds
from autopart.ir.verdict import Verdict
from autopart.report.tables import print_lines, print_table
from autopart.report.words import link_speed

_NOTICEABLE_DRIFT = 0.02


def print_profile(out: Console, profile: Profile) -> None:
    print_lines(
        out,
        f"{profile.model}: {len(profile.nodes)} ops, {len(profile.costs) - 1} distinct",
        style="bold",
    )
    print_lines(
        out, f"Costs of one {'prompt' if profile.generation else 'microbatch'}, {profile.origin}."
    )
    by_op = collections.defaultdict(list)
    for node in profile.nodes:
        by_op[node.op].append(profile.costs[node.cost].seconds)
    totals = {op: [sum(phase) for phase in zip(*times, strict=True)] for op, times in by_op.items()}
    costliest = sorted(totals, key=lambda op: -sum(totals[op]))[:5]
    rows = [(op, len(by_op[op]), *map(format_seconds, totals[op])) for op in costliest]
    overall = [sum(phase) for phase in zip(*totals.values(), strict=True)]
    rows.append(("all ops", len(profile.nodes), *map(format_seconds, overall)))
    print_table(out, ("Op", "Count", "Forward", "Backward: inputs", "Backward: weights"), rows)


def print_measurement(out: Console, figures: dict[str, Any]) -> None:
    """Print measured beside predicted. `figures` are those of `bench --json`."""

    def beside(
        item: dict[str, Any], name: str, formatted: Callable[[Any], str] = format_seconds
    ) -> list[str]:
        predicted, measured = item[f"predicted_{name}"], item[f"measured_{name}"]
        error = f"{predicted / measured - 1:+.1%}" if measured else ""
        return [formatted(measured), formatted(predicted), error]

    title = f"{figures['model']} on {counted(len(figures['devices']), 'rank')}"
    print_lines(out, f"{title}: {figures['setting']}", style="bold")
    measured, predicted, error = beside(figures, "step_time")
    times = figures["step_times"]
    out.print(f"A step takes {measured}, and was predicted to take {predicted} ({error}).")
    if figures["generates"]:
        rates = beside(figures, "tokens_per_second", format_rate)
        out.print("That is {} new tokens a second, against {} ({}).".format(*rates))
    spread = f"{format_seconds(min(times))} to {format_seconds(max(times))}"
    text = f"That is the median of {len(times)}, from {spread}. " if len(times) > 1 else ""
    if figures["staleness"]:
        text += (
            "Steps overlap, so those are steady periods. The update is in them, and counts as idle."
        )
    if update := figures["update_time"]:
        text += f"The optimizer's update adds {format_seconds(update)}"
        expected = figures["predicted_update_time"]
        text += f", and was predicted to add {format_seconds(expected)}." if expected else "."
    if text:
        out.print(text.strip())
    if (slowdown := figures["slowdown"]) and abs(slowdown - 1) > _NOTICEABLE_DRIFT:
        out.print(
            f"The processor's speed drifted: fixed work takes {slowdown:.2f}x its profiled time."
        )
    against = ("Predicted", "Error")
    if stages := list(enumerate(figures["stages"])):
        rows = [
            (at, s["device"], *beside(s, "forward"), *beside(s, "backward")) for at, s in stages
        ]
        print_table(out, ("Stage", "Device", "Forward", *against, "Backward", *against), rows)
    print_table(
        out,
        ("Device", "Idle", "Predicted", "Peak memory", *against, "Reserved"),
        [
            (
                rank,
                *beside(device, "idle_time")[:2],
                *beside(device, "peak_memory", format_bytes),
                format_bytes(device["reserved_memory"]),
            )
            for rank, device in enumerate(figures["devices"])
        ],
    )
    links = [
        (
            link["name"],
            *(
                link_speed(link[k]["bandwidth"], link[k]["latency"])
                for k in ("measured", "predicted")
            ),
        )
        for link in figures["links"]
    ]
    if links:
        print_table(out, ("Link", "Measured", "In the plan"), links)
    if figures["notes"]:
        print_lines(out, "", *figures["notes"])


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
        headers = ["Check", "Tensors", "Largest error", "Result"]
        if not verdict.passed:
            headers.append("Worst")
        print_table(out, headers, [row[: len(headers)] for row in rows])
    if verdict.failure:
        out.print(f"\nA rank failed:\n{verdict.failure}")
    rounded = max(verdict.checks, key=lambda check: check.rounded, default=None)
    if rounded and rounded.rounded:
        out.print(
            f"\n{rounded.rounded} gradients are beyond the tolerance, and within the rounding of "
            f"16 bits: there the original itself is up to {rounded.rounding:.0%} from its float32 "
            "result, and the pipeline no further. For a sharp check, verify in float32."
        )
    if verdict.passed:
        other = "other " if rounded and rounded.rounded else ""
        out.print(
            f"\nPASSED: every {other}relative error is within {verdict.checks[0].tolerance:g}.",
            style="bold green",
        )
    else:
        out.print(
            "\nFAILED: the pipeline does not compute what the original does.", style="bold red"
        )
