"""Showing that a trace which assumed several rows is right for a single one too.

Transformers expands its positions only `if batch != 1`, and so leaves a guard that changes nothing.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping

from torch import Tensor

from autopart.capture.model import outputs
from autopart.capture.model.state import state_of
from autopart.capture.trace.decisions import Outcomes
from autopart.capture.trace.exporting import TraceRequest, trace
from autopart.capture.trace.fx_reader import FxReader
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.errors import CaptureError
from autopart.frontend.batches import flatten
from autopart.ir.graph import TO_THE_END, Argument, Expression, Op, Ref
from autopart.ir.sizes import BATCH, evaluate, evaluate_shape

SEVERAL_ROWS = f"{BATCH} != 1"


def is_same_for_one_row(request: TraceRequest) -> bool:
    """Trace a call with its rows and with one, and say whether both do the same to one row."""
    try:
        several = _unrewritten(request)
        sizes = several.sizes | {BATCH: 1}
        resized = {
            given.path: evaluate_shape(given.shape, sizes) for given in several.inputs.values()
        }
        shapes = dataclasses.replace(request.shapes, batch_axes={}, groups={}, resized=resized)
        one = _unrewritten(dataclasses.replace(request, shapes=shapes))
        if several.sites or one.sites or not set(one.guards) <= set(several.guards):
            return False
        numbers: dict[Hashable, int] = {}
        # Other lengths too, so that a number which is the example's length by chance shows.
        longer = {name: 1 if name == BATCH else 2 * size + 1 for name, size in sizes.items()}
        return all(
            _numbered(several, at, numbers) == _numbered(one, at, numbers) for at in (sizes, longer)
        )
    except (CaptureError, ValueError, ArithmeticError):  # the last two are of sizes
        return False


def _unrewritten(request: TraceRequest) -> VariantGraph:
    tensors, constants = flatten(request.named, request.original.defaults)
    traced = trace(request, Outcomes())
    variant = VariantGraph(request.training, {}, constants, [], traced.output)
    state = [tensor for tensor, _ in state_of(request.original.model)[0]]
    constants_made: dict[str, Tensor] = {}
    reader = FxReader(traced, state, constants_made)
    reader.read(variant, list(tensors), request.shapes, {})
    for value, tensor in variant.state.items():
        if tensor.kind == "constant":  # which each trace names in its own way
            variant.update(value, name=repr(constants_made[tensor.name].tolist()))
    return variant


def _numbered(
    variant: VariantGraph, sizes: Mapping[str, int], numbers: dict[Hashable, int]
) -> tuple[list[int], list[int], str]:
    """Number each value by how it is made. Return the numbers of all ops and of the results."""

    def number(key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    known = {value: number(given.path) for value, given in variant.inputs.items()}
    for value, tensor in variant.state.items():
        name = variant.values[value].name if tensor.kind == "constant" else tensor.name
        known[value] = number((name, tensor.dtype, tensor.shape))

    def described(argument: Argument) -> Hashable:
        if isinstance(argument, tuple):
            return tuple(map(described, argument))
        if isinstance(argument, Ref):
            return known[argument.value]
        return repr(
            evaluate(argument.text, sizes) if isinstance(argument, Expression) else argument
        )

    def shapes(values: Iterable[int]) -> tuple[tuple[int, ...], ...]:
        return tuple(evaluate_shape(variant.values[value].shape or (), sizes) for value in values)

    made = []
    for op in variant.ops:
        if _may_be_idle(op) and shapes(op.outputs) == shapes(op.operands()[:1]):
            known[op.outputs[0]] = known[op.operands()[0]]
            continue
        arguments = tuple((name, described(item)) for name, item in op.arguments.items())
        made.append(
            number((op.target, arguments, shapes(op.outputs), op.autocast, repr(op.opaque)))
        )
        known |= {value: number((made[-1], at)) for at, value in enumerate(op.outputs)}
    form = repr(outputs.renumber(variant.output, known))
    return made, [known[value] for value in variant.results()], form


def _may_be_idle(op: Op) -> bool:
    """Say whether an op does nothing if it keeps the shape. torch then leaves it out of a trace."""
    if op.target == "aten.slice.Tensor":
        return (op.arguments["start"], op.arguments["end"]) == (0, TO_THE_END)
    return op.target in ("aten.expand.default", "aten.contiguous.default")
