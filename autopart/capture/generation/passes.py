"""Capturing prefill and decode, and refusing a model whose cache they would not stand for."""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.capture.captured import Captured
from autopart.capture.generation.calls import CROSS, ENCODER_STATES, Decode, Pass, Prefill
from autopart.capture.generation.guards import check_guards, for_either, guards_of, with_call
from autopart.capture.generation.padding import ignores_padding
from autopart.capture.trace.exporting import Shapes
from autopart.capture.trace.variant_graph import with_inputs
from autopart.capture.variants import capture_shaped
from autopart.errors import CaptureError
from autopart.frontend import tasks
from autopart.ir import graph as ir
from autopart.ir.generation import LOGITS, TOTAL, CacheLayout, CacheTensor
from autopart.ir.sizes import BATCH, SEQ, names_in
from autopart.kernels.attention import with_folded_heads
from autopart.ops.dtypes import dtype_named

_ROWS, _PROMPT, _TOTAL = 5, 7, 11  # to trace at: unlike each other, and short enough for any model
_PADDING = 3

Lengths = dict[str, dict[int, str]]  # for each input, the name of each axis that varies


class CapturedPasses(NamedTuple):
    prefill: Captured
    decode: Captured
    layout: CacheLayout


def capture_passes(
    model: Any, longest_prompt: int, longest: int, autocast: str, device_type: str
) -> CapturedPasses:
    """Trace both passes, for decoders' sequences of up to `longest` tokens.

    Raise `CaptureError`, with the reason as a sentence, if they cannot serve the model.
    """
    reading = Prefill(model)
    source = model.main_input_name if reading.has_encoder else ""
    prefill = _traced(reading, *_prompt(reading, source), autocast, device_type)
    prefill = _without_inputs(
        prefill, ["attention_mask"] if source not in ("", "input_ids") else []
    )
    layout = _layout_of(prefill, reading.windows, source)

    def with_window(window: int) -> Captured:
        call = _one_token(reading, prefill, layout, window)
        return _traced(Decode(reading), *call, autocast, device_type)

    # Whatever a window's size, it is traced as shorter than the sequence.
    decode = with_window(_TOTAL - 2)
    if any(names_in(guard) & layout.windows.keys() for guard in guards_of(decode)):
        decode = for_either(decode, with_window(_TOTAL))
    decode = _without_inputs(_writing_to_inputs(decode), [ENCODER_STATES] if source else [])
    decode = dataclasses.replace(decode, graph=with_folded_heads(decode.graph))
    for rows, prompt, total in itertools.product((1, 2, 64), (2, longest_prompt), (2, longest)):
        for each in (prefill, decode):
            check_guards(each, {BATCH: rows} | layout.lengths(total, prompt))
    return CapturedPasses(prefill, decode, _with_padding_tried(prefill, decode, layout, longest))


def _prompt(reading: Prefill, source: str) -> tuple[dict[str, Tensor], Lengths]:
    """An encoder-decoder's prefill reads one token. Any others of its prompt go through decode."""
    named: dict[str, Tensor] = {}
    names = [source or "input_ids", "attention_mask"]
    if source == "input_features" and hasattr(reading.config, "num_mel_bins"):
        features = tasks.example_batch("speech-seq2seq", reading.config, 1, 1, 1)[source]
        named[source] = features.to(reading.model.dtype).expand(_ROWS, -1, -1)
        named["attention_mask"], names = _tokens(features.shape[-1]), []
    elif names[0] != "input_ids":
        raise CaptureError(f"Its encoder reads {source}.")
    elif not source and reading.takes_positions:
        names.append("position_ids")
    named |= {name: _tokens(_PROMPT) for name in names}
    if source:
        named |= {"decoder_input_ids": _tokens(1), "decoder_attention_mask": _tokens(1)}
        named |= {"decoder_position_ids": _tokens(1)} if reading.takes_positions else {}
    for name in named.keys() - reading.formals.keys():
        raise CaptureError(f"It takes no {name}.")
    return named, {name: {1: SEQ} for name in names}


def _one_token(
    reading: Prefill, prefill: Captured, layout: CacheLayout, window: int
) -> tuple[dict[str, Tensor], Lengths]:
    sizes = {BATCH: _ROWS, TOTAL: _TOTAL, SEQ: _PROMPT} | dict.fromkeys(layout.windows, window)
    own_mask, prompt = f"{layout.prefix}attention_mask", prefill.graph.inputs.values()
    named = {f"{layout.prefix}input_ids": _tokens(1), own_mask: _tokens(_TOTAL)}
    lengths: Lengths = {own_mask: {1: TOTAL}}
    if reading.takes_positions:
        named[f"{layout.prefix}position_ids"] = _tokens(1)
    if layout.source and "attention_mask" in prompt:
        named["attention_mask"], lengths["attention_mask"] = _tokens(_PROMPT), {1: SEQ}
    for tensor, made in zip(layout.tensors, _cache_of(prefill).values(), strict=True):
        _, heads, _, features = made.shape or ()
        shape: Any = _ROWS, heads, tensor.columns or sizes[tensor.length], features
        named[tensor.name] = torch.empty(shape, dtype=dtype_named(made.dtype))
        lengths[tensor.name] = {} if tensor.columns else {2: tensor.length}
        if not tensor.grows:
            width, dtype = reading.encoder_width, reading.model.dtype
            named[ENCODER_STATES] = torch.empty(_ROWS, shape[2], width, dtype=dtype)
            lengths[ENCODER_STATES] = {} if tensor.columns else {1: SEQ}
    if layout.source and ENCODER_STATES not in named:
        raise CaptureError("It keeps no keys of the encoder's output.")
    return named, lengths


