"""The most bytes of live tensors on a device, as its allocator counts them."""

import ctypes
import itertools
import os
import sys
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from autopart.compat import internals


def peak_bytes(work: Callable[[], object], held: Iterable[Tensor], device: torch.device) -> int:
    """`held` is what exists before the work and outlasts it, which only the CPU must be told."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device)
    before = sum({internals.storage_key(t): t.untyped_storage().nbytes() for t in held}.values())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces itself
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        work()
    return max(itertools.accumulate(internals.allocations(profiler), initial=before))


def reserved_bytes(device: torch.device) -> int:
    """Return the most that a GPU's allocator has held, or on the CPU this whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        counters, read = _MemoryCounters(), ctypes.windll.kernel32.K32GetProcessMemoryInfo
        this_process = ctypes.c_void_p(-1)
        read(this_process, ctypes.byref(counters), ctypes.sizeof(counters))
        return counters.peak_working_set
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class _MemoryCounters(ctypes.Structure):
    """Windows's PROCESS_MEMORY_COUNTERS."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("page_faults", ctypes.c_uint32),
        ("peak_working_set", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 7),
    )
