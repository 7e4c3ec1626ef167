"""Telling whether malloc keeps freed memory, in a process that need not import torch."""

import resource


def freed_memory_is_kept(size=2**26):
    """Say whether a large block that was just freed can be written again without page faults."""
    bytearray(b"x") * size
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(b"x") * size
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before <= 16
