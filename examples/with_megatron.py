"""Give a layout to Megatron-Core, and show the layers that it deals to each rank.

autopart partition examples/tiny_llama.py:build -n 2 --for megatron -o generated/llama
autopart export generated/llama --to megatron
python examples/with_megatron.py
"""

import shlex
from pathlib import Path

import torch
from megatron.core.transformer import TransformerConfig

lines = map(shlex.split, Path("generated/llama_megatron.txt").read_text().splitlines())
flags = {name: values[0] if values else True for name, *values in lines}
config = TransformerConfig(
    hidden_size=256,
    num_attention_heads=16,
    pipeline_dtype=torch.float32,
    num_layers=int(flags["--num-layers"]),
    pipeline_model_parallel_size=int(flags["--pipeline-model-parallel-size"]),
    pipeline_model_parallel_layout=flags["--pipeline-model-parallel-layout"],
)
print(config.pipeline_model_parallel_layout.pretty_repr())
