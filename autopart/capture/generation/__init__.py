"""A Transformers model -> the graphs of prefill and decode. Read `passes.py` first."""

from autopart.capture.generation.examples import with_sizes
from autopart.capture.generation.passes import CapturedPasses, capture_passes

__all__ = ["CapturedPasses", "capture_passes", "with_sizes"]
