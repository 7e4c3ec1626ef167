"""Dtypes by the names that profiles and manifests store."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def is_narrow(dtype: torch.dtype) -> bool:
    """Say whether a dtype is a float of fewer than 32 bits, whose sums are taken in float32."""
    return dtype.is_floating_point and dtype.itemsize < 4
