"""Elementwise work on many tensors in few kernels. torch offers that only under private names."""

import torch
from torch import Tensor


def divide_(tensors: list[Tensor], divisor: float) -> None:
    if tensors:
        torch._foreach_div_(tensors, divisor)


def copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def multiply_(tensors: list[Tensor], factor: Tensor | float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)
