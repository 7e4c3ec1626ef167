"""Compiled code's float32 products on AMD's processors, where MKL leaves AVX-512 unused.

torch also holds oneDNN, which uses it. Its product is private, and inductor calls it only for
frozen weights.
"""

import dataclasses
import functools
import platform
from pathlib import Path

import torch
from torch import Tensor

from autopart.common.layers import Convolution, Layer, Product, add_in_pieces

_FEW_ROWS = 32  # up to which adding to the weight's gradient takes longer than the product
_SMALLEST_WEIGHT = 2**14  # below which the call takes longer than it saves
_POINTWISE = Convolution(stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1)


@functools.cache
def is_faster() -> bool:
    info = Path("/proc/cpuinfo")
    return (
        "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def fastest(layer: Layer, weight: Tensor, bias: Tensor | None, result: Tensor) -> Layer:
    """Return the layer to compile in the place of one that gave `result`."""
    is_float32 = weight.is_cpu and weight.dtype == result.dtype == torch.float32
    if not is_float32 or weight.numel() < _SMALLEST_WEIGHT or not is_faster():
        return layer
    if isinstance(layer, Product) and (bias is None or bias.shape == result.shape[-1:]):
        return OneDnnProduct(layer.is_transposed)
    if layer == _POINTWISE and weight.shape[2:] == (1, 1) and weight.is_contiguous():
        return OneDnnPointwise(*dataclasses.astuple(_POINTWISE))
    return layer


@dataclasses.dataclass(frozen=True)
class OneDnnProduct(Product):
    def forward(self, operand: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        matrix = weight.t() if self.is_transposed else weight
        return torch.ops.autopart.onednn_product(operand, matrix, bias)

    def input_gradient(self, operand: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        matrix = weight if self.is_transposed else weight.t()
        return torch.ops.autopart.onednn_product(gradient, matrix, None)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
        if len(right) <= _FEW_ROWS:
            super().add_product(total, left, right, overwrite)
        else:
            add_in_pieces(total, left, _dense(right), overwrite, _product)


@dataclasses.dataclass(frozen=True)
class OneDnnPointwise(Convolution):
    """A convolution with filters of 1 x 1, which is a product for each image."""

    def forward(self, operand: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = torch.ops.autopart.onednn_pointwise(weight.flatten(1), operand)
        return result if bias is None else result + bias[:, None, None]

    def input_gradient(self, operand: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        return torch.ops.autopart.onednn_pointwise(weight.flatten(1).t(), gradient)

    def add_weight_gradient(self, weight: Tensor, operand: Tensor, gradient: Tensor) -> None:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        for image, filtered in zip(operand.flatten(2), gradient.flatten(2), strict=True):
            add_in_pieces(weight.grad[:, :, 0, 0], filtered, _dense(image.t()), False, _product)


def _dense(matrix: Tensor) -> Tensor:
    """For any other layout oneDNN has only its slow reference code."""
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    rows = left.reshape(-1, left.shape[-1])
    product = torch.ops.mkldnn._linear_pointwise(rows, _dense(right).t(), bias, "none", [], "")
    return product.view(*left.shape[:-1], right.shape[1])


def _empty_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[1])


def _pointwise(filters: Tensor, images: Tensor) -> Tensor:
    filters = filters.contiguous()
    products = [_product(filters, image) for image in images.flatten(2)]
    joined = products[0] if len(products) == 1 else torch.stack(products)
    return joined.view(len(images), len(filters), *images.shape[2:])


def _empty_pointwise(filters: Tensor, images: Tensor) -> Tensor:
    return images.new_empty(images.shape[0], filters.shape[0], *images.shape[2:])


for _name, _schema, _kernel, _fake in (
    ("product", "(Tensor left, Tensor right, Tensor? bias) -> Tensor", _product, _empty_product),
    ("pointwise", "(Tensor filters, Tensor images) -> Tensor", _pointwise, _empty_pointwise),
):
    torch.library.define(f"autopart::onednn_{_name}", _schema)
    torch.library.impl(f"autopart::onednn_{_name}", "cpu", _kernel)
    torch.library.register_fake(f"autopart::onednn_{_name}", _fake)
