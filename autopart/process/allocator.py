"""Making the C library keep freed memory, as torch's allocator for GPUs does.

By default glibc hands each large block back to the kernel. The next tensor then faults every page
in again, which can take ten times as long as writing to it.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
# Once set, glibc no longer adapts its thresholds. These are where it would have taken them.
_RETURNING = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_USERS_OWN = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
_open_scopes: set[object] = set()


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Scopes may overlap in any order. The memory goes back when the last of them ends."""
    _open_scopes.add(scope := object())
    _configure(_KEEPING)
    try:
        yield
    finally:
        _open_scopes.remove(scope)
        if not _open_scopes:
            _configure(_RETURNING)


def _configure(settings: dict[int, int]) -> None:
    is_tuned = os.environ.keys() & _USERS_OWN or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        library = ctypes.CDLL(None)
        for parameter, value in settings.items():
            library.mallopt(parameter, value)
        library.malloc_trim(0)
