"""A step time that no plan beats, if it fits in memory.

It holds for any cuts, placement, order and recomputation that the target can run, as the simulator
times them. Transfers count as free. A gathered stage runs once for a step, and counts as free too.
"""

from typing import NamedTuple

import numpy as np

from autopart.ir.named_schedules import GPIPE
from autopart.solve.cost.cost_model import ACTION_SECONDS, CostModel
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.savings import Stretch, stretch_of, stretch_spans

_ROUNDING = 1 - 1e-9


class _Paths(NamedTuple):
    """For each op, the seconds of the longest chains of ops that depend on each other."""

    before: np.ndarray  # its forward
    after: np.ndarray  # its last action
    round_trip: np.ndarray  # from the start of its forward to the end of its input gradient
    longest: float  # for one microbatch


def lower_bound(model: CostModel, copies: Replicas) -> float:
    """Return the largest of four bounds on a replica's actions.

    1. One microbatch takes its longest path.
    2. A *segment*, which no cut can divide, is on one device. That runs it for every microbatch,
       between the paths that lead to it and from it.
    3. The step covers each device's work and recomputation, and its wait while the pipeline fills
       and drains. So it covers any weighted mean of those. No two devices begin with the same
       segment, so the waits are at least the shortest paths that so many segments have.
       `_with_memory` adds the recomputation.
    4. Where each device has one stage, some stage takes as long as 2 says of a segment.

    Under staleness nothing fills or drains, and a microbatch has two periods for its path.
    """
    chain, devices, count = model.chain, copies.cluster.devices, copies.microbatches
    kinds = {(device.hardware, device.speed): device for device in devices}
    seconds = np.stack([model.seconds(device)[chain.indices] for device in kinds.values()])
    if chain.gathered_from is not None:
        seconds[:, chain.gathered_from :] = 0
    paths, totals = _paths(model, seconds.min(axis=0)), seconds.sum(axis=2)
    if model.stale_rule:
        paths = _Paths(0 * paths.before, 0 * paths.after, paths.round_trip, paths.longest / 2)
    starts = [0, *sorted(chain.possible_cuts)]
    before, after = (np.minimum.reduceat(each, starts) for each in (paths.before, paths.after))
    loads = count * np.add.reduceat(totals, starts, axis=1).min(axis=0)
    found = max(paths.longest, (before + loads + after).max())
    if model.target.schedules and not model.target.has_virtual_stages and model.training:
        found = max(found, _one_stage_each(before + after, loads, len(devices)))

    # A device is weighted by its speed.
    slowness = np.maximum(totals.sum(axis=1), 1e-12)
    weight_of = dict(zip(kinds, slowness.min() / slowness, strict=True))
    weighted = (seconds * np.array([*weight_of.values()])[:, None, None]).min(axis=0)
    weights = -np.sort([-weight_of[device.hardware, device.speed] for device in devices])
    waits = sum(np.sort(each)[: len(devices)] @ weights[: len(each)] for each in (before, after))
    actions = count * (2 if model.training else 1) * ACTION_SECONDS
    shared = actions + (count * weighted.sum() + waits) / weights.sum()
    found = max(found, shared)
    if model.training:
        share = weighted[:, 0] / weights.sum()
        found = max(found, _with_memory(model, copies, shared, share, paths.round_trip))
    return float(found * _ROUNDING)


