"""The two calls that `generate` makes of a model, with plain tensors in place of its cache."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from autopart.errors import CaptureError
from autopart.frontend.generation_inputs import takes_positions
from autopart.frontend.model_with_loss import ModelWithLoss
from autopart.ir.generation import LOGITS

ENCODER_STATES = "encoder_states"  # an input of decode that must not be read, but for its sizes
CROSS = "cross_"


class _Layer(transformers.DynamicLayer):  # type: ignore[misc]
    """One layer's cache, which is empty before the pass."""

    keys: Any
    values: Any
    is_initialized: bool

    def __init__(self, window: int = 0) -> None:
        super().__init__()
        self.is_sliding = bool(window)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.is_initialized or keys.dim() != 4:
            raise CaptureError("It uses a layer's cache for more than one attention's keys.")
        # A copy, as in Transformers. A view would keep the queries that were made with it.
        self.keys = keys.clone(memory_format=torch.contiguous_format)
        self.values = values.clone(memory_format=torch.contiguous_format)
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.keys.shape[2] if self.is_initialized else 0


class _FilledLayer(_Layer):
    """One layer's cache with all tokens but the new one, for which its last column is free."""

    def __init__(self, window: int, keys: Tensor | None, values: Tensor | None, total: Any) -> None:
        super().__init__(window)
        self.keys, self.values, self.is_initialized = keys, values, True
        self._total, self._has_new = total, False

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self._has_new or self.keys is None:
            raise CaptureError("It uses a layer's cache otherwise than it does for the prompt.")
        self.keys[:, :, -1] = keys[:, :, 0]
        self.values[:, :, -1] = values[:, :, 0]
        self._has_new = True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._total if self._has_new else self._total - 1

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        length = self._total if self.keys is None else self.keys.shape[2]
        return length, self._total - length


def _cache_of(layers: list[_Layer]) -> Any:
    """Return a cache that adds to the list if the model has more layers than its config shows."""
    cache = transformers.DynamicCache()
    cache.layers, cache.layer_class_to_replicate = layers, _Layer
    return cache


def windows_of(model: Any) -> list[int]:
    """Return each layer's sliding window, or 0. Raise if one keeps more than keys and values."""
    layers = transformers.DynamicCache(config=model.config.get_text_config(decoder=True)).layers
    known = (transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer)
    for layer in (layer for layer in layers if type(layer) not in known):
        raise CaptureError(f"Its cache has a {type(layer).__name__}, and not only keys and values.")
    return [getattr(layer, "sliding_window", 0) for layer in layers]


class Pass(ModelWithLoss):
    """A call of a Transformers model that takes and returns nothing but tensors."""

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__(model, None, {})
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's
        self.formals = inspect.signature(inner.forward).parameters
        self.windows = windows_of(model)
        self.takes_positions = takes_positions(inner)
        self.has_encoder = bool(model.config.is_encoder_decoder)
        # Transformers has renamed this argument, and some models still have the old name.
        names = [name for name in ("cache", "past_key_values") if name in self.formals]
        if not names or not self.windows:
            raise CaptureError("It takes no key-value cache.")
        self._cache_name, self.positional, self.named_positional = names[0], (), 0

    def _run(self, inputs: Mapping[str, Any], own: list[_Layer], cross: list[_Layer]) -> Any:
        cache = _cache_of(own)
        if self.has_encoder:
            cache = transformers.EncoderDecoderCache(cache, _cache_of(cross))
            cache.is_updated = {at: layer.is_initialized for at, layer in enumerate(cross)}
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in self.formals else {}
        return self.model(
            **inputs, **last_only, **{self._cache_name: cache}, use_cache=True, return_dict=True
        )


class Prefill(Pass):
    encoder_width = 0  # of the encoder's output, once it has run

    def output(self, named: Mapping[str, Any]) -> dict[str, Tensor]:
        own = [_Layer(window) for window in self.windows]
        cross = [_Layer() for _ in self.windows if self.has_encoder]
        output = self._run(named, own, cross)
        self.windows += [0] * (len(own) - len(self.windows))
        if self.has_encoder:
            self.encoder_width = int(output.encoder_last_hidden_state.shape[-1])
        results = {LOGITS: output.logits[:, -1]}
        for prefix, layers in (("", own), (CROSS, cross)):
            for index, layer in enumerate(layers):
                if layer.is_initialized:
                    results[f"{prefix}keys_{index}"] = layer.keys
                    results[f"{prefix}values_{index}"] = layer.values
        return results


class Decode(Pass):
    def __init__(self, prefill: Prefill) -> None:
        super().__init__(prefill.model)
        self.windows = prefill.windows

    def output(self, named: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs = dict(named)
        total = inputs["decoder_attention_mask" if self.has_encoder else "attention_mask"].shape[1]

        def taken(prefix: str, index: int) -> tuple[Any, Any]:
            return tuple(inputs.pop(f"{prefix}{kind}_{index}", None) for kind in ("keys", "values"))

        own: list[_Layer] = [
            _FilledLayer(window, *taken("", index), total)
            for index, window in enumerate(self.windows)
        ]
        cross = [_Layer() for _ in self.windows if self.has_encoder]
        for index, layer in enumerate(cross):
            layer.keys, layer.values = taken(CROSS, index)
            layer.is_initialized = layer.keys is not None
        if self.has_encoder:
            inputs["encoder_outputs"] = BaseModelOutput(inputs.pop(ENCODER_STATES))
        return {LOGITS: self._run(inputs, own, cross).logits[:, -1]}
