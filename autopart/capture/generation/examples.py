"""Made-up inputs for a pass of generation, at any sizes."""

import dataclasses
from collections.abc import Iterable, Mapping

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.capture.captured import Captured
from autopart.ir.interface import Input
from autopart.ir.sizes import BATCH, SEQ, evaluate_shape
from autopart.ops.dtypes import dtype_named


def example_of(
    inputs: Iterable[Input], sizes: Mapping[str, int], padding: Mapping[str, int], has_encoder: bool
) -> dict[str, Tensor]:
    """Return a tensor for each input. The cache and other features have no elements.

    `padding` is the part of each length that is masked: on the right for an encoder's input, and
    otherwise on the left.
    """
    found: dict[str, Tensor] = {}
    for given in inputs:
        shape, dtype = evaluate_shape(given.shape, sizes), dtype_named(given.dtype)
        found[given.name] = tensor = torch.ones(
            shape, dtype=dtype, device="meta" if dtype.is_floating_point else "cpu"
        )
        if "mask" in given.name and (padded := padding.get(str(given.shape[1]))):
            is_source = has_encoder and given.shape[1] == SEQ
            tensor[:, slice(-padded, None) if is_source else slice(padded)] = 0
    prefix = "decoder_" if has_encoder else ""
    if (name := f"{prefix}position_ids") in found:
        positions = (found[f"{prefix}attention_mask"].cumsum(1) - 1).clamp(min=0)
        found[name] = positions[:, -found[name].shape[1] :].contiguous()
    return found


def with_sizes(captured: Captured, sizes: Mapping[str, int]) -> Captured:
    """Return a pass as it is profiled at those sizes. Several rows have some padding."""
    interface = captured.graph.interface
    own = {name: sizes[name] for name in interface.sizes}
    inputs = interface.variants[0].inputs
    padding = dict.fromkeys(own, 1 if own[BATCH] > 1 else 0)
    has_encoder = any(given.name == "decoder_input_ids" for given in inputs)
    return dataclasses.replace(
        captured,
        graph=replace(captured.graph, interface=replace(interface, sizes=own)),
        example=example_of(inputs, own, padding, has_encoder),
    )
