"""Greedy decoding, with the rules that the original's `generate` would apply."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from autopart.apps.data.encoding import Encoder
from autopart.apps.data.text_model import SEQ2SEQ, TextModel
from autopart.errors import AutopartError
from autopart.runtime.pipeline import Pipeline

_UNSUPPORTED = ("guidance_scale", "watermarking_config", "stop_strings", "token_healing")


def greedy(
    pipe: Pipeline, model: TextModel, encoder: Encoder, prompts: Sequence[list[int]], most: int
) -> list[list[int]]:
    """Return up to `most` new tokens for each prompt. Each costs a pass over all before it."""
    settings = transformers.GenerationConfig.from_dict(model.generation or {})
    has_decoder = model.task == SEQ2SEQ
    if lacking := [name for name in _UNSUPPORTED if getattr(settings, name, None)]:
        raise AutopartError(f"The model's generation config sets {lacking[0]}, which `run` lacks.")
    ends = settings.eos_token_id
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
    first = settings.decoder_start_token_id
    first = settings.bos_token_id if first is None else first
    if has_decoder and first is None:
        raise AutopartError("The model's config has no decoder_start_token_id to start from.")
    texts = [[first] if has_decoder else list(prompt) for prompt in prompts]
    starts = [len(text) for text in texts]
    limits = [min(start + most, (model.positions or start + most) + 1) for start in starts]
    processors = [
        _processors(settings, ends, prompt, start, start + most)
        for prompt, start in zip(prompts, starts, strict=True)
    ]
    unfinished = list(range(len(prompts)))

    def next_tokens(logits: Tensor, rows: range) -> Tensor:
        chosen = []
        for own, index in zip(logits, (unfinished[row] for row in rows), strict=True):
            scores = own[None, len(texts[index]) - 1].float().cpu()
            chosen.append(processors[index](torch.tensor([texts[index]]), scores).argmax())
        return torch.stack(chosen).to(logits.device)

    while unfinished:
        rows = [{"input_ids": texts[i]} for i in unfinished]
        if has_decoder:
            rows = [{"input_ids": prompts[i], "decoder_input_ids": texts[i]} for i in unfinished]
        tokens = pipe.select(encoder.padded(rows, training=False), "logits", next_tokens)
        for index, token in zip(unfinished, tokens.tolist(), strict=True):
            texts[index].append(token)
        unfinished[:] = [
            i for i in unfinished if texts[i][-1] not in ends and len(texts[i]) < limits[i]
        ]
    return [text[start:] for text, start in zip(texts, starts, strict=True)]


def _processors(settings: Any, ends: list[int], prompt: list[int], start: int, limit: int) -> Any:
    """Return one row's logits processors, in the order of `generate`."""
    source = torch.tensor([prompt])
    shortest = start + settings.min_new_tokens if settings.min_new_tokens else settings.min_length
    first_free = 2 if settings.forced_bos_token_id is not None and start == 1 else start
    forced_end = settings.forced_eos_token_id
    candidates = (
        ("SequenceBias", settings.sequence_bias, ()),
        ("EncoderRepetitionPenalty", _unless(1, settings.encoder_repetition_penalty), (source,)),
        ("RepetitionPenalty", _unless(1, settings.repetition_penalty), ()),
        ("NoRepeatNGram", _unless(0, settings.no_repeat_ngram_size), ()),
        ("EncoderNoRepeatNGram", _unless(0, settings.encoder_no_repeat_ngram_size), (source,)),
        ("NoBadWords", settings.bad_words_ids, (ends or None,)),
        ("MinLength", _unless(0, shortest) if ends else None, (ends,)),
        ("ForcedBOSToken", settings.forced_bos_token_id, ()),
        ("ForcedEOSToken", None if forced_end is None else limit, (forced_end,)),
        ("ExponentialDecayLengthPenalty", settings.exponential_decay_length_penalty, (ends, start)),
        ("SuppressTokens", settings.suppress_tokens, ()),
        ("SuppressTokensAtBegin", settings.begin_suppress_tokens, (first_free,)),
    )
    return transformers.LogitsProcessorList(
        (getattr(transformers, f"{name}LogitsProcessor", None) or getattr(transformers, name))(
            setting, *more
        )
        for name, setting, more in candidates
        if setting is not None
    )


def _unless(neutral: float, setting: Any) -> Any:
    return None if setting == neutral else setting
