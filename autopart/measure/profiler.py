"""Walking a Graph, with one op's tensors in memory at a time."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.common import internals, operators
from autopart.common.allocator import keeping_freed_memory
from autopart.common.names import dtype_named
from autopart.common.threads import threads_for, using_threads
from autopart.errors import AutopartError, first_line
from autopart.measure import machine, timing
from autopart.measure.op_cost import Outcome, cost_of
from autopart.measure.stopwatch import Stopwatch
from autopart.measure.timing import OpTimer
from autopart.measure.trial import Operand, Trial
from autopart.schema.files import digest
from autopart.schema.graph import EITHER, GUARD, SELECT, TOTAL, Graph, Op, Ref, atoms_of
from autopart.schema.hardware import DATA_SHEETS
from autopart.schema.profile import Activation, Cost, ModuleCall, Node, Origin, Profile, Weight

_CPU, _META = torch.device("cpu"), torch.device("meta")


def fingerprint(graph: Graph) -> str:
    """Identify what a profile depends on: the ops, their modules and their sizes."""
    ops = [(op.target, graph.calls[op.call].path, op.inputs(), op.variants) for op in graph.ops]
    values = [(value.dtype, value.shape, value.needs_grad) for value in graph.values.values()]
    kept = [(whole.code.definitions, whole.arguments) for whole in graph.wholes]
    return digest([ops, values, graph.interface.sizes, *kept])


def origin(hardware: str | None, threads: int | None, ranks: int | None = None) -> Origin:
    """Return where the costs will come from, for one of `ranks` that share this host."""
    if hardware:
        memory = DATA_SHEETS[hardware].memory_gib * 2**30
        return Origin("estimated", hardware, True, memory, torch.__version__.partition("+")[0])
    threads = threads or (threads_for(ranks) if ranks else 1)
    return machine.origin_of(machine.local_device(), threads, ranks or 1)


def profile(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    origin: Origin,
    model: str,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Profile:
    """Cost the graph's first variant. `tensors` holds the example's inputs and the constants."""
    hardware = origin.device if origin.kind == "estimated" else None
    _check_kernels(graph, hardware)
    with contextlib.ExitStack() as conditions:
        for condition in _conditions(origin):
            conditions.enter_context(condition)
        walk, count = _Walk(graph, tensors, hardware), len(graph.ops)
        for index, op in enumerate(graph.ops):
            walk.visit(index, op)
            on_progress(index + 1, count if hardware else 2 * count)
        for share in walk.refine():
            on_progress(count + int(share * count), 2 * count)
    torch.cuda.empty_cache()  # for the ranks that may be started next
    costs, nodes = walk.costed()
    primary, kept = graph.interface.variants[0], {whole.module for whole in graph.wholes}
    return Profile(
        model=model,
        graph=fingerprint(graph),
        origin=origin,
        dtype=walk.dtype,
        sizes=graph.interface.sizes,
        inference=not primary.training,
        coupled=primary.coupled,
        calls=tuple(
            ModuleCall(
                call.path,
                module.class_name,
                call.parent,
                not module.layer and call.path not in kept,
            )
            for call in graph.calls
            for module in [graph.modules[call.path]]
        ),
        weights=_weights(graph),
        activations=walk.activations,
        costs=costs,
        nodes=nodes,
        pace=float(f"{walk.pace:.4g}") if origin.threads == 1 else 0.0,
        jitter=timing.jitter(walk.timers, walk.counts),
    )


def _conditions(origin: Origin) -> Iterator[contextlib.AbstractContextManager[Any]]:
    """Yield those under which a rank runs."""
    yield from (torch.random.fork_rng(), torch.enable_grad(), using_threads(origin.threads or 1))
    if not origin.is_gpu:
        yield from (keeping_freed_memory(), machine.beside_busy_cores(origin.busy_cores))


def _check_kernels(graph: Graph, hardware: str | None) -> None:
    """Find the ops that a walk would miss: those of other variants, or of a device not here."""
    backend = "CUDA" if hardware or machine.local_device().type == "cuda" else "CPU"
    knows_all = backend == "CPU" or torch.backends.cuda.is_built()
    for op in graph.ops:
        if "." not in op.target or operators.is_python(op.target):
            continue
        is_known = knows_all or not op.target.startswith(("aten.", "prims.")) or "mkldnn" in op.name
        if is_known and not internals.has_kernel(operators.resolve(op.target), backend):
            raise AutopartError(
                f"{graph.calls[op.call].path or 'The model'} uses {op.target}, which has no kernel "
                f"for {hardware or backend}. Plan for a device that has one, or replace the op."
            )


class _Walk:
    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor], hardware: str | None) -> None:
        self._nodes: list[tuple[Node, list[Hashable]]] = []  # each with the parts of its cost
        self.activations: dict[int, Activation] = {}
        self._graph, self._sheet = graph, DATA_SHEETS[hardware] if hardware else None
        self._outcomes: dict[Hashable, Outcome] = {}
        self.timers: dict[Hashable, OpTimer] = {}
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self._first: dict[Hashable, Op] = {}
        model_bytes = sum(weight.bytes for weight in _weights(graph).values())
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

    def visit(self, index: int, op: Op) -> None:
        graph = self._graph
        outcome = Outcome(Cost(), [], [None] * len(op.outputs))
        parts: list[Hashable] = []
        if op.variants & 1:
            with self._naming(op):
                outcome = self._outcome(op, parts)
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
        known = {key: outcome.cost for key, outcome in self._outcomes.items()}
        known |= {key: timer.result(self.pace) for key, timer in self.timers.items()}
        costs, nodes = {Cost(): 0}, []
        for node, parts in self._nodes:
            cost = _in_all(*(known[part] for part in parts)) if parts else Cost()
            nodes.append(replace(node, cost=costs.setdefault(cost, len(costs))))
        return tuple(costs), tuple(nodes)

    def _outcome(self, op: Op, parts: list[Hashable]) -> Outcome:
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
        on = functools.partial(Trial, op, operands, self._graph.interface.sizes)
        if self._stopwatch:
            new_trial = functools.partial(on, machine.local_device())
            outcome = cost_of(trial := new_trial(), None, self.dtype)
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
    kept = op.whole and (op.whole.code, op.whole.arguments)
    return op.target, kept, *arguments, *(described(Ref(value)) for value in op.writes)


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


def _weights(graph: Graph) -> dict[int, Weight]:
    written = {graph.root(value) for op in graph.ops for value in op.writes}
    return {
        value: Weight(
            name=state.name,
            shape=state.shape,
            bytes=math.prod(state.shape) * dtype_named(state.dtype).itemsize,
            is_parameter=state.kind == "parameter",
            trainable=bool(graph.values[value].needs_grad),
            written=value in written,
        )
        for value, state in graph.interface.state.items()
    }
