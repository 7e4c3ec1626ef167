"""Capturing for one type of device, where the model tells them apart."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable

import torch
from msgspec.structs import replace

from autopart.capture.captured import Captured
from autopart.capture.trace.device import Question, TracedDevice, TypeNeeded
from autopart.errors import AutopartWarning, CaptureError


def for_device_type(
    capture: Callable[[TracedDevice], Captured], target: str, autocast: str
) -> Captured:
    """Return the target's capture, marked with its type unless the other type's is the same."""
    if found := _for_any_type(capture, target, autocast):
        return found
    other_type = "cpu" if target == "cuda" else "cuda"
    own, other = capture(device := TracedDevice(target, target, autocast)), None
    with contextlib.suppress(CaptureError), warnings.catch_warnings(action="ignore"):
        other = capture(TracedDevice(target, other_type, autocast))
    if other and _are_same(own, other):
        return own
    is_written_for_cpu = device.questions == {Question.CPU_AUTOCAST}
    if other and target == "cuda" and is_written_for_cpu and not torch.cuda.is_available():
        return _only_for(
            "cpu",
            other,
            'The model has a torch.autocast("cpu"), which does nothing on a GPU, so the stages run '
            "only on a CPU. For a GPU, write torch.autocast(x.device.type, dtype).",
        )
    return _only_for(
        target,
        own,
        "What the model computes depends on the type of its device. The stages hold what it does "
        f"on {target}, and run only there.",
    )


def _for_any_type(
    capture: Callable[[TracedDevice], Captured], target: str, autocast: str
) -> Captured | None:
    """Return the capture of a model that at most passes its device on."""
    unseen = TracedDevice(target, None, autocast)
    try:
        found = capture(unseen)
    except TypeNeeded:
        return None
    except CaptureError:
        if unseen.was_read:
            return None
        raise
    if not unseen.was_read:
        return found
    # What stood for the device is no `torch.device`, and `isinstance` can tell without a sign.
    with warnings.catch_warnings(action="ignore"):
        real = capture(TracedDevice(target, "cpu", autocast))
    return found if _are_same(found, real) else None


def _are_same(first: Captured, second: Captured) -> bool:
    return first.graph == second.graph and all(
        tensor.equal(second.constants[name]) for name, tensor in first.constants.items()
    )


def _only_for(device_type: str, captured: Captured, warning: str) -> Captured:
    warnings.warn(warning, AutopartWarning, stacklevel=3)
    interface = replace(captured.graph.interface, device_type=device_type)
    return dataclasses.replace(captured, graph=replace(captured.graph, interface=interface))
