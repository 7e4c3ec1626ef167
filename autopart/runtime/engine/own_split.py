"""Making one batch of the caller's own microbatches, which may differ in every size."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from autopart.errors import InputError
from autopart.ir.interface import Input, Join, Splitting
from autopart.ir.manifest import Manifest
from autopart.ir.sizes import BATCH, Size, evaluate, evaluate_shape, names_in
from autopart.runtime.engine.calls import MatchedCall
from autopart.runtime.engine.microbatches import Microbatches, TakeTotals, joined

Rematch = Callable[
    [Mapping[str, Tensor]], MatchedCall
]  # the first call with other tensors, by path
_PAD = "Pad the microbatches to the same lengths."


def as_one_batch(
    calls: list[MatchedCall],
    manifest: Manifest,
    gathers: bool,
    take_totals: TakeTotals,
    rematch: Rematch,
) -> Microbatches:
    """Return the calls with totals over all of them, or raise if they make no single batch."""
    if len(calls) == 1:
        return Microbatches(calls, [take_totals(calls[0])], calls[0])
    _check_parts(calls)
    if reason := _why_undivided(calls):
        whole = rematch(
            {g.path: _whole_input(g, calls, reason) for g in _same_inputs(calls, reason)}
        )
        calls = [dataclasses.replace(call, variant=whole.variant, bit=whole.bit) for call in calls]
        return Microbatches(calls, [take_totals(whole)] * len(calls), whole)
    own = [take_totals(call) for call in calls]
    counted = [_splitting(c).joins.keys() & totals for c, totals in zip(calls, own, strict=True)]
    if any(each != counted[0] for each in counted):
        raise InputError(
            "The microbatches' losses count different things. Give all the same inputs."
        )
    joins = _splitting(calls[0]).joins
    common = {v: _total([totals[v] for totals in own], joins[v], calls) for v in counted[0]}
    # Any other total only chooses a kernel, which each microbatch does best for itself.
    totals = [{**each, **common} for each in own]
    return Microbatches(calls, totals, _gathered_call(calls, manifest) if gathers else None)


def _splitting(call: MatchedCall) -> Splitting:
    if call.variant.splitting is None:
        raise InputError(
            "This bundle cannot add up microbatches of your own: it is from an earlier autopart, "
            "or no batch axis was found. Partition again, if need be with --batch-axis."
        )
    return call.variant.splitting


def _check_parts(calls: Sequence[MatchedCall]) -> None:
    rows = sum(call.rows for call in calls)
    for call in calls:
        for name in _splitting(call).shared:
            if not all(_are_equal(call.inputs[name], other.inputs.get(name)) for other in calls):
                raise InputError(
                    f"{name} differs between the microbatches, and the loss reads it apart from "
                    "any row. Give each the same, or name its rows with --batch-axis."
                )
        for name in _splitting(call).shared_sizes:
            if any(other.sizes.get(name) != call.sizes[name] for other in calls):
                raise InputError(
                    f"The loss calculates with {name} alone, which differs between the "
                    f"microbatches. Divide a sum by `batch * {name}` at once, or take a mean. "
                    "Or pad them to the same lengths."
                )
        for guard in (guard for guard in call.variant.guards if names_in(guard) == {BATCH}):
            if not evaluate(guard, call.sizes | {BATCH: rows}):
                raise InputError(
                    f"The stages hold only where {guard}, and the microbatches have {rows} rows."
                )


def _are_equal(first: Tensor, second: Tensor | None) -> bool:
    return first is second or (second is not None and first.cpu().equal(second.cpu()))


def _why_undivided(calls: Sequence[MatchedCall]) -> str:
    for path in (path for call in calls for path in _splitting(call).undivided):
        return f"{path or 'The model'} computes something from all rows of the inputs"
    by_variant = {call.bit: call for call in calls}.values()
    for first, second in itertools.permutations(by_variant, 2):
        own, other = first.variant, second.variant
        is_same_call = (first.inputs.keys(), own.constants) == (
            second.inputs.keys(),
            other.constants,
        )
        if is_same_call and all(evaluate(guard, second.sizes) for guard in own.guards):
            return "The microbatches take different sides of a branch on the inputs"
    return ""


def _same_inputs(calls: Sequence[MatchedCall], reason: str) -> Sequence[Input]:
    if any(call.inputs.keys() != calls[0].inputs.keys() for call in calls):
        raise InputError(f"{reason}, so all microbatches need the same inputs.")
    return calls[0].variant.inputs


def _whole_input(given: Input, calls: Sequence[MatchedCall], reason: str) -> Tensor:
    parts = [call.inputs[given.name] for call in calls]
    if given.batch_axis is None:
        if not all(_are_equal(parts[0], part) for part in parts):
            raise InputError(f"{reason}, so {given.path} must be the same in all microbatches.")
        return parts[0]
    join = Join("rows", given.batch_axis, given.repeats)
    if not _fit_together([part.shape for part in parts], join, calls):
        raise InputError(f"{reason}, and {given.path} differs in shape. {_PAD}")
    return joined(parts, join, calls)


def _fit_together(
    shapes: Sequence[Sequence[int]], join: Join, calls: Sequence[MatchedCall]
) -> bool:
    free = join.axis if join.kind == "rows" else None
    fixed = {tuple(n for axis, n in enumerate(shape) if axis != free) for shape in shapes}
    return len(fixed) == 1 and len({evaluate(join.repeats, call.sizes) for call in calls}) == 1


def _total(parts: Sequence[Any], join: Join, calls: Sequence[MatchedCall]) -> Any:
    if join.kind == "size":
        return _whole_size(join.weight, calls)
    if not _fit_together([getattr(part, "shape", ()) for part in parts], join, calls):
        raise InputError(f"The model counts something for each position, over all rows. {_PAD}")
    return joined(parts, join, calls)


def _whole_size(size: Size, calls: Sequence[MatchedCall]) -> Any:
    """Evaluate a size for all rows. With unequal lengths, it must be like `batch * seq`."""
    growing = names_in(size) & {BATCH, *_splitting(calls[0]).item_counts}
    if all(len({call.sizes[name] for call in calls}) == 1 for name in names_in(size) - growing):
        whole = {name: sum(call.sizes[name] for call in calls) for name in growing}
        return evaluate(size, calls[0].sizes | whole)
    own = [evaluate(size, call.sizes) for call in calls]
    doubled = [
        evaluate(size, c.sizes | {name: 2 * c.sizes[name] for name in growing}) for c in calls
    ]
    if doubled != [2 * each for each in own]:
        raise InputError(f"The model calculates with {size}, which has no one value here. {_PAD}")
    return sum(own)


def _gathered_call(calls: Sequence[MatchedCall], manifest: Manifest) -> MatchedCall:
    """Return the whole batch's call, as far as the gathered stage reads it."""
    first, reason = calls[0], "The coupled part of the loss runs on all rows at once"
    if any(call.bit != first.bit for call in calls):
        raise InputError(f"{reason}, so all microbatches must be the same kind of call. {_PAD}")
    read = set(manifest.stages[-1].arguments.values())
    for name in (name for name in first.sizes if name in read and name != BATCH):
        if any(call.sizes[name] != first.sizes[name] for call in calls):
            raise InputError(f"{reason}, and needs one value for {name}. {_PAD}")
    for port in (port for stage in manifest.stages for port in stage.results):
        if port.value in read and (join := first.variant.join_of(port.value)):
            shapes = [evaluate_shape(port.shape_in(call.bit), call.sizes) for call in calls]
            if not _fit_together(shapes, join, calls):
                raise InputError(f"{reason}, and {port.name} differs in shape. {_PAD}")
    # What the stage takes from the first microbatch alone may follow from any input without rows.
    ragged = _splitting(first).ragged
    inputs = {
        given.name: _whole_input(given, calls, reason)
        for given in first.variant.inputs
        if given.name in read or (given.batch_axis is None and given.name not in ragged)
    }
    sizes = first.sizes | {BATCH: sum(call.rows for call in calls)}
    return dataclasses.replace(first, inputs=inputs, sizes=sizes)
