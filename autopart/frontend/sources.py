"""MODEL, as it is given on the command line -> the model and an example batch."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from autopart.errors import AutopartError
from autopart.frontend.batches import Batch, map_leaves
from autopart.frontend.checkpoints import has_weights
from autopart.frontend.empty_weights import staying_on_cpu, without_weights
from autopart.frontend.user_function import call_builder
from autopart.ir.manifest import Pretrained
from autopart.ir.model_source import Source
from autopart.ops.dtypes import dtype_named

DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Original:
    source: Source
    model: nn.Module
    batch: Batch
    loss_fn: Any = None
    new_head: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    other_batches: Sequence[Batch] = ()
    has_given_batch: bool = False  # in place of the one that its source makes

    @property
    def task(self) -> str:
        if self.source.task or not hasattr(self.model, "base_model_prefix"):
            return self.source.task
        from autopart.frontend import pretrained

        return pretrained.task_of_class(self.model)

    def pretrained(self) -> Pretrained | None:
        if not hasattr(self.model, "base_model_prefix"):
            return None
        from autopart.frontend import skeleton

        return skeleton.described(self.model, self.source)


def source_named(text: str, **workload: Any) -> Source:
    path, colon, function = text.rpartition(":")
    if colon and path.endswith(".py"):
        source = Source("function", path, function, **workload)
        for name in ("task", "seq_len", "target_len", "microbatch_size", "num_labels"):
            if getattr(source, name):
                flag = "--" + name.replace("_", "-")
                raise AutopartError(
                    f"{flag} is for Transformers models. "
                    "Here the function's example batch sets the workload."
                )
        if source.lora:
            raise AutopartError(
                "--lora is for models given by name. In the function, wrap this one with "
                "peft.get_peft_model."
            )
        return source
    if text.endswith(".py"):
        raise AutopartError(f"Name the function that builds the model too, as in {text}:build.")
    if Path(text).is_file():
        raise AutopartError(
            f"{text} is a file. Give the folder that holds config.json, or file.py:function."
        )
    if not Path(text).is_dir() and (text.startswith((".", "/", "~")) or text.count("/") > 1):
        raise AutopartError(f"There is no folder {text}.")
    return Source("folder" if Path(text).is_dir() else "hub", text, **workload)


def build(source: Source, *, weights: bool, rows: int | None = None, seed: int = 0) -> Original:
    """Build the model with its own weights, or where possible with none."""
    if source.dtype not in ("", *DTYPES):
        raise AutopartError(f"dtype must be one of {', '.join(DTYPES)}, not {source.dtype!r}.")
    if source.kind == "function":
        with without_weights() if source.weights and not weights else staying_on_cpu():
            model, batch, loss_fn = call_builder(Path(source.location), source.function, seed)
        if source.dtype:
            model.to(dtype_named(source.dtype))
        return Original(source, model, cast(batch, source.dtype), loss_fn)

    # Importing Transformers takes seconds, which other models need not wait for.
    from autopart.frontend import lora, pretrained, tasks

    config = pretrained.read_config(source)
    source = pretrained.completed(source, config)
    pretrained.ensure_padding(config, source.task)
    with torch.random.fork_rng(), contextlib.nullcontext() if weights else without_weights():
        torch.manual_seed(0)
        model = pretrained.build(
            source, config, source.location if weights and has_own_weights(source) else None
        )
    if has_own_weights(source):
        model.requires_grad_()  # as from_pretrained leaves even those that the class freezes
    sizes = rows or source.microbatch_size or 1, source.seq_len or 1, source.target_len or 1
    batch = tasks.example_batch(source.task, config, *sizes)
    head = {} if weights else pretrained.new_head(model, source)
    if source.lora:
        with torch.random.fork_rng(), contextlib.nullcontext() if weights else without_weights():
            model = lora.with_lora(model, source, pretrained.head_modules(model, source))
    others = [cast(other, source.dtype) for other in tasks.with_segments(batch, config)]
    return Original(source, model, cast(batch, source.dtype), None, head, others)


def has_own_weights(source: Source) -> bool:
    """Say whether the model's name is also that of the checkpoint to use."""
    has_some = source.kind == "hub" or (
        source.kind == "folder" and has_weights(Path(source.location))
    )
    return has_some and not source.weights


def is_bare(source: Source) -> bool:
    return source.kind == "folder" and not (source.weights or has_own_weights(source))


def cast(batch: Batch, dtype: str) -> Batch:
    def converted(_: str, leaf: Any) -> Any:
        is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
        return leaf.to(dtype_named(dtype)) if is_float else leaf

    return map_leaves(converted, batch) if dtype else batch


def located(source: Source, bundle: Path, location: str, weights: str) -> Source:
    """Find a source's files again: where they lay in relation to the bundle, or else as typed."""

    def found(typed: str, relative: str) -> str:
        nearby = bundle.resolve() / relative
        return str(nearby.resolve()) if relative and nearby.exists() else typed

    return replace(
        source, location=found(source.location, location), weights=found(source.weights, weights)
    )
