"""Adding up the gradients of 16-bit parameters in float32."""

import contextlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autopart.ops.dtypes import is_narrow


class GradientSums:
    """Makes a 16-bit parameter's `.grad` a float32 sum, for as long as a step adds to it.

    torch's optimizers need it in the parameter's dtype. So afterwards it is a rounded copy, and
    the next step goes on from the sum wherever the user has left that copy as it was.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._narrow = [parameter for parameter in parameters if is_narrow(parameter.dtype)]
        self._sum_behind = WeakIdKeyDictionary()  # so that clearing `.grad` frees its sum too

    @contextlib.contextmanager
    def adding(self, left_wide: Container[Tensor] = ()) -> Iterator[None]:
        """Widen the gradients in this scope. Those of `left_wide` stay float32 after it too."""
        trained = [parameter for parameter in self._narrow if parameter.requires_grad]
        for parameter in trained:
            _replace_gradient(parameter, self._widened(parameter.grad), torch.float32)
        try:
            yield
        finally:
            for parameter in trained:
                if parameter in left_wide:
                    parameter.grad_dtype = None  # the user may put one of either dtype there
                else:
                    rounded = self._rounded(parameter.grad, parameter.dtype)
                    _replace_gradient(parameter, rounded, parameter.dtype)

    @torch.no_grad()
    def _widened(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        total = self._sum_behind.pop(gradient, None)
        if total is None:
            return gradient.float()
        # By value, which also finds an edit through `.data`. A zero may be one that the user set.
        is_untouched = (total.to(gradient.dtype) == gradient) & (gradient != 0)
        return torch.where(is_untouched, total, gradient)

    def _rounded(self, total: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        if total is None:
            return None
        rounded = total.to(dtype)
        if not total.is_sparse:
            self._sum_behind[rounded] = total
        return rounded


def _replace_gradient(parameter: Tensor, gradient: Tensor | None, dtype: torch.dtype) -> None:
    parameter.grad = None  # torch changes `grad_dtype` only while there is none
    parameter.grad_dtype = dtype
    parameter.grad = gradient


class SummedUses:
    """Does the same for one backward pass that the user runs over several microbatches.

    `GradientSums` cannot, since no code of ours runs before and after that pass.
    """

    def __init__(self, weight: Tensor) -> None:
        # A float32 node that takes no memory. Autograd casts the gradient on each side of it.
        placeholder = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)
        self._values, self._total = weight.detach(), _GradientTo.apply(weight, placeholder)

    def another(self) -> Tensor:
        """Return the weight for one microbatch. All their gradients meet in float32."""
        return _GradientTo.apply(self._total, self._values)


class _GradientTo(torch.autograd.Function):
    """Gives its second argument's values, and sends their gradient to its first."""

    @staticmethod
    def forward(ctx: Any, receiver: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
