"""Timing each distinct block under `torch.compile`, and scaling its ops' times to that."""

import collections
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.compat import internals
from autopart.ir import fusion
from autopart.ir.graph import SELECT, Argument, Choice, Graph, Op, Ref, atoms_of
from autopart.ir.profile import Cost, Profile
from autopart.kernels.rewrite import Rewrite
from autopart.ops import operators
from autopart.ops.compiled_function import Compiled
from autopart.ops.dtypes import dtype_named
from autopart.ops.operators import FIRST_VARIANT
from autopart.ops.split_layers import CHUNK_ELEMENTS
from autopart.profiling import machine, timing
from autopart.profiling.op_trial import Operand, OpTrial
from autopart.profiling.stopwatch import Stopwatch
from autopart.profiling.walk import Walk

_LEAST_SHARE = 0.01  # of a microbatch's time. What takes less keeps its eager times.
_SAMPLES, _SECONDS = 3, 0.5  # the least for each block


def measure_compiled(profile: Profile, rewrite: Rewrite, walk: Walk) -> Profile:
    """Give compiled times to a profile that has the work of compiled code and still eager times."""
    alike: dict[Hashable, list[list[int]]] = collections.defaultdict(list)
    for run in _runs(profile, rewrite.graph, walk):
        alike[tuple(walk.visits[index].key for index in run)].append(run)

    def cost_at(index: int) -> Cost:
        return profile.costs[profile.nodes[index].cost]

    total = sum(sum(cost_at(index).seconds) for index in range(len(profile.nodes)))
    model_bytes = sum(weight.bytes for weight in profile.weights.values())
    stopwatch = Stopwatch(machine.local_device(), model_bytes)
    changed: dict[int, Cost] = {}
    for runs in alike.values():
        costs = list(map(cost_at, runs[0]))
        if len(runs) * sum(sum(cost.seconds) for cost in costs) < _LEAST_SHARE * total:
            continue
        try:
            block = _timed(_Block(rewrite, walk, runs[0]).trial, costs, stopwatch, walk.pace)
        except torch.OutOfMemoryError:  # the plan will have to cut it
            continue
        excess = max(block.saved_bytes - _saved_bytes(profile, runs[0]), 0)
        for run in runs:
            scaled = _scaled(list(map(cost_at, run)), block)
            scaled[0] = replace(scaled[0], saved_bytes=scaled[0].saved_bytes + excess)
            changed |= zip(run, scaled, strict=True)
    return fusion.with_costs(profile, changed)


def _runs(profile: Profile, graph: Graph, walk: Walk) -> Iterator[list[int]]:
    """Yield the ops that are compiled together. Opaque calls and branches come between."""

    def is_traced(index: int) -> bool:
        op = graph.ops[index]
        has_shapes = all(graph.values[value].has_known_shape for value in op.outputs)
        return has_shapes and not op.opaque and not op.when

    for indices in fusion.graphs_of(profile):
        runs = itertools.groupby((index for index in indices if index in walk.visits), is_traced)
        yield from (list(run) for is_compiled, run in runs if is_compiled)


