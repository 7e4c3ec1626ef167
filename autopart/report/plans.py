"""A plan, or several side by side, in the terminal."""

from collections.abc import Mapping

from rich.console import Console

from autopart.ir.plan import Plan
from autopart.ir.units import format_bytes, format_count, format_seconds
from autopart.report import words
from autopart.report.tables import print_lines, print_table

_WORKING_MEMORY = ("activations", "transfers", "temporary")


def print_summary(out: Console, plan: Plan) -> None:
    print_lines(out, words.headline(plan), style="bold")
    print_lines(out, *words.setting(plan))
    rows = [(name, *shown) for name, _, *shown in words.step_times(plan)]
    print_table(out, ("Plan", "Step time", "Relative"), rows)
    print_lines(out, "", words.fit(plan), words.efficiency(plan), words.bottleneck(plan))
    print_lines(out, f"Most likely to help: {plan.prediction.advice}", *words.notes(plan))


def print_plan(out: Console, plan: Plan) -> None:
    print_summary(out, plan)
    _print_stages(out, plan)
    _print_devices(out, plan)
    if crossings := words.crossings(plan):
        print_table(out, ("From", "To", "Values", "Size", "Gradients"), crossings)


def _print_stages(out: Console, plan: Plan) -> None:
    rows = [
        (
            index,
            stage.device,
            f"{figures.modules} [{note}]" if (note := words.recomputed(stage)) else figures.modules,
            format_count(figures.parameters),
            format_seconds(figures.forward),
            format_seconds(figures.backward),
            format_bytes(figures.saved_bytes),
        )
        for index, (stage, figures) in enumerate(
            zip(plan.stages, plan.prediction.stages, strict=True)
        )
    ]
    print_table(out, ("Stage", "Device", "Modules", "Params", "Forward", "Backward", "Holds"), rows)


def _print_devices(out: Console, plan: Plan) -> None:
    rows = []
    for pp_rank, (own, figures) in enumerate(
        zip(words.stages_on(plan), plan.prediction.devices, strict=True)
    ):
        working, peak = (
            sum(figures.memory.get(kind, 0) for kind in _WORKING_MEMORY),
            figures.peak_memory,
        )
        busy = f"{format_seconds(figures.busy)} ({figures.busy / plan.prediction.step_time:.0%})"
        sizes = map(format_bytes, (peak - working, working, peak, plan.usable_memory(pp_rank)))
        rows.append((pp_rank, words.listed(own), format_count(figures.parameters), busy, *sizes))
    headers = ("Device", "Stages", "Params", "Busy", "Resident", "Working", "Peak", "Usable")
    print_table(out, headers, rows)
    if reserve := max(device.reserve for device in plan.cluster.devices):
        print_lines(
            out,
            f"Usable memory leaves up to {format_bytes(reserve)} for CUDA's context and allocator.",
        )


def print_comparison(out: Console, plans: Mapping[int, Plan | str]) -> None:
    """Each number of devices has its plan, or why it has none. At least one has a plan."""
    found = [plan for plan in plans.values() if isinstance(plan, Plan)]
    print_lines(out, f"{found[0].model}: {words.workload(found[0])}", style="bold")
    print_lines(out, *words.provenance(found[-1]))
    first_rate = found[0].rows / found[0].prediction.step_time
    rows: list[tuple[str, ...]] = []
    for count, plan in plans.items():
        if isinstance(plan, str):
            rows.append((str(count), "", "no plan"))
            continue
        prediction = plan.prediction
        rate, baseline = plan.rows / prediction.step_time, prediction.baselines.get("best_blocks")
        rows.append(
            (
                f"{count} ({plan.replicas} x {plan.pp_size})" if plan.replicas > 1 else str(count),
                str(plan.rows),
                format_seconds(prediction.step_time),
                f"{rate:,.{0 if rate >= 100 else 1 if rate >= 10 else 2}f}",
                f"{rate / first_rate:.2f}x",
                f"{prediction.utilization:.2f}",
                f"{baseline / prediction.step_time:.2f}x" if baseline else "",
                format_bytes(max(device.peak_memory for device in prediction.devices)),
                prediction.bottleneck,
            )
        )
    headers = (
        "Devices",
        "Rows",
        "Step",
        "Rows/s",
        "Gain",
        "Utilization",
        "best_blocks",
        "Peak",
        "Bottleneck",
    )
    print_table(out, headers, rows)
    if reasons := [f"-n {count}: {why}" for count, why in plans.items() if isinstance(why, str)]:
        print_lines(out, "", *reasons)
