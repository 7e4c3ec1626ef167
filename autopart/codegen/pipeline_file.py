"""The source of pipeline.py, which calls the stages in order."""

from collections.abc import Sequence

from autopart.codegen import header, support
from autopart.codegen.code import parsed
from autopart.codegen.conditions import TRAINING, Flags, flag_test
from autopart.codegen.expressions import DEVICE
from autopart.codegen.loading import source_of, tying_lines
from autopart.codegen.stage_file import GeneratedModule
from autopart.ir.graph import Graph
from autopart.ir.interface import Input
from autopart.ir.manifest import PIPELINE_FILE, stage_file
from autopart.ir.sizes import BATCH, format_shape, names_in
from autopart.kernels.standalone_calls import TENSOR_PARALLEL
from autopart.pysource.formatting import prose
from autopart.pysource.module_lines import indented
from autopart.pysource.names import identifier, quoted, unique

_MESH = (
    f"Each tensor-parallel rank runs this. First set `{TENSOR_PARALLEL}.mesh` in the stage files."
)


def result_names(graph: Graph) -> dict[int, str]:
    """Return the key under which `forward` returns each of the model's results."""
    names: dict[int, str] = {}
    for value in graph.results():
        names[value] = unique(identifier(graph.values[value].name), names.values())
    return names


def pipeline_source(
    model: str, flags: Flags, totals: GeneratedModule, stages: Sequence[GeneratedModule]
) -> str:
    units = {f"stage_{index}": unit for index, unit in enumerate(stages)}
    imports = [f"from {stage_file(i)[:-3]} import Stage{i}" for i in range(len(stages))]
    setup = [f"self.stage_{index} = Stage{index}()" for index in range(len(stages))]
    if totals.share.ops:
        units = {"totals": totals} | units
        imports.append("from totals import Totals")
        setup.insert(0, "self.totals = Totals()")
    tying = []
    states = {f"self.{owner}": unit.state for owner, unit in units.items()}
    if ties := tying_lines(totals.graph, states, ("parameter",)):
        setup += [
            "self.tie_weights()",
            "self.register_load_state_dict_post_hook(Pipeline.tie_weights)",
        ]
        docstring = '"""Share the tied weights, which `assign=True` and `to_empty` set apart."""'
        tying = [
            "    self.tie_weights()",
            "",
            "def tie_weights(self, *_: object) -> None:",
            *indented([docstring, *ties]),
        ]
    methods = [
        "def __init__(self) -> None:",
        *indented(["super().__init__()", *setup]),
        "",
        *_forward(totals.graph, flags, units),
        "",
        source_of(support.load_weights).replace("self: nn.Module", "self"),
        *tying,
    ]
    return "\n".join(
        [
            f'"""The stages of {prose(model)} in one process, in the order that the data takes.',
            *_described_inputs(totals.graph),
            *(["", _MESH] if any(TENSOR_PARALLEL in unit.helpers for unit in stages) else []),
            *_usage(totals.graph, any(u.loading.needs_constants_file for u in units.values())),
            '"""',
            "",
            *(["import math\n"] if any("math." in t for t in flags.size_tests.values()) else []),
            "from torch import Tensor, nn",
            "",
            "# isort: split",
            *sorted(imports),
            "\n\nclass Pipeline(nn.Module):",
            *indented(methods),
            "",
        ]
    )


def _described_inputs(graph: Graph) -> list[str]:
    inputs: dict[str, Input] = {}
    for given in (given for variant in graph.interface.variants for given in variant.inputs):
        inputs.setdefault(given.name, given)
    width = max(map(len, inputs))
    lines = [f"{name:{width}}  {i.dtype} {format_shape(i.shape)}" for name, i in inputs.items()]
    if any(isinstance(size, int) for given in inputs.values() for size in given.shape):
        lines.append("A number is a size that the model fixes. No other will do.")
    return ["", *lines]


