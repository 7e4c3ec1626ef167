"""The tracker is held to what torch's ops do, with the batch on each axis of each operand."""

import collections
import contextlib
import itertools
import random
import warnings
from typing import NamedTuple

import pytest
import torch
from msgspec.structs import replace

from autopart.capture.passes.row_tracking import RowAxis, RowTracker
from autopart.capture.passes.rows import rules
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.compat import internals
from autopart.ir.graph import Op, Ref, Value
from autopart.ir.interface import Input, Output
from autopart.ops import operators
from autopart.ops.dtypes import dtype_name, dtype_named
from autopart.ops.fixed_draws import FixedDraws
from tests.support.op_samples import CUBE, OPS, Sample

ROWS = 11
LAYOUTS = [(1, 1), (1, 1), (2, 1), (1, 2)]  # groups that follow each other, and rows that adjoin


class Case:
    """One op, and for each of its tensors the axis that has the rows, if any does."""

    def __init__(self, op, samples, axes, layout):
        self.op, self.samples, self.axes = op, samples, axes
        self.repeats, self.per_row = layout[0], layout[0] * layout[1]
        self.places = [None if axis is None else RowAxis(axis, self.repeats) for axis in axes]
        self._draw = torch.Generator().manual_seed(0)

    def __str__(self):
        return f"{self.op.target} {self.op.arguments}, rows on {self.axes} in {self.repeats} groups"

    def operands(self, rows):
        tensors = []
        for sample, axis in zip(self.samples, self.axes, strict=True):
            shape = [rows * self.per_row if a == axis else n for a, n in enumerate(sample.shape)]
            drawn = 0.05 + 0.9 * torch.rand(shape, generator=self._draw)
            drawn = {"bool": drawn > 0.5, "int64": 4 * drawn}.get(sample.dtype, drawn)
            tensors.append(drawn.to(dtype_named(sample.dtype)))
        return tensors

    def run(self, tensors):
        given = [tensor.clone() for tensor in tensors]
        is_attention = self.op.name == "scaled_dot_product_attention"
        if is_attention and given[1].shape[-2] != given[2].shape[-2]:
            # torch 2.14 does not check this, and then writes out of bounds.
            raise RuntimeError("the keys and the values differ in length")
        with FixedDraws() if self.op.random else contextlib.nullcontext():
            return operators.run(self.op, given.__getitem__, {}, torch.device("cpu"))

    def variant(self):
        """Return the op as capture would describe it, unless it fails or leaves no rows."""
        try:
            runs = [self.run(self.operands(rows)) for rows in (ROWS, ROWS + 1, 2 * ROWS)]
            by_result = list(zip(*runs, strict=True))
        except (RuntimeError, IndexError, ValueError):
            return None
        variant = VariantGraph(False, {"batch": ROWS}, {}, [], Output("tuple"))
        for sample, axis in zip(self.samples, self.axes, strict=True):
            rows = f"{self.per_row} * batch" if self.per_row > 1 else "batch"
            shape = tuple(rows if a == axis else n for a, n in enumerate(sample.shape))
            value = variant.add(Value("", sample.dtype, shape))
            variant.inputs[value] = Input("", "", sample.dtype, shape, axis, self.repeats)
        for results in by_result:
            shape = tuple(map(symbolic, *(result.shape for result in results)))
            variant.add(Value("", dtype_name(results[0].dtype), shape))
        outputs = tuple(range(len(self.samples), len(variant.values)))
        variant.ops = [replace(self.op, outputs=outputs)]
        has_rows = any(isinstance(n, str) for v in outputs for n in variant.values[v].shape)
        return variant if has_rows else None

    def both_passes(self, tensors, seeds):
        leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        results = self.run(leaves)
        pairs = zip(results, seeds, strict=True)
        if terms := [(each * seed).real.sum() for each, seed in pairs if each.requires_grad]:
            with contextlib.suppress(RuntimeError):  # it has no derivative
                sum(terms).backward()
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        return [each.detach() for each in (*results, *gradients)]

    def fault(self, places):
        """Say what shows that rows do not stay apart with the results' in `places`, if anything."""
        tensors, all_places = self.operands(ROWS), [*places, *self.places]
        seeds = [torch.randn(each.shape, generator=self._draw) for each in self.run(tensors)]
        whole = self.both_passes(tensors, seeds)
        for row in (0, 2, ROWS - 1):
            others = zip(tensors, self.operands(ROWS), self.places, strict=True)
            changed = [with_row(*each, row) for each in others]
            own = [with_row(s, 1 - s, place, row) for s, place in zip(seeds, places, strict=True)]
            found = zip(whole, self.both_passes(changed, own), all_places, strict=True)
            for before, after, place in found:
                if place and not alike(with_row(after, before, place, row), before, 0):
                    return f"a change to row {row} moves others"
        parts = [
            self.both_passes(
                [part(t, place, rows) for t, place in zip(tensors, self.places, strict=True)],
                [part(s, place, rows) for s, place in zip(seeds, places, strict=True)],
            )
            for rows in (slice(0, 1), slice(1, 4), slice(4, None))
        ]
        for expected, place, *found in zip(whole, all_places, *parts, strict=True):
            if not alike(joined(found, place), expected, 1e-4):
                return "the parts do not make the whole"
        return None


