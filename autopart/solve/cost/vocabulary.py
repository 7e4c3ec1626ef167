"""A profile with its vocabulary in slices, from the `VocabularySplit` that it records.

The slices are added as calls of their own, and every op of the model keeps its place. So a plan
names its other stages as it would without them.
"""

import itertools

from msgspec.structs import replace

from autopart.ir.divisions import (
    EMBEDDING_SLICE,
    LOSS_TERMS,
    SUM_OF_SLICES,
    Divisions,
    VocabularySplit,
    embedding_slice_path,
    head_slice_path,
)
from autopart.ir.profile import Activation, Cost, ModuleCall, Node, Profile
from autopart.ir.units import element_bytes
from autopart.solve.cost.tensor_parallel import shrunk
from autopart.solve.cost.update import moving_cost

_TERMS_BYTES = 12  # three float32 numbers for each token


def with_vocabulary_slices(profile: Profile, count: int) -> Profile:
    if not count:
        return profile
    split = profile.divisions and profile.divisions.vocabulary
    assert isinstance(split, VocabularySplit)
    return _Slicer(profile, split, count).profile()


def head_costs(profile: Profile, split: VocabularySplit) -> tuple[list[int], list[Cost]]:
    """Return the indices of a head's nodes up to its loss, and their costs as a step runs them."""
    made = set(split.head)
    indices = [at for at, node in enumerate(profile.nodes) if not made.isdisjoint(node.outputs)]
    for loss in (loss for loss in profile.chunked_losses if loss.nodes[0] == indices[0]):
        return indices, [profile.costs[loss.cost], profile.costs[loss.elementwise_cost]]
    return indices, [profile.costs[profile.nodes[index].cost] for index in indices]


