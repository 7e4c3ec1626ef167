"""The stages as a DeepSpeed PipelineModule."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import ProcessTopology
from torch import Tensor, nn

from autopart.export.support.builder_base import (
    CALLS,
    PP_SIZE,
    REPLICAS,
    SHARED,
    STAGES,
    TOTALS,
    CheckedBatch,
    Weights,
    WeightSource,
    as_bytes,
    run,
)

CONFIG: dict[str, Any] = {}  # clipping is off, where DeepSpeed's default is 1
DTYPE: torch.dtype = torch.float32
WIRE_DTYPE: torch.dtype = torch.float32  # holds every value with a gradient, unrounded
UNCLIPPABLE: str = ""  # a float32 parameter without axes, if there is one

Message = tuple[Tensor, Tensor, Tensor]


def pack(values: dict[str, Any], link: Tensor) -> Message:
    """Return values as one tensor with gradients, one of bytes, and the length of its header.

    DeepSpeed runs a backward pass for each float that a stage returns, fails on one without a
    gradient, and reuses its buffers whatever their dtype. `link` always has a gradient.
    """
    header, carried, raw = dict(values), [link], []
    for name, value in values.items():
        if isinstance(value, Tensor):
            dtype_name = str(value.dtype).removeprefix("torch.")
            header[name] = [dtype_name, list(value.shape), value.requires_grad]
            if value.requires_grad:
                carried.append(value.flatten().to(WIRE_DTYPE))
            else:
                raw.append(as_bytes(value).to(link.device))
    text = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8, device=link.device)
    joined = torch.cat(carried)
    if joined.requires_grad:
        # Or a parameter's gradient could live in the buffer that the next message fills.
        joined.register_hook(torch.clone)
    return joined, torch.cat([text, *raw]), torch.tensor([len(text)], device=link.device)


def unpack(message: Message) -> tuple[dict[str, Any], Tensor]:
    carried, raw, length = message
    header = json.loads(bytes(raw[: int(length)].tolist()))
    tensors = {name: entry for name, entry in header.items() if isinstance(entry, list)}
    counts = [math.prod(shape) for _, shape, has_gradient in tensors.values() if has_gradient]
    link, *parts = carried.split([1, *counts])
    start = int(length)
    for name, (dtype_name, shape, has_gradient) in tensors.items():
        dtype = getattr(torch, dtype_name)
        if has_gradient:
            header[name] = parts.pop(0).to(dtype).view(shape)
        else:
            stop = start + math.prod(shape) * dtype.itemsize
            header[name], start = raw[start:stop].clone().view(dtype).view(shape), stop
    return header, link


class StageLayer(nn.Module):
    """A stage file as a layer. The last one returns the loss."""

    def __init__(self, index: int, weights: Weights) -> None:
        super().__init__()
        self.index, self.module = index, weights.built(STAGES[index])
        # Always 0. It gives a frozen stage a backward pass, and its rank's optimizer a parameter.
        self.anchor = nn.Parameter(torch.zeros(1, dtype=DTYPE))
        self._shared = [weights.tensors[name] for name in SHARED if name in weights.tensors]
        self._dtypes = {name: tensor.dtype for name, tensor in self._tensors()}

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return [*self.module.named_parameters(), *self.module.named_buffers()]

    def forward(self, message: Message) -> Message | Tensor:
        for name, tensor in self._tensors():
            if tensor.dtype != self._dtypes.get(name, tensor.dtype):
                raise TypeError(
                    f"DeepSpeed has cast {name} to {tensor.dtype}. Partition with that --dtype."
                )
        values, link = unpack(message)
        if values["(training)"] != self.training:
            raise ValueError(
                "Give `microbatches` training=False for eval_batch, and only for that."
            )
        for weight in self._shared if torch.is_grad_enabled() else []:
            if weight.grad is None and weight.requires_grad:
                weight.grad = torch.zeros_like(weight)  # a rank without one would skip the sum
        stage, link = STAGES[self.index], link + self.anchor.to(WIRE_DTYPE)
        values = run(self.module, stage, values | {"device": link.device})
        if self.index == len(STAGES) - 1:
            # DeepSpeed averages over the microbatches, whose losses are shares that must add up.
            return values[CALLS[values["(call)"]].loss].float() * values["(count)"] + 0 * link.sum()
        names = [*stage.hands_on, *needed_from(self.index + 1)]
        return pack({name: values.get(name) for name in names}, link)


def needed_from(index: int) -> list[str]:
    """Return what the stages from this one on take from the batch, which only the first gets."""
    made = {"device", *(name for stage in STAGES for name in stage.returns)}
    taken = {name for stage in STAGES[index:] for name in stage.takes}
    return ["(training)", "(call)", "(count)", *sorted(taken - made)]


def unchanged(*arguments: Any) -> Any:
    return arguments[-1]


class Tied(nn.Module):
    """The parameters that a stage shares with others, as DeepSpeed looks for them."""

    def __init__(self, names: list[str], weights: Weights) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights.tensors[name] for name in names)


def tied_layer(pp_ranks: tuple[int, ...], weights: Weights) -> Any:
    names = [name for name in SHARED if SHARED[name] == pp_ranks]
    key, attributes = "_".join(map(str, pp_ranks)), [f"weights.{n}" for n in range(len(names))]
    return TiedLayerSpec(
        key, Tied, names, weights, forward_fn=unchanged, tied_weight_attr=attributes
    )


class DeepSpeedPipeline(PipelineModule):  # type: ignore[misc]
    def __init__(self, weights: WeightSource) -> None:
        device = get_accelerator().device_name(int(os.environ["LOCAL_RANK"]))
        source, layers = Weights(weights, torch.device(device)), []
        for index in range(PP_SIZE):
            layers.append(LayerSpec(StageLayer, index, source))
            # Each stage gets as many layers as any other, so that the uniform split is the plan's.
            for pp_ranks in sorted(set(SHARED.values())):
                layers.append(tied_layer(pp_ranks, source) if index in pp_ranks else unchanged)
        super().__init__(
            layers,
            topology=ProcessTopology(axes=["data", "pipe"], dims=[REPLICAS, PP_SIZE]),
            partition_method="uniform",
            dynamic_shape=True,
        )
        # In float32, DeepSpeed clips by the first stage's norm alone unless the others say this.
        for parameter in self.parameters():
            parameter.model_parallel = not parameter.ds_pipe_replicated
        self._source = source
        self.__dict__["totals"] = TOTALS and source.built(TOTALS)  # not a layer
        source.close()

    def original_state_dict(self) -> dict[str, Tensor]:
        """Return this rank's tensors, under the original model's names."""
        return self._source.state_dict([self.forward_funcs[0].module])


Pipeline = DeepSpeedPipeline


def microbatches(engine: Any, given: Any, training: bool = True) -> Iterator[tuple[Message, None]]:
    """Split a whole batch for `engine.train_batch`, or without `training` for `eval_batch`."""
    batch = CheckedBatch(given, training, engine.module.totals, engine.device)
    own, names = engine.micro_batches, needed_from(0)
    count = own * REPLICAS
    if engine.module.activation_checkpoint_interval:
        raise ValueError("Leave activation_checkpoint_interval out. Partition with --recompute.")
    if UNCLIPPABLE and engine.gradient_clipping() and not engine.zero_optimization():
        raise ValueError(
            f"DeepSpeed clips {UNCLIPPABLE}, which has no axes, only under ZeRO stage 1."
        )
    if REPLICAS > 1:
        batch.check_same_on_all_ranks()
    if batch.rows < count:
        raise ValueError(f"A step has {count} microbatches, and this batch only {batch.rows} rows.")

    def packed(number: int) -> tuple[Message, None]:
        values = batch.microbatch(number, count, names, engine.device)
        values |= {"(training)": training, "(call)": CALLS.index(batch.call), "(count)": count}
        link = torch.zeros(1, dtype=WIRE_DTYPE, device=engine.device)
        return pack({name: values.get(name) for name in names}, link), None

    first = dist.get_rank() // PP_SIZE * own
    return map(packed, range(first, first + own))
