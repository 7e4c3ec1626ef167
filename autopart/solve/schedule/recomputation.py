"""Choosing what to recompute: as little as makes each device fit."""

import dataclasses
from collections.abc import Sequence

from autopart.ir.cluster import Device
from autopart.solve.cost.cost_model import CostModel, StageSpec


def choose_recomputation(
    model: CostModel,
    specs: Sequence[StageSpec],
    device: Device,
    in_flight: Sequence[float],
    room: float,
    whole_stages: bool = False,
) -> list[StageSpec]:
    """Return one device's pieces so that they need at most `room`, or else as little as they can.

    With `whole_stages`, a stage is recomputed as one wherever that is enough.
    """

    def need(choice: Sequence[StageSpec]) -> float:
        costs = [model.stage(spec, device) for spec in choice]
        held = sum(
            n * c.memory.saved for n, c in zip(in_flight, costs, strict=True) if not c.recompute
        )
        return held + max(cost.working_bytes for cost in costs)

    def seconds(choice: Sequence[StageSpec]) -> float:
        return sum(model.stage(spec, device).recomputation for spec in choice)

    chosen = best = list(specs)
    while (current := need(chosen)) > room:
        options = [
            [*chosen[:index], step, *chosen[index + 1 :]]
            for index, spec in enumerate(chosen)
            for step in _next_steps(model, spec, device)
            if need([*chosen[:index], step, *chosen[index + 1 :]]) < current
        ]
        if not options:
            break
        enough = [option for option in options if need(option) <= room]
        opaque_calls = [option for option in enough if any(spec.recompute for spec in option)]
        if whole_stages and opaque_calls:
            return min(opaque_calls, key=seconds)
        best = min([best, *options], key=lambda option: (max(need(option), room), seconds(option)))
        # Go on with the best value for time, in case small steps end up cheaper than one large.
        spent = seconds(chosen)
        by_blocks = [o for o in options if _whole_count(o) == _whole_count(chosen)]
        pool = options if len(chosen) > 1 else by_blocks or options
        chosen = min(pool, key=lambda o: (seconds(o) - spent) / (current - max(need(o), room)))
    return best


def _whole_count(specs: Sequence[StageSpec]) -> int:
    return sum(spec.recompute for spec in specs)


def _next_steps(model: CostModel, spec: StageSpec, device: Device) -> list[StageSpec]:
    if spec.recompute:
        return []
    steps = [dataclasses.replace(spec, recompute=True, recomputed_blocks=())]
    blocks = blocks_in(model, spec, device)
    done = len(spec.recomputed_blocks)
    if len(blocks) > 1:
        # One more block may only move the peak into backward, where two more lower it.
        counts = sorted({min(done + 1, len(blocks)), min(done + 2, len(blocks))} - {done})
        steps += [dataclasses.replace(spec, recomputed_blocks=blocks[:count]) for count in counts]
    return steps


def blocks_in(model: CostModel, spec: StageSpec, device: Device) -> tuple[int, ...]:
    """Return the blocks that a piece has some of, first those that free the most for their time."""
    found = []
    for block in model.recomputable:
        span = model.chain.spans[block]
        start, stop = max(span.start, spec.start), min(span.stop, spec.stop)
        if start >= stop or _changes_an_input(model, start, stop):
            continue
        if (cost := model.stage(StageSpec(start, stop, 0), device)).memory.saved:
            found.append((float(f"{cost.forward / cost.memory.saved:.2g}"), start, block))
    return tuple(block for *_, block in sorted(found))


def _changes_an_input(model: CostModel, start: int, stop: int) -> bool:
    """Such a block would not find its input as it was. A whole stage works on a copy."""
    chain = model.chain
    updated = (
        value for node in chain.nodes[start:stop] if node.op.endswith("_") for value in node.outputs
    )
    bases = (chain.profile.activations[value].view_of for value in updated)
    return any(
        chain.producer.get(base, -1) < start
        for base in bases
        if base is not None and base not in chain.profile.weights
    )


def first_blocks(model: CostModel, spec: StageSpec, count: int) -> tuple[int, ...]:
    spans = model.chain.spans
    return tuple(b for b in model.recomputable if spec.start <= spans[b].start < spec.stop)[:count]


def recompute_all(model: CostModel, spec: StageSpec, device: Device) -> StageSpec:
    blocks = blocks_in(model, spec, device)
    if len(blocks) > 1:
        return dataclasses.replace(spec, recomputed_blocks=blocks)
    return dataclasses.replace(spec, recompute=True)
