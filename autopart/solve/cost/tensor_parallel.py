"""A profile as one rank of a tensor-parallel group has it, from the `TensorSplit` that it records.

Estimated times follow from each op's smaller work. Measured ones are divided by the degree.
"""

import collections
import functools
import math
from typing import Any

from msgspec.structs import replace

from autopart.ir.cluster import Cluster
from autopart.ir.divisions import Divisions, Exchange, Shrinking, TensorSplit
from autopart.ir.hardware import Link, Work
from autopart.ir.kernel_times import Product
from autopart.ir.profile import Activation, ChunkedLoss, Cost, Node, Profile
from autopart.ir.units import element_bytes
from autopart.solve.cost.update import moving_cost

# The passes around the ring that an exchange takes in forward and in backward. A reduce-scatter
# is negative, since gloo has none, and takes an all-reduce's two passes for it.
_PASSES = {
    "gather_sequence": (1, -1),
    "scatter_sequence": (-1, 1),
    "sum_over_ranks": (2, 2),
    "from_first_rank": (2, 2),
}
_CHUNK_SHARE, _LARGEST_CHUNK = 16, 2**24  # of a chunked head's logits


def tensor_link(cluster: Cluster, degree: int) -> Link:
    """Return the slowest link within any group of so many adjoining devices."""
    devices = cluster.devices
    links = [device.link for device in devices]
    groups = (devices[first : first + degree] for first in range(0, len(devices), degree))
    if cluster.network and any(len({each.host for each in group}) > 1 for group in groups):
        links.append(cluster.network)
    return min(links, key=lambda link: link.sum_bandwidth or link.bandwidth)


def ring_seconds(link: Link, degree: int, size: float, messages: int = 1) -> float:
    """Time one pass of `size` bytes in all around a ring, as in an all-gather."""
    return (degree - 1) * (
        messages * link.latency + size / degree / (link.sum_bandwidth or link.bandwidth)
    )


def with_tensor_parallelism(profile: Profile, degree: int, cluster: Cluster) -> Profile:
    if degree == 1:
        return profile
    split = profile.divisions and profile.divisions.tensors
    assert isinstance(split, TensorSplit)
    return _Divider(profile, split, degree, cluster).profile()


def undivided_share(profile: Profile) -> float:
    """Return the share of the forward FLOPs that every tensor-parallel rank does in full."""
    split = profile.divisions and profile.divisions.tensors
    assert isinstance(split, TensorSplit)
    divided = {*split.ops, *(index for loss in profile.chunked_losses for index in loss.nodes)}
    flops = [profile.costs[node.cost].work[0].flops for node in profile.nodes]
    return 1 - sum(flops[index] for index in divided) / max(sum(flops), 1)


