"""Stage 3 of 4 of Scaled, on device 0: blocks.3, head.

Takes    h            float32 [batch, seq, 4]   from stage 2
         labels       int64 [batch, seq]        from the batch
         label_count  int64 []                  from totals.py
Returns  logits       float32 [batch, seq, 40]  to the caller
         loss         float32 []                to the caller
244 parameters. Predicted: 0.05 ms forward, 0.09 ms backward.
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


class Stage3(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleDict({"3": Block()})
        self.head = nn.Linear(4, 40, bias=False)

    def forward(
        self, h: Tensor, labels: Tensor, label_count: Tensor
    ) -> tuple[Tensor, Tensor]:
        h = self.blocks["3"](h)
        logits = self.head(h)
        loss_sum = F.cross_entropy(
            logits.flatten(end_dim=1), labels.flatten(), reduction="sum"
        )
        return logits, loss_sum / label_count