def symbolic(at_rows, at_one_more, at_double):
    slope = at_one_more - at_rows
    if at_double != at_rows + slope * ROWS:
        return "batch ** 2"  # no multiple of the rows, which is all that matters
    return f"{slope} * batch + {at_rows - slope * ROWS}" if slope else at_rows


def by_row(tensor, place):
    return tensor.unflatten(place.axis, (place.repeats, ROWS, -1)).movedim(place.axis + 1, 0)


def with_row(tensor, other, place, row):
    tensor = tensor.clone()
    if place:
        by_row(tensor, place)[row] = by_row(other, place)[row]
    return tensor


def part(tensor, place, rows):
    if not place:
        return tensor
    return (
        by_row(tensor, place)[rows].movedim(0, place.axis + 1).flatten(place.axis, place.axis + 2)
    )


def joined(parts, place):
    if not place:
        return sum(parts[1:], parts[0])
    groups = [each.unflatten(place.axis, (place.repeats, -1)) for each in parts]
    return torch.cat(groups, place.axis + 1).flatten(place.axis, place.axis + 1)


def alike(found, expected, tolerance):
    found, expected = found.to(torch.complex128), expected.to(torch.complex128)
    margin = tolerance * float(expected.abs().nan_to_num(0, 0).max())
    return found.shape == expected.shape and found.allclose(expected, 0, margin, equal_nan=True)


def described(name, given):
    """Return an op with all its arguments, and the samples that its `Ref`s stand for."""
    operator, samples = operators.resolve(f"aten.{name}"), []

    def argument(item):
        if isinstance(item, Sample):
            samples.append(item)
            return Ref(len(samples) - 1)
        return tuple(map(argument, item)) if isinstance(item, tuple | list) else item

    arguments = {}
    for formal in internals.formals(operator):
        usual = formal.default
        if formal.name == "dim" and formal.type_name in ("int", "Optional[int]"):
            usual = 1
        elif usual is internals.REQUIRED:
            usual = CUBE if formal.type_name == "Tensor" else None
        if formal.type_name != "MemoryFormat":
            arguments[formal.name] = argument(given.get(formal.name, usual))
    op = Op(
        f"aten.{name}",
        arguments,
        (-1,),
        0,
        writes=(0,) if any(formal.written for formal in internals.formals(operator)) else (),
        random=torch.Tag.nondeterministic_seeded in operator.tags,
    )
    plain = Case(op, samples, [None] * len(samples), (1, 1))
    is_list = isinstance(plain.run(plain.operands(0))[0], tuple | list)
    return replace(op, returns_list=is_list), samples


class Findings(NamedTuple):
    wrong: list[str]  # said to keep rows apart
    needless: list[str]  # said to mix them
    counts: collections.Counter


def examined(ops):
    draw, findings = random.Random(0), Findings([], [], collections.Counter())
    for name, given in ops:
        op, samples = described(name, given)
        for axes in itertools.product(*([None, *range(len(each.shape))] for each in samples)):
            case = Case(op, samples, axes, draw.choice(LAYOUTS))
            if set(axes) != {None} and (variant := case.variant()):
                examine(case, variant, findings)
    return findings


def examine(case, variant, findings):
    tracker, (op,) = RowTracker(variant), variant.ops
    mixes = tracker.visit(op)
    findings.counts.update([op.name, "mixes" if mixes else "apart"])
    try:
        fault = case.fault([tracker.axes.get(value) for value in op.outputs])
    except (RuntimeError, IndexError) as error:
        fault = f"it has no such rows, or fails on a part: {error}"
    if fault and not mixes:
        findings.wrong.append(f"{case}: {fault}")
    if mixes and not fault:
        findings.needless.append(str(case))


@pytest.fixture(autouse=True)
def without_warnings():
    with warnings.catch_warnings(action="ignore"):
        yield


def test_no_op_is_said_to_keep_rows_apart_unless_it_does():
    findings = examined(OPS)
    assert not findings.wrong
    assert {name.partition(".")[0] for name, _ in OPS} <= findings.counts.keys()
    # Most of these have the batch on a weight's axis, or an argument that makes the op idle.
    assert len(findings.needless) <= 0.04 * findings.counts["apart"], findings.needless


@pytest.mark.parametrize("name", ["flipud", "cumsum", "tril", "gather", "flatten", "einsum"])
def test_a_wrong_rule_is_caught(name, monkeypatch):
    def keeps_groups(call):
        layout = call.operands[0].rows.layout
        inner = call.algebra.quotient(call.results[0].size, f"{layout.repeats} * batch")
        return call.each(layout._replace(inner=inner or 1))

    monkeypatch.setitem(rules._BY_NAME, name, keeps_groups)
    assert examined([each for each in OPS if each[0].startswith(f"{name}.")]).wrong
