"""What Transformers' `generate` gives a model's `forward`, and how long a sequence it can take."""

import inspect
import math
from typing import Any

import torch
import transformers
from torch import Tensor


def _prepared(model: Any, prefix: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the tensors that `forward` would get for a padded prompt, and the usual ones."""
    usual = {
        f"{prefix}{name}": torch.tensor([row], device="cpu")
        for name, row in {
            "input_ids": [0, 2, 3],
            "attention_mask": [0, 1, 1],
            "position_ids": [0, 0, 1],
        }.items()
    }
    given = {f"{prefix}attention_mask": usual[f"{prefix}attention_mask"]}
    if "position_ids" in inspect.signature(model.forward).parameters and not prefix:
        given["position_ids"] = usual["position_ids"]
    found = model.prepare_inputs_for_generation(
        usual[f"{prefix}input_ids"], **given, use_cache=False, is_first_iteration=True
    )
    return {name: each.cpu() for name, each in found.items() if isinstance(each, Tensor)}, usual


def _prefix(model: Any) -> str:
    return "decoder_" if model.config.is_encoder_decoder else ""


def reads_plain_tokens(model: Any) -> bool:
    """Say whether the model is called with just the tokens so far. XLM appends a mask token."""
    found, usual = _prepared(model, prefix := _prefix(model))
    are_usual = (name in usual and each.equal(usual[name]) for name, each in found.items())
    return f"{prefix}input_ids" in found and all(are_usual)


def takes_positions(model: Any) -> bool:
    """Say whether the decoder is told its tokens' positions, which count no padding."""
    return f"{_prefix(model)}position_ids" in _prepared(model, _prefix(model))[0]


def own_methods(model: Any) -> tuple[str, ...]:
    """Return the methods of generation that a class from outside Transformers has replaced."""
    others = (
        kind for kind in type(model).__mro__ if not kind.__module__.startswith("transformers.")
    )
    names = {name for kind in others for name in vars(kind) if not name.startswith("__")}
    return tuple(sorted(n for n in names if callable(vars(transformers.GenerationMixin).get(n))))


def last_position(model: Any, of_decoder: bool = True) -> float:
    """Return the last that the model has a row of a table for. Rotary embeddings have no last."""
    config = model.config.get_text_config(decoder=True) if of_decoder else model.config
    count = getattr(config, "max_position_embeddings", None)
    count = getattr(config, "max_target_positions", count) if of_decoder else count
    has_table = count and count > 0 and not getattr(config, "rope_parameters", None)
    return count - 1 if count and has_table else math.inf
