"""A plan for generation: in words, in tables and as plain data."""

from collections.abc import Iterator
from typing import Any

import msgspec
from rich.console import Console

from autopart.ir.plan import Generation, Plan
from autopart.ir.sizes import SEQ
from autopart.ir.units import (
    counted,
    format_bytes,
    format_count,
    format_hours,
    format_rate,
    format_seconds,
)
from autopart.report import words
from autopart.report.tables import print_lines, print_table


def print_summary(out: Console, plan: Plan, planned: Generation) -> None:
    devices, groups = counted(len(plan.cluster.devices), "device"), plan.rows // planned.group_size
    devices += f" as {plan.replicas} replicas" if plan.replicas > 1 else ""
    stages = f"{counted(len(plan.stages), 'stage')} for prefill"
    stages += f" and {len(planned.decode_stages)} for decode"
    print_lines(out, f"{plan.model} on {devices}: {stages}", words.throughput(plan), style="bold")
    prompts = f"of {counted(plan.sizes[SEQ], 'token')} " if SEQ in plan.sizes else ""
    dtype = f"{plan.dtype} under {plan.autocast} autocast" if plan.autocast else plan.dtype
    print_lines(
        out,
        f"{counted(plan.rows, 'sequence')} in flight, as {counted(groups, 'group')} of "
        f"{planned.group_size}, get a token each every {format_seconds(planned.token_time)}. "
        f"{planned.sequences_that_fit:,} would fit.",
        f"One prompt alone has its first token after {format_seconds(planned.first_token_time)}, "
        f"and then {format_rate(1 / planned.single_token_time)} a second.",
        *(
            [f"{format_count(plan.tokens)} new tokens take {format_hours(plan.hours)}."]
            if plan.hours
            else []
        ),
        "",
        f"That is for prompts {prompts}with {counted(planned.new_tokens, 'new token')}; {dtype}.",
        *words.provenance(plan),
        "",
        words.fit(plan),
        f"Balance {plan.prediction.balance:.2f}, utilization {plan.prediction.utilization:.2f}.",
        *plan.notes,
    )


def print_details(out: Console, plan: Plan, planned: Generation) -> None:
    print_table(
        out, ("Pass", "Stage", "Device", "Modules", "Params", "Time"), _stages(plan, planned)
    )
    rows = []
    for pp_rank, figures in enumerate(plan.prediction.devices):
        weights, cache, peak = (
            figures.memory["parameters"],
            figures.memory["cache"],
            figures.peak_memory,
        )
        sizes = weights, cache, peak - weights - cache, peak, plan.usable_memory(pp_rank)
        rows.append(
            (pp_rank, f"{figures.busy / plan.prediction.step_time:.0%}", *map(format_bytes, sizes))
        )
    print_table(out, ("Device", "Busy", "Weights", "Cache", "Working", "Peak", "Usable"), rows)


def _stages(plan: Plan, planned: Generation) -> Iterator[tuple[object, ...]]:
    for name, stages, figures in (
        ("prefill", plan.stages, plan.prediction.stages),
        ("decode", planned.decode_stages, planned.decode_figures),
    ):
        for index, (stage, own) in enumerate(zip(stages, figures, strict=True)):
            costs = format_count(own.parameters), format_seconds(own.forward)
            yield name, index, stage.device, own.modules, *costs


def figures(plan: Plan, planned: Generation) -> dict[str, Any]:
    """Return the keys that `inspect --json` has for generation alone."""
    pairs = zip(planned.decode_stages, planned.decode_figures, strict=True)
    return {
        "max_new_tokens": planned.new_tokens,
        "group_size": planned.group_size,
        "sequences_that_fit": planned.sequences_that_fit,
        "time_to_first_token": planned.first_token_time,
        "time_per_token": planned.token_time,
        "time_per_token_alone": planned.single_token_time,
        "decode_stages": [{"device": s.device, **msgspec.structs.asdict(own)} for s, own in pairs],
    }