def _usage(graph: Graph, needs_constants: bool) -> list[str]:
    """Return the example, which is of the call that the plan was made for."""
    names = [given.name for given in graph.interface.variants[0].inputs]
    variable, results = unique("pipeline", names), unique("results", names)
    lines = [f"{variable}.load_weights(state_dict)"]
    lines += header.call_lines([results], variable, (f"{name}={name}" for name in names))
    return header.example(PIPELINE_FILE, "Pipeline", variable, lines, needs_constants)


def _size(given: Input, name: str) -> str:
    """Return the source that reads a size off an input, or nothing if it has no such axis."""
    if name in given.shape:
        return f"{given.name}.shape[{given.shape.index(name)}]"
    if name == BATCH and given.batch_axis is not None:
        return f"{given.name}.shape[{given.batch_axis}] // {given.rows_per_example}"
    return ""


def _forward(graph: Graph, flags: Flags, units: dict[str, GeneratedModule]) -> list[str]:
    variants = graph.interface.variants
    optional = {value for value, given in flags.given.items() if given != flags.everything}
    parameters = [
        f"{name}: Tensor" for value, name in graph.inputs.items() if value not in optional
    ]
    parameters += [
        f"{name}: Tensor | None = None" for value, name in graph.inputs.items() if value in optional
    ]
    for flag in (flag for flag in flags.sets if flag not in (TRAINING, *flags.inputs)):
        parameters.append(
            f"{flag}: {'bool | None = None' if flag in flags.size_tests else 'bool = False'}"
        )

    def literal(flag: str, sense: bool) -> str:
        return flag_test(flag, sense, graph.inputs.get(flags.inputs.get(flag, -1)))

    def read_off_inputs(need: str) -> str:
        sources: dict[str, int] = {}
        for index, variant in enumerate(variants):
            names = [given.name for given in variant.inputs]
            alike = (v.inputs for v in variants if [given.name for given in v.inputs] == names)
            found = [text for inputs in alike for given in inputs if (text := _size(given, need))]
            source = f"{variant.inputs[0].name}.device" if need == DEVICE else [*found, "0"][0]
            sources[source] = sources.get(source, 0) | 1 << index
        *conditional, last = sources
        tests = [
            f"{s} if {flags.condition(sources[s], flags.everything, literal)} else "
            for s in conditional
        ]
        return "".join(tests) + last

    needs = {
        need for unit in units.values() for need in unit.arguments.values() if isinstance(need, str)
    }
    size_tests = flags.size_tests
    needs.update(*map(names_in, size_tests.values()))
    lines = [f"{need} = {literal(need, True)}" for need in flags.inputs if need in needs]
    lines += [
        f"{need} = {read_off_inputs(need)}"
        for need in (*graph.interface.sizes, DEVICE)
        if need in needs
    ]
    later: list[str] = []  # each test rules out the cases before it, but not those after
    for flag, test in reversed(size_tests.items()):
        terms = " and ".join([str(parsed(test)), *(f"not {other}" for other in later)])
        lines += [f"if {flag} is None:", f"    {flag} = {terms}"]
        later.append(flag)

    names = dict(graph.inputs)
    # A total that only divides a batch, such as the places of its images, has no reader here.
    read = {*result_names(graph), *(n for unit in units.values() for n in unit.arguments.values())}
    for owner, unit in units.items():
        arguments = [
            names[need] if isinstance(need, int) else need for need in unit.arguments.values()
        ]
        names |= unit.results
        targets = ", ".join(names[value] if value in read else "_" for value in unit.results)
        call = f"self.{owner}({', '.join(arguments)})"
        lines.append(f"{targets} = {call}" if targets else call)
    returned = ", ".join(
        f"{quoted(key)}: {names[value]}" for value, key in result_names(graph).items()
    )
    signature = f"def forward(self, {', '.join(parameters)}) -> dict[str, Tensor | None]:"
    return [signature, *indented([*lines, f"return {{{returned}}}"])]
