"""Whether a pass gives the same result with more padding.

A length reaches the weights in two ways: through tensors that follow from the inputs alone, such as
positions and masks, and as a number among an op's arguments. The first are computed with and
without padding, and compared. The second is allowed only where it merely names a shape.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.capture.captured import Captured
from autopart.capture.generation.examples import example_of
from autopart.ir.graph import Expression, Graph, Op, atoms_of
from autopart.ir.sizes import BATCH, SEQ, Size, names_in
from autopart.ops import operators

_TAKE_SHAPES = {
    *("view", "reshape", "_unsafe_view", "expand", "unflatten"),
    *("empty", "new_empty", "new_zeros", "new_ones"),
}


def ignores_padding(
    captured: Captured, plain: Mapping[str, int], padded: Mapping[str, int], has_encoder: bool
) -> bool:
    """Compare the pass at two sets of sizes, of which the second has padding."""
    graph, producers = captured.graph, captured.graph.producers()
    padding = {name: padded[name] - size for name, size in plain.items() if padded[name] != size}
    without = _from_inputs_alone(captured, plain, {}, has_encoder)
    found = _from_inputs_alone(captured, padded, padding, has_encoder)

    def is_alike(value: int) -> bool:
        item, expected, maker = found[value], without[value], producers.get(value)
        if not isinstance(item, Tensor):
            return bool(item == expected)
        if maker is not None and any(map(_counts_tokens, graph.values[value].shape or ())):
            # The rows have been flattened, so it is judged by what it was made of.
            op = graph.ops[maker]
            is_plain = op.name in _TAKE_SHAPES or not op.inputs()
            return is_plain and all(map(is_alike, op.inputs()))
        for axis, size in enumerate(graph.values[value].shape or ()):
            if size in padding:
                start = 0 if has_encoder and size == SEQ else padding[str(size)]
                item = item.narrow(axis, start, plain[str(size)])
        return item.shape == expected.shape and torch.allclose(item, expected, 1e-6, 0)

    for op in (op for op in graph.ops if not found.keys() >= {*op.inputs(), *op.outputs}):
        if _calculates_with(graph, op, set(padding)):
            return False
        if not all(is_alike(value) for value in op.inputs() if value in found):
            return False
    return True


def _counts_tokens(size: Size) -> bool:
    """Say whether a size spans all rows. As rows do not affect each other, it is no position."""
    return names_in(size) > {BATCH}


def _calculates_with(graph: Graph, op: Op, lengths: set[str]) -> bool:
    atoms = (atom for argument in op.arguments.values() for atom in atoms_of(argument))
    numbers = (each.text for each in atoms if isinstance(each, Expression))
    if not any(names_in(text) & lengths and not _counts_tokens(text) for text in numbers):
        return False

    def shape(value: int) -> tuple[Size, ...] | None:
        return graph.values[value].shape

    is_idle = op.name == "slice" and shape(op.outputs[0]) == shape(op.operands()[0])
    return not (op.name in _TAKE_SHAPES or is_idle or op.opaque)


def _from_inputs_alone(
    captured: Captured, sizes: Mapping[str, int], padding: Mapping[str, int], has_encoder: bool
) -> dict[int, Any]:
    """Return the values that depend on no weight, and not on the cache."""
    graph = captured.graph
    inputs = example_of(graph.interface.variants[0].inputs, sizes, padding, has_encoder)
    known: dict[int, Any] = {v: inputs[n] for v, n in graph.inputs.items() if not inputs[n].is_meta}
    for value, state in graph.interface.state.items():
        if not state.in_checkpoint:
            known[value] = captured.constants[state.name]
    for op in graph.ops:
        if known.keys() >= set(op.inputs()) and "empty" not in op.name:
            results = operators.run(op, known.__getitem__, sizes, torch.device("cpu"))
            known |= zip(op.outputs, results, strict=False)
    return known
