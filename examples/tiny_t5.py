"""A small T5 with random weights, which needs no download.

autopart partition examples/tiny_t5.py:build -n 2
"""

import torch
from transformers import T5Config, T5ForConditionalGeneration


def build():
    config = T5Config(
        vocab_size=1000,
        d_model=128,
        d_kv=32,
        d_ff=512,
        num_heads=4,
        num_layers=3,
        decoder_start_token_id=0,
    )
    input_ids = torch.randint(2, config.vocab_size, (2, 48))
    labels = torch.randint(2, config.vocab_size, (2, 16))
    input_ids[1, 40:], labels[1, 9:] = 0, -100  # the second row is shorter
    batch = {"input_ids": input_ids, "attention_mask": (input_ids != 0).long(), "labels": labels}
    return T5ForConditionalGeneration(config), batch


def copying_rows(count, seed=0):
    """Return a batch to learn from, whose targets repeat the start of their inputs."""
    input_ids = torch.randint(2, 12, (count, 12), generator=torch.Generator().manual_seed(seed))
    return {
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),
        "labels": input_ids[:, :4].clone(),
    }