class _Divider:
    def __init__(self, profile: Profile, split: TensorSplit, degree: int, cluster: Cluster) -> None:
        self._whole, self._split, self._degree = profile, split, degree
        self._link = tensor_link(cluster, degree)
        self._is_gpu = cluster.has_gpus(profile.origin)
        self._costs, self._activations = list(profile.costs), dict(profile.activations)
        self._shrunk = functools.cache(self._shrunk_cost)
        self._exchanging = functools.cache(self._exchange_cost)

    def profile(self) -> Profile:
        whole, split, degree = self._whole, self._split, self._degree
        added: dict[int, list[Node]] = collections.defaultdict(list)
        in_place_of: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for each in split.exchanges:
            added[each.before].append(self._node_of(each))
            for reader in each.readers:
                in_place_of[reader][each.origin] = each.output
        for value in split.values:
            each_one = self._activations[value]
            self._activations[value] = replace(each_one, bytes=each_one.bytes // degree)

        nodes, moved = list[Node](), list[int]()
        for index, node in enumerate(whole.nodes):
            nodes += added.get(index, ())
            moved.append(len(nodes))
            if index in split.ops:
                node = replace(node, cost=self._shrunk(node.cost, split.ops[index]))
            nodes.append(self._reading(node, in_place_of[index]) if index in in_place_of else node)
        nodes += added.get(len(whole.nodes), ())
        weights = dict(whole.weights)
        for value, division in split.weights.items():
            shape, size = (
                division.local_shape(weights[value].shape, 0, degree),
                weights[value].bytes,
            )
            weights[value] = replace(
                weights[value], shape=shape, bytes=size // degree, is_part=True
            )
        losses = [
            replace(self._by_tokens(loss), nodes=tuple(moved[index] for index in loss.nodes))
            for loss in whole.chunked_losses
        ]
        assert whole.divisions is not None
        return replace(
            whole,
            weights=weights,
            activations=self._activations,
            costs=tuple(self._costs),
            nodes=tuple(nodes),
            input_readers=tuple(moved[index] for index in whole.input_readers),
            chunked_losses=tuple(losses),
            gathered=None,
            other_size=None,
            divisions=Divisions("", whole.divisions.vocabulary, whole.divisions.conditional),
            tp_size=degree,
        )

    def _added(self, cost: Cost) -> int:
        sheet = self._whole.origin.estimated_from
        self._costs.append(cost.estimated(sheet, self._whole.dtype) if sheet else cost)
        return len(self._costs) - 1

    def _shrunk_cost(self, number: int, kind: Shrinking) -> int:
        return self._added(shrunk(self._costs[number], kind, self._degree))

    def _node_of(self, each: Exchange) -> Node:
        whole = self._whole
        if weight := whole.weights.get(each.origin):
            like = Activation(weight.name, weight.bytes, weight.trainable)
        else:  # an input of the model is in neither
            like = whole.activations.get(each.origin, Activation("input", 0))
        self._activations[each.output] = replace(like, view_of=None)
        is_known = each.source in self._activations or each.source in whole.weights
        cost = self._exchanging(each.kind, like.bytes, like.needs_grad)
        inputs = (each.source,) if is_known else ()
        return Node(each.kind, each.call, cost, inputs, (each.output,), scope=each.scope)

    def _exchange_cost(self, kind: str, size: int, needs_grad: bool) -> int:
        """DTensor copies the whole tensor once, to bring the ranks' parts together or apart."""
        cost = moving_cost(self._whole, 2 * size, 2 * size if needs_grad else 0)
        if kind not in _PASSES:
            return self._added(cost)
        passes = [n if n > 0 else 1 if self._is_gpu else 2 for n in _PASSES[kind]]
        forward, backward = (n * ring_seconds(self._link, self._degree, size) for n in passes)
        return self._added(
            replace(
                cost,
                link_seconds=(forward, backward if needs_grad else 0.0),
                forward_temporary=size,
                backward_temporary=size if needs_grad else 0,
                starts_graph=self._whole.compiled,  # a compiled graph ends at a collective
            )
        )

    def _reading(self, node: Node, others: dict[int, int]) -> Node:
        for value in node.outputs:
            if (base := self._activations[value].view_of) in others:
                self._activations[value] = replace(self._activations[value], view_of=others[base])
        inputs = tuple(dict.fromkeys([*(others.get(v, v) for v in node.inputs), *others.values()]))
        saves = [others.get(value, value) for value in node.saves]
        if self._whole.compiled and self._costs[node.cost].deferrable:
            saves += others.values()  # the compiler cannot make it again from an earlier value
        return replace(node, inputs=inputs, saves=tuple(dict.fromkeys(saves)))

    def _by_tokens(self, loss: ChunkedLoss) -> ChunkedLoss:
        """A chunk is a share of the logits, up to a limit. So it may not shrink with the tokens."""
        whole, product = self._whole, self._whole.nodes[loss.nodes[0]]
        element = element_bytes(whole.costs[product.cost].precision or whole.dtype)
        chunk = whole.activations[product.outputs[0]].bytes / element / _CHUNK_SHARE
        share = min(chunk / self._degree, _LARGEST_CHUNK) / max(min(chunk, _LARGEST_CHUNK), 1)
        cost = whole.costs[loss.cost]
        products = replace(
            shrunk(cost, "batch", self._degree),
            forward_temporary=math.ceil(share * cost.forward_temporary),
            backward_temporary=math.ceil(share * cost.backward_temporary),
        )
        return ChunkedLoss((), self._added(products), self._shrunk(loss.elementwise_cost, "batch"))


def shrunk(cost: Cost, kind: Shrinking, degree: int) -> Cost:
    """Return the cost of one of `degree` equal parts of an op."""
    forward = next((each for each in cost.products if each.phase == 0), None)
    size = getattr(forward, kind, 0)
    products = [_shrunk_product(each, kind, size, degree) for each in cost.products]
    work = []
    for phase, whole in enumerate(cost.work):
        before, after = (
            sum(each.bytes for each in own if each.phase == phase)
            for own in (cost.products, products)
        )
        # Beside a product by columns there is mostly the sum of its whole input's gradients.
        rest = max(whole.bytes - before, 0) // (1 if products and kind == "columns" else degree)
        work.append(Work(whole.flops // degree, after + rest, whole.kernels))
    attention = cost.attention
    seconds: Any = tuple(each / degree for each in cost.seconds)
    return replace(
        cost,
        seconds=seconds,
        work=tuple(work),
        saved_bytes=cost.saved_bytes // degree,
        forward_temporary=cost.forward_temporary // degree,
        backward_temporary=cost.backward_temporary // degree,
        products=tuple(products),
        attention=attention and replace(attention, heads=max(attention.heads // degree, 1)),
        draws=cost.draws // degree,
    )


def _shrunk_product(product: Product, kind: Shrinking, size: int, degree: int) -> Product:
    """`size` is the one that is divided. The gradients' products have it in other places."""
    places = ["columns", "inner", "rows"] if kind == "columns" else ["inner", "columns", "rows"]
    places = [places, [places[1], places[0], "rows"], ["rows", "columns", "inner"]][product.phase]
    if kind == "batch":
        place = "batch" if product.batch % degree == 0 else "rows"
    else:
        place = next((each for each in places if getattr(product, each) == size), places[0])
    part = replace(product, **{place: max(getattr(product, place) // degree, 1)})

    def elements(each: Product) -> int:
        return each.batch * (each.inner * (each.rows + each.columns) + each.rows * each.columns)

    return replace(part, bytes=product.bytes * elements(part) // max(elements(product), 1))
