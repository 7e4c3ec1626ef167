"""A Graph whose ops are being replaced, each within its own stage."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from autopart.ir.graph import SELECT, Argument, Choice, Graph, Op, Ref, Value
from autopart.ir.interface import VariantSet, variants_shape
from autopart.ir.sizes import Size


class Rewrite:
    """Collects the changes to a Graph, and answers questions about it as it was before them."""

    def __init__(self, graph: Graph, starts: Sequence[int] = (0,)) -> None:
        """`starts` has the index of each stage's first op."""
        self.graph, self._starts = graph, starts
        self.values, self.state = dict(graph.values), dict(graph.interface.state)
        self.calls = [replace(c, argument_names=dict(c.argument_names)) for c in graph.calls]
        self.first: list[Op] = []  # local ops that come before all others
        self.in_place_of = [[op] for op in graph.ops]  # by the index of the op that they replace
        self.producers, self.results = graph.producers(), set(graph.results())
        self.written = {graph.root(value) for op in graph.ops for value in op.writes}
        self.readers: dict[int, list[int]] = collections.defaultdict(list)
        for index, op in enumerate(graph.ops):
            for value in op.inputs():
                self.readers[value].append(index)
        self._new_values = itertools.count(max(graph.values) + 1)

    def add(self, described: Value) -> int:
        self.values[value := next(self._new_values)] = described
        return value

    def producer(self, argument: Argument) -> Op | None:
        if isinstance(argument, Ref) and argument.value in self.producers:
            return self.graph.ops[self.producers[argument.value]]
        return None

    def caller(self, op: Op) -> int:
        """Return the call around an op, or around the `torch.nn` layer that it stands for."""
        call = self.calls[op.call]
        return (call.parent or 0) if self.graph.modules[call.path].layer else op.call

    def chosen(self, value: int, variant: VariantSet) -> int:
        """Return what a value stands for in one variant. A select describes only its first."""
        while (op := self.producer(Ref(value))) and op.target == SELECT and op.inputs(variant):
            value = op.inputs(variant)[0]
        return value

    def shape(self, value: int, variant: VariantSet) -> tuple[Size, ...]:
        described = self.values[self.chosen(value, variant)]
        return variants_shape(described.shape, described.other_shapes, variant)

    def ancestors(self, value: int, variants: VariantSet) -> list[Op]:
        """Return the ops that some variants make a value by, in order."""
        found, pending = set(), [value]
        while pending:
            if (index := self.producers.get(pending.pop())) is not None and index not in found:
                found.add(index)
                pending += self.graph.ops[index].inputs(variants)
        return [self.graph.ops[index] for index in sorted(found)]

    def is_written(self, value: int) -> bool:
        return self.graph.root(value) in self.written

    def share_a_stage(self, indices: Iterable[int]) -> bool:
        return len({bisect.bisect(self._starts[1:], index) for index in indices}) == 1

    def result(self) -> tuple[Graph, list[int]]:
        offsets = list(itertools.accumulate(map(len, self.in_place_of), initial=len(self.first)))
        graph = replace(
            self.graph,
            interface=replace(self.graph.interface, state=self.state),
            values=self.values,
            ops=tuple(itertools.chain(self.first, *self.in_place_of)),
            calls=tuple(self.calls),
        )
        return graph, [offsets[start] for start in self._starts]


def each_variant(variants: VariantSet) -> list[VariantSet]:
    return [1 << at for at in range(variants.bit_length()) if variants >> at & 1]


def narrowed(op: Op, variants: VariantSet, others: Mapping[int, int]) -> Op:
    """Return an op for only some of its variants, which reads `others` in place of some values."""

    def renamed(argument: Any) -> Any:
        match argument:
            case Ref(value):
                return Ref(others.get(value, value))
            case Choice(options):
                left = tuple((own & variants, renamed(a)) for own, a in options if own & variants)
                return Choice(left) if len(left) > 1 else left[0][1]
            case tuple():
                return tuple(map(renamed, argument))
        return argument

    arguments = {name: renamed(item) for name, item in op.arguments.items()}
    return replace(op, arguments=arguments, variants=op.variants & variants)
