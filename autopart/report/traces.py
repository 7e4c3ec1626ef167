"""Steps, simulated or measured, in the format of Perfetto and of Chrome's tracing."""

from collections.abc import Iterable
from typing import Any

from autopart.ir.measurement import Measurement
from autopart.ir.plan import Plan
from autopart.ir.schedule import CLOSING, SEND, WAIT, Event

_WORK, _SENDING = 0, 1  # a device's tracks


def simulated(plan: Plan, events: Iterable[Event]) -> dict[str, Any]:
    """Return the trace of one simulated step, or of two periods, with a process for each device."""
    found = [
        _named("process_name", pp_rank, f"device {pp_rank}") for pp_rank in range(plan.pp_size)
    ]
    for track, name in ((_WORK, "work"), (_SENDING, "sending")):
        found += [_named("thread_name", pp_rank, name, track) for pp_rank in range(plan.pp_size)]
    for device, action, start, stop, step in events:
        span = _span(str(action), device, start, stop, action.words)
        if plan.staleness:
            span["args"]["step"] = step
        is_sent = action.kind == SEND
        found.append(span | ({"cat": "transfer", "tid": _SENDING} if is_sent else {}))
    return {"traceEvents": found, "displayTimeUnit": "ms"}


def measured(measurement: Measurement) -> dict[str, Any]:
    """Return the trace of the timed steps, laid end to end, with a process for each rank."""
    found, first = [], min(rank.steps[0].start for rank in measurement.ranks)
    for number, rank in enumerate(measurement.ranks):
        found.append(_named("process_name", number, f"rank {number}"))
        offset = 0.0
        for step, seconds in zip(rank.steps, measurement.step_times, strict=True):
            offset = step.start - first if measurement.plan.staleness else offset
            for span in step.spans:
                idle = "waiting" if span.name.startswith(WAIT) else "transfer"
                idle = "closing" if span.name in CLOSING else idle
                what = span.work.words if span.work else ""
                event = _span(span.name, number, offset + span.start, offset + span.stop, what)
                found.append(event if span.work else event | {"cat": idle})
            offset += seconds
    return {"traceEvents": found, "displayTimeUnit": "ms"}


def _named(kind: str, process: int, name: str, track: int = _WORK) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": process, "tid": track, "args": {"name": name}}


def _span(name: str, process: int, start: float, stop: float, what: str) -> dict[str, Any]:
    # Both ends are rounded, so that neighbours never overlap.
    first, last = round(1e6 * start, 3), round(1e6 * stop, 3)
    return {
        "ph": "X",
        "name": name,
        "cat": "compute",
        "pid": process,
        "tid": _WORK,
        "ts": first,
        "dur": round(last - first, 3),
        "args": {"what": what} if what else {},
    }
