"""Stage 0 of 4 of Scaled, on device 0: embed, blocks.0.

Takes    input_ids  int64 [batch, seq]       from the batch
Returns  h          float32 [batch, seq, 4]  to stage 1
244 parameters. Predicted: 0.04 ms forward, 0.08 ms backward.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.up = nn.Linear(4, 8)
        self.down = nn.Linear(8, 4)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.down(F.gelu(self.up(self.norm(hidden))))


class Stage0(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.empty(4), persistent=False)
        self.embed = nn.Embedding(40, 4)
        self.blocks = nn.ModuleDict({"0": Block()})

    def forward(self, input_ids: Tensor) -> Tensor:
        h = self.embed(input_ids) * self.scale
        return self.blocks["0"](h)
