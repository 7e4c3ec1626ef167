"""Timing on the device at hand."""

import functools
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autopart.schema.profile import Origin

_MIN_RUNS, _MAX_RUNS, _ENOUGH_SECONDS = 2, 9, 0.02


def local_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def origin_of(device: torch.device) -> Origin:
    version = torch.__version__.partition("+")[0]
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        return Origin("measured", found.name, True, found.total_memory, version)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Origin("measured", _processor_name(), False, memory, version, torch.get_num_threads())


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return f"{platform.machine()} CPU"


def median_seconds(prepare: Callable[[], Callable[[], Any] | None], device: torch.device) -> float:
    """Time what `prepare` returns, anew for each run. The caller has warmed the op up."""
    samples: list[float] = []
    while len(samples) < _MIN_RUNS or (len(samples) < _MAX_RUNS and sum(samples) < _ENOUGH_SECONDS):
        run = prepare()
        if run is None:
            return 0.0
        samples.append(_seconds(run, device))
    return statistics.median_low(samples)


def _seconds(run: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    before.record()
    run()
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / 1e3


@functools.cache
def engine_start_seconds(device: torch.device) -> float:
    """Return the cost of starting autograd, which a stage pays once and not for every op."""
    leaf = torch.ones(1, device=device, requires_grad=True)

    def run() -> Any:
        return torch.autograd.grad([leaf], [leaf], [leaf])

    run()
    return median_seconds(lambda: run, device)
