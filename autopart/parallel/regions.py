"""Finding attention and feed-forward layers: products split by columns, up to one split by rows.

The search starts at a product with a weight, and asks for its input in parts. That demand goes back
through the ops before it, by the rules in `axes.py`, until it reaches other weights. So it needs no
names, and finds by itself which axis has the heads and where a fused projection has its sections.
"""

import collections
import dataclasses
import heapq
from collections.abc import Iterable
from typing import NamedTuple

from autopart.ir.graph import Graph, Op, Ref
from autopart.parallel.axes import (
    GROUPED_PRODUCTS,
    PERMUTATIONS,
    RESHAPES,
    Axes,
    Needs,
    Split,
    shortest,
)

# The arguments that hold a product's input and its weight.
_FACTORS = {
    "linear": ("input", "weight"),
    "addmm": ("mat1", "mat2"),
    "mm": ("self", "mat2"),
    "matmul": ("self", "other"),
    "bmm": ("self", "mat2"),
    GROUPED_PRODUCTS[0]: ("self", "mat2"),
    GROUPED_PRODUCTS[1]: ("input", "weight"),
}


@dataclasses.dataclass
class Regions:
    """The ops of which each rank computes some features."""

    needs: dict[int, Needs] = dataclasses.field(default_factory=dict)  # by the op's index
    splits: dict[int, Split] = dataclasses.field(default_factory=dict)  # of values and weights
    rows: set[int] = dataclasses.field(default_factory=set)  # each gives one term of a sum
    cut: set[int] = dataclasses.field(default_factory=set)  # made whole, but needed in parts


class _Factors(NamedTuple):
    data: int
    weight: int


class RegionFinder:
    def __init__(self, graph: Graph, axes: Axes) -> None:
        self._graph, self._axes, self._producers = graph, axes, graph.producers()
        self._results = set(graph.results())
        self._readers: dict[int, list[int]] = collections.defaultdict(list)
        for index, op in enumerate(graph.ops):
            for value in op.inputs():
                self._readers[value].append(index)

    def find(self) -> Regions:
        """Pair the products from the model's end to its start."""
        rows: set[int] = set()
        taken: set[int] = set()
        for index in reversed(range(len(self._graph.ops))):
            if index in taken or not (factors := self.factors(index)):
                continue
            # An adapter reads the same input as its layer.
            beside = (at for at in self._readers[factors.data] if at not in taken)
            seeds = [at for at in beside if (f := self.factors(at)) and f.data == factors.data]
            if self._is_worth_it(trial := self._spread(seeds)):
                rows.update(seeds)
                taken.update(trial.needs)
        return self._spread(rows)

    def factors(self, index: int) -> _Factors | None:
        """Return the operands of an op that multiplies an activation by a weight."""
        op = self._graph.ops[index]
        data, weight = (op.arguments.get(name) for name in _FACTORS.get(op.name, ("", "")))
        if not (isinstance(data, Ref) and isinstance(weight, Ref) and self._axes.is_plain(op)):
            return None
        is_matrix = len(self._axes.shape(weight)) >= 2 and self._is_weight(weight.value)
        has_width = isinstance(self._axes.shape(data)[-1], int)
        is_usual = op.name not in GROUPED_PRODUCTS or (
            len(self._axes.shape(weight)) == 3 and op.arguments.get("bias") is None
        )
        if not (is_matrix and has_width and is_usual) or self._is_weight(data.value):
            return None
        return _Factors(data.value, weight.value)

    def _is_weight(self, value: int) -> bool:
        while (index := self._producers.get(value)) is not None:
            op = self._graph.ops[index]
            if op.name not in (*PERMUTATIONS, *RESHAPES, "to"):
                return False
            value = op.inputs()[0]
        state = self._graph.interface.state.get(value)
        return state is not None and state.kind == "parameter"

    def _as_row_product(self, index: int) -> Needs:
        factors = self.factors(index)
        assert factors is not None
        data, weight = (self._axes.shape(value) for value in factors)
        assert isinstance(data[-1], int)
        inner = len(weight) - (1 if self._graph.ops[index].name == "linear" else 2)
        return {
            factors.data: Split(len(data) - 1, (data[-1],)),
            factors.weight: Split(inner, (data[-1],)),
        }

    def _spread(self, rows: Iterable[int]) -> Regions:
        """Split each op whose readers all want the same part of it, from the last to the first."""
        found, waiting, seen = Regions(rows=set(rows)), list[int](), set[int]()
        asked: set[int] = set()

        def ask(index: int, needs: Needs) -> None:
            found.needs[index] = needs
            asked.update(needs)
            for producer in (self._producers.get(value) for value in needs):
                if producer is not None and producer not in seen and producer not in found.rows:
                    seen.add(producer)
                    heapq.heappush(waiting, -producer)

        for index in sorted(found.rows):
            ask(index, self._as_row_product(index))
        while waiting:
            op = self._graph.ops[index := -heapq.heappop(waiting)]
            wanted = [self._agreed(value, found) for value in op.outputs]
            read = [bool(self._readers[v]) or v in self._results for v in op.outputs]
            if read == [split is not None for split in wanted]:
                needs = self._axes.needs(op, wanted)
                if needs is not None:
                    found.splits |= self._of_outputs(op, wanted)
                    ask(index, needs)
        for value in asked - found.splits.keys():
            state = self._graph.interface.state.get(value)
            split = self._agreed(value, found) if state and state.kind == "parameter" else None
            if split:
                found.splits[value] = split
            else:
                found.cut.add(value)
        return found

    def _of_outputs(self, op: Op, wanted: list[Split | None]) -> dict[int, Split]:
        """An output that nothing reads is split along the same axis as the others."""
        axis = next(filter(None, wanted)).axis
        return {
            value: split or Split(axis, (int(self._axes.shape(value)[axis]),))
            for value, split in zip(op.outputs, wanted, strict=True)
        }

    def _agreed(self, value: int, found: Regions) -> Split | None:
        """Return the split that all readers of a value ask for, if there is one."""
        asked = {found.needs.get(index, {}).get(value) for index in self._readers[value]}
        splits = [split for split in asked if split]
        if value in self._results or not splits or len(splits) < len(asked):
            return None
        if all(split.start is None for split in splits):
            return None if splits[1:] else splits[0]
        # Slices, which must cover the axis between them.
        axis, sections = splits[0].axis, list[int]()
        for split in sorted(splits, key=lambda each: each.start or 0):
            if split.axis != axis or split.start != sum(sections):
                return None
            sections += split.sections
        return shortest(axis, sections) if sum(sections) == self._axes.shape(value)[axis] else None

    def _is_worth_it(self, trial: Regions) -> bool:
        """Say whether the demand ends at products, and not at the residual stream around them."""
        graph = self._graph
        inner = [index for index in trial.needs if index not in trial.rows]
        columns = [i for i in inner if (f := self.factors(i)) and f.weight in trial.needs[i]]
        between = (graph.ops[index].name for index in inner if index not in columns)
        # Two products with nothing between them are an adapter's, which is too narrow.
        if not columns or all(name in (*RESHAPES, *PERMUTATIONS) for name in between):
            return False
        first_input = min(self._producers.get(self.factors(i).data, -1) for i in columns)  # type: ignore[union-attr]
        made = (self._producers.get(v) for v in trial.cut if graph.values[v].needs_grad)
        return not any(
            at is not None and at <= first_input and graph.ops[at].scope == "placed" for at in made
        )
