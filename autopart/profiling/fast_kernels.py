"""Costing attention and a large head as the stage files run them, and not as they were captured."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.ir.graph import Graph, Op, Ref
from autopart.ir.hardware import Work
from autopart.ir.profile import ChunkedLoss, Cost, Profile
from autopart.ir.sizes import evaluate
from autopart.kernels import standalone_calls
from autopart.kernels.attention import Attention, find_attention, on_shared_heads
from autopart.kernels.heads import Head, chunked_arguments, find_heads, is_large
from autopart.kernels.rewrite import Rewrite
from autopart.ops.dtypes import dtype_named
from autopart.ops.operators import FIRST_VARIANT
from autopart.profiling.op_trial import Operand
from autopart.profiling.walk import Walk


def _maskless(rewrite: Rewrite, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Attention, Op]]:
    """Yield each attention whose mask the example does not need, with the op that then runs."""
    found = list(find_attention(rewrite))
    decided = _on_example(rewrite, tensors)
    for attention in found:
        if attention.decision and decided.get(attention.decision.needs_mask) is False:
            op = rewrite.graph.ops[attention.at]
            changed = {"attn_mask": None, "is_causal": attention.decision.is_causal}
            yield attention, replace(op, arguments=op.arguments | changed)


def maskless_attention(rewrite: Rewrite, tensors: Mapping[str, Tensor]) -> dict[int, Op]:
    """Return, by index, each attention as it runs if the example does not need its mask."""
    return {attention.at: op for attention, op in _maskless(rewrite, tensors)}


def attention_in_blocks(graph: Graph, tensors: Mapping[str, Tensor]) -> dict[int, Op | None]:
    """As `maskless_attention`, but the copies of shared heads are left out too."""
    found: dict[int, Op | None] = {}
    for attention, op in _maskless(Rewrite(graph), tensors):
        found[attention.at] = on_shared_heads(op, attention) if attention.is_grouped else op
        found |= dict.fromkeys(attention.copies)
    return found


def _on_example(rewrite: Rewrite, tensors: Mapping[str, Tensor]) -> dict[int, Any]:
    """Run the masks' tests, as far as they follow from the example and the constants."""
    names = rewrite.graph.inputs | {value: state.name for value, state in rewrite.state.items()}
    given = {value: tensors[name] for value, name in names.items() if name in tensors}
    known: dict[int, Any] = {value: each.cpu() for value, each in given.items() if not each.is_meta}
    sizes, cpu = rewrite.graph.interface.sizes, torch.device("cpu")
    for op in rewrite.first:
        if op.variants & FIRST_VARIANT and known.keys() >= set(op.inputs(FIRST_VARIANT)):
            results = standalone_calls.bound(op, known.__getitem__, sizes, cpu)()
            known |= zip(op.outputs, results, strict=True)
    return known


def visit_chunked_losses(rewrite: Rewrite, walk: Walk) -> Iterator[tuple[Head, Hashable]]:
    """Yield each head that a planned microbatch runs in chunks, with its key in the walk."""
    interface = rewrite.graph.interface
    for head in find_heads(rewrite):
        is_planned = interface.variants[0].training and walk.visits.keys() >= {*head.indices}
        if is_planned and evaluate(is_large(rewrite, head), interface.sizes):
            yield head, walk.visit_extra(*_as_one_op(rewrite, head, walk))


def _as_one_op(rewrite: Rewrite, head: Head, walk: Walk) -> tuple[Op, dict[int, Operand]]:
    loss = rewrite.graph.ops[head.indices[-1]]
    arguments = chunked_arguments(rewrite, head, head.hidden)
    op = Op(standalone_calls.CHUNKED_CROSS_ENTROPY, arguments, loss.outputs, loss.call)
    seen = {v: each for index in head.indices for v, each in walk.visits[index].operands.items()}
    labels, hidden = loss.arguments["target"], seen[head.hidden.value]
    assert isinstance(labels, Ref)
    weight, shape = rewrite.values[head.weight.value], rewrite.state[head.weight.value].shape
    tokens = math.prod(seen[labels.value].sample.shape)
    features = torch.empty(tokens, shape[1], dtype=hidden.sample.dtype, device="meta")
    matrix = torch.empty(shape, dtype=dtype_named(weight.dtype), device="meta")
    seen[head.hidden.value] = Operand(features, hidden.needs_grad, is_weight=False)
    seen[head.weight.value] = Operand(matrix, bool(weight.needs_grad & FIRST_VARIANT), True)
    return op, {value: seen[value] for value in op.inputs(FIRST_VARIANT)}


def with_chunked_loss(profile: Profile, head: Head, cost: Cost) -> Profile:
    """Record a head's cost in chunks, and rule out the cuts that would part it from its loss."""
    product = profile.costs[profile.nodes[head.indices[0]].cost]
    # The products and the elementwise kernels run one after another, so each has a cost. The
    # chunks' shapes are left out, since they do not grow in step with the batch.
    moved = [sum(each.bytes for each in cost.products if each.phase == at) for at in range(3)]
    pairs = list(zip(cost.work, moved, strict=True))
    arithmetic: Any = tuple(replace(work, bytes=own) for work, own in pairs)
    traffic: Any = tuple(Work(0, max(work.bytes - own, 0), 0) for work, own in pairs)
    products = replace(cost, work=arithmetic, products=(), precision=product.precision)
    parts = [products, Cost(work=traffic)]
    if sheet := profile.origin.estimated_from:
        parts = [part.estimated(sheet, profile.dtype) for part in parts]
    logits = (value for index in head.indices[:-1] for value in profile.nodes[index].outputs)
    unsendable = {value: replace(profile.activations[value], sendable=False) for value in logits}
    loss = ChunkedLoss(tuple(head.indices), len(profile.costs), len(profile.costs) + 1)
    return replace(
        profile,
        costs=(*profile.costs, *parts),
        activations=profile.activations | unsendable,
        chunked_losses=(*profile.chunked_losses, loss),
    )
