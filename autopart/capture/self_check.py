"""Trying capture on a model of our own, so that a change in torch is never blamed on the user's."""

import functools

import torch

from autopart.capture.model.state import state_of
from autopart.capture.opaque.literals import CannotBeOpaqueError
from autopart.capture.opaque.selection import OpaqueModules
from autopart.capture.sample_model import SampleModel
from autopart.capture.trace.decisions import Outcomes
from autopart.capture.trace.device import TracedDevice
from autopart.capture.trace.exporting import Shapes, TraceRequest, trace
from autopart.capture.trace.fx_reader import FxReader
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.compat.versions import VersionError
from autopart.errors import CaptureError, first_line
from autopart.frontend.model_with_loss import ModelWithLoss


@functools.cache
def check_torch() -> None:
    """Raise a `VersionError` unless one small trace notices all that it must."""
    noticed: dict[str, bool] = {}
    failure: BaseException | None = None
    try:
        _trace_sample(noticed)
    except Exception as error:
        failure = error
    if missed := [what for what, is_noticed in noticed.items() if not is_noticed]:
        raise VersionError.of("torch", f"a trace misses {', '.join(missed)}") from failure
    if failure:
        # Capture's own messages speak of the model, and would be taken for the user's.
        cause = failure.__cause__ if isinstance(failure, CaptureError) else failure
        detail = ""
        if cause and not isinstance(cause, CaptureError):
            detail = f" with {type(cause).__name__}: {first_line(cause)}"
        raise VersionError.of("torch", f"tracing autopart's own sample fails{detail}") from failure


def _trace_sample(noticed: dict[str, bool]) -> None:
    model, batch = SampleModel(noticed), {"x": torch.empty(3, 2, device="cpu")}
    opaque_modules, shapes = OpaqueModules(model), Shapes({"x": 0}, 3, ("x",))
    opaque_modules.refuse("", CannotBeOpaqueError("it is the whole model"))
    device = TracedDevice("cuda", "cuda", "")
    original = ModelWithLoss(model, None, batch)
    traced = trace(TraceRequest(original, batch, shapes, True, opaque_modules, device), Outcomes())
    variant = VariantGraph(True, {}, {}, [], traced.output)
    reader = FxReader(traced, [state for state, _ in state_of(model)[0]], {})
    reader.read(variant, ["x"], shapes, {})
    ops = {op.name: op for op in variant.ops}
    noticed |= {
        "module calls": variant.calls[ops["linear"].call].path == "layer",
        "torch.autocast": ops["linear"].autocast == "bfloat16",
        "views": variant.values[ops["t"].outputs[0]].view_of is not None,
        "a branch on a size": bool(traced.observer.conditions),
        "a branch on data": bool(traced.decisions),
    }
