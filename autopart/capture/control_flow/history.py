"""Whether what one call leaves in the model changes the next.

A table that grows with the length is harmless if each call gets what a new model would compute.
The stages then compute it anew. One that is rescaled as it grows is not, and nor is a statistic of
the first batch.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.capture.trace.variant_graph import VariantGraph
from autopart.errors import CaptureError
from autopart.ir.graph import GUARD, Atom, Op, Ref, atoms_of
from autopart.ir.interface import StateTensor
from autopart.ir.sizes import evaluate_shape
from autopart.ops import operators
from autopart.ops.dtypes import dtype_named

Sizes = Mapping[str, int]
ShapeOf = Mapping[str, tuple[int, ...]]  # by an input's path
_LARGEST_TABLE = 2**27  # in elements
_TABLES = {"embedding": "weight", "index_select": "self"}


@dataclasses.dataclass(frozen=True)
class Folded:
    """A trace at fixed sizes: the values that follow from sizes alone, and the other ops."""

    variant: VariantGraph
    known: dict[int, Any]
    ops: list[Op]
    results: list[int]  # with the conditions of its branches


def compare_calls(
    variant: VariantGraph, fold: Callable[[ShapeOf, ShapeOf | None], Folded]
) -> Iterator[tuple[Sizes, Sizes, bool]]:
    """Yield the sizes of two calls in a row, and whether the second is as if it were the first.

    `fold` traces a call of some shapes, after one of others if those are given.
    """

    def shapes(sizes: Sizes) -> ShapeOf:
        return {i.path: evaluate_shape(i.shape, sizes) for i in variant.inputs.values()}

    usual = variant.sizes
    longer = {name: 2 * size for name, size in usual.items()}
    shorter = {name: max(size // 2, 2) for name, size in usual.items()}
    pairs = [(longer, usual), (usual, longer), (usual, shorter)] if usual else []
    fresh = fold(shapes(usual), None)
    yield usual, usual, _agree(fold(shapes(usual), shapes(usual)), fresh)
    for first, second in pairs:
        with contextlib.suppress(CaptureError):  # the model does not take these calls
            alone = fresh if second is usual else fold(shapes(second), None)
            yield first, second, _agree(fold(shapes(second), shapes(first)), alone)


def folded(
    variant: VariantGraph, tensors: Mapping[StateTensor, Tensor], num_decisions: int
) -> Folded:
    """Run the ops that need no input's values and no parameter.

    The last call in the trace makes `num_decisions` decisions on data.
    """
    guards = [op for op in variant.ops if op.target == GUARD][::-1][:num_decisions]
    results = variant.results() + [value for op in guards for value in op.inputs()]
    needed, written = variant.ancestors(results), variant.written()
    known: dict[int, Any] = {
        value: tensors[state].detach().to("cpu", copy=True)
        for value, state in variant.state.items()
        if value in needed - written and state.kind != "parameter" and not tensors[state].is_meta
    }
    ops = []
    for op in (op for op in variant.ops if needed.intersection(op.outputs)):
        given = known | _stand_ins(variant, op)
        shapes = [variant.values[value].shape or () for value in op.outputs]
        is_small = all(
            all(type(n) is int for n in shape) and math.prod(map(int, shape)) <= _LARGEST_TABLE
            for shape in shapes
        )
        # An earlier call's inputs are made with `empty`.
        is_fixed = not op.random and not op.opaque and op.name != "empty"
        if is_fixed and is_small and given.keys() >= set(op.inputs()):
            made = operators.run(op, given.__getitem__, {}, torch.device("cpu"))
            known |= zip(op.outputs, made, strict=True)
        else:
            ops.append(op)
    remaining = set(results)
    for op in reversed(ops):
        remaining.update(op.inputs() if remaining.intersection(op.outputs) else ())
    return Folded(variant, known, [op for op in ops if remaining.intersection(op.outputs)], results)


def _stand_ins(variant: VariantGraph, op: Op) -> dict[int, Tensor]:
    """Return a tensor for an operand of which an op takes only the shape or the dtype."""
    is_like = op.name.startswith("new_") or op.name.endswith("_like")
    operand = op.arguments.get("self" if is_like else "other" if op.name == "type_as" else "")
    if not isinstance(operand, Ref) or not variant.values[operand.value].has_known_shape:
        return {}
    dtype = dtype_named(variant.values[operand.value].dtype)
    return {operand.value: torch.zeros((), dtype=dtype).expand(*map(int, variant.shape(operand)))}


def _agree(first: Folded, second: Folded) -> bool:
    if len(first.ops) != len(second.ops):
        return False
    same: dict[int, int] = {}

    def is_same(one: Atom, other: Atom, is_table: bool = False) -> bool:
        if not isinstance(one, Ref) or not isinstance(other, Ref):
            return one == other
        if one.value in first.known and other.value in second.known:
            return _close(first.known[one.value], second.known[other.value], is_table)
        sources = [
            (each.variant.inputs | each.variant.state).get(atom.value)
            for each, atom in ((first, one), (second, other))
        ]
        return sources[0] == sources[1] if sources[0] else same.get(one.value) == other.value

    for one, other in zip(first.ops, second.ops, strict=True):
        if (one.target, one.arguments.keys()) != (other.target, other.arguments.keys()):
            return False
        for name in one.arguments:
            atoms = [list(atoms_of(op.arguments[name])) for op in (one, other)]
            is_table = _TABLES.get(one.name) == name and not one.arguments.get("dim")
            pairs = zip(*atoms, strict=False)
            if len(atoms[0]) != len(atoms[1]) or not all(is_same(a, b, is_table) for a, b in pairs):
                return False
        same |= zip(one.outputs, other.outputs, strict=False)
    results = [list(map(Ref, each.results)) for each in (first, second)]
    return len(results[0]) == len(results[1]) and all(map(is_same, *results))


def _close(first: Any, second: Any, is_table: bool) -> bool:
    """A table that is only looked into may be longer on one side."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return bool(first == second)
    if is_table:
        first, second = first[: len(second)], second[: len(first)]
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not first.is_floating_point() and not first.is_complex():
        return first.equal(second)
    noise = 4 * torch.finfo(first.dtype).eps
    return first.allclose(second, noise, noise, equal_nan=True)