def _tokens(length: int) -> Tensor:
    return torch.ones(_ROWS, length, dtype=torch.int64)


def _traced(
    call: Pass, named: dict[str, Tensor], lengths: Lengths, autocast: str, device_type: str
) -> Captured:
    shapes = Shapes(dict.fromkeys(named, 0), _ROWS, tuple(named), lengths=lengths)
    captured = capture_shaped(call, named, shapes, autocast, device_type)
    graph = captured.graph
    first, *others = graph.interface.variants
    if first.coupled:
        raise CaptureError(f"Sequences affect each other in {first.coupled[0] or 'the model'}.")
    if others or captured.assumed or any(op.target == ir.TOTAL for op in graph.ops):
        raise CaptureError("What it computes for one sequence depends on the whole batch.")
    for op in graph.ops:
        if any(graph.root(value) in graph.interface.state for value in op.writes):
            raise CaptureError(f"{graph.calls[op.call].path or 'It'} changes a buffer as it runs.")
    values = {number: replace(value, needs_grad=0) for number, value in graph.values.items()}
    return dataclasses.replace(captured, graph=replace(graph, values=values))


def _cache_of(prefill: Captured) -> dict[str, ir.Value]:
    output, values = prefill.graph.interface.variants[0].output, prefill.graph.values
    pairs = zip(output.keys, output.items, strict=True)
    return {str(name): values[item.value] for name, item in pairs if name != LOGITS}


def _layout_of(prefill: Captured, windows: list[int], source: str) -> CacheLayout:
    distinct = sorted(set(windows) - {0})
    names = {size: f"window_{size}" if distinct[1:] else "window" for size in distinct}
    tensors = []
    for name, made in _cache_of(prefill).items():
        rows, heads, columns, features = made.shape or ()
        is_cross = name.startswith(CROSS)
        is_fixed = is_cross and isinstance(columns, int)
        is_usual = is_fixed or columns == (1 if source and not is_cross else SEQ)
        if not (rows == BATCH and is_usual and type(heads) is type(features) is int):
            raise CaptureError(f"Its cache has the shape {list(made.shape or ())}.")
        length = SEQ if is_cross else names.get(windows[int(name.rpartition("_")[2])], TOTAL)
        size = math.prod([int(heads), int(features), dtype_named(made.dtype).itemsize])
        tensors.append(CacheTensor(name, length, size, int(columns) if is_fixed else 0))
    if not tensors:
        raise CaptureError("It puts no keys in the cache that it is given.")
    used = {each.length for each in tensors}
    return CacheLayout(tuple(tensors), {n: w for w, n in names.items() if n in used}, source)


def _writing_to_inputs(decode: Captured) -> Captured:
    """Leave out the copies by which capture shields a caller's tensors from writes."""
    graph = decode.graph
    written = {graph.root(value) for op in graph.ops for value in op.writes}
    originals = {
        op.outputs[0]: op.operands()[0]
        for op in graph.ops
        if op.name == "clone" and op.outputs[0] in written and op.operands()[0] in graph.inputs
        if len(graph.values[op.outputs[0]].shape or ()) == 4
    }
    ops = [
        with_inputs(op, lambda value: originals.get(value, value))
        for op in graph.ops
        if originals.keys().isdisjoint(op.outputs)
    ]
    values = {
        value: replace(each, view_of=originals[each.view_of]) if each.view_of in originals else each
        for value, each in graph.values.items()
    }
    return dataclasses.replace(decode, graph=replace(graph, ops=tuple(ops), values=values))


def _without_inputs(captured: Captured, names: Collection[str]) -> Captured:
    """Drop inputs that the runtime will not have. Raise if the model reads one."""
    graph = captured.graph
    read = {graph.inputs.get(value) for op in graph.ops for value in op.inputs()}
    for name in read.intersection(names):
        raise CaptureError(f"It reads {name}, which the cache does not hold.")
    graph = replace(
        graph, inputs={v: name for v, name in graph.inputs.items() if name not in names}
    )
    inputs = tuple(each for each in graph.interface.variants[0].inputs if each.name not in names)
    return with_call(dataclasses.replace(captured, graph=graph), inputs=inputs)


def _with_padding_tried(
    prefill: Captured, decode: Captured, layout: CacheLayout, longest: int
) -> CacheLayout:
    total = max(min([_TOTAL, longest, *layout.windows.values()]) - 1, 2)  # so that all get padded
    plain = {BATCH: 2} | layout.lengths(total, _PROMPT)

    def holds(captured: Captured, padded_total: int, padded_prompt: int) -> bool:
        padded = {BATCH: 2} | layout.lengths(padded_total, padded_prompt)
        return ignores_padding(captured, plain, padded, bool(layout.source))

    with_prompt = holds(prefill, total, _PROMPT + _PADDING)
    if layout.source and not (with_prompt and holds(decode, total, _PROMPT + _PADDING)):
        raise CaptureError("Its results may depend on how far the encoder's input is padded.")
    # As far as it can go, since some models count in steps of thousands of positions.
    with_cache = holds(decode, max(longest, total + 1), _PROMPT)
    return replace(layout, ignores_padding=with_prompt and with_cache)
