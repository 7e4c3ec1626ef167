"""Reading and setting `torch.autocast`'s state, which is named by its dtype, or "" if it is off."""

from collections.abc import Callable
from typing import Any

import torch

from autopart.ops.dtypes import dtype_name, dtype_named

DEVICE_TYPES = ("cpu", "cuda")


def state_on(device_type: str) -> str:
    is_on = torch.is_autocast_enabled(device_type)
    return dtype_name(torch.get_autocast_dtype(device_type)) if is_on else ""


def callers_state(preferred: str = "cuda") -> str:
    """Return this thread's state on the preferred type of device, or else on any other."""
    device_types = sorted(DEVICE_TYPES, key=lambda device_type: device_type != preferred)
    return next(filter(None, map(state_on, device_types)), "")


class Autocast:
    """`torch.autocast` without its cache of weights, and also for a device that is absent.

    One object can be entered many times, and quickly, since the profiler times that too.
    """

    def __init__(self, state: str, *device_types: str) -> None:
        self._dtype, self._device_types = dtype_named(state) if state else None, device_types

    def __enter__(self) -> None:
        self._was_caching = torch.is_autocast_cache_enabled()
        self._before = []
        torch.set_autocast_cache_enabled(False)
        for kind in self._device_types:
            dtype = torch.get_autocast_dtype(kind)
            self._before.append((kind, torch.is_autocast_enabled(kind), dtype))
            torch.set_autocast_enabled(kind, self._dtype is not None)
            torch.set_autocast_dtype(kind, self._dtype or dtype)

    def __exit__(self, *details: object) -> None:
        torch.set_autocast_cache_enabled(self._was_caching)
        for kind, was_on, dtype in self._before:
            torch.set_autocast_enabled(kind, was_on)
            torch.set_autocast_dtype(kind, dtype)


def around(call: Callable[[], Any], state: str, device_type: str) -> Callable[[], Any]:
    """Return a function that makes a call under autocast. With no state, that is the call."""
    region = Autocast(state, device_type)

    def under_autocast() -> Any:
        with region:
            return call()

    return under_autocast if state else call


def turned_off() -> Autocast:
    return Autocast("", *DEVICE_TYPES)
