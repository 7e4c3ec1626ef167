"""Stage 1 of 4 of Scaled, on device 1: blocks.1.

Takes    h  float32 [batch, seq, 4]  from stage 0
Returns  h  float32 [batch, seq, 4]  to stage 2
84 parameters. Predicted: 0.03 ms forward, 0.07 ms backward.
"""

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


class Stage1(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleDict({"1": Block()})

    def forward(self, h: Tensor) -> Tensor:
        return self.blocks["1"](h)
