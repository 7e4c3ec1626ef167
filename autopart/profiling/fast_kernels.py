"""Costing attention and a large head as the stage files run them, and not as they were captured."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.ir.graph import WHOLE, Argument, Expression, Graph, Op, Ref, TorchName, atoms_of
from autopart.ir.hardware import DATA_SHEETS, Work
from autopart.ir.opaque import Import, OpaqueCall, OpaqueCode
from autopart.ir.profile import ChunkedLoss, Cost, Profile
from autopart.ir.sizes import evaluate
from autopart.kernels import standalone, standalone_calls
from autopart.kernels.attention import find_attention
from autopart.kernels.heads import Head, find_heads, is_large, options_of
from autopart.kernels.rewrite import Rewrite
from autopart.ops import operators
from autopart.profiling.op_trial import Operand
from autopart.profiling.walk import Walk


def maskless_attention(graph: Graph, tensors: Mapping[str, Tensor]) -> dict[int, Op]:
    """Return, by index, each attention as it runs if the example does not need its mask."""
    rewrite = Rewrite(graph)
    found = [attention for attention in find_attention(rewrite) if attention.decision]
    decided = _on_example(graph, rewrite.first, tensors)
    faster = {}
    for attention in found:
        if attention.decision and decided.get(attention.decision.needs_mask) is False:
            op = graph.ops[attention.at]
            changed = {"attn_mask": None, "is_causal": attention.decision.is_causal}
            faster[attention.at] = replace(op, arguments=op.arguments | changed)
    return faster


def _on_example(graph: Graph, ops: list[Op], tensors: Mapping[str, Tensor]) -> dict[int, Any]:
    """Return those results of some local ops that follow from the example and the constants."""
    names = graph.inputs | {value: state.name for value, state in graph.interface.state.items()}
    known: dict[int, Any] = {v: tensors[name].cpu() for v, name in names.items() if name in tensors}
    for op in (op for op in ops if op.variants & 1 and known.keys() >= set(op.inputs(1))):
        if standalone_calls.is_standalone(op):
            operands = (known[ref.value] for ref in op.arguments.values() if isinstance(ref, Ref))
            results = [getattr(standalone, op.name)(*operands)]
        else:
            sizes = graph.interface.sizes
            results = operators.run(op, known.__getitem__, sizes, torch.device("cpu"))
        known |= zip(op.outputs, results, strict=True)
    return known


def visit_chunked_losses(graph: Graph, walk: Walk) -> Iterator[tuple[Head, Hashable]]:
    """Yield each head that a planned microbatch runs in chunks, with its key in the walk."""
    rewrite = Rewrite(graph)
    for head in find_heads(rewrite):
        is_planned = graph.interface.variants[0].training and walk.visits.keys() >= {*head.indices}
        if is_planned and evaluate(is_large(rewrite, head), graph.interface.sizes):
            yield head, walk.visit_apart(*_as_one_op(rewrite, head, walk))


def _as_one_op(rewrite: Rewrite, head: Head, walk: Walk) -> tuple[Op, dict[int, Operand]]:
    loss = rewrite.graph.ops[head.indices[-1]]
    seen = {v: each for index in head.indices for v, each in walk.visits[index].operands.items()}
    labels, hidden = loss.arguments["target"], seen[head.hidden.value]
    assert isinstance(labels, Ref)
    words, width = rewrite.state[head.weight.value].shape
    dtype = getattr(torch, rewrite.values[head.weight.value].dtype)
    tokens = math.prod(seen[labels.value].sample.shape)
    operands = {
        head.hidden.value: Operand(
            torch.empty(tokens, width, dtype=hidden.sample.dtype, device="meta"),
            hidden.needs_grad,
            is_weight=False,
        ),
        head.weight.value: Operand(
            torch.empty(words, width, dtype=dtype, device="meta"),
            bool(rewrite.values[head.weight.value].needs_grad & 1),
            is_weight=True,
        ),
        labels.value: seen[labels.value],
    }
    if isinstance(head.bias, Ref):
        operands[head.bias.value] = seen[head.bias.value]
    given = [f"{{tensors[{position}]}}" for position in range(len(operands))]
    given += [f"{name}={_source(item)}" for name, item in options_of(rewrite, head).items()]
    name = standalone.chunked_cross_entropy.__name__
    code = OpaqueCode(name, (), (Import(standalone.__name__, name, name),))
    arguments: dict[str, Argument] = {
        "tensors": tuple(map(Ref, operands)),
        "numbers": (),
        "state": (),
        "training": True,
    }
    whole = OpaqueCall(code, None, ", ".join(given), results=("",), nones=(), state=())
    return Op(WHOLE, arguments, loss.outputs, loss.call, opaque=whole), operands


def _source(argument: Argument) -> str:
    match atom := next(atoms_of(argument, 1)):
        case Expression(text):
            return text
        case TorchName(name):
            return f"torch.{name}"
    return repr(atom)


def with_chunked_loss(profile: Profile, head: Head, cost: Cost) -> Profile:
    """Record a head's cost in chunks, and rule out the cuts that would part it from its loss."""
    product = profile.costs[profile.nodes[head.indices[0]].cost]
    # As two costs, since a data sheet would let the products hide the other kernels' traffic.
    parts = [
        replace(
            cost,
            work=tuple(Work(work.flops, 0, work.kernels) for work in cost.work),
            precision=product.precision,
        ),
        Cost(work=tuple(Work(0, work.bytes, 0) for work in cost.work)),  # type: ignore[arg-type]
    ]
    if profile.origin.kind == "estimated":
        sheet = DATA_SHEETS[profile.origin.device]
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
