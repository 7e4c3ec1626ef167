"""Autocast for ops on the meta device, where `torch.autocast` itself does nothing."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.compat import internals
from autopart.ops import autocast


def with_casts(
    operator: Callable[..., Any], arguments: Mapping[str, Any], state: str
) -> Callable[[], Any]:
    """Return a call that first casts its operands, as a GPU's autocast would."""
    try:
        dtype = _cast_dtype(operator, arguments, state, "cuda")
    except (RuntimeError, AssertionError):  # it asks the GPU, and this host has none
        dtype = _cast_dtype(operator, arguments, state, "cpu")

    def cast(item: Any) -> Any:
        is_eligible = isinstance(item, Tensor) and item.is_floating_point() and item.itemsize <= 4
        return item.to(dtype) if dtype and is_eligible else item

    return lambda: operator(**internals.tree_map(cast, arguments))


def _cast_dtype(
    operator: Callable[..., Any], arguments: Mapping[str, Any], state: str, device_type: str
) -> torch.dtype | None:
    """Return what autocast casts an op's operands to, by trying it on fake tensors."""

    def fake(item: Any) -> Any:
        if isinstance(item, Tensor):
            return torch.empty(item.shape, dtype=item.dtype, device=device_type)
        return torch.device(device_type) if isinstance(item, torch.device) else item

    def result_dtype(state: str) -> torch.dtype | None:
        with internals.FakeTensorMode(), torch.no_grad(), autocast.Autocast(state, device_type):
            results = internals.tensors_in(operator(**internals.tree_map(fake, arguments)))
        return next((result.dtype for result in results if result.is_floating_point()), None)

    dtype = result_dtype(state)
    operands = internals.tensors_in(arguments)
    if len({operand.dtype for operand in operands if operand.is_floating_point()}) > 1:
        # Whether it would promote them by itself cannot be told from a fake kernel.
        return dtype if internals.is_autocast_op(operator) else None
    return dtype if dtype != result_dtype("") else None
