"""Attention that leaves out a mask which the batch does not need, and copies no shared heads."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from autopart.ir import graph
from autopart.ir.graph import Argument, Condition, Op, Ref, Value
from autopart.kernels import standalone_calls
from autopart.kernels.masks import MaskDecision, MaskTests
from autopart.kernels.rewrite import Rewrite, each_variant

_ATTENTION = "aten.scaled_dot_product_attention.default"


class Attention(NamedTuple):
    """A call of `scaled_dot_product_attention` with a mask."""

    at: int  # its index among the ops
    mask: int
    decision: MaskDecision | None  # if a batch can do without the mask
    key: Argument  # before any copying of shared heads
    value: Argument
    copies: tuple[int, ...]  # the ops that copy them
    is_grouped: bool


def find_attention(rewrite: Rewrite) -> Iterator[Attention]:
    """Yield each attention whose mask a batch may do without, or whose heads share their keys."""
    decide = functools.cache(MaskTests(rewrite).decision)
    for index, op in enumerate(rewrite.graph.ops):
        mask = op.arguments.get("attn_mask")
        if op.target != _ATTENTION or not isinstance(mask, Ref):
            continue
        key, value, decision = op.arguments["key"], op.arguments["value"], decide(mask.value)
        if decision and not _can_do_without(rewrite, op, mask.value, decision):
            decision = None
        keys, own_values = _uncopied(rewrite, key, index), _uncopied(rewrite, value, index)
        if decision and keys and own_values and keys.heads == own_values.heads:
            copies = keys.copies + own_values.copies
            yield Attention(index, mask.value, decision, keys.base, own_values.base, copies, True)
        elif (is_grouped := op.arguments["enable_gqa"] is True) or decision:
            yield Attention(index, mask.value, decision, key, value, (), is_grouped)


def _can_do_without(rewrite: Rewrite, op: Op, mask: int, decision: MaskDecision) -> bool:
    if op.arguments["is_causal"]:
        return False
    operands = [
        ref.value for name in ("query", "key") if isinstance(ref := op.arguments[name], Ref)
    ]
    # A triangle that is broadcast along a length is no longer one.
    return not decision.is_causal or all(
        rewrite.shape(mask, variant)[-2:] == tuple(rewrite.shape(v, variant)[-2] for v in operands)
        for variant in each_variant(op.variants & decision.variants)
    )


class _SharedHeads(NamedTuple):
    base: Ref
    heads: int | str
    copies: tuple[int, ...]


def _uncopied(rewrite: Rewrite, argument: Argument, reader: int) -> _SharedHeads | None:
    """Undo `x[:, :, None].expand(batch, heads, n, seq, size).reshape(batch, -1, seq, size)`."""
    copies: list[int] = []
    shapes = []
    for name in ("reshape", "expand", "unsqueeze"):
        op = rewrite.producer(argument)
        if op is None or op.name != name or op.outputs[0] in rewrite.results:
            return None
        if rewrite.readers[op.outputs[0]] != [(reader, *copies)[-1]]:
            return None
        copies.append(rewrite.producers[op.outputs[0]])
        shapes.append(rewrite.graph.values[op.outputs[0]].shape or ())
        argument = op.arguments["self"]
    if not isinstance(argument, Ref) or rewrite.is_written(argument.value):
        return None
    match rewrite.graph.values[argument.value].shape, *shapes:
        case (batch, int(heads), seq, size), merged, (_, _, int(times), _, _) as spread, lifted:
            is_copy = (merged, spread, lifted) == (
                (batch, heads * times, seq, size),
                (batch, heads, times, seq, size),
                (batch, heads, 1, seq, size),
            )
            if is_copy and rewrite.share_a_stage([reader, *copies]):
                return _SharedHeads(argument, heads, tuple(copies))
    return None


def with_folded_heads(captured: graph.Graph) -> graph.Graph:
    """Let one token's attention read shared keys as they are, where it copied them for each head.

    The heads that share a key become the positions of one head, so any kernel takes them.
    """
    rewrite = Rewrite(captured)
    for index, op in enumerate(captured.ops):
        if op.target != _ATTENTION or op.arguments["is_causal"]:
            continue
        query, mask = op.arguments["query"], op.arguments["attn_mask"]
        keys, values = (_uncopied(rewrite, op.arguments[name], index) for name in ("key", "value"))
        if not (keys and values and keys.heads == values.heads and isinstance(query, Ref)):
            continue
        asking, answer = captured.values[query.value], captured.values[op.outputs[0]]
        mask_shape = captured.values[mask.value].shape if isinstance(mask, Ref) else None
        match asking.shape, answer.shape, (mask_shape or (1, 1, 1))[-3:-1]:
            case (rows, int(heads), 1, size), (_, _, _, own_size), (1, 1):
                folded = rows, keys.heads, heads // int(keys.heads)
                asked = rewrite.add(
                    Value("query", asking.dtype, (*folded, size), view_of=query.value)
                )
                found = rewrite.add(Value("", answer.dtype, (*folded, own_size)))
                rewrite.values[op.outputs[0]] = replace(answer, order=())
                operands = {"query": Ref(asked), "key": keys.base, "value": values.base}
                rewrite.in_place_of[index] = [
                    _reshaping(op, query.value, asked, (*folded[1:], size)),
                    replace(op, arguments=op.arguments | operands, outputs=(found,)),
                    _reshaping(op, found, op.outputs[0], (heads, 1, own_size)),
                ]
                for copy in (*keys.copies, *values.copies):
                    rewrite.in_place_of[copy] = []
    return rewrite.result()[0]


def _reshaping(beside: Op, source: int, result: int, row_shape: tuple[Any, ...]) -> Op:
    arguments: dict[str, Argument] = {"self": Ref(source), "shape": (-1, *row_shape)}
    return Op("aten.reshape.default", arguments, (result,), beside.call)


def drop_needless_masks(rewrite: Rewrite) -> None:
    """Make each such mask only for the batches that need it, and pass None for the others."""
    found = list(find_attention(rewrite))
    decided = {each.mask: each.decision for each in found if each.decision}
    optional = {mask: _optional(rewrite, mask, decision) for mask, decision in decided.items()}
    for attention in found:
        mask = optional[attention.mask] if attention.decision else attention.mask
        rewrite.in_place_of[attention.at] = _calls(rewrite, attention, Ref(mask))
        for index in attention.copies:
            rewrite.in_place_of[index] = []
    for mask, decision in decided.items():
        readers = {each.at for each in found if each.mask == mask and each.decision}
        _make_only_if_needed(rewrite, mask, decision, readers)


def _optional(rewrite: Rewrite, mask: int, decision: MaskDecision) -> int:
    """Return a new value: the mask where it is needed, and otherwise None."""
    index = rewrite.producers[mask]
    maker, name = rewrite.graph.ops[index], rewrite.values[mask].name or "mask"
    value = rewrite.add(Value(name, graph.OPTIONAL_TENSOR, None))
    options: dict[str, Argument] = {"taken": Ref(mask), "otherwise": None}
    when = (Condition(decision.needs_mask, True, maker.variants),)
    either = replace(maker, target=graph.EITHER, arguments=options, outputs=(value,), when=when)
    rewrite.in_place_of[index].append(either)
    for names in (call.argument_names for call in rewrite.calls if mask in call.argument_names):
        names[value] = names[mask]
    return value


def _calls(rewrite: Rewrite, attention: Attention, mask: Ref) -> list[Op]:
    op, before = rewrite.graph.ops[attention.at], []
    arguments = op.arguments | {"attn_mask": mask}
    if attention.decision and attention.decision.is_causal:
        is_causal = rewrite.add(Value("is_causal", "bool", None))
        operands: dict[str, Argument] = {"0": mask, "1": None}
        test = replace(op, target="operator.is_", arguments=operands, outputs=(is_causal,))
        before = [replace(test, random=False)]
        arguments["is_causal"] = Ref(is_causal)
    op = replace(op, arguments=arguments)
    return [*before, on_shared_heads(op, attention) if attention.is_grouped else op]


def on_shared_heads(op: Op, attention: Attention) -> Op:
    """Return the call of `grouped_attention` that takes an attention's keys before any copying."""
    arguments, mask = op.arguments, op.arguments["attn_mask"]
    given = {"0": arguments["query"], "1": attention.key, "2": attention.value, "3": mask}
    for name, default in {"dropout_p": 0.0, "is_causal": False, "scale": None}.items():
        if arguments[name] != default:
            given[name] = arguments[name]
    return replace(op, target=standalone_calls.GROUPED_ATTENTION, arguments=given)


def _make_only_if_needed(
    rewrite: Rewrite, mask: int, decision: MaskDecision, readers: set[int]
) -> None:
    """Put under the decision each op whose results serve nothing but these readers of the mask."""
    for index in reversed(range(rewrite.producers[mask] + 1)):
        op = rewrite.graph.ops[index]
        if op.scope != "local" or op.when or op.writes or op.target in (graph.TOTAL, graph.GUARD):
            continue
        own = {reader for value in op.outputs for reader in rewrite.readers[value]}
        if own and own <= readers and rewrite.results.isdisjoint(op.outputs):
            if index == rewrite.producers[mask]:
                readers = set()  # an op that they read besides the mask is always needed
            readers.add(index)
            condition = Condition(decision.needs_mask, True, op.variants)
            rewrite.in_place_of[index][0] = replace(op, when=(condition,))
        elif index == rewrite.producers[mask]:
            return
