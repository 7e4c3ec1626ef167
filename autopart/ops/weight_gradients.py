"""The weight gradients of matrix products, convolutions and embeddings.

Autograd would make each in a new tensor and then add that to `.grad`, for every microbatch. Here
they go straight into `.grad`, either at once or after the gradients that other stages wait for.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopart.compat import internals
from autopart.errors import AutopartError
from autopart.ops.split_layers import RECOGNIZERS, LayerCall, SplitLayer, recognized


class _Entered(threading.local):
    def __init__(self) -> None:
        self.scopes: list[WeightGradients] = []


_entered = _Entered()


class WeightGradients(TorchFunctionMode):
    """Takes over the weight gradients of the layers that run in its scope.

    Run backward inside `collecting()`. With `defer`, the weights get their gradients in `finish()`.
    """

    def __init__(self, defer: bool) -> None:
        super().__init__()
        self.defer, self.is_collecting = defer, False
        self.pending: list[tuple[SplitLayer, Tensor, Tensor, Tensor, tuple[int, int]]] = []
        self._is_suspended = False

    def __enter__(self) -> Self:
        super().__enter__()
        _entered.scopes.append(self)
        return self

    def __exit__(self, *details: Any) -> None:
        _entered.scopes.pop()
        super().__exit__(*details)

    @staticmethod
    def innermost() -> "WeightGradients":
        return _entered.scopes[-1]

    @staticmethod
    @contextlib.contextmanager
    def stepping_aside() -> Iterator["WeightGradients | None"]:
        """Leave all scopes while compiled code runs. Yield the innermost, if that is active."""
        scopes = list(_entered.scopes)
        for scope in scopes:
            TorchFunctionMode.__exit__(scope, None, None, None)
        try:
            yield scopes[-1] if scopes and scopes[-1]._is_active() else None
        finally:
            for scope in scopes:
                TorchFunctionMode.__enter__(scope)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Leave code alone that may use autograd in ways of its own."""
        before, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = before

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Mark the stage's backward pass. One that the model runs by itself is left to autograd."""
        self.is_collecting = True
        try:
            yield
        finally:
            self.is_collecting = False

    def take(self, layer: SplitLayer, weight: Tensor, operand: Tensor, gradient: Tensor) -> None:
        """Take over the gradient of a weight, from the layer's input and its result's gradient."""
        if self.defer:
            versions = _versions(operand, gradient)
            self.pending.append((layer, weight, operand.detach(), gradient, versions))
        else:
            with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
                _add(layer, weight, operand, gradient)

    @torch.no_grad()
    def finish(self, done: Callable[[Tensor], None] | None = None) -> None:
        """Add the deferred gradients in backward's order. `done` hears of each complete one."""
        uses = collections.Counter(weight for _, weight, *_ in self.pending)
        self.pending.reverse()
        while self.pending:
            layer, weight, operand, gradient, versions = self.pending.pop()
            if _versions(operand, gradient) != versions:
                raise AutopartError(
                    "A layer's input was changed in place before its weight's gradient was "
                    "computed. Clone it in the model, or partition with --schedule 1f1b."
                )
            _add(layer, weight, operand, gradient)
            uses[weight] -= 1
            if done and not uses[weight]:
                done(weight)

    def _is_active(self) -> bool:
        is_left_alone = self._is_suspended or internals.is_inside_custom_function()
        return torch.is_grad_enabled() and not is_left_alone

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in RECOGNIZERS and self._is_active():
            call = recognized(func, args, kwargs)
            if call is not None and is_plain(call.weight) and (call := _as_autocast_runs(call)):
                return _Split.apply(call.operand, call.weight, call.bias, call.layer, self)
        return func(*args, **kwargs)


def _versions(operand: Tensor, gradient: Tensor) -> tuple[int, int]:
    return internals.version(operand), internals.version(gradient)


def _add(layer: SplitLayer, weight: Tensor, operand: Tensor, gradient: Tensor) -> None:
    if (total := weight.grad) is not None and total.is_sparse:
        weight.grad = total.to_dense()
    layer.add_weight_gradient(weight, operand, gradient)


def is_plain(weight: Tensor) -> bool:
    """Say whether a weight's gradient can be taken over. Hooks and subclasses need autograd."""
    return type(weight) is nn.Parameter and not internals.has_gradient_hooks(weight)


def _as_autocast_runs(call: LayerCall) -> LayerCall | None:
    """Cast all but the weight. Return None if the dtypes differ, for torch to refuse them.

    A layer casts its weight in each pass. Autocast would keep a copy for each microbatch in flight.
    """
    layer, operand, weight, _ = call
    if not layer.follows_autocast:
        return call
    device = "cuda" if weight.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or weight.dtype == torch.float64:
        return call if operand.dtype == weight.dtype else None
    if operand.dtype == torch.float64 or not operand.is_floating_point():
        return None
    return call.cast(torch.get_autocast_dtype(device))


class _Split(torch.autograd.Function):
    """A layer whose backward pass hands the weight's gradient to `WeightGradients`."""

    @staticmethod
    def forward(
        ctx: Any,
        operand: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: SplitLayer,
        sink: WeightGradients,
    ) -> Tensor:
        ctx.save_for_backward(operand)
        ctx.settings = weight, None if bias is None else bias.shape, layer, sink
        return layer.forward(operand, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (operand,), (weight, bias_shape, layer, sink) = ctx.saved_tensors, ctx.settings
        needs_operand, _, needs_bias, *_ = ctx.needs_input_grad
        of_operand = of_weight = of_bias = None
        if needs_operand:
            of_operand = layer.input_gradient(operand, weight, gradient)
        if needs_bias:
            of_bias = layer.bias_gradient(bias_shape, gradient)
        if sink.is_collecting:
            sink.take(layer, weight, operand, gradient)
        else:
            of_weight = layer.weight_gradient(weight, operand, gradient)
        return of_operand, of_weight, of_bias, None, None
