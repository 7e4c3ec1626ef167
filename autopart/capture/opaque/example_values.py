"""The values that opaque code gets from the example batch, worked out from the trace so far.

Code that reads image grids or offsets fails on numbers that are drawn. But these follow from the
inputs alone, so the ops that lead to them can run without any weight.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from autopart.capture.opaque import markers
from autopart.capture.opaque.probe_operands import probing_device, value_at
from autopart.compat import internals
from autopart.ir.opaque import OpaqueCall
from autopart.ops.opaque_code import run_opaque

_COPIES = (1, 2, 3)


@dataclasses.dataclass(frozen=True)
class ExampleCall:
    """The operands of one call, as far as they are known."""

    sizes: dict[Any, int]  # by symbol, also those of the batch's other inputs
    tensors: dict[int, Tensor]  # by position


@dataclasses.dataclass(frozen=True)
class Example:
    """The example batch beside a trace of it."""

    inputs: Sequence[tuple[Tensor, Tensor, int]]  # each traced and real, with the axis of its items
    node_of: Callable[[Tensor], fx.Node | None]
    constant_at: Callable[[fx.Node], Any]


def example_calls(
    example: Example, operands: Sequence[Tensor], earlier: Sequence[OpaqueCall]
) -> Callable[[], list[ExampleCall]]:
    """Call this within a trace, and what it returns after that has ended.

    That gives the call for the example, and for copies of it laid end to end. It gives none if an
    operand that holds whole numbers needs a weight.
    """
    inputs = [(example.node_of(traced), *rest) for traced, *rest in example.inputs]
    nodes = {index: example.node_of(tensor) for index, tensor in enumerate(operands)}
    needed = {index for index, tensor in enumerate(operands) if not tensor.is_floating_point()}

    def calls() -> list[ExampleCall]:
        found = []
        for copies in _COPIES:
            given = {node: _repeated(real, axis, copies) for node, real, axis in inputs}
            evaluator = _Evaluator(given, earlier, example.constant_at)
            try:
                with torch.no_grad():
                    values = {i: evaluator.value(node) for i, node in nodes.items() if node}
            except Exception:  # copies of an input that has no items, or no example of this call
                break
            known = {i: value for i, value in values.items() if isinstance(value, Tensor)}
            if not needed <= known.keys():
                break
            moved = {i: tensor.to(probing_device()) for i, tensor in known.items()}
            found.append(ExampleCall(evaluator.sizes, moved))
        return found

    return calls


def _repeated(tensor: Any, axis: Any, copies: int) -> Tensor:
    tensor = tensor.detach().cpu()
    return torch.cat([tensor] * copies, axis) if tensor.dim() else tensor.clone()


class _Unknown:
    """The value of whatever needs a weight."""


class _Evaluator:
    def __init__(
        self,
        inputs: Mapping[Any, Tensor],
        opaque_calls: Sequence[OpaqueCall],
        constant_at: Callable[[fx.Node], Any],
    ) -> None:
        self.sizes: dict[Any, int] = {}
        self._values: dict[fx.Node, Any] = dict(inputs)
        self._opaque_calls, self._constant_at = opaque_calls, constant_at
        for node, tensor in inputs.items():
            self._note_sizes(node, tensor)

    def value(self, last: fx.Node) -> Any:
        """Run all that can be up to a node, and not just its ancestors: ops may write in place."""
        for node in last.graph.nodes:
            if node not in self._values:
                self._values[node] = self._run(node)
                self._note_sizes(node, self._values[node])
            if node is last:
                break
        return self._values[last]

    def _run(self, node: fx.Node) -> Any:
        traced = node.meta.get("val")
        if isinstance(traced, torch.SymInt):
            size = internals.expression_of(traced)
            if size.free_symbols <= self.sizes.keys():
                return value_at(size, self.sizes)
        if node.op == "get_attr":
            constant = self._constant_at(node)
            is_real = type(constant) is Tensor and not constant.is_meta
            return constant.detach().to("cpu", copy=True) if is_real else _Unknown
        target = str(node.target)
        if node.op != "call_function" or target == markers.DECISION or "aten._assert" in target:
            return _Unknown
        operands = node.args[:4] if target == markers.OPAQUE else node.args
        args, kwargs = fx.node.map_arg((operands, node.kwargs), self._values.__getitem__)
        if any(leaf is _Unknown for leaf in internals.tree_leaves((list(args), dict(kwargs)))):
            return _Unknown
        if target == markers.OPAQUE:
            key, tensors, numbers, _ = cast(Any, args)
            call = self._opaque_calls[key]
            arguments = {"tensors": tensors, "numbers": numbers, "state": [], "training": False}
            return run_opaque(call, arguments) if call.is_pure else _Unknown
        # A trace also holds calls that set modes, such as whether gradients are taken.
        is_op = internals.is_operator(node.target) or target.startswith("<built-in function")
        is_op = is_op and (bool(node.all_input_nodes) or isinstance(traced, Tensor))
        return node.target(*args, **kwargs) if is_op else _Unknown  # type: ignore[operator]

    def _note_sizes(self, node: fx.Node, value: Any) -> None:
        traced: Any = node.meta.get("val")
        if isinstance(traced, Tensor) and isinstance(value, Tensor):
            pairs = list(zip(traced.shape, value.shape, strict=True))
        else:
            pairs = [(traced, value)] if type(value) is int else []
        for size, actual in pairs:
            if isinstance(size, torch.SymInt):
                factor, symbol = internals.expression_of(size).as_coeff_Mul()
                if symbol.is_Symbol:
                    self.sizes.setdefault(symbol, actual // int(factor))
