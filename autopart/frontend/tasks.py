"""The tasks of Transformers models, and a random example batch for each."""

from typing import Any

import torch
from torch import Tensor

from autopart.errors import AutopartError

# Each task's suffix in Transformers' class names, and in its tables of them.
TASKS = {
    "seq2seq-lm": ("Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "speech-seq2seq": ("SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ"),
    "masked-lm": ("MaskedLM", "MASKED_LM"),
    "causal-lm": ("CausalLM", "CAUSAL_LM"),
    "image-classification": ("ImageClassification", "IMAGE_CLASSIFICATION"),
    "classification": ("SequenceClassification", "SEQUENCE_CLASSIFICATION"),
    "token-classification": ("TokenClassification", "TOKEN_CLASSIFICATION"),
    "question-answering": ("QuestionAnswering", "QUESTION_ANSWERING"),
}
DEFAULT_LENGTH = 128
DEFAULT_TARGET_LENGTH = 32
_IGNORED = -100


def longest_input(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def with_segments(batch: dict[str, Tensor], config: Any) -> list[dict[str, Tensor]]:
    """Return the calls with `token_type_ids`, which the tokenizers of BERT and its like give."""
    if (getattr(config, "type_vocab_size", 0) or 0) < 2 or "input_ids" not in batch:
        return []
    labelled = batch | {"token_type_ids": batch["input_ids"] % 2}
    inputs = ("input_ids", "attention_mask", "token_type_ids")
    return [labelled, {name: labelled[name] for name in inputs}]


def example_batch(
    task: str, config: Any, rows: int, length: int, target_length: int
) -> dict[str, Tensor]:
    """Return random inputs. Rows after the first differ in padding and in ignored labels."""
    draw = torch.Generator().manual_seed(0)

    def integers(high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=draw)

    def kept(size: int) -> Tensor:
        lengths = size - integers(size // 2 + 1, rows, 1)
        lengths[0] = size
        return torch.arange(size) < lengths

    if task == "image-classification":
        size = getattr(config, "image_size", 224)
        height, width = size if isinstance(size, list | tuple) else (size, size)
        pixels = torch.randn(
            rows, getattr(config, "num_channels", 3), height, width, generator=draw
        )
        return {"pixel_values": pixels, "labels": integers(config.num_labels, rows)}

    text = config.get_text_config()
    if not hasattr(text, "vocab_size"):
        raise AutopartError(f"This model takes no text, so --task {task} does not suit it.")
    special = 3 if text.vocab_size > 3 else 0

    def tokens(size: int) -> Tensor:
        return special + integers(text.vocab_size - special, rows, size)

    if task == "speech-seq2seq":
        features = torch.randn(
            rows, config.num_mel_bins, 2 * config.max_source_positions, generator=draw
        )
        return {
            "input_features": features,
            "labels": tokens(target_length).masked_fill(~kept(target_length), _IGNORED),
        }
    mask = kept(length)
    ids = tokens(length).masked_fill(~mask, getattr(text, "pad_token_id", None) or 0)
    batch = {"input_ids": ids, "attention_mask": mask.long()}
    match task:
        case "seq2seq-lm":
            batch["labels"] = tokens(target_length).masked_fill(~kept(target_length), _IGNORED)
        case "classification":
            one_number = config.num_labels == 1
            batch["labels"] = (
                torch.randn(rows, generator=draw)
                if one_number
                else integers(config.num_labels, rows)
            )
        case "token-classification":
            batch["labels"] = integers(config.num_labels, rows, length).masked_fill(~mask, _IGNORED)
        case "question-answering":
            batch["start_positions"], batch["end_positions"] = (
                integers(length, 2, rows).sort(dim=0).values
            )
        case _:
            batch["labels"] = ids.masked_fill(~mask, _IGNORED)
    return batch
