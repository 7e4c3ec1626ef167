"""Stage 0 of 2 of Causal, on device 0: embed, mix.

Takes    input_ids   int64 [batch, seq]       from the batch
         needs_mask  bool                     from totals.py
Returns  x           float32 [batch, seq, 4]  to stage 1
180 parameters. Predicted: 0.10 ms forward, 0.12 ms backward.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Stage0(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(40, 4)
        self.mix = nn.Linear(4, 4)

    def forward(self, input_ids: Tensor, needs_mask: bool) -> Tensor:
        seq = input_ids.shape[1]
        device = input_ids.device
        if needs_mask:
            at = torch.arange(seq, device=device)
            mask = (at[None] <= at[:, None]) & (input_ids >= 0)[:, None, None]
        mask = mask if needs_mask else None
        x = self.embed(input_ids)[:, None]
        is_causal = mask is None
        return F.scaled_dot_product_attention(
            self.mix(x), x, x, mask, is_causal=is_causal
        )[:, 0]
