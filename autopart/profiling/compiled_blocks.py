"""Timing each distinct block under `torch.compile`, and scaling its ops' times to that."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.compat import internals
from autopart.ir import fusion
from autopart.ir.graph import SELECT, Argument, Choice, Graph, Op, Ref, atoms_of
from autopart.ir.profile import Cost, Profile
from autopart.ops import operators
from autopart.ops.compiled_function import Compiled
from autopart.ops.dtypes import dtype_named
from autopart.ops.split_layers import PIECE
from autopart.profiling import machine
from autopart.profiling.op_trial import Operand, OpTrial
from autopart.profiling.stopwatch import Stopwatch
from autopart.profiling.timing import OpTimer
from autopart.profiling.walk import Walk

_LEAST_SHARE = 0.01  # of a microbatch's time. What takes less keeps its eager times.
_SAMPLES, _SECONDS = 3, 0.5  # the least for each block


def measure_compiled(profile: Profile, graph: Graph, walk: Walk) -> Profile:
    """`profile` has the work of compiled code, and still the times of eager code."""
    alike: dict[Hashable, list[list[int]]] = collections.defaultdict(list)
    for run in _runs(profile, graph, walk):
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
            block = _timed(_Block(graph, walk, runs[0]), costs, stopwatch, walk.pace)
        except torch.OutOfMemoryError:  # the plan will have to cut it
            continue
        excess = max(block.saved_bytes - _saved_bytes(profile, runs[0]), 0)
        for run in runs:
            scaled = _scaled(list(map(cost_at, run)), block)
            scaled[0] = replace(scaled[0], saved_bytes=scaled[0].saved_bytes + excess)
            changed |= zip(run, scaled, strict=True)
    return fusion.with_costs(profile, changed)


def _runs(profile: Profile, graph: Graph, walk: Walk) -> Iterator[list[int]]:
    """Yield the ops that are compiled together. Kept code and branches come between."""

    def is_traced(index: int) -> bool:
        op = graph.ops[index]
        has_shapes = all(graph.values[value].has_known_shape for value in op.outputs)
        return has_shapes and not op.opaque and not op.when

    for indices in fusion.graphs_of(profile):
        runs = itertools.groupby((index for index in indices if index in walk.visits), is_traced)
        yield from (list(run) for is_compiled, run in runs if is_compiled)


class _Block:
    """Some ops as one function of their tensors, for dynamo to trace."""

    def __init__(self, graph: Graph, walk: Walk, run: Sequence[int]) -> None:
        self._sizes, self._device = graph.interface.sizes, machine.local_device()
        self._names: dict[str, Any] = {}
        self._chosen = {
            op.outputs[0]: op.inputs(1)[0]
            for op in graph.ops
            if op.target == SELECT and op.inputs(1)
        }
        self._made: set[int] = set()
        self._operands: dict[int, Operand] = {}
        lines = [self._line(graph.ops[index], walk.visits[index].operands) for index in run]
        members = set(run)
        later = (op for i, op in enumerate(graph.ops) if i not in members and op.target != SELECT)
        read = [value for op in later for value in op.inputs(1)]
        loss = graph.interface.variants[0].loss
        read += graph.results() if loss is None else [loss]
        results = sorted(self._made.intersection(map(self._source, read)))
        written = {self._source(value) for index in run for value in graph.ops[index].writes}
        copies = [f"v{value} = v{value}.clone()" for value in written & self._operands.keys()]
        body = [*copies, *lines, f"return [{', '.join(f'v{value}' for value in results)}]"]
        formals = ", ".join(f"v{value}" for value in self._operands)
        exec("\n    ".join([f"def block({formals}):", *body]), self._names)
        path = graph.calls[graph.ops[run[0]].call].path
        self._function = Compiled(self._names["block"], f"the block of {path or 'the model'}")

    def _source(self, value: int) -> int:
        return self._source(self._chosen[value]) if value in self._chosen else value

    def _constant(self, item: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = item
        return name

    def _line(self, op: Op, operands: Mapping[int, Operand]) -> str:
        def spelled(argument: Argument) -> str:
            if isinstance(argument, Choice):
                return spelled(next(atoms_of(argument, 1)))
            if isinstance(argument, tuple):
                return f"[{', '.join(map(spelled, argument))}]"
            if not isinstance(argument, Ref):
                alone = Op(SELECT, {"": argument}, (), 0)
                return self._constant(
                    operators.run(alone, operands.get, self._sizes, self._device)[0]
                )
            operand, value = operands[argument.value], self._source(argument.value)
            if not isinstance(operand.sample, Tensor):
                return self._constant(operand.sample)
            if value not in self._made:
                self._operands.setdefault(value, operand)
            return f"v{value}"

        operator = operators.resolve(op.target)
        arguments = [
            f"{formal.name}={text}" if formal.keyword_only else text
            for formal in internals.formals(operator)
            for text in [spelled(op.arguments.get(formal.name, formal.default))]
        ]
        line = f"{self._constant(operator)}({', '.join(arguments)})"
        targets = ", ".join(f"v{value}" for value in op.outputs)
        if op.writes and op.outputs and op.name.endswith("_"):
            line += f"; {targets} = v{self._source(op.writes[0])}"
        elif op.outputs:
            line = f"[{targets}] = {line}" if op.returns_list else f"{targets} = {line}"
        self._made.update(op.outputs)
        if not op.autocast:
            return line
        settings = map(self._constant, (self._device.type, dtype_named(op.autocast)))
        return f"with {self._constant(torch.autocast)}({', '.join(settings)}): {line}"

    def trial(self) -> OpTrial:
        return _BlockTrial(self._function, self._operands, self._device)


class _BlockTrial(OpTrial):
    def __init__(
        self, function: Compiled, operands: Mapping[int, Operand], device: torch.device
    ) -> None:
        super().__init__(Op("block", {}, (), 0), operands, {}, device)
        self._function = function

    def _bound(self) -> Callable[[], list[Any]]:
        return functools.partial(self._function, *self.operands.values())


def _timed(block: _Block, costs: Sequence[Cost], stopwatch: Stopwatch, pace: float) -> Cost:
    """Return the times of a compiled block, and all the activations' bytes that it keeps."""
    trial = block.trial()
    if backward := trial.prepare_backward(trial.prepare_forward()(), weights=True):
        backward()  # both passes have now been compiled
    results, kept, saved_bytes = trial.saved_for_backward()
    weights = {id(trial.leaves[value]) for value in trial.stored}
    own = [*trial.operands.values(), *results]
    saved_bytes += sum(own[at].nbytes for at in kept if id(own[at]) not in weights)
    del results, own

    described = Cost(saved_bytes=saved_bytes, deferrable=any(cost.deferrable for cost in costs))
    timer = OpTimer(described, lambda: trial, bool(trial.weights), 0)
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

    def shared_out(eager: list[Sequence[float]], whole: Sequence[float]) -> list[Any]:
        deferred = sum(
            times[2] for times, cost in zip(eager, costs, strict=True) if cost.deferrable
        )
        backward = sum(times[1] + times[2] for times in eager) - deferred
        wanted = whole if block.deferrable else (whole[0], whole[1] + whole[2], 0.0)
        sums = sum(times[0] for times in eager), backward, deferred
        ratios = [new / old if old > 0 else 0.0 for new, old in zip(wanted, sums, strict=True)]
        return [
            tuple(
                float(f"{seconds * ratios[phase]:.4g}")
                for seconds, phase in zip(times, (0, 1, 2 if cost.deferrable else 1), strict=True)
            )
            for times, cost in zip(eager, costs, strict=True)
        ]

    seconds = shared_out([cost.seconds for cost in costs], block.seconds)
    launches = shared_out([cost.launch_seconds for cost in costs], block.launch_seconds)
    return [
        replace(cost, seconds=own, launch_seconds=launch, backward_temporary=_with_pieces(cost))
        for cost, own, launch in zip(costs, seconds, launches, strict=True)
    ]


def _with_pieces(cost: Cost) -> int:
    """On a CPU, compiled code may make a weight's gradient in pieces: a factor and a product."""
    is_in_pieces = cost.deferrable and machine.local_device().type == "cpu"
    return cost.backward_temporary + (min(2 * 4 * PIECE, cost.work[2].bytes) if is_in_pieces else 0)
