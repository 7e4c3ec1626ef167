"""The memory model: what a device holds as it runs its actions.

`weights.py` sizes what stays for good, and `activations.py` what a microbatch needs in a stage.
`footprints` makes one table of the latter. `peak_memory` plays a schedule against that table, and
its result is the only one that a plan reports or that decides whether it fits. The greedy order and
the choice of recomputation come before there is a schedule, and read the same table through
`held_bytes` and `working_bytes`. Only the moving of cuts cannot: see `activations.memory_by_op`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autopart.ir.plan import COMMUNICATORS
from autopart.ir.schedule import (
    BACKWARD,
    FORWARD,
    INPUT_GRADIENT,
    RECOMPUTE,
    WAIT,
    WEIGHT_GRADIENT,
)
from autopart.solve.cost.action_table import CODES, WORK_KINDS, ActionTable
from autopart.solve.cost.costed_pipeline import CostedPipeline, StageCost
from autopart.solve.cost.weights import KINDS, SECOND_VERSIONS, WeightMemory


class Footprint(NamedTuple):
    """An action's bytes, on top of what was held before it and without the stage's inputs."""

    peak: int  # while it runs
    kept: int  # once it is done; negative if it frees memory


def footprints(cost: StageCost) -> dict[str, Footprint]:
    memory = cost.memory
    return {
        FORWARD: Footprint(memory.forward_peak, 0 if cost.recompute else memory.saved),
        RECOMPUTE: Footprint(memory.forward_peak, memory.saved),
        BACKWARD: Footprint(memory.backward_peak, -memory.saved),
        INPUT_GRADIENT: Footprint(memory.input_gradient_peak, memory.deferred - memory.saved),
        WEIGHT_GRADIENT: Footprint(memory.weight_gradient_peak, -memory.deferred),
    }


def held_bytes(pipeline: CostedPipeline, stage: int) -> int:
    """Return what a stage holds for each microbatch in flight, in training."""
    return pipeline.input_bytes(stage) + footprints(pipeline.stages[stage])[FORWARD].kept


def working_bytes(cost: StageCost, backward: Sequence[str] = (BACKWARD,)) -> int:
    """Return the most that one microbatch ever needs on top of what it holds in flight."""
    table = footprints(cost)
    level, most = -table[FORWARD].kept, 0
    for kind in (FORWARD, RECOMPUTE, *backward) if cost.recompute else (FORWARD, *backward):
        most = max(most, level + table[kind].peak)
        level += table[kind].kept
    return most


def fixed_bytes(pipeline: CostedPipeline, device: int) -> int:
    """Return all that a device holds whatever the order of its work."""
    connected = pipeline.communicator_bytes[device] if pipeline.communicator_bytes else 0
    return sum(pipeline.resident[device]) + connected + _standing_buffers(pipeline, device)


def _standing_buffers(pipeline: CostedPipeline, device: int) -> int:
    """Return what another trainer, or a gathered stage, holds for all microbatches of a step."""
    placement, each = pipeline.placement, 0
    if pipeline.target.keeps_buffers:
        keeps_sent = len(placement) > pipeline.pp_size  # as it does with virtual stages
        for (source, target), edge in pipeline.edges.items():
            if placement[target] == device or (keeps_sent and placement[source] == device):
                each += edge.bytes
    if pipeline.target.gathers_outputs and device == 0:  # as parts, and then joined
        each += 2 * pipeline.output_bytes
    gathered = pipeline.gathered_bytes if device == placement[-1] else 0
    return each * pipeline.microbatches + gathered


def peak_memory(pipeline: CostedPipeline, table: ActionTable) -> list[dict[str, int]]:
    """Return each device's bytes by kind at its peak. Only the order of its actions matters."""
    by_stage = (_changes(pipeline, stage) for stage in range(len(pipeline.stages)))
    of_work = np.array([[own[kind] for kind in WORK_KINDS] for own in by_stage], np.int64)
    changes, is_work = np.zeros((3, table.size), np.int64), table.is_work
    changes[:, is_work] = of_work[table.subject[is_work], table.kind[is_work]].T
    # A post adds a buffer. The sender's goes once it has waited, and the receiver's with its use.
    rows, sizes = ~is_work, np.array([pipeline.edges[ends].bytes for ends in table.edges], np.int64)
    senders = np.array([pipeline.placement[source] for source, _ in table.edges], int)
    edge, is_wait = table.subject[rows], table.kind[rows] == CODES[WAIT]
    changes[2, rows] = sizes[edge] * np.where(
        is_wait, -1 * (senders[edge] == table.device[rows]), 1
    )
    # A period starts with what it leaves to the next.
    carried = changes[1:] * (table.microbatch >= pipeline.microbatches)
    return [
        _at_peak(pipeline, device, carried[:, own].sum(axis=1), *changes[:, own])
        for device, own in enumerate(table.by_device())
    ]


def _at_peak(
    pipeline: CostedPipeline,
    device: int,
    carried: np.ndarray,
    temporary: np.ndarray,
    kept: np.ndarray,
    handed_on: np.ndarray,
) -> dict[str, int]:
    between_steps = (pipeline.update_temporary, pipeline.exchange_temporary)
    update = max(each[device] if each else 0 for each in between_steps)
    levels = np.zeros((3, len(kept) + 2), np.int64)  # during the update, each action, and after all
    levels[0, 2:], levels[1, 2:] = kept.cumsum(), handed_on.cumsum()
    levels[:2] += carried[:, None]
    levels[2, 0], levels[2, 1:-1] = update, temporary
    at_peak = levels[:, levels.sum(axis=0).argmax()].tolist()
    resident = pipeline.resident[device] if pipeline.resident else WeightMemory()
    names = (*KINDS, "activations", "transfers", "temporary")
    kinds = dict(zip(names, (*resident, *at_peak), strict=True))
    kinds["transfers"] += _standing_buffers(pipeline, device)
    if not pipeline.stale_rule:
        del kinds[SECOND_VERSIONS]
    if pipeline.communicator_bytes:
        kinds[COMMUNICATORS] = pipeline.communicator_bytes[device]
    return kinds


def _changes(pipeline: CostedPipeline, stage: int) -> dict[str, tuple[int, int, int]]:
    """Return for each kind of action its peak, and what it adds to activations and to transfers."""
    inputs = pipeline.input_bytes(stage) if pipeline.training else 0
    kept_inputs = {FORWARD: inputs, BACKWARD: -inputs, INPUT_GRADIENT: -inputs}
    placement, found = pipeline.placement, {}
    for kind, (peak, kept) in footprints(pipeline.stages[stage]).items():
        local = (t for t in pipeline.targets[kind][stage] if placement[t] == placement[stage])
        handed_on = sum(pipeline.edges[stage, target].bytes for target in local)
        consumed = pipeline.input_bytes(stage, kind)
        found[kind] = peak, kept + kept_inputs.get(kind, 0), handed_on - consumed
    return found
