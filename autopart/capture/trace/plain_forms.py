"""torch's functions that would fix a size or read a value in a trace, written with plain ops."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor


def _cov(_: FrameType, input: Tensor, *, correction: int = 1, **weights: Any) -> Tensor:
    if any(each is not None for each in weights.values()) or not input.is_floating_point():
        return torch.cov(input, correction=correction, **weights)
    variables = input if input.dim() == 2 else input.reshape(1, -1)
    centred = variables - variables.mean(1, keepdim=True)
    covariance = centred @ centred.T / (variables.shape[1] - correction)
    is_single = isinstance(variables.shape[0], int) and variables.shape[0] == 1
    return covariance[0, 0] if is_single else covariance


def _corrcoef(caller: FrameType, input: Tensor) -> Tensor:
    covariance = _cov(caller, input)
    if not covariance.dim():
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _fill_diagonal(_: FrameType, tensor: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    if wrap or tensor.dim() != 2:
        return tensor.fill_diagonal_(fill_value, wrap)
    tensor.diagonal().fill_(fill_value)
    return tensor


PLAIN_FORMS: dict[Any, Any] = {
    **dict.fromkeys((torch.cov, Tensor.cov), _cov),
    **dict.fromkeys((torch.corrcoef, Tensor.corrcoef), _corrcoef),
    Tensor.fill_diagonal_: _fill_diagonal,
}
