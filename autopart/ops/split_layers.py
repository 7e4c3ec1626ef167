"""The layers whose input gradient and weight gradient can be computed apart.

They are products, convolutions and embeddings. Each computes in the dtype of its input, and adds
to `weight.grad` in `weight.grad_dtype`. A new one is a `SplitLayer` and an entry in `RECOGNIZERS`.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopart.ops.dtypes import is_narrow

aten = torch.ops.aten

# Where no kernel adds a product to a sum, it is made in chunks of this many elements.
CHUNK_ELEMENTS = 2**20


class SplitLayer(abc.ABC):
    """A kind of layer. `operand` is its input, and `gradient` is that of its result."""

    follows_autocast = True

    @abc.abstractmethod
    def forward(self, operand: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return a tensor that is no view: autograd forbids changing a Function's view in place."""

    @abc.abstractmethod
    def weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def add_weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> None: ...

    def input_gradient(self, operand: Tensor, weight: Tensor, gradient: Tensor) -> Tensor | None:
        return None

    def bias_gradient(self, shape: torch.Size, gradient: Tensor) -> Tensor:
        return gradient.sum_to_size(shape)


def _gradient_dtype(weight: Tensor) -> torch.dtype:
    return weight.grad_dtype or weight.dtype


@dataclasses.dataclass(frozen=True)
class Product(SplitLayer):
    is_transposed: bool  # as `nn.Linear` holds its weight

    def forward(self, operand: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.to(operand.dtype)
        if self.is_transposed:
            return F.linear(operand, weight, bias).detach()
        assert bias is not None
        return torch.addmm(bias, operand, weight)

    def input_gradient(self, operand: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        matrix = weight.to(gradient.dtype)
        matrix = matrix if self.is_transposed else matrix.t()
        if gradient.is_contiguous():
            return gradient @ matrix
        # `matmul` would take one small product for each row of the batch.
        return (gradient.reshape(-1, gradient.shape[-1]) @ matrix).view(operand.shape)

    def _factors(self, operand: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        if operand.dim() != 2:
            operand = operand.reshape(-1, operand.shape[-1])
            gradient = gradient.reshape(-1, gradient.shape[-1])
        return (gradient.t(), operand) if self.is_transposed else (operand.t(), gradient)

    def weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> Tensor:
        return torch.mm(*self._factors(operand, gradient))

    def add_weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> None:
        _add_product(weight, *self._factors(operand, gradient))


def _add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `weight.grad`, which may be wider, with no temporary of its size."""
    total, beta = weight.grad, 1
    if total is None:
        weight.grad = total = torch.empty_like(weight, dtype=_gradient_dtype(weight))
        beta = 0  # what it holds is overwritten
    if total.dim() > 2:
        total = total.view(len(total), -1)
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.dtype == torch.float32 and _widens(total.device, left.dtype):
        torch.addmm(total, left, right, torch.float32, beta=beta, out=total)
    else:
        rows = max(1, CHUNK_ELEMENTS // max(1, total.shape[1]))
        for part, factor in zip(total.split(rows), left.split(rows), strict=True):
            (part.add_ if beta else part.copy_)(factor @ right)


@functools.cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether cuBLAS gives the product of two matrices of this dtype in float32."""
    if device.type == "meta":  # where a GPU's work is counted
        return True
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return False
    first_generation = {torch.float16: 7, torch.bfloat16: 8}.get(dtype)
    generation, _ = torch.cuda.get_device_capability(device)
    return first_generation is not None and generation >= first_generation


@dataclasses.dataclass(frozen=True)
class Lookup(SplitLayer):
    padding: int
    follows_autocast = False

    def forward(self, operand: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.embedding(weight, operand).detach()

    def weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> Tensor:
        return aten.embedding_dense_backward(gradient, operand, len(weight), self.padding, False)

    def add_weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> None:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=_gradient_dtype(weight))
        total, indices = weight.grad, operand.flatten().long()
        rows = gradient.reshape(-1, weight.shape[1]).to(total.dtype)
        if self.padding >= 0:
            rows = rows.masked_fill((indices == self.padding)[:, None], 0)
        if is_narrow(total.dtype):
            indices, rows = _summed_by_index(indices, rows)
        # On each kind of device, the one that adds in a fixed order.
        if total.is_cuda:
            total.index_put_((indices,), rows, accumulate=True)
        else:
            total.index_add_(0, indices, rows)


def _summed_by_index(indices: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Sum each index's rows in float32. Added one by one in 16 bits, they would be rounded away.

    The shapes stay, with rows of zeros to spare, so that a GPU's host need not wait for a count.
    """
    ordered = indices.sort().values
    firsts = torch.searchsorted(ordered, indices)
    sums = aten.embedding_dense_backward(rows.float(), firsts, len(indices), -1, False)
    return ordered, sums.to(rows.dtype)


@dataclasses.dataclass(frozen=True)
class Convolution(SplitLayer):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def _settings(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups

    def forward(self, operand: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.to(operand.dtype)
        return torch.convolution(operand, weight, bias, *self._settings()).detach()

    def _backward(self, operand: Tensor, weight: Tensor, gradient: Tensor, *wanted: bool) -> Any:
        weight = weight.to(gradient.dtype)
        return aten.convolution_backward(gradient, operand, weight, None, *self._settings(), wanted)

    def input_gradient(self, operand: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        return self._backward(operand, weight, gradient, True, False, False)[0]

    def bias_gradient(self, shape: torch.Size, gradient: Tensor) -> Tensor:
        # Asking the kernel for it would make it compute the weight's too.
        return gradient.sum([0, *range(2, gradient.dim())])

    def weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> Tensor:
        return self._backward(operand, weight, gradient, False, True, False)[1]

    def add_weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> None:
        total, dtype = weight.grad, _gradient_dtype(weight)
        is_dense = weight.is_contiguous() and (total is None or total.is_contiguous())
        is_simple = weight.is_cpu and weight.dim() == 4 and self.groups == 1 and is_dense
        # With fewer positions than filters, the patches are smaller than a new gradient would be.
        if is_simple and gradient.numel() <= len(weight) ** 2:
            patches = F.unfold(operand, weight.shape[2:], self.dilation, self.padding, self.stride)
            filters, patches = (t.transpose(0, 1).flatten(1) for t in (gradient, patches))
            _add_product(weight, filters, patches.t())
            return
        computed = self.weight_gradient(weight, operand, gradient)
        if total is not None:
            total += computed
        elif computed.stride() == weight.stride() and computed.dtype == dtype:
            weight.grad = computed
        else:
            weight.grad = torch.empty_like(weight, dtype=dtype).copy_(computed)


class LayerCall(NamedTuple):
    layer: SplitLayer
    operand: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def cast(self, dtype: torch.dtype) -> "LayerCall":
        """Return the call that computes in `dtype`."""
        bias = None if self.bias is None else self.bias.to(dtype)
        return LayerCall(self.layer, self.operand.to(dtype), self.weight, bias)


_LINEAR, _ADDMM = Product(is_transposed=True), Product(is_transposed=False)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> LayerCall | None:
    if weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return None
    return LayerCall(_LINEAR, input, weight, bias)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> LayerCall | None:
    return (
        None
        if any(scale != 1 for scale in scales.values())
        else LayerCall(_ADDMM, mat1, mat2, input)
    )


def _convolution(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> LayerCall | None:
    if isinstance(padding, str) or input.dim() != axes + 2:
        return None

    def for_each_axis(given: Any) -> tuple[int, ...]:
        numbers = tuple(given) if isinstance(given, Sequence) else (given,)
        return numbers * (axes // len(numbers))

    stride, padding, dilation = map(for_each_axis, (stride, padding, dilation))
    return LayerCall(Convolution(stride, padding, dilation, groups), input, weight, bias)


def _embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> LayerCall | None:
    # A table with fewer rows than are looked up is no slower to make anew. A size that may change
    # is not compared, since compiled code would then hold for one side of the comparison only.
    count = indices.numel()
    if scale_grad_by_freq or sparse or (isinstance(count, int) and count >= len(weight)):
        return None
    return LayerCall(Lookup(padding_idx), indices, weight)


def _functional_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> LayerCall | None:
    if max_norm is not None:
        return None
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    return _embedding(weight, input, padding, scale_grad_by_freq, sparse)


# By the function that is called: stage files use the first of each kind, and the profiler the last.
RECOGNIZERS: dict[Any, Callable[..., LayerCall | None]] = {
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


def recognized(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
    """Describe a call of one of `RECOGNIZERS`, unless it is frozen or of a rarer kind."""
    if "out" in kwargs:
        return None
    if "self" in kwargs:
        kwargs = {"input" if name == "self" else name: item for name, item in kwargs.items()}
    call = RECOGNIZERS[function](*args, **kwargs)
    if call is None or not (call.weight.requires_grad and call.weight.is_floating_point()):
        return None
    is_dense = call.weight.layout == call.operand.layout == torch.strided
    return call if is_dense and call.operand.numel() != 0 else None
