"""Dealing a Graph's ops out to a Plan's stages."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from autopart.errors import AutopartError
from autopart.ir.divisions import is_slice_path
from autopart.ir.graph import GUARD, TOTAL, Graph, Op
from autopart.ir.plan import Plan


@dataclasses.dataclass
class ModuleOps:
    """What one generated module computes."""

    ops: list[Op]
    results: list[int]
    recomputed: tuple[str, ...] = ()


def divide(graph: Graph, plan: Plan, starts: Sequence[int]) -> tuple[ModuleOps, list[ModuleOps]]:
    """Return the share that takes totals over the whole batch, and each stage's."""
    unplaced = ("local", "repeatable") if plan.repeat_small_layers else ("local",)
    producer = graph.producers()
    placed = [
        [index for index in range(start, stop) if graph.ops[index].scope not in unplaced]
        for start, stop in itertools.pairwise([0, *starts[1:], len(graph.ops)])
    ]
    home = {v: stage for stage, own in enumerate(placed) for i in own for v in graph.ops[i].outputs}

    def with_local_ops(indices: Iterable[int], wanted: Iterable[int] = ()) -> list[Op]:
        found = set(indices)
        pending = [*wanted, *(value for index in found for value in graph.ops[index].inputs())]
        while pending:
            index = producer.get(pending.pop())
            if index is None or index in found:
                continue
            if graph.ops[index].scope in unplaced and graph.ops[index].target != TOTAL:
                found.add(index)
                pending += graph.ops[index].inputs()
        return [graph.ops[index] for index in sorted(found)]

    # The last stage returns whatever no stage makes: inputs, buffers and local values.
    leftover = [value for value in graph.results() if value not in home]
    ops = [with_local_ops(own) for own in placed[:-1]] + [with_local_ops(placed[-1], leftover)]
    handed_on = {
        value
        for stage, own in enumerate(ops)
        for op in own
        for value in op.inputs()
        if home.get(value, stage) != stage
    }
    returned = handed_on.union(graph.results())
    stages = [
        ModuleOps(
            own, [v for op in own for v in op.outputs if v in returned and home.get(v) == stage]
        )
        for stage, own in enumerate(ops)
    ]
    stages[-1].results += leftover
    for share, stage in zip(stages, plan.stages, strict=True):
        share.recomputed = stage.recomputed_blocks

    totals = [index for index, op in enumerate(graph.ops) if op.target == TOTAL]
    guards = [i for i, op in enumerate(graph.ops) if op.target == GUARD and op.scope == "local"]
    counting = ModuleOps(with_local_ops(totals + guards), [graph.ops[i].outputs[0] for i in totals])
    return counting, stages


def stage_starts(graph: Graph, plan: Plan) -> list[int | str]:
    """Return the index of each stage's first op, or the name of its slice of the vocabulary."""
    by_module = collections.defaultdict(list)
    for index, op in enumerate(graph.ops):
        by_module[graph.calls[op.call].path].append(index)
    starts: list[int | str] = []
    latest = -1
    for number, stage in enumerate(plan.stages):
        if plan.split_vocabulary and is_slice_path(stage.start.module):
            starts.append(stage.start.module)
            continue
        indices = by_module[stage.start.module]
        known = 0 <= stage.start.position < len(indices)
        if not known or indices[stage.start.position] <= latest:
            raise AutopartError(
                f"The plan starts stage {number} at op {stage.start.position} of "
                f"{stage.start.module or 'the model'}, which is not there or is out of order. "
                "Make the plan again."
            )
        starts.append(latest := indices[stage.start.position])
    return starts
