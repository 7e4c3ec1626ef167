"""Walking a Graph, with one op's tensors in memory at a time."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.compat.op_accounting import is_out_of_memory
from autopart.errors import AutopartError, first_line
from autopart.ir.graph import EITHER, GUARD, SELECT, TOTAL, Graph, Op, Ref, atoms_of
from autopart.ir.hardware import DataSheet
from autopart.ir.profile import Activation, Cost, Node
from autopart.ops import operators
from autopart.ops.dtypes import dtype_named
from autopart.ops.meta_results import RememberedMetaResults
from autopart.ops.operators import FIRST_VARIANT
from autopart.profiling import machine, timing
from autopart.profiling.op_cost import OpOutcome, cost_of, with_work_of
from autopart.profiling.op_trial import Operand, OpTrial
from autopart.profiling.stopwatch import Stopwatch
from autopart.profiling.timing import OpTimer

_CPU, _META = torch.device("cpu"), torch.device("meta")
_NARROW = ("float16", "bfloat16")


class Visit(NamedTuple):
    key: Hashable  # equal for ops that cost the same
    operands: dict[int, Operand]


class Walk:
    """Costs a Graph's ops as `visit` gets them in order, and each distinct one only once."""

    def __init__(
        self, graph: Graph, tensors: Mapping[str, Tensor], sheet: DataSheet | None, model_bytes: int
    ) -> None:
        self._nodes: list[tuple[Node, list[Hashable]]] = []  # each with the parts of its cost
        self.activations: dict[int, Activation] = {}
        self.visits: dict[int, Visit] = {}
        self._graph, self._sheet = graph, sheet
        self._outcomes: dict[Hashable, OpOutcome] = {}
        self.timers: dict[Hashable, OpTimer] = {}
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self._memory_of: dict[Hashable, Cost] = {}
        self._first: dict[Hashable, Op] = {}
        self._bytes_before = 0  # that the last op moved
        self._stopwatch = None if sheet else Stopwatch(machine.local_device(), model_bytes)
        self._differentiated: set[int] = set()  # the values that an op has given a gradient to
        self._last_read = {value: i for i, op in enumerate(graph.ops) for value in op.inputs()}
        self._unsendable = graph.unsendable()

        given = {value: tensors[name] for value, name in graph.inputs.items() if name in tensors}
        self._samples: dict[int, Any] = {v: t if t.is_meta else t.cpu() for v, t in given.items()}
        # An input without elements is a key-value cache, which is as long unused as a weight.
        self._stored = {*graph.interface.state, *(v for v, t in given.items() if t.is_meta)}
        elements: collections.Counter[str] = collections.Counter()
        for value, state in graph.interface.state.items():
            stand_in = torch.empty(state.shape, dtype=dtype_named(state.dtype), device=_META)
            self._samples[value] = stand_in if state.in_checkpoint else tensors[state.name]
            if stand_in.is_floating_point():
                elements[state.dtype] += stand_in.numel()
        self.dtype = max(elements, key=elements.__getitem__, default="float32")

    def visit(self, index: int, op: Op, faster: Op | None = None) -> None:
        """Add an op. With `faster`, it has that op's time, and still its own memory."""
        graph = self._graph
        outcome = OpOutcome(Cost(), [], [None] * len(op.outputs))
        parts: list[Hashable] = []
        if op.variants & FIRST_VARIANT:
            with self._naming(op):
                outcome = self._outcome(index, op, parts)
                if faster:
                    seen = self.visits[index].operands
                    operands = {value: seen[value] for value in faster.inputs(FIRST_VARIANT)}
                    parts[0] = self._costed_once(faster, operands)
                    self._memory_of[parts[0]] = outcome.cost
        self._samples |= zip(op.outputs, outcome.samples, strict=False)

        # The batch and its totals are on every device already.
        inputs = [v for v in op.inputs() if v not in graph.inputs and op.target != TOTAL]
        own = [*op.inputs(FIRST_VARIANT), *op.outputs]
        saves = [own[p] for p in outcome.saved if p < len(own) and own[p] not in graph.inputs]
        node = Node(op.name, op.call, 0, tuple(inputs), op.outputs, tuple(saves), op.scope)
        self._nodes.append((node, parts))
        self.counts.update(parts)
        self._bytes_before = outcome.cost.work[0].bytes if parts else self._bytes_before
        for value in op.outputs:
            described, sample = graph.values[value], self._samples[value]
            base = op.writes[0] if op.is_in_place else described.view_of
            if op.target in (SELECT, EITHER):
                base = next(iter(op.inputs(FIRST_VARIANT)), None)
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

    def visit_extra(self, op: Op, operands: dict[int, Operand]) -> Hashable:
        """Cost an op that is not the graph's, and return its key for `cost`."""
        # Such an op loops over many slices of one shape.
        remembering = RememberedMetaResults() if self._sheet else contextlib.nullcontext()
        with self._naming(op), remembering:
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
        return self._stopwatch.usual_pace if self._stopwatch else 0.0

    def refine(self) -> Iterator[float]:
        """Time the ops that matter more closely, and yield the share of that which is done."""
        if self._stopwatch is None:
            return
        for done in range(timing.ROUNDS):
            budgets = timing.next_round(self.timers, self.counts, self.pace)
            for count, (key, seconds) in enumerate(budgets.items(), 1):
                with self._naming(self._first[key]):
                    self.timers[key].sample_for(seconds, self._stopwatch)
                yield (done + count / len(budgets)) / timing.ROUNDS

    def costed(self) -> tuple[tuple[Cost, ...], tuple[Node, ...]]:
        """Return the distinct costs, and a node for each op that was visited."""
        known = {key: self.cost(key) for key in self._outcomes}
        costs, nodes = {Cost(): 0}, []
        for node, parts in self._nodes:
            cost = _with_additions(*(known[part] for part in parts)) if parts else Cost()
            nodes.append(replace(node, cost=costs.setdefault(cost, len(costs))))
        return tuple(costs), tuple(nodes)

    def _outcome(self, index: int, op: Op, parts: list[Hashable]) -> OpOutcome:
        """Cost an op, and add the keys of all that it causes to `parts`."""
        sizes = self._graph.interface.sizes
        if op.target in (SELECT, TOTAL, EITHER, GUARD) or operators.is_python(op.target):
            return OpOutcome(Cost(), [], operators.run(op, self._samples.__getitem__, sizes, _CPU))
        has_gradient = any(map(self._needs_grad, op.outputs))
        operands = {
            v: Operand(self._samples[v], has_gradient and self._needs_grad(v), v in self._stored)
            for v in op.inputs(FIRST_VARIANT)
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

    def _needs_grad(self, value: int) -> bool:
        return bool(self._graph.values[value].needs_grad & FIRST_VARIANT)

    def _costed_once(self, op: Op, operands: dict[int, Operand]) -> Hashable:
        if (key := _key(op, operands)) in self._outcomes:
            return key
        on = functools.partial(OpTrial, op, operands, self._graph.interface.sizes)
        if self._stopwatch:
            new_trial = functools.partial(on, machine.local_device())
            outcome = cost_of(trial := new_trial(), None, self.dtype)
            if outcome.cost.deferrable and (outcome.cost.precision or self.dtype) in _NARROW:
                # A GPU widens such a weight's gradient in one kernel, and a CPU in many.
                on_a_gpu = cost_of(on(_META), None, self.dtype).cost
                outcome = outcome._replace(cost=with_work_of(on_a_gpu, outcome.cost))
            timer = OpTimer(outcome.cost, new_trial, bool(trial.weights), self._bytes_before)
            timer.sample(trial, self._stopwatch)
            self.timers[key] = timer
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
            if is_out_of_memory(error):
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


def _with_additions(cost: Cost, *additions: Cost) -> Cost:
    """Count some additions into an op's input gradient, and round its times."""

    def added(figures: Callable[[Cost], Any]) -> Any:
        forward, of_inputs, of_weights = figures(cost)
        return forward, sum((figures(each)[0] for each in additions), of_inputs), of_weights

    return replace(
        cost,
        seconds=timing.rounded(added(lambda each: each.seconds)),
        launch_seconds=timing.rounded(added(lambda each: each.launch_seconds)),
        work=added(lambda each: each.work),
    )


def _key(op: Op, operands: Mapping[int, Operand]) -> Hashable:
    def described(atom: Any) -> Hashable:
        if not isinstance(atom, Ref):
            return repr(atom)
        sample, operand = operands[atom.value].sample, operands[atom.value]
        if isinstance(sample, Tensor):
            sample = sample.shape, sample.stride(), sample.dtype
        return list(operands).index(atom.value), sample, operand.needs_grad, operand.is_weight

    arguments = [tuple(map(described, atoms_of(a, FIRST_VARIANT))) for a in op.arguments.values()]
    code = op.opaque and (op.opaque.code, op.opaque.arguments)
    return op.target, op.autocast, code, *arguments, *(described(Ref(value)) for value in op.writes)
