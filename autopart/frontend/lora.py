"""Low-rank adapters on a Transformers model's linear layers, by PEFT."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopart.errors import AutopartError, FileError, first_line, suggestion
from autopart.ir.files import digest
from autopart.ir.model_source import Source
from autopart.process.quiet import quietly

ADAPTER_CONFIG = "adapter_config.json"
BASE_KEY = "base_model_name_or_path"
_TASK_TYPES = {"causal-lm": "CAUSAL_LM", "seq2seq-lm": "SEQ_2_SEQ_LM", "classification": "SEQ_CLS"}
_TASK_TYPES |= {"token-classification": "TOKEN_CLS", "question-answering": "QUESTION_ANS"}
_WRAPPERS = re.compile(
    r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)"
)
_FACTOR = re.compile(r".*\.lora_([AB])\.(\w+\.)?weight")
# The settings that decide what an adapter's tensors mean, each with its default.
_MEANING = {"r": 8, "lora_alpha": 8, "use_rslora": False, "use_dora": False, "alpha_pattern": {}}


def with_lora(model: Any, source: Source, heads: list[str]) -> nn.Module:
    """Return a PEFT model. The modules in `heads` are trained whole."""
    import peft

    assert source.lora is not None
    layers = _linear_layers(model, heads)
    for target in source.lora.targets:
        if not any(f".{path}".endswith(f".{target}") for path in layers):
            known = sorted({path.rpartition(".")[2] for path in layers})
            raise AutopartError(
                f"--lora-target {target} names no linear layer.{suggestion(target, known)} "
                f"The model has {', '.join(known)}."
            )
    ends = source.lora.targets or _shortest_names(model, layers)
    config = peft.LoraConfig(
        r=source.lora.rank,
        lora_alpha=source.lora.alpha,
        lora_dropout=source.lora.dropout,
        target_modules=list(ends),
        modules_to_save=heads or None,
        task_type=_TASK_TYPES.get(source.task),
    )
    try:
        with quietly():
            adapted = peft.get_peft_model(model, config).eval()
    except ValueError as error:
        raise AutopartError(f"PEFT cannot adapt {source.label}: {first_line(error)}") from error
    base = source.weights or source.location
    config = adapted.peft_config[adapted.active_adapter]
    config.base_model_name_or_path = str(Path(base).resolve()) if Path(base).exists() else base
    config.revision = None if source.weights else source.revision or None
    for name, parameter in adapted.named_parameters():
        if is_factor(name) and not parameter.is_meta:
            parameter.data.copy_(first_values(name, parameter.shape))
    return adapted


def _linear_layers(model: Any, heads: list[str]) -> list[str]:
    """Return their paths, but for the vocabulary's, whose weight may be the embedding's too."""
    from transformers.pytorch_utils import Conv1D

    vocabulary = model.get_output_embeddings()
    found = [
        path
        for path, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and module is not vocabulary
        and not any(f"{path}.".startswith(f"{head}.") for head in heads)
    ]
    if not found:
        raise AutopartError("--lora adapts linear layers, and this model has none but its head.")
    return found


def _shortest_names(model: nn.Module, layers: list[str]) -> list[str]:
    """PEFT matches the end of a path. Take a layer's whole path only where that is ambiguous."""
    others = {path for path, _ in model.named_modules()} - set(layers)
    taken = {path.rpartition(".")[2] for path in others}
    ends = ((path, path.rpartition(".")[2]) for path in layers)
    return sorted({path if end in taken else end for path, end in ends})


def is_factor(name: str) -> bool:
    return bool(_FACTOR.fullmatch(name))


def first_values(name: str, shape: tuple[int, ...]) -> Tensor:
    """As PEFT draws them, from a seed that follows from the name. B is zero, so nothing changes."""
    values = torch.zeros(shape, device="cpu")
    if ".lora_A." in name:
        draw = torch.Generator().manual_seed(int(digest(name), 16) % 2**63)
        nn.init.kaiming_uniform_(values, a=math.sqrt(5), generator=draw)
    return values


def plain_name(name: str) -> str:
    """Return what a PEFT model's tensor is called in the model without its adapter."""
    return _WRAPPERS.sub("", name)


def stored_adapter(weights: object) -> dict[str, Any]:
    """Return the config of an adapter's folder, or nothing for any other weights."""
    path = Path(weights, ADAPTER_CONFIG) if isinstance(weights, str | os.PathLike) else None
    if not (path and path.is_file()):
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise FileError(f"{path} is damaged: {first_line(error)}") from error


def check_same_meaning(stored: dict[str, Any], recorded: dict[str, Any], weights: object) -> None:
    for key, default in _MEANING.items() if stored else ():
        found, expected = (each.get(key) or default for each in (stored, recorded))
        if found != expected:
            raise FileError(
                f"The adapter in {weights} has {key} {found}, and the bundle's has {expected}. "
                "Partition with the adapter's own settings."
            )
