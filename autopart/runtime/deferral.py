"""Splitting backward: the gradients that other stages wait for now, the weights' later."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = {F.conv1d: 1, F.conv2d: 2, F.conv3d: 3}
_CONVOLUTION_DEFAULTS = {
    "input": None,
    "weight": None,
    "bias": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
}


class Deferral(TorchFunctionMode):
    """In its scope, matrix products and convolutions leave their weights' gradients to `finish`."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def finish(self) -> None:
        while self._pending:
            weight, gradient = self._pending.pop()
            with torch.no_grad():
                computed = gradient()
            weight.backward(computed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and _is_trained(args[1]) and args[1].dim() == 2:
            features, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            flat = features.reshape(-1, features.shape[-1])
            product = _Product.apply(flat, weight, bias, True, self._pending)
            return product.view(*features.shape[:-1], weight.shape[0])
        if func is torch.addmm and not kwargs and len(args) == 3 and _is_trained(args[2]):
            return _Product.apply(args[1], args[2], args[0], False, self._pending)
        if func in _CONVOLUTIONS:
            given = (
                _CONVOLUTION_DEFAULTS
                | dict(zip(_CONVOLUTION_DEFAULTS, args, strict=False))
                | kwargs
            )
            features, weight, bias, *settings, groups = given.values()
            axes = _CONVOLUTIONS[func]
            if (
                _is_trained(weight)
                and features.dim() == axes + 2
                and not isinstance(given["padding"], str)
            ):
                spread = [
                    [each] * axes if isinstance(each, int) else list(each) for each in settings
                ]
                return _Convolution.apply(
                    features, weight, bias, (*spread, False, [0] * axes, groups), self._pending
                )
        return func(*args, **kwargs)


def _is_trained(weight: Any) -> bool:
    return isinstance(weight, nn.Parameter) and weight.requires_grad


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transposed: bool,
        pending: list[Any],
    ) -> Tensor:
        ctx.save_for_backward(features)
        ctx.settings = weight, None if bias is None else bias.shape, transposed, pending
        matrix = weight.t() if transposed else weight
        return features @ matrix if bias is None else torch.addmm(bias, features, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features,), (weight, bias_shape, transposed, pending) = ctx.saved_tensors, ctx.settings
        features = features.detach()
        pending.append(
            (weight, lambda: gradient.t() @ features if transposed else features.t() @ gradient)
        )
        of_features = (
            gradient @ (weight if transposed else weight.t()) if ctx.needs_input_grad[0] else None
        )
        of_bias = gradient.sum_to_size(bias_shape) if ctx.needs_input_grad[2] else None
        return of_features, None, of_bias, None, None


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Any,
        pending: list[Any],
    ) -> Tensor:
        ctx.save_for_backward(features)
        ctx.settings = weight, settings, pending
        return torch.convolution(features, weight, bias, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features,), (weight, settings, pending) = ctx.saved_tensors, ctx.settings
        features = features.detach()

        def gradients(*wanted: bool) -> tuple[Tensor, Tensor, Tensor]:
            return torch.ops.aten.convolution_backward(
                gradient, features, weight, [len(weight)], *settings, wanted
            )

        pending.append((weight, lambda: gradients(False, True, False)[1]))
        needs_features, _, needs_bias = ctx.needs_input_grad[:3]
        of_features, _, of_bias = gradients(needs_features, False, needs_bias)
        return (
            of_features if needs_features else None,
            None,
            of_bias if needs_bias else None,
            None,
            None,
        )
