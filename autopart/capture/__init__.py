"""A model and an example batch -> a Graph that holds every variant of the call.

Read `variants.py` first, and then `tracer.py`. Each variant goes through `trace/`, `control_flow/`
and `passes/`. Where a trace cannot follow a module, `opaque/` stands in for it. `generation/`
captures prefill and decode.
"""

from autopart.capture.captured import Captured
from autopart.capture.variants import capture

__all__ = ["Captured", "capture"]
