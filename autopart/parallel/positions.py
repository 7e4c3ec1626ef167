"""Where an op can be added to a graph, so that the stage files keep the model's classes."""

from autopart.ir.graph import Graph
from autopart.ir.module_paths import is_list_member

Position = tuple[int, int]  # the index of the op that it goes in front of, and its module call


class Positions:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._producers = graph, graph.producers()
        self._chains = [graph.call_chain(call) for call in range(len(graph.calls))]
        self._spans: dict[int, range] = {}  # for each call, its first run of ops
        for index, op in enumerate(graph.ops):
            for call in self._chains[op.call]:
                span = self._spans.setdefault(call, range(index, index))
                if span.stop == index:
                    self._spans[call] = range(span.start, index + 1)

    def before(self, index: int) -> Position:
        """Return the place next to an op, outside the `torch.nn` layer that it may stand for."""
        call = self._graph.ops[index].call
        if self._is_layer(call) and index in self._spans[call]:
            return self._spans[call].start, self._chains[call][-2]
        return index, call

    def after(self, value: int) -> Position:
        op = self._graph.ops[index := self._producers[value]]
        is_whole_call = self._is_layer(op.call) or (op.opaque and op.opaque.module)
        return index + 1, self._chains[op.call][-2] if is_whole_call and op.call else op.call

    def for_readers(self, value: int, readers: list[int], leaves_blocks: bool) -> Position:
        """Return the place before the outermost call that takes the value from outside.

        It stays inside a block that has all the readers, unless it `leaves_blocks`.
        """
        graph, made = self._graph, self._producers.get(value, -1)
        if not readers:
            return self.after(value)
        index, call = self.before(readers[0])
        while call and made < (span := self._spans[call]).start and index in span:
            if self._is_block(call) and readers[-1] in span and not leaves_blocks:
                break
            index, call = span.start, self._chains[call][-2]
        # A branch's ops must stay together.
        while index > made + 1 and graph.ops[index].when and graph.ops[index - 1].when:
            index -= 1
            call = self._common(graph.ops[max(index - 1, 0)].call, graph.ops[index].call)
        return index, call

    def _is_layer(self, call: int) -> bool:
        return bool(call and self._graph.modules[self._graph.calls[call].path].layer)

    def _is_block(self, call: int) -> bool:
        return is_list_member(self._graph.calls[call].path) and not self._is_layer(call)

    def _common(self, first: int, second: int) -> int:
        pairs = zip(self._chains[first], self._chains[second], strict=False)
        return [a for a, b in pairs if a == b and not self._is_layer(a)][-1]
