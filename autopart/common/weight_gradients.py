"""The weight gradients of matrix products, convolutions and embeddings.

Autograd would make each in a new tensor and then add that to `.grad`, for every microbatch. Here
they go straight into `.grad`, either at once or after the gradients that other stages wait for.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopart.common import internals
from autopart.errors import AutopartError

aten = torch.ops.aten


class _Addition(NamedTuple):
    add: Callable[[Tensor, Tensor, Tensor], object]  # takes the other three
    weight: Tensor
    operand: Tensor
    gradient: Tensor

    def versions(self) -> tuple[int, int]:
        return internals.version(self.operand), internals.version(self.gradient)


class WeightGradients(TorchFunctionMode):
    """Run forward in its scope, and backward in that of `collecting`."""

    def __init__(self, defer: bool) -> None:
        """With `defer`, the weights get their gradients only from `finish`."""
        super().__init__()
        self.defer, self.is_collecting = defer, False
        self.pending: list[tuple[_Addition, tuple[int, int]]] = []
        self._is_suspended = False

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
        """A backward pass outside this, which the model runs itself, is an ordinary one."""
        self.is_collecting = True
        try:
            yield
        finally:
            self.is_collecting = False

    def take(self, addition: _Addition) -> None:
        self.pending.append(
            (addition._replace(operand=addition.operand.detach()), addition.versions())
        )
        if not self.defer:
            self.finish()

    @torch.no_grad()
    def finish(self) -> None:
        while self.pending:
            addition, versions = self.pending.pop()
            add, weight, operand, gradient = addition
            if addition.versions() != versions:
                raise AutopartError(
                    "A layer's input was changed in place before its weight's gradient was "
                    "computed. Clone it in the model, or partition with --schedule 1f1b."
                )
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
            add(weight, operand, gradient)

    def _is_active(self) -> bool:
        is_left_alone = self._is_suspended or internals.is_inside_custom_function()
        return torch.is_grad_enabled() and not is_left_alone

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _HANDLERS and self._is_active() and "out" not in kwargs:
            named = {"input" if name == "self" else name: item for name, item in kwargs.items()}
            if (result := _HANDLERS[func](self, *args, **named)) is not None:
                return result
        return func(*args, **kwargs)


def _is_plain(weight: Any, operand: Tensor) -> bool:
    """Hooks, subclasses, casts and the rarer kinds of tensor are left to autograd."""
    return (
        type(weight) is nn.Parameter
        and weight.requires_grad
        and weight.is_floating_point()
        and weight.layout == operand.layout == torch.strided
        and bool(operand.numel())
        and not internals.has_gradient_hooks(weight)
        and not torch.is_autocast_enabled("cuda" if weight.is_cuda else "cpu")
    )


def _linear(
    sink: WeightGradients, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    if not _is_plain(weight, input) or weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return None
    product = _Product.apply(input.reshape(-1, input.shape[-1]), weight, bias, True, sink)
    return product.view(*input.shape[:-1], len(weight))


def _addmm(
    sink: WeightGradients, input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any
) -> Tensor | None:
    if not _is_plain(mat2, mat1) or any(scale != 1 for scale in scales.values()):
        return None
    return _Product.apply(mat1, mat2, input, False, sink)


def _convolution(
    axes: int,
    sink: WeightGradients,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if isinstance(padding, str) or input.dim() != axes + 2 or not _is_plain(weight, input):
        return None
    given = (
        [each] if isinstance(each, int) else list(each) for each in (stride, padding, dilation)
    )
    spread = [each * (axes // len(each)) for each in given]
    return _Convolution.apply(input, weight, bias, (*spread, False, [0] * axes, groups), sink)


def _embedding(
    sink: WeightGradients,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    # A table with fewer rows than are looked up is no slower to make anew.
    if scale_grad_by_freq or sparse or indices.numel() >= len(weight):
        return None
    return _Lookup.apply(indices, weight, padding_idx, sink) if _is_plain(weight, indices) else None


def _functional_embedding(
    sink: WeightGradients,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    if max_norm is not None:
        return None
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    return _embedding(sink, weight, input, padding, scale_grad_by_freq, sparse)


# Stage files call the first of each, and the profiler the last.
_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    F.embedding: _functional_embedding,
    **dict.fromkeys([torch.embedding, aten.embedding.default], _embedding),
    **dict.fromkeys([F.linear, aten.linear.default], _linear),
    **dict.fromkeys([torch.addmm, aten.addmm.default], _addmm),
    **{
        function: functools.partial(_convolution, axes)
        for axes in (1, 2, 3)
        for function in (getattr(F, f"conv{axes}d"), getattr(aten, f"conv{axes}d").default)
    },
}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transposed: bool,
        sink: WeightGradients,
    ) -> Tensor:
        ctx.save_for_backward(features)
        ctx.settings = weight, None if bias is None else bias.shape, transposed, sink
        matrix = weight.t() if transposed else weight
        return features @ matrix if bias is None else torch.addmm(bias, features, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features,), (weight, bias_shape, transposed, sink) = ctx.saved_tensors, ctx.settings
        of_features = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_features = gradient @ (weight if transposed else weight.t())
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum_to_size(bias_shape)
        if sink.is_collecting:
            add = functools.partial(_add_product, transposed)
            sink.take(_Addition(add, weight, features, gradient))
        else:
            of_weight = gradient.t() @ features if transposed else features.t() @ gradient
        return of_features, of_weight, of_bias, None, None


def _add_product(transposed: bool, weight: Tensor, features: Tensor, gradient: Tensor) -> None:
    left, right = (gradient, features) if transposed else (features, gradient)
    if weight.grad is None:
        weight.grad = torch.empty_like(weight).addmm_(left.t(), right, beta=0)
    else:
        weight.grad.addmm_(left.t(), right)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indices: Tensor, weight: Tensor, padding: int, sink: WeightGradients
    ) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.settings = weight, padding, sink
        found = weight.new_empty(*indices.shape, weight.shape[1])
        torch.index_select(weight, 0, indices.flatten(), out=found.view(-1, weight.shape[1]))
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (indices,), (weight, padding, sink) = ctx.saved_tensors, ctx.settings
        if not sink.is_collecting:
            dense = aten.embedding_dense_backward(gradient, indices, len(weight), padding, False)
            return None, dense, None, None
        sink.take(_Addition(functools.partial(_add_rows, padding), weight, indices, gradient))
        return None, None, None, None


def _add_rows(padding: int, weight: Tensor, indices: Tensor, gradient: Tensor) -> None:
    indices, rows = indices.flatten().long(), gradient.reshape(-1, weight.shape[1])
    if padding >= 0:
        rows = rows.masked_fill((indices == padding)[:, None], 0)
    if weight.element_size() < 4:
        indices, rows = _summed_by_index(indices, rows)
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    # On each kind of device, the one that adds in a fixed order.
    if weight.is_cuda:
        weight.grad.index_put_((indices,), rows, accumulate=True)
    else:
        weight.grad.index_add_(0, indices, rows)


def _summed_by_index(indices: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Added one by one in half precision, a frequent index's rows would be rounded away.

    The shapes stay, with rows of zeros to spare, so that a GPU's host need not wait for a count.
    """
    ordered = indices.sort().values
    firsts = torch.searchsorted(ordered, indices)
    sums = aten.embedding_dense_backward(rows.float(), firsts, len(indices), -1, False)
    return ordered, sums.to(rows.dtype)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Any,
        sink: WeightGradients,
    ) -> Tensor:
        ctx.save_for_backward(features)
        ctx.settings = weight, settings, sink
        return torch.convolution(features, weight, bias, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features,), (weight, settings, sink) = ctx.saved_tensors, ctx.settings
        wanted = [ctx.needs_input_grad[0], not sink.is_collecting, False]
        found = [None, None]
        if any(wanted):
            found = aten.convolution_backward(gradient, features, weight, None, *settings, wanted)
        if sink.is_collecting:
            add = functools.partial(_add_convolved, settings)
            sink.take(_Addition(add, weight, features, gradient))
        # Asking the kernel for the bias's gradient would make it compute the weight's too.
        of_bias = gradient.sum([0, *range(2, gradient.dim())]) if ctx.needs_input_grad[2] else None
        return found[0] if wanted[0] else None, found[1] if wanted[1] else None, of_bias, None, None


def _add_convolved(settings: Any, weight: Tensor, features: Tensor, gradient: Tensor) -> None:
    stride, padding, dilation, *_, groups = settings
    is_dense = weight.is_contiguous() and (weight.grad is None or weight.grad.is_contiguous())
    is_simple = weight.is_cpu and weight.dim() == 4 and groups == 1 and is_dense
    # With fewer positions than filters, the patches are smaller than a new gradient would be.
    if is_simple and gradient.numel() <= len(weight) ** 2:
        patches = F.unfold(features, weight.shape[2:], dilation, padding, stride)
        filters, patches = (t.transpose(0, 1).flatten(1) for t in (gradient, patches))
        is_first = weight.grad is None
        weight.grad = torch.empty_like(weight) if weight.grad is None else weight.grad
        weight.grad.view(len(weight), -1).addmm_(filters, patches.t(), beta=0 if is_first else 1)
        return
    wanted = [False, True, False]
    computed = aten.convolution_backward(gradient, features, weight, None, *settings, wanted)[1]
    if weight.grad is not None:
        weight.grad += computed
    elif computed.stride() == weight.stride():
        weight.grad = computed
    else:
        weight.grad = torch.empty_like(weight).copy_(computed)
