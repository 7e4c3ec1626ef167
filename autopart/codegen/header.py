"""The docstrings of the generated files: what each takes and returns, and how to run it alone."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from autopart.codegen import recomputed_regions
from autopart.codegen.conditions import Flags
from autopart.codegen.expressions import DEVICE, Need
from autopart.codegen.stage_file import GeneratedModule
from autopart.ir.generation import CACHE_NAME
from autopart.ir.graph import Graph
from autopart.ir.manifest import CONSTANTS_FILE, LOSS_ONLY, TOTALS_FILE, stage_file
from autopart.ir.opaque import OpaqueCall
from autopart.ir.plan import Plan
from autopart.ir.sizes import format_shape
from autopart.ir.units import format_count, format_seconds
from autopart.kernels.standalone_calls import TENSOR_PARALLEL
from autopart.pysource.formatting import prose
from autopart.pysource.module_lines import indented

_WIDTH = 88
_GATHERS = "Its rows affect each other, so it runs once, on the values of all microbatches joined."
PREFILL, DECODE = "prefill", "decode"
_PASSES = {
    PREFILL: "This is prefill, which reads whole prompts. The keys and values that it returns "
    "start the cache of decode, whose files are in `decode/`.",
    DECODE: "This is decode, which reads one token of each sequence. Each cache has a free last "
    "column, into which it writes that token's keys or values. A `cross_` cache is only read.",
}
_TOTALS = """What is counted or decided for the whole batch, before it is split.

