"""The profile of generation: both passes at a few sizes, with the cache among their weights."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from autopart.capture import Captured
from autopart.capture.generation import CapturedPasses, with_sizes
from autopart.ir.generation import CacheLayout
from autopart.ir.graph import Graph
from autopart.ir.profile import GenerationCosts, OtherSize, Profile, Weight
from autopart.ir.resizing import with_other_size
from autopart.ir.sizes import BATCH
from autopart.profiling.other_size import at_pace

# A GPU needs far more of both to be kept busy.
_PREFILL_TOKENS = {"cpu": 512, "gpu": 4096}
_GROUP_SIZES = {"cpu": (1, 4, 16, 32), "gpu": (1, 16, 64, 256)}

CostsOf = Callable[[Captured, str], Profile]  # takes a pass, and words for what it is


def at_one_row(passes: CapturedPasses, prompt: int, new_tokens: int) -> CapturedPasses:
    """Return the passes at the sizes of a profile. Decode is taken halfway through the answer."""
    before = 1 if passes.layout.source else prompt
    sizes = {BATCH: 1} | passes.layout.lengths(before + (new_tokens + 1) // 2, prompt)
    return passes._replace(
        prefill=with_sizes(passes.prefill, sizes), decode=with_sizes(passes.decode, sizes)
    )


def usual_rows(passes: CapturedPasses, prompt: int, is_gpu: bool) -> tuple[list[int], list[int]]:
    """Return the rows to profile prefill at, and decode."""
    kind = "gpu" if is_gpu else "cpu"
    tokens = max(prompt, *(tensor.columns for tensor in passes.layout.tensors))
    prompts = min(max(_PREFILL_TOKENS[kind] // tokens, 1), _GROUP_SIZES[kind][-1])
    return sorted({1, 2 ** (prompts.bit_length() - 1)}), list(_GROUP_SIZES[kind])


def generation_profile(
    passes: CapturedPasses,
    new_tokens: int,
    costs_of: CostsOf,
    prefill_rows: Sequence[int] = (1,),
    decode_rows: Sequence[int] = (1,),
) -> Profile:
    """`passes` are those that `at_one_row` gives, and both lists of rows start with 1."""
    found: list[tuple[Profile, tuple[OtherSize, ...]]] = []
    pace = 0.0
    for name, captured, rows in (
        ("prefill", passes.prefill, prefill_rows),
        ("decode", passes.decode, decode_rows),
    ):
        profiles = []
        for count in rows:
            sized = with_sizes(captured, captured.graph.interface.sizes | {BATCH: count})
            profile = costs_of(sized, f", {name} at batch {count}")
            pace = pace or profile.pace
            profiles.append(_with_cache(at_pace(profile, pace), captured.graph, passes.layout))
        others = (with_other_size(profiles[0], other).other_size for other in profiles[1:])
        found.append((profiles[0], tuple(filter(None, others))))
    (prefill, larger_prefills), (decode, larger_decodes) = found
    # Prefill holds those that decode has no use for, such as an encoder's.
    read = {value for node in decode.nodes for value in node.inputs}
    decode = replace(decode, weights={v: each for v, each in decode.weights.items() if v in read})
    costs = GenerationCosts(passes.layout, new_tokens, decode, larger_prefills, larger_decodes)
    return replace(prefill, generation=costs)


def _with_cache(profile: Profile, graph: Graph, layout: CacheLayout) -> Profile:
    """Make each cache tensor a weight of the ops that take it as an input, or that return it."""
    inputs = {name: value for value, name in graph.inputs.items()}
    output = graph.interface.variants[0].output
    returned: Mapping[object, int] = dict(zip(output.keys, output.values(), strict=True))
    weights, stands_for = dict(profile.weights), dict[int, int]()
    for number, tensor in enumerate(layout.tensors, start=max(graph.values) + 1):
        weights[number] = Weight(tensor.weight_name, (), 0, False, trainable=False, written=True)
        stands_for[inputs.get(tensor.name, returned.get(tensor.name, -1))] = number
    nodes, activations = list(profile.nodes), dict(profile.activations)
    for index, op in enumerate(graph.ops):
        own = [*graph.inputs.keys() & op.inputs(), *op.outputs]
        used = sorted(stands_for[value] for value in own if value in stands_for)
        nodes[index] = replace(nodes[index], inputs=(*nodes[index].inputs, *used))
        for value in op.outputs:
            base = op.writes[0] if op.is_in_place else graph.values[value].view_of
            if base in graph.inputs and base in stands_for:
                activations[value] = replace(activations[value], view_of=stands_for[base])
    return replace(profile, weights=weights, nodes=tuple(nodes), activations=activations)