def _paths(model: CostModel, seconds: np.ndarray) -> _Paths:
    chain, activations = model.chain, model.chain.profile.activations
    is_split = model.training and model.splits_backward
    forward = seconds[:, 0].tolist()
    backward = (seconds[:, 1] if is_split else seconds[:, 1:].sum(axis=1)).tolist()
    before, after, beyond = ([0.0] * len(chain) for _ in range(3))
    # Each pair is an op and one that reads its result, and whether a gradient returns.
    pairs = [
        (maker, at, activations[value].needs_grad or not model.training)
        for at, node in enumerate(chain.nodes)
        for value in node.inputs
        if (maker := chain.producer.get(value)) is not None
    ]
    for maker, reader, returns in pairs:
        before[reader] = max(before[reader], before[maker] + forward[maker])
        if returns:
            after[reader] = max(after[reader], after[maker] + backward[maker])
    for maker, reader, returns in reversed(pairs):
        if returns:
            beyond[maker] = max(beyond[maker], forward[reader] + beyond[reader] + backward[reader])
    own = np.add(forward, backward)
    longest = float((own + before + after).max())
    # Any device may end on a deferred weight gradient, which nothing waits for.
    last = np.zeros(len(chain)) if is_split else np.array(after if model.training else beyond)
    return _Paths(np.array(before), last, own + beyond, longest)


def _one_stage_each(waits: np.ndarray, loads: np.ndarray, devices: int) -> float:
    """Return the least time in which consecutive stages can each wait and then do their work."""
    done = np.concatenate([[0.0], loads.cumsum()])
    # A stage that starts at a segment or earlier gets through at most this much, plus the time.
    reach = np.maximum.accumulate(np.append(done[:-1] - waits, 0.0))
    too_short, enough = 0.0, done[-1] + waits[0]
    for _ in range(40):
        time, start = (too_short + enough) / 2, 0
        for _ in range(devices):
            start = max(start, int(done.searchsorted(reach[start] + time, "right")) - 1)
        too_short, enough = (time, enough) if start < len(loads) else (too_short, time)
    return float(too_short)


def _with_memory(
    model: CostModel, copies: Replicas, plain: float, again: np.ndarray, round_trip: np.ndarray
) -> float:
    """Add to `plain` the recomputation that memory forces. `again` is what each op's would add.

    Let a plan spend `r` seconds on recomputing a microbatch, and keep `b[s]` bytes of stretch `s`.
    It keeps them for the round trip `t[s]` at least. The devices have `room` beside the weights.
    So with `m` microbatches, as in Little's law:

        step >= plain + m * r       and       step * room >= m * sum(t * b)

    Add `price` times the second to the first. No plan has a smaller `r + price * sum(t * b)` than
    the minimum cuts of the stretches give. So every price gives a bound, and the best is taken.
    In GPipe's order all microbatches are kept at once, and the second is `room >= m * sum(b)`.
    """
    chain, lifetimes, count = model.chain, model.lifetimes, copies.microbatches
    room = sum(device.usable_memory for device in copies.cluster.devices) - model.weights.total
    holds_all = chain.gathered_from is not None or model.target.schedules == (GPIPE,)
    ops = [lifetimes.ops[index] for index in chain.indices[: chain.gathered_from]]
    most = sum(op.made_bytes + op.inner_bytes for op in ops)
    if room <= 0 or count * most * (1 if holds_all else round_trip.max() / plain) <= room:
        return plain
    # A later stage may hold just the view that it was sent.
    sizes = dict(lifetimes.size)
    for value, storage in lifetimes.storage.items():
        if 0 < lifetimes.size[value] < sizes.get(storage, 0):
            sizes[storage] = lifetimes.size[value]
    trips: dict[Stretch, list[float]] = {}
    for span in stretch_spans(chain, model.blocks):
        own = ops[span.start : span.stop]
        savers = [at for at, op in zip(span, own, strict=False) if op.saves or op.inner_bytes]
        if savers:
            seconds = again[span.start : span.start + len(own)].tolist()
            stretch = stretch_of(own, seconds, [op.inner_bytes for op in own], sizes)
            trips.setdefault(stretch, []).append(plain if holds_all else round_trip[savers].min())
    if count * sum(s.outcome(()).bytes * sum(each) for s, each in trips.items()) <= plain * room:
        return plain
    prices = np.geomspace(1e-6, 1e6, 2000) / room
    least = sum(s.least_sums(np.outer(each, prices)).sum(axis=0) for s, each in trips.items())
    if holds_all:
        return float((plain + count * least - prices * room * plain).max())
    return float(((plain + count * least) / (1 + prices * room)).max())
