"""A plan, or several side by side, in the terminal."""

from collections.abc import Mapping

from rich.console import Console

from autopart.ir.plan import Plan
from autopart.ir.sizes import BATCH
from autopart.ir.units import format_bytes, format_count, format_rate, format_seconds
from autopart.report import advice, generation, layouts, words
from autopart.report.tables import print_command, print_lines, print_table

_WORKING_MEMORY = ("activations", "transfers", "temporary")


def print_summary(out: Console, plan: Plan, profile: str = advice.UNKNOWN_PROFILE) -> None:
    """`profile` is the path that the advice's commands get."""
    if plan.generation:
        generation.print_summary(out, plan, plan.generation)
        return
    print_lines(
        out, words.headline(plan), words.throughput(plan), *words.staleness(plan), style="bold"
    )
    print_lines(out, *words.duration(plan), "", *layouts.described(plan), *words.setting(plan))
    rows = [(name, *shown) for name, _, *shown in words.step_times(plan)]
    print_table(out, ("Plan", "Step time", "Relative"), rows)
    if compared := layouts.rows(plan):
        print_table(out, layouts.HEADERS, compared)
        print_lines(out, *layouts.why(plan))
    print_lines(out, "", words.fit(plan), words.efficiency(plan), words.bottleneck(plan))
    print_lines(out, *words.notes(plan))
    if plan.prediction.suggestions:
        print_lines(out, "", "Faster, as simulated:")
        for each in plan.prediction.suggestions:
            print_lines(out, advice.gain(plan, each))
            print_command(out, each.command(profile))
    elif reason := advice.sentence(plan, profile):
        print_lines(out, reason)


def print_plan(out: Console, plan: Plan, profile: str = advice.UNKNOWN_PROFILE) -> None:
    print_summary(out, plan, profile)
    if plan.generation:
        generation.print_details(out, plan, plan.generation)
        return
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
    print_lines(out, *words.staleness(found[0]), *words.provenance(found[-1]))
    rows = [
        _compared(plan, found[0]) if isinstance(plan, Plan) else {"Devices": str(count)}
        for count, plan in plans.items()
    ]
    headers = list(_compared(found[0], found[0]))
    without_plan = dict.fromkeys(headers, "") | {headers[2]: "no plan"}
    print_table(out, headers, [[(without_plan | row)[name] for name in headers] for row in rows])
    if reasons := [f"-n {count}: {why}" for count, why in plans.items() if isinstance(why, str)]:
        print_lines(out, "", *reasons)


def _compared(plan: Plan, first: Plan) -> dict[str, str]:
    """Return a plan's row. The `first` plan decides on the columns."""
    prediction, count = plan.prediction, len(plan.cluster.devices)
    (rate, unit), baseline = words.pace(plan), prediction.baselines.get("best_blocks")
    size = plan.generation.group_size if plan.generation else plan.sizes.get(BATCH, 1)
    layout = f"{plan.replicas} x {plan.pp_size}" if plan.replicas > 1 else ""
    if plan.layout_flags:
        layout = layouts.degrees_of(plan)
    length = {"Step": format_seconds(prediction.step_time)}
    if plan.hours:
        length = {"Hours": format_rate(plan.hours)}
    efficiency = {"Utilization": f"{prediction.utilization:.2f}"}
    if first.mfu:
        efficiency = {"MFU": f"{plan.mfu:.1%}" if plan.mfu else ""}
    return {
        "Devices": f"{count} ({layout})" if layout else str(count),
        "Rows": f"{plan.rows // size} x {size}" if plan.sizes != first.sizes else str(plan.rows),
        **length,
        "Rows/s" if unit == "rows" else "Tokens/s": format_rate(rate),
        "Gain": f"{plan.rows_per_second / first.rows_per_second:.2f}x",
        **efficiency,
        "best_blocks": f"{baseline / prediction.step_time:.2f}x" if baseline else "",
        "Peak": format_bytes(max(device.peak_memory for device in prediction.devices)),
        "Bottleneck": prediction.bottleneck,
    }
