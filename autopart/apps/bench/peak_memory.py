"""The most bytes of live tensors on a device, as its allocator counts them."""

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from autopart.compat import internals
from autopart.process.environment import environment_defaults


def peak_bytes(work: Callable[[], object], held: Iterable[Tensor], device: torch.device) -> int:
    """Run `work`, and return the peak. On the CPU, older tensors count only if they are `held`."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device)
    before = sum({internals.storage_key(t): t.untyped_storage().nbytes() for t in held}.values())
    with (
        environment_defaults({"KINETO_LOG_LEVEL": "6"}),  # or the profiler announces itself
        torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler,
    ):
        work()
    return max(itertools.accumulate(internals.allocations(profiler), initial=before))


def reserved_bytes(device: torch.device) -> int:
    """Return the most that a GPU's allocator has held, or on the CPU this whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        # A PROCESS_MEMORY_COUNTERS: its size and a count, then eight amounts, the peak first.
        counters, this_process = (ctypes.c_uint64 * 9)(), ctypes.c_void_p(-1)
        read = ctypes.windll.kernel32.K32GetProcessMemoryInfo
        read(this_process, counters, ctypes.sizeof(counters))
        return int(counters[1])
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
