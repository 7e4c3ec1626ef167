"""The geometry of the page's block map and timeline."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autopart.ir.module_paths import is_list_member
from autopart.ir.plan import Plan
from autopart.ir.schedule import SEND, Event
from autopart.ir.units import format_seconds

_MOST_BOXES = 2500  # beyond these, a timeline is drawn as lines, without a tooltip for each action
COLUMNS = 2000


class Slice(NamedTuple):
    """The part of a module that one stage runs."""

    stage: int
    device: int
    seconds: float


class Cell(NamedTuple):
    """One module in the block map."""

    path: str
    label: str
    slices: list[Slice]

    @property
    def devices(self) -> str:
        numbers = list(dict.fromkeys(each.device for each in self.slices))
        return " ".join(map(str, numbers)) if len(numbers) <= 3 else f"{numbers[0]}…{numbers[-1]}"


class Box(NamedTuple):
    """One action in the timeline."""

    kind: str
    left: float  # shares of the step
    width: float
    label: str
    tip: str
    is_pale: bool = False


class Track(NamedTuple):
    """One device's row of the timeline: boxes, or lines where they would be too many."""

    device: int
    boxes: list[Box]
    lines: dict[str, str]  # an SVG path for each kind of action


def device_colour(device: int) -> str:
    """Turning by the golden angle keeps neighbours apart, however many there are."""
    return f"hsl({(210 + 137.508 * device) % 360:.0f} 62% {(74, 82, 68)[device // 8 % 3]}%)"


def block_map(plan: Plan) -> list[tuple[str, list[Cell]]]:
    """Return the model's outer modules in order. Numbered ones share a row, as do those between."""
    slices = collections.defaultdict(list)
    for index, (stage, figures) in enumerate(zip(plan.stages, plan.prediction.stages, strict=True)):
        for path, seconds in figures.parts.items():
            slices[path].append(Slice(index, stage.device, seconds))
    # The ops between a module's children would stand for the whole of it.
    parents = {""} | {path[:at] for path in slices for at, c in enumerate(path) if c == "."}
    paths = [path for path in slices if path not in parents] or list(slices)

    def stack(path: str) -> str:
        return (path.rpartition(".")[0] or "blocks") if is_list_member(path) else ""

    return [
        (name, [Cell(p, p.rpartition(".")[2] if name else p or "model", slices[p]) for p in run])
        for name, run in itertools.groupby(paths, key=stack)
    ]


def tracks(plan: Plan, events: Sequence[Event]) -> list[Track]:
    by_device: list[list[Event]] = [[] for _ in range(plan.pp_size)]
    for event in events:
        if event.action.kind != SEND:
            by_device[event.device].append(event)
    step = span(plan, events)
    if sum(map(len, by_device)) > _MOST_BOXES:
        return [Track(device, [], _lines(own, step)) for device, own in enumerate(by_device)]
    return [
        Track(device, [_box(plan, e, step) for e in own], {})
        for device, own in enumerate(by_device)
    ]


def span(plan: Plan, events: Sequence[Event]) -> float:
    """Return the seconds that the timeline covers."""
    return max(event.stop for event in events) if plan.staleness else plan.prediction.step_time


def _box(plan: Plan, event: Event, step: float) -> Box:
    _, action, start, stop, number = event
    what = f"stage {action.stage}, {action.words}" if action.stage >= 0 else action.words
    tip = f"Step {number}, {what}" if plan.staleness else what.capitalize()
    tip += f": {format_seconds(stop - start)}"
    width = (stop - start) / step
    label = str(action.microbatch) if action.stage >= 0 else ""
    has_room = width > 0.008 * len(label) + 0.004
    return Box(
        action.kind, start / step, width, label if has_room else "", tip, number != plan.staleness
    )


def _lines(events: Iterable[Event], step: float) -> dict[str, str]:
    """Both ends of each action go to the nearest column, so idle time keeps its true share."""
    runs: dict[str, list[list[int]]] = collections.defaultdict(list)
    for event in events:
        start, stop = (round(COLUMNS * end / step) for end in (event.start, event.stop))
        own = runs[event.action.kind]
        if own and own[-1][1] == start:
            own[-1][1] = stop
        elif start < stop:
            own.append([start, stop])
    return {
        kind: "M0 .5"
        + "".join(f"m{b[0] - a[1]} 0h{b[1] - b[0]}" for a, b in itertools.pairwise([[0, 0], *own]))
        for kind, own in runs.items()
    }


def ticks(step: float) -> list[tuple[float, str]]:
    """Return round times along a step: each one's share of it, and its label."""
    power = 10 ** math.floor(math.log10(step / 4))
    gap = next(power * n for n in (1, 2, 5, 10) if step / (power * n) <= 8)
    times = (gap * n for n in range(int(0.96 * step / gap) + 1))
    return [(t / step, f"{t:g} s" if gap >= 0.1 or not t else f"{1e3 * t:g} ms") for t in times]
