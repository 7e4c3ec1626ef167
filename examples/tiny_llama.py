"""A small Llama with random weights, which needs no download.

autopart partition examples/tiny_llama.py:build -n 2
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def build():
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=768,
        num_attention_heads=16,
        num_hidden_layers=6,
    )
    input_ids = torch.randint(config.vocab_size, (1, 128))
    return LlamaForCausalLM(config), {"input_ids": input_ids, "labels": input_ids}
