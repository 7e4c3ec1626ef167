"""What a bundle records of a Transformers model, and that model built again without weights."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch import nn

from autopart.compat.versions import relying_on
from autopart.frontend import conversions, pretrained
from autopart.frontend.empty_weights import empty_state, without_weights
from autopart.frontend.generation_inputs import own_methods
from autopart.ir.manifest import Pretrained
from autopart.ir.model_source import Source
from autopart.ops.dtypes import dtype_name
from autopart.process.quiet import quietly


def described(model: nn.Module, source: Source) -> Pretrained | None:
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        return _of_adapter(model, source)
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    origin = "" if source.task else model.name_or_path
    own = () if source.remote_code else own_methods(model)  # remote code is loaded again
    found = Pretrained(
        _config_of(model), _generation_of(model, source), origin=origin, own_generation=own
    )
    return _with_stored_forms(found, model)


def _with_stored_forms(recorded: Pretrained, model: Any) -> Pretrained:
    renamed, converted = conversions.stored_forms(model)
    with relying_on("transformers"):
        tied = tuple(model.all_tied_weights_keys)
    return replace(recorded, renamed=renamed, converted=converted, tied=tied)


def _of_adapter(model: Any, source: Source) -> Pretrained | None:
    import peft

    if not isinstance(base := model.get_base_model(), transformers.PreTrainedModel):
        return None
    empty = empty_state(model)
    names = {id(tensor): name for name, tensor in empty.items()}
    adapter = model.active_adapters[0]
    with quietly():
        stored = peft.get_peft_model_state_dict(model, empty, adapter, save_embedding_layers=False)
    settings = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    plain = Pretrained(
        _config_of(base),
        _generation_of(base, source if source.lora else Source("object", "")),
        origin=base.name_or_path,
        own_generation=() if source.remote_code else own_methods(base),
    )
    if source.lora:  # its weights are read from a checkpoint of the model without an adapter
        plain = _with_stored_forms(plain, build(plain, source))
    return replace(
        plain,
        adapter_config=json.loads(json.dumps(settings, default=sorted)),
        adapter_names={names[id(t)]: name for name, t in stored.items() if id(t) in names},
    )


def _as_json(config: Any) -> dict[str, Any]:
    fields = json.loads(config.to_json_string())
    fields.pop("transformers_version", None)
    return fields


def _config_of(model: Any) -> dict[str, Any]:
    own = {"architectures": [type(model).__name__], "dtype": dtype_name(model.dtype)}
    return _as_json(model.config) | own


def _generation_of(model: Any, source: Source) -> dict[str, Any] | None:
    if not model.can_generate():
        return None
    settings = model.generation_config
    if source.kind in ("hub", "folder"):
        with contextlib.suppress(OSError), quietly():
            settings = transformers.GenerationConfig.from_pretrained(
                source.location, revision=source.revision or None
            )
    return _as_json(settings)


def config_from(recorded: Pretrained, source: Source) -> Any:
    if source.remote_code:
        return pretrained.read_config(source)
    with tempfile.TemporaryDirectory() as folder, quietly():
        Path(folder, "config.json").write_text(json.dumps(recorded.config))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def build(recorded: Pretrained, source: Source) -> Any:
    """Return the model with its parameters on the meta device, or None if its class is unknown."""
    kind: Any = getattr(transformers, recorded.config["architectures"][0], None)
    if recorded.adapter_config or not (kind or source.remote_code):
        return None
    config = config_from(recorded, source)
    with torch.random.fork_rng([]), without_weights(), quietly():
        torch.default_generator.manual_seed(0)
        return pretrained.build(source, config, None) if source.remote_code else kind(config)


def with_any_adapter(recorded: Pretrained, source: Source) -> Any:
    """As `build`, but also for a PEFT model."""
    model = build(replace(recorded, adapter_config=None), source)
    if model is None or not recorded.adapter_config:
        return model
    import peft

    with torch.random.fork_rng([]), without_weights(), quietly():
        # Other ways to start an adapter read the weights, and its values come from elsewhere.
        settings = recorded.adapter_config | {"inference_mode": False}
        settings |= {"init_lora_weights": False} if "init_lora_weights" in settings else {}
        return peft.get_peft_model(model, peft.get_peft_config(settings))


def for_generation(recorded: Pretrained, source: Source) -> Any:
    """Return a model whose `generate` suits the recorded one, even if that is a user's subclass."""
    if (model := build(replace(recorded, adapter_config=None), source)) is not None:
        return model
    config = config_from(recorded, source)
    task = "seq2seq-lm" if config.is_encoder_decoder else "causal-lm"
    task = (
        "speech-seq2seq" if config.is_encoder_decoder and hasattr(config, "num_mel_bins") else task
    )
    with torch.random.fork_rng([]), without_weights():
        return pretrained.build(
            Source("object", source.label, task=task, dtype="float32"), config, None
        )