class _Slicer:
    def __init__(self, profile: Profile, split: VocabularySplit, count: int) -> None:
        self._whole, self._split, self._count = profile, split, count
        self._costs, self._activations = [*profile.costs, Cost()], dict(profile.activations)
        self._free, self._calls = len(profile.costs), list(profile.calls)
        self._numbers = itertools.count(max([*profile.activations, *profile.weights]) + 1)
        self._weights, self._slices = dict(profile.weights), dict[tuple[int, int], int]()
        for value in split.weights:
            whole = self._weights.pop(value)
            for index in range(count):
                shape = split.division.local_shape(whole.shape, index, count)
                size = whole.bytes * shape[0] // split.words
                self._slices[value, index] = number = next(self._numbers)
                self._weights[number] = replace(whole, shape=shape, bytes=size)

    def profile(self) -> Profile:
        whole, split = self._whole, self._split
        nodes = list(whole.nodes)
        lookups = self._divide_lookups(nodes)
        indices, costs = head_costs(whole, split)
        heads = self._divide_head(nodes, indices, costs)
        nodes = [*lookups, *nodes[: indices[0]], *heads, *nodes[indices[0] :]]
        # What is made from a small table could be made again in each stage. Now it is sent.
        placed: set[int] = set()
        for at, node in enumerate(nodes):
            if any(value in split.weights for value in node.inputs):  # the head's transposition
                nodes[at] = node = replace(node, inputs=(), saves=(), scope="local")
                self._activations[node.outputs[0]] = Activation(node.op, 0)
            if node.scope != "placed" and not placed.isdisjoint(node.inputs):
                nodes[at] = node = replace(node, scope="placed")
            placed.update(node.outputs if node.scope == "placed" else ())
        assert whole.divisions is not None
        conditional = [value for value in whole.divisions.conditional if value in self._weights]
        return replace(
            whole,
            calls=tuple(self._calls),
            weights=self._weights,
            activations=self._activations,
            costs=tuple(self._costs),
            nodes=tuple(nodes),
            input_readers=(),
            chunked_losses=(),
            gathered=None,
            other_size=None,
            divisions=Divisions("", "", tuple(conditional)),
            vocabulary_slices=self._count,
        )

    def _added(self, cost: Cost) -> int:
        sheet = self._whole.origin.estimated_from
        self._costs.append(cost.estimated(sheet, self._whole.dtype) if sheet else cost)
        return len(self._costs) - 1

    def _call(self, path: str) -> int:
        self._calls.append(ModuleCall(path, path, 0, divisible=False))
        return len(self._calls) - 1

    def _value(self, described: Activation) -> int:
        self._activations[number := next(self._numbers)] = described
        return number

    def _divide_lookups(self, nodes: list[Node]) -> list[Node]:
        """Return the slices' nodes, and make each lookup the sum of those."""
        tables, found = self._split.lookups, list[Node]()
        indices = [
            at for at, node in enumerate(nodes) if node.outputs and node.outputs[0] in tables
        ]
        parts: dict[int, list[int]] = {index: [] for index in indices}
        for number in range(self._count if indices else 0):
            call = self._call(embedding_slice_path(number))
            for index in indices:
                (value,), cost = nodes[index].outputs, self._costs[nodes[index].cost]
                made, weight = self._activations[value], self._slices[tables[value], number]
                parts[index].append(self._value(replace(made, name=f"embeddings_{number}")))
                # A lookup's work goes by the tokens, but for a gradient that is made anew.
                own = cost if cost.deferrable else shrunk(cost, "batch", self._count)
                own = replace(own, forward_temporary=made.bytes)
                found.append(
                    Node(EMBEDDING_SLICE, call, self._added(own), (weight,), (parts[index][-1],))
                )
        for index, own_parts in parts.items():
            size = self._activations[nodes[index].outputs[0]].bytes
            cost = moving_cost(self._whole, 3 * size * (self._count - 1), 0)
            changed = {
                "op": SUM_OF_SLICES,
                "inputs": tuple(own_parts),
                "saves": (),
                "scope": "placed",
            }
            nodes[index] = replace(nodes[index], cost=self._added(cost), **changed)
        return found

    def _divide_head(self, nodes: list[Node], indices: list[int], costs: list[Cost]) -> list[Node]:
        """Return the slices' nodes. The head's own nodes then only make the loss of their terms."""
        whole, split, product = self._whole, self._split, nodes[indices[0]]
        is_made = (v for v in product.inputs if v in whole.activations)
        hidden = tuple(v for v in is_made if whole.activations[v].view_of not in split.weights)
        biases = {v for index in indices for v in nodes[index].inputs if v in self._weights}
        element = element_bytes(whole.costs[product.cost].precision or whole.dtype)
        tokens = whole.activations[split.head[0]].bytes // element // split.words
        parts = [shrunk(cost, "columns", self._count) for cost in costs]
        if any(loss.nodes[0] == indices[0] for loss in whole.chunked_losses):
            parts = [replace(cost, deferrable=False) for cost in parts]
        else:  # backward has the logits in float32, and makes three more tensors like them
            logits = 4 * tokens * split.words // self._count
            parts[-1] = replace(parts[-1], saved_bytes=logits, backward_temporary=3 * logits)
        numbers = list(map(self._added, parts))
        found, terms = [], []
        for number in range(self._count):
            call = self._call(head_slice_path(number))
            inputs = (*hidden, self._slices[split.head_weight, number], *sorted(biases))
            for at, cost in enumerate(numbers):
                is_last = at == len(numbers) - 1
                made = Activation(f"terms_{number}", _TERMS_BYTES * tokens, needs_grad=True)
                value = self._value(made if is_last else replace(made, bytes=0))
                found.append(Node(LOSS_TERMS, call, cost, inputs, (value,), () if at else hidden))
                inputs = (value,)
            terms.append(value)
        for index in indices:
            inputs = tuple(v for v in nodes[index].inputs if v not in biases)
            inputs = tuple(terms) if index == indices[0] else inputs
            nodes[index] = replace(nodes[index], cost=self._free, inputs=inputs, saves=())
        for value in split.head[:-1]:
            described = self._activations[value]
            self._activations[value] = replace(described, bytes=0, view_of=None, sendable=False)
        return found
