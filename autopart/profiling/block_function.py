"""Some ops of a Graph as one Python function of their tensors, as a stage file would run them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.compat import internals
from autopart.ir.graph import SELECT, Argument, Choice, Op, Ref, atoms_of
from autopart.kernels import standalone, standalone_calls
from autopart.kernels.rewrite import Rewrite
from autopart.ops import operators
from autopart.ops.dtypes import dtype_named
from autopart.ops.operators import FIRST_VARIANT
from autopart.profiling import machine
from autopart.profiling.op_trial import Operand
from autopart.profiling.walk import Walk


class BlockFunction:
    """`function` takes a tensor for each of `operands`, and returns what other ops read."""

    def __init__(
        self, rewrite: Rewrite, walk: Walk, run: Sequence[int], faster: Mapping[int, Op | None]
    ) -> None:
        """`faster` has what a stage runs in place of some ops, or None if it leaves one out."""
        self._source = functools.partial(rewrite.chosen, variant=FIRST_VARIANT)
        graph = rewrite.graph
        self._sizes, self._device = graph.interface.sizes, machine.local_device()
        self._known = {v: each for index in run for v, each in walk.visits[index].operands.items()}
        self._names: dict[str, Any] = {}
        self._made: set[int] = set()
        self.operands: dict[int, Operand] = {}
        self.ops = [op for index in run if (op := faster.get(index, graph.ops[index]))]
        members = set(run)
        later = (op for i, op in enumerate(graph.ops) if i not in members and op.target != SELECT)
        read = [value for op in later for value in op.inputs(FIRST_VARIANT)]
        loss = graph.interface.variants[0].loss
        read += graph.results() if loss is None else [loss]
        kept = set(map(self._source, read))

        lines = []
        last_reader = {self._source(v): op for op in self.ops for v in op.inputs(FIRST_VARIANT)}
        for autocast, ops in itertools.groupby(self.ops, lambda op: op.autocast):
            body = []
            for op in ops:
                body.append(self._line(op))
                # Or each result would need fresh memory, which is not in the cache.
                dead = self._made.intersection(map(self._source, op.inputs(FIRST_VARIANT))) - kept
                body += [f"del v{value}" for value in sorted(dead) if last_reader[value] is op]
            lines += [f"with {self._region(autocast)}: {'; '.join(body)}"] if autocast else body
        written = {self._source(value) for op in self.ops for value in op.writes}
        written -= graph.inputs.keys()  # a cache, which the stages do not copy either
        copies = [f"v{value} = v{value}.clone()" for value in written & self.operands.keys()]
        results = ", ".join(f"v{value}" for value in sorted(self._made & kept))
        formals = ", ".join(f"v{value}" for value in self.operands)
        source = [f"def block({formals}):", *copies, *lines, f"return [{results}]"]
        exec("\n    ".join(source), self._names)
        self.function: Callable[..., list[Any]] = self._names["block"]

    def _constant(self, item: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = item
        return name

    def _spelled(self, argument: Argument) -> str:
        if isinstance(argument, Choice):
            return self._spelled(next(atoms_of(argument, FIRST_VARIANT)))
        if isinstance(argument, tuple):
            return f"[{', '.join(map(self._spelled, argument))}]"
        if not isinstance(argument, Ref):
            item = operators.concrete(argument, self._known.get, self._sizes, self._device)
            return self._constant(item)
        operand, value = self._known[argument.value], self._source(argument.value)
        if not isinstance(operand.sample, Tensor):
            return self._constant(operand.sample)
        if value not in self._made:
            self.operands.setdefault(value, operand)
        return f"v{value}"

    def _call(self, op: Op) -> str:
        if standalone_calls.is_standalone(op):
            function = getattr(standalone, op.name)
            given = [(name, not name.isdigit(), item) for name, item in op.arguments.items()]
        else:
            function = operators.resolve(op.target)
            given = [
                (formal.name, formal.keyword_only, op.arguments.get(formal.name, formal.default))
                for formal in internals.formals(function)
            ]
        arguments = (
            f"{name}={self._spelled(item)}" if is_keyword else self._spelled(item)
            for name, is_keyword, item in given
        )
        return f"{self._constant(function)}({', '.join(arguments)})"

    def _line(self, op: Op) -> str:
        line, targets = self._call(op), ", ".join(f"v{value}" for value in op.outputs)
        if op.outputs and op.is_in_place:
            line += f"; {targets} = {self._spelled(Ref(op.writes[0]))}"
        elif op.outputs:
            line = f"[{targets}] = {line}" if op.returns_list else f"{targets} = {line}"
        self._made.update(op.outputs)
        return line

    def _region(self, autocast: str) -> str:
        settings = map(self._constant, (self._device.type, dtype_named(autocast)))
        return f"{self._constant(torch.autocast)}({', '.join(settings)}, cache_enabled=False)"
