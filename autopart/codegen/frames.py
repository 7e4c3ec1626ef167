"""A stage's ops nested by the module calls that they came from."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from autopart.codegen.hoisting import hoisted
from autopart.ir.graph import Condition, Graph, Op, united
from autopart.ir.interface import VariantSet
from autopart.ir.module_paths import block_index, is_list_member, is_within


@dataclasses.dataclass(eq=False)
class Frame:
    """One call of a module, or as much of it as lies in the stage. It becomes one method."""

    call: int
    path: str
    items: list["Item"] = dataclasses.field(default_factory=list)
    results: list[int] = dataclasses.field(default_factory=list)
    conditions: tuple[Condition, ...] = ()  # its caller tests them, so its own ops have none
    is_layer: bool = False
    is_part: bool = False
    is_hoisted: bool = False  # a layer that is called from outside the block that holds it

    @property
    def ops(self) -> list[Op]:
        return [op for item in self.items for op in ops_of(item)]

    @property
    def variants(self) -> VariantSet:
        return functools.reduce(operator.or_, (item.variants for item in self.items), 0)

    @property
    def outputs(self) -> list[int]:
        return self.results

    @functools.cached_property
    def reads(self) -> list[int]:
        """The values that it takes from outside, its own parameters among them."""
        made = {value for op in self.ops for value in op.outputs}
        read = [*(value for item in self.items for value in _inputs(item)), *self.results]
        return [value for value in dict.fromkeys(read) if value not in made]

    def descendants(self) -> list["Frame"]:
        children = (item for item in self.items if isinstance(item, Frame))
        return [frame for child in children for frame in (child, *child.descendants())]


Item = Op | Frame


def nest(graph: Graph, ops: list[Op], results: list[int], recomputed: Collection[str]) -> Frame:
    """`recomputed` are modules that the runtime wraps, so that each must keep its `forward`."""
    root = Frame(0, "", results=results)
    stack = [root]
    for op, chain in hoisted(graph, ops):
        depth = next((d for d, f in enumerate(stack) if chain[d : d + 1] != [f.call]), len(stack))
        del stack[depth:]
        for call in chain[depth:]:
            frame = Frame(call, graph.calls[call].path)
            frame.is_hoisted = graph.calls[call].parent != stack[-1].call
            stack[-1].items.append(frame)
            stack.append(frame)
        stack[-1].items.append(op)
    everywhere, here = _placed_in_calls(graph, graph.ops), _placed_in_calls(graph, ops)
    for frame in root.descendants():
        frame.is_part = here[frame.call] < everywhere[frame.call]
    _dissolve(graph, root, recomputed)
    _hoist_conditions(root)
    _settle_results(root)

    frames = root.descendants()
    unlike_layers = {frame.path for frame in frames if not _acts_as_layer(graph, frame)}
    for frame in frames:
        frame.is_layer = frame.path not in unlike_layers
    return root


def own_name(graph: Graph, value: int, path: str) -> str | None:
    """Return the name under which a module holds a parameter or buffer, if it does."""
    state = graph.interface.state.get(value)
    names = [name for name in state.names if is_within(name, path)] if state else []
    return min(names, key=lambda name: name.count("."), default=None)


def ops_of(item: Item) -> list[Op]:
    return item.ops if isinstance(item, Frame) else [item]


def _inputs(item: Item) -> list[int]:
    if isinstance(item, Op):
        return item.inputs()
    return [
        *(v for inner in item.items for v in _inputs(inner)),
        *(c.value for c in item.conditions),
    ]


def _placed_in_calls(graph: Graph, ops: Sequence[Op]) -> collections.Counter[int]:
    counts: collections.Counter[int] = collections.Counter()
    for call, count in collections.Counter(op.call for op in ops if op.scope == "placed").items():
        counts.update(dict.fromkeys(graph.call_chain(call), count))
    return counts


def _dissolve(graph: Graph, frame: Frame, recomputed: Collection[str]) -> None:
    """Replace with their contents the calls whose classes would say nothing."""
    items: list[Item] = []
    for item in frame.items:
        if isinstance(item, Frame):
            _dissolve(graph, item, recomputed)
        if isinstance(item, Frame) and _says_nothing(graph, item, recomputed):
            items += item.items
        else:
            items.append(item)
    frame.items = items


def _says_nothing(graph: Graph, frame: Frame, recomputed: Collection[str]) -> bool:
    ops = frame.ops
    if any(op.opaque and op.opaque.module == frame.path for op in ops):
        return True  # its class is the original's
    if len(ops) == 1 and not graph.interface.state.keys() & ops[0].inputs():
        return True
    is_listed = is_list_member(frame.path)
    if graph.modules[frame.path].class_name == "Sequential" and not is_listed:
        return frame.path not in recomputed
    if not frame.is_part or frame.path in recomputed:
        return False
    only_repeats = len(frame.items) <= 2 and all(op.scope != "placed" for op in ops)
    holds_blocks = any(block_index(inner.path) is not None for inner in frame.descendants())
    return only_repeats or (
        block_index(frame.path) is None and (holds_blocks or len(frame.items) == 1)
    )


def _hoist_conditions(frame: Frame) -> None:
    for child in (item for item in frame.items if isinstance(item, Frame)):
        common = united(condition for op in child.ops for condition in op.conditions)
        if common and all(op.conditions == _narrowed(common, op.variants) for op in child.ops):
            child.conditions = common
            for inner in (child, *child.descendants()):
                inner.items = [replace(i, when=()) if isinstance(i, Op) else i for i in inner.items]
        else:
            _hoist_conditions(child)


def _narrowed(conditions: Sequence[Condition], variants: VariantSet) -> tuple[Condition, ...]:
    return tuple(
        replace(c, variants=c.variants & variants) for c in conditions if c.variants & variants
    )


def _settle_results(frame: Frame) -> None:
    needed = set(frame.results)
    for item in reversed(frame.items):
        if isinstance(item, Frame):
            item.results = [value for op in item.ops for value in op.outputs if value in needed]
            _settle_results(item)
        needed.update(_inputs(item))


def _acts_as_layer(graph: Graph, frame: Frame) -> bool:
    if not graph.modules[frame.path].layer or frame.results != list(frame.ops[-1].outputs):
        return False
    foreign = [value for value in frame.reads if own_name(graph, value, frame.path) is None]
    return len(foreign) == 1 and all(op.writes for op in frame.ops[:-1])