class _Block:
    """Some ops as one function of their tensors, for dynamo to trace."""

    def __init__(self, rewrite: Rewrite, walk: Walk, run: Sequence[int]) -> None:
        self._source = functools.partial(rewrite.chosen, variant=FIRST_VARIANT)
        graph = rewrite.graph
        self._sizes, self._device = graph.interface.sizes, machine.local_device()
        self._names: dict[str, Any] = {}
        self._made: set[int] = set()
        self._operands: dict[int, Operand] = {}
        lines = [self._line(graph.ops[index], walk.visits[index].operands) for index in run]
        members = set(run)
        later = (op for i, op in enumerate(graph.ops) if i not in members and op.target != SELECT)
        read = [value for op in later for value in op.inputs(FIRST_VARIANT)]
        loss = graph.interface.variants[0].loss
        read += graph.results() if loss is None else [loss]
        results = sorted(self._made.intersection(map(self._source, read)))
        written = {self._source(value) for index in run for value in graph.ops[index].writes}
        copies = [f"v{value} = v{value}.clone()" for value in written & self._operands.keys()]
        body = [*copies, *lines, f"return [{', '.join(f'v{value}' for value in results)}]"]
        formals = ", ".join(f"v{value}" for value in self._operands)
        exec("\n    ".join([f"def block({formals}):", *body]), self._names)
        path = graph.calls[graph.ops[run[0]].call].path
        function = Compiled(self._names["block"], f"the block of {path or 'the model'}")
        self.trial = OpTrial(Op("block", {}, (), 0), self._operands, {}, self._device, function)

    def _constant(self, item: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = item
        return name

    def _line(self, op: Op, operands: Mapping[int, Operand]) -> str:
        def spelled(argument: Argument) -> str:
            if isinstance(argument, Choice):
                return spelled(next(atoms_of(argument, FIRST_VARIANT)))
            if isinstance(argument, tuple):
                return f"[{', '.join(map(spelled, argument))}]"
            if not isinstance(argument, Ref):
                item = operators.concrete(argument, operands.get, self._sizes, self._device)
                return self._constant(item)
            operand, value = operands[argument.value], self._source(argument.value)
            if not isinstance(operand.sample, Tensor):
                return self._constant(operand.sample)
            if value not in self._made:
                self._operands.setdefault(value, operand)
            return f"v{value}"

        function = operators.resolve(op.target)
        arguments = [
            f"{formal.name}={text}" if formal.keyword_only else text
            for formal in internals.formals(function)
            for text in [spelled(op.arguments.get(formal.name, formal.default))]
        ]
        line = f"{self._constant(function)}({', '.join(arguments)})"
        targets = ", ".join(f"v{value}" for value in op.outputs)
        if op.outputs and op.is_in_place:
            line += f"; {targets} = v{self._source(op.writes[0])}"
        elif op.outputs:
            line = f"[{targets}] = {line}" if op.returns_list else f"{targets} = {line}"
        self._made.update(op.outputs)
        if not op.autocast:
            return line
        settings = map(self._constant, (self._device.type, dtype_named(op.autocast)))
        return f"with {self._constant(torch.autocast)}({', '.join(settings)}): {line}"


def _timed(trial: OpTrial, costs: Sequence[Cost], stopwatch: Stopwatch, pace: float) -> Cost:
    """Return the times of a compiled block, and the bytes of all the activations that it saves."""
    if backward := trial.prepare_backward(trial.prepare_forward()(), weights=True):
        backward()  # both passes have now been compiled
    results, saved, saved_bytes = trial.saved_for_backward()
    weights = {id(trial.leaves[value]) for value in trial.stored}
    own = [*trial.operands.values(), *results]
    saved_bytes += sum(own[at].nbytes for at in saved if id(own[at]) not in weights)
    del results, own

    described = Cost(saved_bytes=saved_bytes, deferrable=any(cost.deferrable for cost in costs))
    timer = timing.OpTimer(described, lambda: trial, bool(trial.weights), 0)
    for _ in range(_SAMPLES):
        timer.sample(trial, stopwatch)
    timer.sample_for(min(_SECONDS, 20 * sum(timer.result(pace).seconds)), stopwatch)
    return timer.result(pace)


def _saved_bytes(profile: Profile, run: Sequence[int]) -> int:
    nodes, roots = [profile.nodes[index] for index in run], fusion.storages(profile)
    saved = {roots[value] for node in nodes for value in node.saves} & profile.activations.keys()
    others = sum(profile.costs[node.cost].saved_bytes for node in nodes)
    return others + sum(profile.activations[value].bytes for value in saved)


def _scaled(costs: Sequence[Cost], block: Cost) -> list[Cost]:
    """Share out a block's times among its ops, as their eager times are."""

    def shared_out(eager: list[Sequence[float]], total: Sequence[float]) -> list[Any]:
        pairs = list(zip(eager, costs, strict=True))
        deferred = sum(times[2] for times, cost in pairs if cost.deferrable)
        backward = sum(times[1] + times[2] for times in eager) - deferred
        wanted = total if block.deferrable else (total[0], total[1] + total[2], 0.0)
        sums = sum(times[0] for times in eager), backward, deferred
        ratios = [new / old if old > 0 else 0.0 for new, old in zip(wanted, sums, strict=True)]
        undeferred = (ratios[0], ratios[1], ratios[1])  # such a weight gradient runs with the rest
        return [
            timing.rounded(map(operator.mul, times, ratios if cost.deferrable else undeferred))
            for times, cost in pairs
        ]

    seconds = shared_out([cost.seconds for cost in costs], block.seconds)
    launches = shared_out([cost.launch_seconds for cost in costs], block.launch_seconds)
    return [
        replace(cost, seconds=own, launch_seconds=launch, backward_temporary=_temporary(cost))
        for cost, own, launch in zip(costs, seconds, launches, strict=True)
    ]


def _temporary(cost: Cost) -> int:
    """On a CPU, compiled code may make a weight's gradient in chunks: a factor and a product."""
    if cost.deferrable and machine.local_device().type == "cpu":
        return cost.backward_temporary + min(2 * 4 * CHUNK_ELEMENTS, cost.work[2].bytes)
    return cost.backward_temporary
