"""The conditions on the sizes under which a pass of generation holds."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from msgspec.structs import replace

from autopart.capture.captured import Captured
from autopart.capture.trace.variant_graph import with_inputs
from autopart.errors import CaptureError
from autopart.ir.graph import Graph
from autopart.ir.sizes import evaluate


def guards_of(captured: Captured) -> tuple[str, ...]:
    return captured.graph.interface.variants[0].guards


def with_call(captured: Captured, **changes: Any) -> Captured:
    """Return a pass with some fields of its one variant changed."""
    interface = captured.graph.interface
    interface = replace(interface, variants=(replace(interface.variants[0], **changes),))
    return dataclasses.replace(captured, graph=replace(captured.graph, interface=interface))


def check_guards(captured: Captured, sizes: Mapping[str, int]) -> None:
    for guard in guards_of(captured):
        if not evaluate(guard, sizes):
            raise CaptureError(f"It runs other code unless {guard}.")


def for_either(first: Captured, second: Captured) -> Captured:
    """Let a trace hold at another's sizes too, if the branch between them changes no result."""
    numbers: dict[Hashable, int] = {}
    if _computed(first.graph, numbers) != _computed(second.graph, numbers):
        return first
    sides = (" and ".join(f"({g})" for g in guards_of(each)) or "True" for each in (first, second))
    return with_call(first, guards=(" or ".join(sides),))


def _computed(graph: Graph, numbers: dict[Hashable, int]) -> tuple[list[int], list[int]]:
    """Number each op by what it computes. Return the numbers of all ops, and of the results."""

    def number(key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    names = graph.inputs | {value: state.name for value, state in graph.interface.state.items()}
    known, made = {value: number(name) for value, name in names.items()}, []
    for op in graph.ops:
        made.append(number(repr(replace(with_inputs(op, known.__getitem__), outputs=()))))
        known |= {value: number((made[-1], at)) for at, value in enumerate(op.outputs)}
    return sorted(made), [known[value] for value in graph.results()]
