"""Walking a Graph, with one op's tensors in memory at a time."""

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.errors import AutopartError, first_line
from autopart.ir.graph import EITHER, GUARD, SELECT, TOTAL, Graph, Op, Ref, atoms_of
from autopart.ir.hardware import DATA_SHEETS
from autopart.ir.profile import Activation, Cost, Node
from autopart.ops import operators
from autopart.ops.dtypes import dtype_named
from autopart.profiling import machine, timing
from autopart.profiling.op_cost import Outcome, cost_of
from autopart.profiling.op_trial import Operand, OpTrial
from autopart.profiling.stopwatch import Stopwatch
from autopart.profiling.timing import OpTimer

_CPU, _META = torch.device("cpu"), torch.device("meta")
_NARROW = ("float16", "bfloat16")


class Visit(NamedTuple):
    """Of an op that ran."""

    key: Hashable  # equal for ops that cost the same
    operands: dict[int, Operand]


class Walk:
    def __init__(
        self, graph: Graph, tensors: Mapping[str, Tensor], hardware: str | None, model_bytes: int
    ) -> None:
        self._nodes: list[tuple[Node, list[Hashable]]] = []  # each with the parts of its cost
        self.activations: dict[int, Activation] = {}
        self.visits: dict[int, Visit] = {}
        self._graph, self._sheet = graph, DATA_SHEETS[hardware] if hardware else None
        self._outcomes: dict[Hashable, Outcome] = {}
        self.timers: dict[Hashable, OpTimer] = {}
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self._memory_of: dict[Hashable, Cost] = {}
        self._first: dict[Hashable, Op] = {}
        self._bytes_before = 0  # that the last op moved
        self._stopwatch = None if hardware else Stopwatch(machine.local_device(), model_bytes)
        self._differentiated: set[int] = set()  # the values that an op has given a gradient to
        self._last_read = {value: i for i, op in enumerate(graph.ops) for value in op.inputs()}
        self._unsendable = _unsendable(graph)

        given = {value: tensors.get(name) for value, name in graph.inputs.items()}
        self._samples: dict[int, Any] = {v: t.cpu() for v, t in given.items() if t is not None}
        elements: dict[str, int] = {}
        for value, state in graph.interface.state.items():
            stand_in = torch.empty(state.shape, dtype=dtype_named(state.dtype), device=_META)
            self._samples[value] = stand_in if state.in_checkpoint else tensors[state.name]
            if stand_in.is_floating_point():
                elements[state.dtype] = elements.get(state.dtype, 0) + stand_in.numel()
        self.dtype = max(elements, key=elements.__getitem__, default="float32")

    def visit(self, index: int, op: Op, faster: Op | None = None) -> None:
        """`faster` runs in its place on the example. Other batches still need the op's memory."""
        graph = self._graph
        outcome = Outcome(Cost(), [], [None] * len(op.outputs))
        parts: list[Hashable] = []
        if op.variants & 1:
            with self._naming(op):
                outcome = self._outcome(index, op, parts)
                if faster:
                    operands = {v: self.visits[index].operands[v] for v in faster.inputs(1)}
                    parts[0] = self._costed_once(faster, operands)
                    self._memory_of[parts[0]] = outcome.cost
        self._samples |= zip(op.outputs, outcome.samples, strict=False)

        # The batch and its totals are on every device already.
        inputs = [v for v in op.inputs() if v not in graph.inputs and op.target != TOTAL]
        own = [*op.inputs(1), *op.outputs]
        saves = [own[p] for p in outcome.kept if p < len(own) and own[p] not in graph.inputs]
        node = Node(op.name, op.call, 0, tuple(inputs), op.outputs, tuple(saves), op.scope)
        self._nodes.append((node, parts))
        self.counts.update(parts)
        self._bytes_before = outcome.cost.work[0].bytes if parts else self._bytes_before
        for value in op.outputs:
            described, sample = graph.values[value], self._samples[value]
            base = op.writes[0] if op.writes and op.name.endswith("_") else described.view_of
            if op.target in (SELECT, EITHER):
                base = next(iter(op.inputs(1)), None)
            self.activations[value] = Activation(
                described.name or op.name,
                sample.nbytes if isinstance(sample, Tensor) else 0,
                bool(described.needs_grad),
                base if base in inputs else None,
                described.has_known_shape and value not in self._unsendable,
            )
        for value in op.inputs():
            if self._last_read[value] == index:
                self._samples.pop(value, None)

    def visit_apart(self, op: Op, operands: dict[int, Operand]) -> Hashable:
        """Cost an op that is not the graph's, and return its key for `cost`."""
        with self._naming(op):
            self.counts[key := self._costed_once(op, operands)] += 1
        return key

    def cost(self, key: Hashable) -> Cost:
        cost = self.timers[key].result(self.pace) if self.timers else self._outcomes[key].cost
        memory = self._memory_of.get(key, cost)
        return replace(
            cost,
            saved_bytes=memory.saved_bytes,
            forward_temporary=memory.forward_temporary,
            backward_temporary=memory.backward_temporary,
        )

    @property
    def pace(self) -> float:
        return self._stopwatch.mean_pace if self._stopwatch else 0.0

    def refine(self) -> Iterator[float]:
        """Time the ops that matter more closely, and yield the share of that which is done."""
        if self._stopwatch is None:
            return
        for done, (key, turn) in enumerate(
            timing.turns(self.timers, self.counts, self._stopwatch), 1
        ):
            with self._naming(self._first[key]):
                turn()
            yield done / len(self.timers) / timing.ROUNDS

    def costed(self) -> tuple[tuple[Cost, ...], tuple[Node, ...]]:
        known = {key: self.cost(key) for key in self._outcomes}
        costs, nodes = {Cost(): 0}, []
        for node, parts in self._nodes:
            cost = _in_all(*(known[part] for part in parts)) if parts else Cost()
            nodes.append(replace(node, cost=costs.setdefault(cost, len(costs))))
        return tuple(costs), tuple(nodes)

    def _outcome(self, index: int, op: Op, parts: list[Hashable]) -> Outcome:
        graph, sizes = self._graph, self._graph.interface.sizes
        if op.target in (SELECT, TOTAL, EITHER, GUARD) or operators.is_python(op.target):
            return Outcome(Cost(), [], operators.run(op, self._samples.__getitem__, sizes, _CPU))
        operands = {
            value: Operand(
                self._samples[value],
                bool(graph.values[value].needs_grad & 1) and self._has_gradient(op),
                value in graph.interface.state,
            )
            for value in op.inputs(1)
        }
        parts.append(self._costed_once(op, operands))
        outcome = self._outcomes[parts[0]]
        if op.scope == "placed":
            self.visits[index] = Visit(parts[0], operands)
        # Autograd adds up the gradients of a value that several ops read.
        for value, operand in operands.items():
            if operand.needs_grad and not operand.is_weight:
                if value in self._differentiated:
                    parts.append(self._costed_once(*_addition(op, operand.sample)))
                self._differentiated.add(value)
        real = not any(getattr(operand.sample, "is_meta", False) for operand in operands.values())
        if op.scope == "local" and real:
            # Real masks and indices, so that the ops that read them do what they will in a run.
            with torch.no_grad():
                samples = operators.run(op, self._samples.__getitem__, sizes, _CPU)
            return outcome._replace(samples=samples)
        return outcome

    def _has_gradient(self, op: Op) -> bool:
        return any(self._graph.values[value].needs_grad & 1 for value in op.outputs)

    def _costed_once(self, op: Op, operands: dict[int, Operand]) -> Hashable:
        if (key := _key(op, operands)) in self._outcomes:
            return key
        on = functools.partial(OpTrial, op, operands, self._graph.interface.sizes)
        if self._stopwatch:
            new_trial = functools.partial(on, machine.local_device())
            outcome = cost_of(trial := new_trial(), None, self.dtype)
            if outcome.cost.deferrable and (outcome.cost.precision or self.dtype) in _NARROW:
                # A GPU widens such a weight's gradient in one kernel, and a CPU in many.
                work = cost_of(on(_META), None, self.dtype).cost.work
                outcome = outcome._replace(cost=replace(outcome.cost, work=work))
            self.timers[key] = OpTimer(
                outcome.cost, new_trial, bool(trial.weights), self._bytes_before
            )
            self.timers[key].sample(trial, self._stopwatch)
        else:
            try:
                outcome = cost_of(on(_META), self._sheet, self.dtype)
            except (RuntimeError, TypeError):  # its result depends on the data
                outcome = cost_of(on(_CPU), self._sheet, self.dtype)
        self._outcomes[key], self._first[key] = outcome, op
        return key

    @contextlib.contextmanager
    def _naming(self, op: Op) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
            where = f"{op.name} in {self._graph.calls[op.call].path or 'the model'}"
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise AutopartError(
                    f"{where} does not fit on the device by itself. Use a smaller microbatch."
                ) from error
            raise AutopartError(
                f"Cannot run {where}: {first_line(error)}\n"
                "Check the example batch, its length and the dtype."
            ) from error


