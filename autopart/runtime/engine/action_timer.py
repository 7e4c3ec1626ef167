"""When each action of a step began and ended on this rank's device."""

import itertools
import time
from typing import Any

import torch

from autopart.ir.measurement import Span


class Timeline:
    """Records named spans. On a GPU they are marked by events, which hold nothing up."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []

    def mark(self, name: str) -> None:
        """End what was going on, and begin this."""
        if self._is_gpu:
            (event := torch.cuda.Event(enable_timing=True)).record()
        self._marks.append((name, event if self._is_gpu else time.perf_counter()))

    def finish(self) -> list[Span]:
        """End the last span, and return them all in seconds from the first."""
        self.mark("")
        first, last = self._marks[0][1], self._marks[-1][1]
        if self._is_gpu:
            last.synchronize()
        seconds = [
            (name, first.elapsed_time(at) / 1e3 if self._is_gpu else at - first)
            for name, at in self._marks
        ]
        return [Span(name, start, stop) for (name, start), (_, stop) in itertools.pairwise(seconds)]
