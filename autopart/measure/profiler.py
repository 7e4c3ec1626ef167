"""Walking a Graph, with one op's tensors in memory at a time."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.common import internals, operators
from autopart.common.names import dtype_named
from autopart.common.threads import using_threads
from autopart.errors import AutopartError, first_line
from autopart.measure import timing
from autopart.measure.op_cost import Outcome, cost_of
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


def origin(hardware: str | None, threads: int) -> Origin:
    """Return where the costs will come from."""
    if hardware:
        memory = DATA_SHEETS[hardware].memory_gib * 2**30
        return Origin("estimated", hardware, True, memory, torch.__version__.partition("+")[0])
    with using_threads(threads):
        return timing.origin_of(timing.local_device())


def profile(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    *,
    model: str,
    hardware: str | None = None,
    threads: int = 1,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Profile:
    """Cost the graph's first variant. `tensors` holds the example's inputs and the constants."""
    _check_kernels(graph, hardware)
    walk = _Walk(graph, tensors, hardware)
    with using_threads(threads), torch.random.fork_rng(), torch.enable_grad():
        for index, op in enumerate(graph.ops):
            walk.visit(index, op)
            on_progress(index + 1, len(graph.ops))
    primary, kept = graph.interface.variants[0], {whole.module for whole in graph.wholes}
    return Profile(
        model=model,
        graph=fingerprint(graph),
        origin=origin(hardware, threads),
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
        costs=tuple(walk.costs),
        nodes=tuple(walk.nodes),
    )


def _check_kernels(graph: Graph, hardware: str | None) -> None:
    """Find the ops that a walk would miss: those of other variants, or of a device not here."""
    backend = "CUDA" if hardware or timing.local_device().type == "cuda" else "CPU"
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
        self.nodes: list[Node] = []
        self.activations: dict[int, Activation] = {}
        self.costs: dict[Cost, int] = {Cost(): 0}
        self._graph, self._sheet = graph, DATA_SHEETS[hardware] if hardware else None
        self._outcomes: dict[Hashable, Outcome] = {}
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
        if op.variants & 1:
            try:
                outcome = self._outcome(op)
            except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
                raise self._explain(op, error) from error
        self._samples |= zip(op.outputs, outcome.samples, strict=False)

        # The batch and its totals are on every device already.
        inputs = [v for v in op.inputs() if v not in graph.inputs and op.target != TOTAL]
        own = [*op.inputs(1), *op.outputs]
        saves = [own[p] for p in outcome.kept if p < len(own) and own[p] not in graph.inputs]
        cost = self.costs.setdefault(outcome.cost, len(self.costs))
        self.nodes.append(
            Node(op.name, op.call, cost, tuple(inputs), op.outputs, tuple(saves), op.scope)
        )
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

    def _outcome(self, op: Op) -> Outcome:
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
        key = _key(op, operands)
        if key not in self._outcomes:
            self._outcomes[key] = self._try(op, operands)
        outcome = self._outcomes[key]
        real = not any(getattr(operand.sample, "is_meta", False) for operand in operands.values())
        if op.scope == "local" and real:
            # Real masks and indices, so that the ops that read them do what they will in a run.
            with torch.no_grad():
                samples = operators.run(op, self._samples.__getitem__, sizes, _CPU)
            return outcome._replace(samples=samples)
        return outcome

    def _has_gradient(self, op: Op) -> bool:
        return any(self._graph.values[value].needs_grad & 1 for value in op.outputs)

    def _try(self, op: Op, operands: dict[int, Operand]) -> Outcome:
        sizes = self._graph.interface.sizes
        if self._sheet is None:
            return cost_of(Trial(op, operands, sizes, timing.local_device()), None, self.dtype)
        try:
            return cost_of(Trial(op, operands, sizes, _META), self._sheet, self.dtype)
        except (RuntimeError, TypeError):  # its result depends on the data
            return cost_of(Trial(op, operands, sizes, _CPU), self._sheet, self.dtype)

    def _explain(self, op: Op, error: Exception) -> AutopartError:
        where = f"{op.name} in {self._graph.calls[op.call].path or 'the model'}"
        if isinstance(error, torch.OutOfMemoryError):
            return AutopartError(
                f"{where} does not fit on the device by itself. Use a smaller microbatch."
            )
        return AutopartError(
            f"Cannot run {where}: {first_line(error)}\n"
            "Check the example batch, its length and the dtype."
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