def _addition(reader: Op, like: Tensor) -> tuple[Op, dict[int, Operand]]:
    operand = Operand(torch.empty(like.shape, dtype=like.dtype, device=_META), False, False)
    op = Op("aten.add.Tensor", {"self": Ref(0), "other": Ref(1)}, (2,), reader.call)
    return op, {0: operand, 1: operand}


def _in_all(cost: Cost, *additions: Cost) -> Cost:
    """Count some additions into an op's input half, and round its times."""

    def rounded(times: tuple[float, float, float], added: Iterable[float]) -> Any:
        return tuple(float(f"{each:.4g}") for each in (times[0], sum(added, times[1]), times[2]))

    forward, input_half, weight_half = cost.work
    return replace(
        cost,
        seconds=rounded(cost.seconds, (each.seconds[0] for each in additions)),
        launch_seconds=rounded(cost.launch_seconds, (each.launch_seconds[0] for each in additions)),
        work=(forward, sum((each.work[0] for each in additions), input_half), weight_half),
    )


def _key(op: Op, operands: Mapping[int, Operand]) -> Hashable:
    def described(atom: Any) -> Hashable:
        if not isinstance(atom, Ref):
            return repr(atom)
        sample, operand = operands[atom.value].sample, operands[atom.value]
        if isinstance(sample, Tensor):
            sample = sample.shape, sample.stride(), sample.dtype
        return list(operands).index(atom.value), sample, operand.needs_grad, operand.is_weight

    arguments = [tuple(map(described, atoms_of(item, 1))) for item in op.arguments.values()]
    kept = op.opaque and (op.opaque.code, op.opaque.arguments)
    return op.target, op.autocast, kept, *arguments, *(described(Ref(value)) for value in op.writes)


def _unsendable(graph: Graph) -> set[int]:
    """Return the values inside a branch, and the views that are written to or read by address."""
    found: set[int] = set()
    tests = {condition.value for op in graph.ops for condition in op.when}
    for op in reversed(graph.ops):
        if tests.intersection(op.outputs):  # a test on data stays with its branch
            tests.update(
                value for value in op.inputs() if set(graph.values[value].shape or ()) <= {1}
            )
        found.update(op.outputs if op.conditions else ())
        is_bound = op.name == "as_strided" or (op.writes and op.name.endswith("_"))
        value = op.inputs()[0] if is_bound else None
        while value is not None and graph.values[value].view_of is not None:
            found.add(value)
            value = graph.values[value].view_of
    return found | tests
