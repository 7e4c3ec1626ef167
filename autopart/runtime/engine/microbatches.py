"""Dividing a call into microbatches, and joining their values into the whole batch's."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopart.ir.interface import Join
from autopart.ir.plan import Plan
from autopart.ir.sizes import BATCH, evaluate
from autopart.runtime.engine.calls import MatchedCall

TakeTotals = Callable[[MatchedCall], Mapping[int, Any]]


class Microbatches(NamedTuple):
    """A batch, as it goes through the stages."""

    calls: list[MatchedCall]
    totals: Sequence[Mapping[int, Any]]  # for each call
    whole: MatchedCall | None  # what a gathered stage gets, unless the calls are apart
    loss_weights: Sequence[float] = ()  # of calls that are apart


def split_rows(plan: Plan, rows: int) -> list[range]:
    """Divide rows into the planned number of microbatches, or more if they would be too large."""
    planned = plan.schedule.microbatches * plan.replicas
    count = min(rows, max(planned, math.ceil(rows / plan.sizes.get(BATCH, 1))))
    return evenly(rows, count)


def evenly(total: int, parts: int) -> list[range]:
    """Divide `range(total)` into parts whose lengths differ by at most one."""
    size, extra = divmod(total, parts)
    bounds = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(*pair) for pair in itertools.pairwise(bounds)]


def split(plan: Plan, call: MatchedCall, take_totals: TakeTotals) -> list[MatchedCall] | None:
    """Return a call's microbatches, or None if a ragged input leaves no way to divide it."""
    ranges = split_rows(plan, call.rows)
    if len(ranges) == 1:
        return [call]
    parts = [_with_rows(call, rows) for rows in ranges]
    splitting = call.variant.splitting
    if splitting is None or not splitting.ragged:
        return parts
    if splitting.places is None:
        return None
    (ragged,) = (given for given in call.variant.inputs if given.name in splitting.ragged)
    items, places = call.inputs[ragged.name], take_totals(call)[splitting.places]
    # Each item, such as an image, fills as many places as any other.
    counts = places.reshape(call.rows, -1).sum(1).tolist()
    shares = [divmod(len(items) * sum(counts[r.start : r.stop]), sum(counts) or 1) for r in ranges]
    if any(rest or not count for count, rest in shares):
        return None
    return [
        dataclasses.replace(
            part,
            inputs=part.inputs | {ragged.name: own},
            sizes=part.sizes | {str(ragged.shape[0]): len(own)},
        )
        for part, own in zip(parts, items.split([count for count, _ in shares]), strict=True)
    ]


def _with_rows(call: MatchedCall, rows: range) -> MatchedCall:
    inputs = dict(call.inputs)
    for given in call.variant.inputs:
        if (axis := given.batch_axis) is not None:
            inputs[given.name] = _rows_along(
                inputs[given.name], axis, given.repeats, call.rows, rows
            )
    return dataclasses.replace(call, inputs=inputs, sizes=call.sizes | {BATCH: len(rows)})


def _rows_along(tensor: Tensor, axis: int, repeats: int, total: int, rows: range) -> Tensor:
    """Take some of `total` rows from each of the `repeats` groups that lie along an axis."""
    groups = tensor.unflatten(axis, (repeats, total, -1))
    return groups.narrow(axis + 1, rows.start, len(rows)).flatten(axis, axis + 2)


def obstacle(plan: Plan, call: MatchedCall, wanted: Iterable[int]) -> str:
    """Say why these values, joined from microbatches, would not be the whole batch's."""
    variant = call.variant
    if variant.coupled and not plan.gathers:
        return f"Rows affect each other in {variant.coupled[0] or 'the model'}"
    if any(join_of(plan, call, value) is None for value in wanted):
        return "An output has no batch axis"
    return ""


def join_of(plan: Plan, call: MatchedCall, value: int) -> Join | None:
    """Return how the parts of an output or the loss join. A gathered stage makes only one."""
    splitting = call.variant.splitting
    if plan.gathers and splitting and value in splitting.gathered:
        return Join("same")
    return call.variant.join_of(value)


def joined(parts: Sequence[Any], join: Join | None, calls: Sequence[MatchedCall]) -> Any:
    """Return the whole batch's value from those of its microbatches. One part is not copied."""
    if len(parts) == 1:
        return parts[0]
    assert join is not None
    if join.kind == "same":
        return parts[0]
    if join.kind == "rows":
        groups = evaluate(join.repeats, calls[0].sizes), -1
        grouped = [part.unflatten(join.axis, groups) for part in parts]
        return torch.cat(grouped, join.axis + 1).flatten(join.axis, join.axis + 1)
    if join.kind == "mean":
        weights = [evaluate(join.weight, call.sizes) for call in calls]
        return sum(part * (own / sum(weights)) for part, own in zip(parts, weights, strict=True))
    if not isinstance(parts[0], Tensor):
        return {"sum": sum, "max": max, "min": min}[join.kind](parts)  # type: ignore[operator]
    stacked = torch.stack(list(parts))
    if join.kind in ("max", "min"):
        return stacked.amax(0) if join.kind == "max" else stacked.amin(0)
    return stacked.sum(0)
