"""A prefix language model in plain PyTorch, whose bool mask differs from row to row.

    autopart partition examples/prefix_lm.py:build -n 2
    torchrun --nproc-per-node 2 examples/prefix_lm.py generated/prefix_lm

It reads a prefix of any length in both directions, and learns to repeat that prefix's last token.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import autopart

VOCABULARY, WIDTH, HEADS, LENGTH = 16, 32, 4, 10
BLANK = 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden, mask):
        qkv = self.qkv(self.norm1(hidden)).unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(F.gelu(self.up(self.norm2(hidden))))


class PrefixLM(nn.Module):
    def __init__(self, blocks=4):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids, mask, labels):
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        hidden = self.tokens(input_ids) + self.positions(positions)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def make_batch(rows):
    positions, prefix = torch.arange(LENGTH), torch.randint(1, LENGTH // 2, (rows, 1))
    tokens, in_prefix = torch.randint(1, VOCABULARY, (rows, LENGTH)), positions < prefix
    return {
        "input_ids": tokens.where(in_prefix, BLANK),
        "mask": (positions <= positions[:, None]) | in_prefix[:, None, None, :],
        "labels": tokens.gather(1, prefix - 1).where(~in_prefix, -100),
    }


def build():
    return PrefixLM(), make_batch(8)


def main(folder):
    pipe = autopart.Pipeline(folder)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=3e-3)
    torch.manual_seed(0)  # every rank makes the same batches
    for step in range(121):
        pipe.zero_grad()
        loss = pipe.step(make_batch(64))
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        if pipe.rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
