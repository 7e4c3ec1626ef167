"""Stage 2 of 4 of Scaled, on device 1: blocks.2.

Takes    h  float32 [batch, seq, 4]  from stage 1
Returns  h  float32 [batch, seq, 4]  to stage 3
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


class Stage2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleDict({"2": Block()})

    def forward(self, h: Tensor) -> Tensor:
        return self.blocks["2"](h)
