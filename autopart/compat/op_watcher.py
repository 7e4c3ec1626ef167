"""Seeing each op as `torch.export` records it, and sparing it repeated work on shapes."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from autopart.compat.internals import (
    SYMBOLIC,
    FakeTensor,
    example_value,
    expression_of,
    formals,
    has_no_values,
    is_operator,
    proxy_tensor,
    storage_key,
    tensors_in,
    tree_leaves,
    tree_map,
)


class _FirstCall(TorchFunctionMode):
    """Has another function answer the first call of an operator."""

    def __init__(self, operator: Any, answer: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._operator, self._answer = operator, answer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self._operator:
            return func(*args, **kwargs or {})
        self._operator = None
        return self._answer(args, kwargs or {})


class OpWatcher:
    """Sees each op that `torch.export` records, and remembers the shapes that ops give.

    Working out symbolic shapes is most of an export's time, and a deep model asks the same
    questions in every block.
    """

    def __init__(
        self, on_op: Callable[[fx.Node, list[Tensor], list[int | None]], None], most_nesting: int
    ) -> None:
        """`on_op` gets the node, its tensor operands, and the operand that each result views."""
        self.inside_op = False
        self._on_op, self._most_nesting = on_op, most_nesting
        self._tracer: Any = None
        self._answers: dict[Hashable, tuple[Any, list[int | None]]] = {}

    def node_of(self, tensor: Tensor) -> fx.Node | None:
        tracer = self._tracer
        slot = proxy_tensor.get_proxy_slot(tensor, tracer, None) if tracer else None
        return slot.proxy.node if slot else None

    def constant_at(self, node: fx.Node) -> Any:
        """Return the tensor that a `get_attr` node reads."""
        return functools.reduce(getattr, str(node.target).split("."), self._tracer.root)

    def watch(self, inputs: list[Any]) -> None:
        """Call this from within a trace. It changes only objects that belong to that trace."""
        mode: Any = proxy_tensor.get_proxy_mode()
        record, self._tracer = mode.__torch_dispatch__, mode.tracer
        # Both cost more than they give here.
        inputs[0].fake_mode.cache_enabled = mode.tracer.record_stack_traces = False

        def watched(_: Any, operator: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
            if self.inside_op or not is_operator(operator) or operator.namespace == "prim":
                return record(operator, kinds, args, kwargs)
            views: list[list[int | None]] = []

            def answer(args: Any, kwargs: Any) -> Any:
                result, viewed = self._answer(operator, args, kwargs)
                views.append(viewed)
                return result

            self.inside_op = True
            try:
                with _FirstCall(operator, answer):
                    result = record(operator, kinds, args, kwargs)
            finally:
                self.inside_op = False
            nodes = (node for node in reversed(mode.tracer.graph.nodes) if node.target is operator)
            if views and (node := next(nodes, None)):  # a constant's `item` leaves none
                self._on_op(node, tensors_in((args, kwargs)), views[0])
            return result

        mode.__torch_dispatch__ = types.MethodType(watched, mode)

    def _answer(self, operator: Any, args: Any, kwargs: Any) -> tuple[Any, list[int | None]]:
        operands = tensors_in((args, kwargs))
        writes = any(formal.written for formal in formals(operator))
        reusable = not writes and all(map(has_no_values, operands))
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        modes = torch.is_grad_enabled(), autocast
        key = (operator, modes, _describe(args), _describe(kwargs))
        if not reusable or key not in self._answers:
            # Handles are leaves, and autograd would refuse to let one be written to.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not writes):
                result = operator(*args, **kwargs)
            sizes = (size for item in tensors_in(result) for size in item.shape)
            if any(
                _nesting(expression_of(s)) > self._most_nesting
                for s in sizes
                if isinstance(s, SYMBOLIC)
            ):
                raise OverflowError("the symbolic sizes grow too intricate to follow")
            storages = [storage_key(operand) for operand in operands]
            viewed = [
                storages.index(storage_key(item)) if storage_key(item) in storages else None
                for item in tensors_in(result)
            ]
            if not reusable or not all(map(_has_known_shape, tree_leaves(result))):
                return result, viewed
            self._answers[key] = result, viewed
        result, viewed = self._answers[key]
        return tree_map(_new_handle, result), viewed


@functools.lru_cache(maxsize=4096)
def _nesting(expression: Any) -> int:
    """Return how deep the roundings in a size go. The time to simplify it explodes with that."""
    return expression.is_Function + max(map(_nesting, expression.args), default=0)


def _describe(item: Any) -> Hashable:
    if isinstance(item, Tensor):
        layout = _describe((*item.shape, *item.stride(), item.storage_offset()))
        return item.dtype, item.requires_grad, layout
    if isinstance(item, SYMBOLIC):
        return expression_of(item)
    if isinstance(item, dict):
        return _describe(list(item.items()))
    if isinstance(item, list | tuple):
        return tuple(map(_describe, item))
    return item if type(item) is int else repr(item)


def _has_known_shape(item: Any) -> bool:
    if not isinstance(item, FakeTensor) or item.constant is not None:
        return False
    return all(example_value(size) is not None for size in item.shape)


def _new_handle(tensor: FakeTensor) -> Tensor:
    """Return another tensor object of the same description, without any symbolic arithmetic."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        handle = Tensor._make_subclass(
            FakeTensor,
            tensor,
            tensor.requires_grad,
            dispatch_device=True,
            device_for_backend_keys=tensor.device,
        )
        handle.__dict__.update(tensor.__dict__)
    return handle
