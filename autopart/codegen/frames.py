"""A stage's ops nested by the module calls that they came from."""

import dataclasses
import functools
import operator

from autopart.common.names import is_within
from autopart.schema.graph import Graph, Op
from autopart.schema.interface import VariantSet


@dataclasses.dataclass(eq=False)
class Frame:
    """One call of a module, or as much of it as lies in the stage. It becomes one method."""

    call: int
    path: str
    items: list["Op | Frame"] = dataclasses.field(default_factory=list)
    results: list[int] = dataclasses.field(default_factory=list)
    is_layer: bool = False

    @functools.cached_property
    def ops(self) -> list[Op]:
        return [op for item in self.items for op in ops_of(item)]

    @functools.cached_property
    def variants(self) -> VariantSet:
        return functools.reduce(operator.or_, (op.variants for op in self.ops), 0)

    @functools.cached_property
    def reads(self) -> list[int]:
        """The values that it takes from outside, its own parameters among them."""
        made = {value for op in self.ops for value in op.outputs}
        read = [*(value for op in self.ops for value in op.inputs()), *self.results]
        return [value for value in dict.fromkeys(read) if value not in made]

    def descendants(self) -> list["Frame"]:
        children = (item for item in self.items if isinstance(item, Frame))
        return [frame for child in children for frame in (child, *child.descendants())]


def nest(graph: Graph, ops: list[Op], results: list[int]) -> Frame:
    root = Frame(0, "", results=results)
    stack = [root]
    for op in ops:
        chain = graph.call_chain(op.call)
        depth = next((d for d, f in enumerate(stack) if chain[d : d + 1] != [f.call]), len(stack))
        del stack[depth:]
        for call in chain[depth:]:
            stack[-1].items.append(frame := Frame(call, graph.calls[call].path))
            stack.append(frame)
        stack[-1].items.append(op)
    _settle(graph, root)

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


def _settle(graph: Graph, frame: Frame) -> None:
    """Work out what each child returns, and dissolve those that are one op with no weights."""
    items: list[Op | Frame] = []
    for item in frame.items:
        lone = isinstance(item, Frame) and len(item.ops) == 1
        has_state = any(v in graph.interface.state for op in ops_of(item) for v in op.inputs())
        items += ops_of(item) if lone and not has_state else [item]
    frame.items = items
    needed = set(frame.results)
    for item in reversed(items):
        if isinstance(item, Frame):
            item.results = [value for op in item.ops for value in op.outputs if value in needed]
            _settle(graph, item)
        needed.update(value for op in ops_of(item) for value in op.inputs())


def ops_of(item: Op | Frame) -> list[Op]:
    return item.ops if isinstance(item, Frame) else [item]


def _acts_as_layer(graph: Graph, frame: Frame) -> bool:
    if not graph.modules[frame.path].layer or frame.results != list(frame.ops[-1].outputs):
        return False
    foreign = [value for value in frame.reads if own_name(graph, value, frame.path) is None]
    return len(foreign) == 1 and all(op.writes for op in frame.ops[:-1])
