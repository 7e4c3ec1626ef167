"""Choosing what to recompute: as little as makes each device fit."""

import functools
from collections.abc import Sequence

from autopart.ir.cluster import Device
from autopart.ir.schedule import FORWARD
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import StageSpec
from autopart.solve.cost.memory import footprints, working_bytes

Stages = tuple[StageSpec, ...]  # those of one device


def choose_recomputation(
    model: CostModel,
    specs: Stages,
    device: Device,
    in_flight: Sequence[float],
    room: float,
    whole_stages: bool = False,
) -> Stages:
    """Return one device's stages so that they need at most `room`, or else as little as they can.

    With `whole_stages`, a stage is recomputed as one wherever that is enough.
    """

    @functools.cache
    def need(choice: Stages) -> float:
        costs = [model.stage(spec, device) for spec in choice]
        held = sum(n * footprints(c)[FORWARD].kept for n, c in zip(in_flight, costs, strict=True))
        return held + max(map(working_bytes, costs))

    def seconds(choice: Stages) -> float:
        return sum(model.stage(spec, device).recomputation for spec in choice)

    steps_from = functools.cache(functools.partial(_next_steps, model, device))
    chosen = best = specs
    while (current := need(chosen)) > room:
        steps = ((at, step) for at, spec in enumerate(chosen) for step in steps_from(spec))
        options = [(*chosen[:at], step, *chosen[at + 1 :]) for at, step in steps]
        if not (options := [option for option in options if need(option) < current]):
            break
        wholly = [o for o in options if need(o) <= room and any(spec.recompute for spec in o)]
        if whole_stages and wholly:
            return min(wholly, key=seconds)
        best = min([best, *options], key=lambda option: (max(need(option), room), seconds(option)))
        # Go on with the best value for time, in case small steps end up cheaper than one large.
        if len(chosen) == 1:  # recomputing a lone stage whole would be the last step
            options = [option for option in options if not option[0].recompute] or options
        spent = seconds(chosen)
        chosen = min(options, key=lambda o: (seconds(o) - spent) / (current - max(need(o), room)))
    return best


def _next_steps(model: CostModel, device: Device, spec: StageSpec) -> list[StageSpec]:
    if spec.recompute:
        return []
    steps = [spec._replace(recompute=True, recomputed_blocks=())]
    blocks = blocks_in(model, spec, device)
    done = len(spec.recomputed_blocks)
    if len(blocks) > 1:
        # One more block may only move the peak into backward, where two more lower it.
        counts = sorted({min(done + 1, len(blocks)), min(done + 2, len(blocks))} - {done})
        steps += [spec._replace(recomputed_blocks=blocks[:count]) for count in counts]
    return steps


def blocks_in(model: CostModel, spec: StageSpec, device: Device) -> tuple[int, ...]:
    """Return the blocks that a stage has some of, first those that free the most for their time."""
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
    """Say whether these ops write in place to an earlier value, and so cannot run twice."""
    chain = model.chain
    in_place = (node for node in chain.nodes[start:stop] if node.op.endswith("_"))
    bases = (chain.profile.activations[v].view_of for node in in_place for v in node.outputs)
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
        return spec._replace(recomputed_blocks=blocks)
    return spec._replace(recompute=True)
