"""A model that runs Transformers' `generate`, and hands its loop and its `forward` to others."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from autopart.compat.transformers_generation import with_loop
from autopart.errors import UncapturedCall
from autopart.frontend.generation_inputs import own_methods, reads_plain_tokens
from autopart.runtime.generation.request import Request

_TAKEN = {
    *("input_ids", "input_features", "attention_mask", "position_ids"),
    *("decoder_input_ids", "decoder_attention_mask", "labels", "use_cache", "logits_to_keep"),
}
_OTHER_LOOPS = (
    *("assistant_model", "custom_generate", "negative_prompt_ids", "cache", "past_key_values"),
    *("output_attentions", "output_hidden_states", "return_token_timestamps", "token_healing"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "dola_layers", "no_speech_threshold"),
)


def check_arguments(model: Any, arguments: Mapping[str, Any]) -> None:
    """Raise `UncapturedCall` for a call that needs more of the model than its next logits."""
    inputs = inspect.signature(model.forward).parameters.keys() - _TAKEN
    for name in sorted(inputs.union(_OTHER_LOOPS) & arguments.keys()):
        if arguments[name] is not None and arguments[name] is not False:
            raise UncapturedCall(f"The stages cannot generate with `{name}`. Leave it out.")
    for name in set(own_methods(model)) - {"generate", "prepare_inputs_for_generation"}:
        raise UncapturedCall(f"This model has its own `{name}`, which the stages would not call.")
    if not reads_plain_tokens(model):
        raise UncapturedCall(
            "This model's `prepare_inputs_for_generation` changes its inputs, which the stages "
            "would not."
        )


class _PassingOn(nn.Module):
    """Stands for the encoder, which runs in prefill. Its input takes the place of its output."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.main_input_name = name

    def forward(self, **inputs: Any) -> Any:
        return BaseModelOutput(inputs[self.main_input_name])


def stand_in_for(
    model: Any,
    device: torch.device,
    loop: Callable[[Request], Any],
    last_logits: Callable[[Request], Tensor],
) -> Any:
    """Return a model that needs no weights. Whisper calls `forward` to detect a language."""

    def own_loop(_: Any, input_ids: Tensor, **given: Any) -> Any:
        encoded, mask = given.get("encoder_outputs"), given.get("attention_mask")
        own_mask, positions = mask, given.get("position_ids")
        if encoded and (own_mask := given.get("decoder_attention_mask")) is not None:
            positions = (own_mask.long().cumsum(1) - 1) * own_mask
        request = Request(
            input_ids if input_ids.is_floating_point() else input_ids.long(),
            own_mask,
            positions,
            encoded.last_hidden_state if encoded else None,
            mask if encoded else None,
            given["generation_config"],
            given["logits_processor"],
            given["stopping_criteria"],
            given.get("streamer"),
        )
        return loop(request)

    def forward(_: Any, *args: Any, **given: Any) -> Any:
        tokens, source = given.get("decoder_input_ids"), given.get(model.main_input_name)
        if args or source is None or tokens is None or tokens.shape[1] > 1:
            _refuse()
        request = Request(tokens, source=source, source_mask=given.get("attention_mask"))
        return CausalLMOutput(logits=last_logits(request)[:, None])

    # `generate` reads from the signature which inputs to make.
    vars(forward)["__signature__"] = inspect.signature(type(model).forward)
    encoder = _PassingOn(model.main_input_name)
    methods = {"get_encoder": lambda *_, **__: encoder} if model.config.is_encoder_decoder else {}
    return with_loop(model, own_loop, device, forward=forward, __call__=forward, **methods)


def _refuse() -> NoReturn:
    raise UncapturedCall(
        "This call of `generate` runs the model outside its loop, as guidance and assisted "
        "decoding do. The stages serve greedy decoding, sampling and beams."
    )
