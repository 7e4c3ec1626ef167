"""Deciding what each rank of a tensor-parallel group computes, and what the ranks exchange.

A value has one of four forms. It is *whole* on every rank, or each rank has some of its *features*,
some of its *tokens*, or one *term* of a sum that gives it. `regions.py` settles the features. A
product that is split by rows gives terms. Those are summed into tokens, stay so through the norms
and the residual additions, and are gathered where an op needs them whole.

Gradients follow one rule: that of a whole value is the sum of the ranks' gradients for it. So each
rank starts backward from its share of the loss, and a whole weight's gradient is summed at the end.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from autopart.ir.divisions import Division, Exchange, ExchangeKind, Shrinking, TensorSplit
from autopart.ir.graph import OPTIONAL_TENSOR, Graph, Op, Ref
from autopart.ir.sizes import BATCH
from autopart.parallel.axes import PERMUTATIONS, RESHAPES, Axes, Split, is_elementwise, spelled_out
from autopart.parallel.positions import Positions
from autopart.parallel.regions import RegionFinder, Regions

_BY_TOKENS = (
    *("layer_norm", "rms_norm", "softmax", "sum", "mean", "var", "std", "linalg_vector_norm"),
    *("slice", "cat", "chunk", "split", "amax"),
)
_EMPTY = ("zeros", "new_zeros", "zeros_like", "empty", "new_empty", "empty_like")
BIASES = {"linear": "bias", "addmm": "self"}


class Step(NamedTuple):
    """One exchange that a value goes through."""

    kind: ExchangeKind
    split: Split | None = None  # the axis that it acts on


@dataclasses.dataclass
class Splitting:
    """A `TensorSplit` with all that it takes to rewrite the graph."""

    graph: Graph
    regions: Regions
    splits: dict[int, Split]  # of all values of which a rank has a part, new ones too
    ops: dict[int, Shrinking]
    exchanges: list[Exchange]
    steps: dict[int, Step]  # by an exchange's output
    results: dict[int, int]  # the whole form of each result of the model that needs an exchange

    @property
    def weights(self) -> dict[int, Division]:
        state = self.graph.interface.state
        return {
            value: Division(split.axis, spelled_out(split, state[value].shape[split.axis]))
            for value, split in self.splits.items()
            if value in state
        }

    def recorded(self) -> TensorSplit:
        graph, sizes = self.graph, dict[int, str]()
        for index, needs in sorted(self.regions.needs.items()):
            op = graph.ops[index]
            made = (self.splits[value] for value in op.outputs if value in self.splits)
            for size in (size for split in (*needs.values(), *made) for size in split.sections):
                sizes.setdefault(size, graph.calls[op.call].path)
        values = sorted(self.splits.keys() - graph.interface.state.keys())
        return TensorSplit(sizes, self.weights, tuple(values), self.ops, tuple(self.exchanges))


def find_tensor_split(graph: Graph) -> Splitting | str:
    """Return how to split a graph, or else why it cannot be."""
    axes, unsendable = Axes(graph), graph.unsendable()
    regions = RegionFinder(graph, axes).find()
    if not regions.rows:
        return "it has no attention or feed-forward layer that capture could look into"
    for op in graph.ops:
        writes_elsewhere = not op.is_in_place or unsendable.intersection((*op.writes, *op.outputs))
        if op.random and op.writes and writes_elsewhere and not op.opaque:
            where = graph.calls[op.call].path or "the model"
            return f"{where} draws random numbers into a part of a tensor"
    # The stream that enters the first block is divided before it, so that all blocks are alike.
    return _Forms(graph, axes, regions, _Forms(graph, axes, regions, {}).entering).splitting()


class _Forms:
    """Goes through the ops in order, and notes the form of each value and what each op needs."""

    def __init__(
        self, graph: Graph, axes: Axes, regions: Regions, entering: dict[int, int]
    ) -> None:
        """`entering` has the token axis of each whole value that is to be divided at once."""
        self._graph, self._axes, self._regions = graph, axes, regions
        self._producers, self._results = graph.producers(), set(graph.results())
        self._reader_counts = dict.fromkeys(graph.values, 0)
        for value in (value for op in graph.ops for value in op.inputs()):
            self._reader_counts[value] += 1
        self._given, self.entering = entering, dict[int, int]()
        self._tokens: dict[int, int] = {}  # by the axis
        self._terms: set[int] = set()
        self._doubtful: set[int] = set()  # whole, but perhaps not the same on each rank
        self._ops: dict[int, Shrinking] = {}
        self._readers: dict[tuple[int, tuple[Step, ...]], list[int]] = {}
        for index, op in enumerate(graph.ops):
            self._visit(index, op)

    def _visit(self, index: int, op: Op) -> None:
        regions = self._regions
        if index in regions.needs:
            self._in_region(index, op)
        elif passed := self._passed_terms(op):
            self._terms.update(op.outputs)
            self._read(index, [value for value in op.inputs() if value not in passed], {})
        elif found := self._by_tokens(op):
            self._ops[index] = "batch"
            self._tokens |= dict.fromkeys(op.outputs, found[0])
            self._read(index, op.inputs(), found[1])
        else:
            self._read(index, op.inputs(), {})
            if op.random or op.opaque:
                made = ((value, self._graph.values[value]) for value in op.outputs)
                self._doubtful.update(
                    v for v, each in made if each.shape is not None or each.dtype == OPTIONAL_TENSOR
                )

    def _in_region(self, index: int, op: Op) -> None:
        regions, needs = self._regions, self._regions.needs[index]
        whole = [value for value in op.inputs() if value not in regions.splits]
        bias = op.arguments.get(BIASES.get(op.name, ""))
        if index in regions.rows:
            self._ops[index] = "inner"
            self._terms.update(op.outputs)
            if isinstance(bias, Ref):  # it must be in the sum once
                whole.remove(bias.value)
                self._want(index, bias.value, (*self._to_whole(bias.value), Step("share_of_bias")))
        else:
            last = len(self._axes.shape(op.outputs[0])) - 1
            is_last = regions.splits[op.outputs[0]].axis == last
            self._ops[index] = "columns" if is_last else "batch"
        self._read(index, whole, needs)

    def _passed_terms(self, op: Op) -> list[int]:
        """Return the terms that an op is linear in, if summing after it gives the same.

        A mixture's experts thus exchange each token's result once, and not once for each expert.
        """
        terms = [value for value in op.inputs() if value in self._terms]
        if not terms or op.random or op.when or self._results.intersection(terms):
            return []
        if any(self._reader_counts[value] > 1 for value in terms):
            return []
        operands = [op.arguments.get(name) for name in ("self", "other")]
        first, second = (isinstance(each, Ref) and each.value in terms for each in operands)
        if op.name in ("index_copy_", "index_add_", "index_copy", "index_add"):
            into = self._producers.get(op.inputs()[0])
            is_linear = into is not None and self._graph.ops[into].name in _EMPTY
            is_linear &= op.arguments["source"] == Ref(terms[0]) and op.scope == "placed"
        elif op.name == "add":
            is_linear = first and second
        elif op.name == "mul":
            is_linear = first != second and self._tokens.keys().isdisjoint(op.inputs())
        else:
            is_linear = first and op.name in (
                *RESHAPES,
                *PERMUTATIONS,
                "contiguous",
                "sum",
                "index",
            )
            is_linear &= op.arguments.get("dtype") is None and len(terms) == 1
        unsendable = not self._axes.is_plain(op) and not op.name.startswith("index_")
        return terms if is_linear and not unsendable else []

    def _token_axis(self, value: int) -> int | None:
        """Return the axis along which a value is divided by tokens, or would be if it is summed."""
        if value not in self._terms:
            return self._tokens.get(value, self._given.get(value))
        shape = self._axes.shape(value)[:-1]
        lengths = [axis for axis, size in enumerate(shape) if size not in (BATCH, 1)]
        return max(
            lengths, key=lambda a: (isinstance(shape[a], str), _number(shape[a])), default=None
        )

    def _by_tokens(self, op: Op) -> tuple[int, dict[int, Split]] | None:
        """Return the axis and the needs with which an op can go on with each rank's tokens."""
        own = {v: axis for v in op.inputs() if (axis := self._token_axis(v)) is not None}
        if not own or not (is_elementwise(op) or op.name in _BY_TOKENS):
            return None
        for axis in range(len(self._axes.shape(op.outputs[0]))):
            needs = self._axes.needs(op, [Split(axis)] * len(op.outputs))
            if needs and all(needs.get(value) == Split(at) for value, at in own.items()):
                return axis, needs
        return None

    def _read(self, index: int, values: list[int], needs: dict[int, Split]) -> None:
        for value in values:
            need, axis = needs.get(value), self._token_axis(value)
            if need and not need.sections and value in self._tokens:
                steps: tuple[Step, ...] = ()
            elif need and not need.sections and value in self._terms and axis is not None:
                steps = (Step("scatter_sequence", need),)
            elif need and not need.sections:
                steps = (*self._to_whole(value), Step("own_tokens", need))
                if self._is_stream(value, self._graph.ops[index]):
                    self.entering[value] = need.axis
            else:
                steps = (*self._to_whole(value), *([Step("own_features", need)] if need else []))
            self._want(index, value, steps)

    def _is_stream(self, value: int, reader: Op) -> bool:
        is_made = (
            value in self._producers and self._graph.ops[self._producers[value]].scope == "placed"
        )
        return is_made and self._axes.shape(value) == self._axes.shape(reader.outputs[0])

    def _to_whole(self, value: int) -> tuple[Step, ...]:
        if value in self._doubtful:
            return (Step("from_first_rank"),)
        if value not in self._terms and value not in self._tokens:
            return ()
        if (axis := self._token_axis(value)) is None:
            return (Step("sum_over_ranks"),)
        gather = Step("gather_sequence", Split(axis))
        return (
            (Step("scatter_sequence", Split(axis)), gather) if value in self._terms else (gather,)
        )

    def _want(self, index: int, value: int, steps: tuple[Step, ...]) -> None:
        if steps:
            self._readers.setdefault((value, steps), []).append(index)

    def splitting(self) -> Splitting:
        graph = self._graph
        splits = self._regions.splits | {v: Split(axis) for v, axis in self._tokens.items()}
        found = Splitting(graph, self._regions, splits, self._ops, [], {}, {})
        positions, numbers = Positions(graph), itertools.count(max(graph.values) + 1)
        made: dict[tuple[int, tuple[Step, ...]], int] = {}
        for value, steps, readers, users in self._exchanges():
            step, output = steps[-1], next(numbers)
            source = made.get((value, steps[:-1]), value)
            is_shared = step.kind not in _FOR_ONE_READER or value in self._given
            if step.kind == "from_first_rank":
                before, call = positions.after(value)
            elif step.kind == "share_of_bias":
                before, call = users[0], graph.ops[users[0]].call
            elif not is_shared:
                before, call = positions.before(users[0])
            else:
                before, call = positions.for_readers(value, users, step.kind == "own_tokens")
            scope = graph.ops[users[0]].scope if users and not is_shared else "placed"
            found.exchanges.append(
                Exchange(step.kind, before, call, source, output, tuple(readers), value, scope)
            )
            made[value, steps], found.steps[output] = output, step
            if step.split and step.kind != "gather_sequence":
                splits[output] = step.split
            if value in self._results and steps == self._to_whole(value):
                found.results[value] = output
        found.exchanges.sort(key=lambda each: each.before)
        return found

    def _exchanges(self) -> Iterator[tuple[int, tuple[Step, ...], list[int], list[int]]]:
        """Yield each value and its steps so far, the ops that read that, and all that need it."""
        users: dict[tuple[int, tuple[Step, ...]], list[int]] = {}
        of_results = {
            (value, self._to_whole(value)): list[int]() for value in sorted(self._results)
        }
        for (value, steps), readers in (of_results | self._readers).items():
            for length in range(1, len(steps) + 1):
                users.setdefault((value, steps[:length]), []).extend(readers)
        for (value, steps), own in sorted(users.items(), key=lambda item: len(item[0][1])):
            readers = self._readers.get((value, steps), [])
            if steps[-1].kind in _FOR_ONE_READER and value not in self._given:
                yield from ((value, steps, [reader], [reader]) for reader in readers)
            else:
                yield value, steps, readers, sorted(own)


_FOR_ONE_READER = ("own_tokens", "own_features", "share_of_bias")  # cheap, so never sent around


def _number(size: int | str) -> int:
    return size if isinstance(size, int) else 0