Each mean in the loss divides by a count, so the microbatches' losses add up to the batch's."""


def stage_docstring(
    plan: Plan,
    units: Sequence[GeneratedModule],
    index: int,
    readers: Mapping[int, Sequence[int]],
    pass_name: str = "",
) -> str:
    unit, figures = units[index], plan.prediction.stages[index]
    makers = {value: stage for stage, other in enumerate(units[:index]) for value in other.results}
    title = f"Stage {index} of {len(units)} of {plan.model}, "
    title += f"on device {plan.stages[index].device}: {figures.modules}."
    cost = (
        f"{format_count(figures.parameters)} parameters. Predicted: "
        f"{format_seconds(figures.forward)} forward"
    )
    cost += "." if plan.inference else f", {format_seconds(figures.backward)} backward."
    notes = opaque_notes([op.opaque for op in unit.share.ops if op.opaque], unit.graph)
    if pass_name:
        notes.append(_PASSES[pass_name])
    if plan.gathers and index == len(units) - 1:
        notes.append(_GATHERS)
    if plan.tensor_parallel > 1:
        notes.append(
            f"{plan.tensor_parallel} ranks run this file together, and all sizes are one rank's."
        )
    if TENSOR_PARALLEL in unit.helpers:
        notes.append(f"First set `{TENSOR_PARALLEL}.mesh` to a DeviceMesh of those ranks.")
    if unit.recomputes_ops:
        notes.append(recomputed_regions.NOTE)
    if unit.outside:
        notes.append(f"Not standalone: it imports {', '.join(unit.outside)}.")
    wrapped = [line for note in notes for line in textwrap.wrap(prose(note), _WIDTH)]
    return "\n".join(
        [
            *textwrap.wrap(prose(title), _WIDTH - 3),
            "",
            *_table(unit, makers, readers),
            cost,
            *wrapped,
            *_usage(unit, stage_file(index), "stage"),
        ]
    )


def totals_docstring(unit: GeneratedModule, readers: Mapping[int, Sequence[int]]) -> str:
    return "\n".join(
        [_TOTALS, "", *_table(unit, {}, readers), *_usage(unit, TOTALS_FILE, "totals")]
    )


def example(
    file: str, class_name: str, variable: str, lines: Sequence[str], needs_constants: bool
) -> list[str]:
    """Return the end of a docstring, in which `lines` load and call a module once it is built."""
    given = "the model's `state_dict` and " if any("(state_dict" in t for t in lines) else ""
    code = [f"from {file.removesuffix('.py')} import {class_name}"]
    code += ["from safetensors.torch import load_file"] if needs_constants else []
    code += ["", f"{variable} = {class_name}().eval()  # or .train()"]
    code += [f'state_dict = state_dict | load_file("{CONSTANTS_FILE}")'] if needs_constants else []
    return ["", f"To run it alone, given {given}those arguments:", "", *indented([*code, *lines])]


def call_lines(targets: Iterable[str], callee: str, arguments: Iterable[str]) -> list[str]:
    """Return an assignment from a call, over several lines if it is long."""
    head, listed = f"{', '.join(targets)} = {callee}(".removeprefix(" = "), ", ".join(arguments)
    if len(head + listed) + 5 <= _WIDTH:
        return [f"{head}{listed})"]
    return [head, *indented(textwrap.wrap(listed, _WIDTH - 8)), ")"]


def _usage(unit: GeneratedModule, file: str, variable: str) -> list[str]:
    taken = {*unit.arguments, *unit.results.values()}
    variable += "_module" if variable in taken else ""
    lines = call_lines(unit.results.values(), variable, unit.arguments)
    if unit.has_tensors:
        load = f"{variable}.load_state_dict(state_dict, strict=False)"
        lines.insert(0, f"{load}  # picks out its own")
    return example(file, unit.class_name, variable, lines, unit.loading.needs_constants_file)


def _table(
    unit: GeneratedModule, makers: Mapping[int, int], readers: Mapping[int, Sequence[int]]
) -> list[str]:
    graph, flags = unit.graph, unit.flags
    rows: list[tuple[str, str, Need, str]] = []
    for name, need in unit.arguments.items():
        if isinstance(need, int):
            outside = "the batch" if need in graph.inputs else TOTALS_FILE
            outside = (
                "the cache" if need in graph.inputs and CACHE_NAME.fullmatch(name) else outside
            )
            origin = f"stage {makers[need]}" if need in makers else outside
            rows.append(("Takes", name, need, f"from {origin}"))
        else:
            rows.append(("Takes", name, need, _meaning(need, graph, flags)))
    for value, name in unit.results.items():
        stages = list(map(str, readers.get(value, ())))
        noun = "stages" if len(stages) > 1 else "stage"
        places = [f"{noun} {', '.join(stages)}"] if stages else []
        if value in graph.results():
            places.append("the caller")
        rows.append(("Returns", name, value, f"to {' and '.join(places)}"))

    def described(need: Need) -> str:
        if isinstance(need, str):
            return "device" if need == DEVICE else "bool" if need in flags.sets else "int"
        found = graph.values[need]
        return found.dtype if found.shape is None else f"{found.dtype} {format_shape(found.shape)}"

    name_width = max((len(row[1]) for row in rows), default=0)
    type_width = max((len(described(row[2])) for row in rows), default=0)
    table = []
    for at, (verb, name, need, place) in enumerate(rows):
        heading = "" if at and verb == rows[at - 1][0] else verb
        table.append(f"{heading:8} {name:{name_width}}  {described(need):{type_width}}  {place}")
    return table


def _meaning(need: str, graph: Graph, flags: Flags) -> str:
    """Say what to pass for an argument that is a size, a flag or the device."""
    if need in flags.inputs:
        return f"whether the batch has {graph.inputs[flags.inputs[need]]}"
    if need in flags.size_tests:
        return f"whether {prose(flags.size_tests[need])}"
    if need == LOSS_ONLY:
        return "True if only the loss is needed"
    if need in flags.sets:
        return "False, unless the call is of that other kind"
    return "where it runs" if need == DEVICE else "that size in the batch"


def opaque_notes(opaque_calls: Sequence[OpaqueCall], graph: Graph) -> list[str]:
    """Return a sentence on each kind of opaque code."""
    kinds: dict[tuple[str, str], dict[str, None]] = {}
    for call in opaque_calls:
        path = call.module
        name = call.code.expression if path is None else graph.modules[path].class_name
        kinds.setdefault((name, call.code.reason), {}).update({path: None} if path else {})
    notes = []
    for (name, reason), paths in kinds.items():
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        where = f" ({next(iter(paths))}{more})" if paths else ""
        notes.append(f"{name}{where} is kept whole: {reason}.")
    return notes
