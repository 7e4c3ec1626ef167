"""Models as users write them, each with another spelling of what a layout has to divide."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 24, 4


class Fused(nn.Module):
    """One projection whose result is unbound, and dropout on the heads and on the stream."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.25)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows, length, _ = x.shape
        fused = self.qkv(self.norm(x)).reshape(rows, length, 3, HEADS, -1)
        query, key, value = fused.permute(2, 0, 3, 1, 4).unbind(0)
        weights = self.drop((query @ key.transpose(-2, -1)).softmax(-1))
        return x + self.drop(self.out((weights @ value).transpose(1, 2).flatten(2)))


class Sliced(nn.Module):
    """Grouped heads, sliced out of one projection, and a learnt bias for each head."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 8 * 6), nn.Linear(WIDTH, WIDTH, bias=False)
        self.slopes = nn.Parameter(torch.randn(HEADS, 1, 1))

    def forward(self, x):
        fused = self.qkv(x)
        parts = fused[..., :24], fused[..., 24:36], fused[..., 36:]
        query, key, value = (each.unflatten(-1, (-1, 6)).transpose(1, 2) for each in parts)
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        scores = torch.einsum("bhqd,bhkd->bhqk", query, key) * self.slopes
        mixed = torch.einsum("bhqk,bhkd->bqhd", scores.softmax(-1), value)
        return x + self.out(mixed.reshape(x.shape))


class Gated(nn.Module):
    """Bare parameters, a gate in one projection, and ops in place."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(WIDTH, 80) / 5)
        self.down = nn.Parameter(torch.randn(40, WIDTH) / 6)

    def forward(self, x):
        gate, up = (x @ self.up).chunk(2, -1)
        result = (F.silu(gate) * up).relu_() @ self.down
        result += x
        return result.mul_(0.5)


class NormedInside(nn.Module):
    """A norm over all the inner features, which no rank could take of its own."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(WIDTH, 32), nn.LayerNorm(32), nn.Linear(32, WIDTH)

    def forward(self, x):
        return x + self.down(self.norm(F.gelu(self.up(x))))


class MixingTokens(nn.Module):
    """Ops along the sequence, between layers that have it divided."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return x + self.convolution(x.mT).mT + x.cumsum(1) / 8 - x.mean(1, keepdim=True)


class Branching(nn.Module):
    """Only some rows use `rare`, and all take the branch of their own data."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        if x.abs().max() > 1e6:
            x = self.never(x)
        return torch.where(x[..., :1] > 0.5, self.rare(x), x)


class Skipping(nn.Module):
    """Ranks draw differently, so that only some have a gradient for its weights."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + 1 if torch.rand([]).item() < 0.5 else self.inner(x)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Opaque(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return Doubling.apply(x * self.scale)


def standard():
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 48, batch_first=True)


def feed_forward(inner=32):
    return nn.Sequential(nn.Linear(WIDTH, inner), nn.GELU(), nn.Linear(inner, WIDTH))


class Language(nn.Module):
    """Returns its loss, its logits, and the stream as its last layer left it."""

    def __init__(self, *layers, words=37, tied=False, padding=None, cap=0.0, **loss_options):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(words, WIDTH, padding)
        self.layers = nn.ModuleList(layer() for layer in layers)
        self.head, self.cap, self.loss_options = nn.Linear(WIDTH, words), cap, loss_options
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.head(hidden) / 4
        logits = self.cap * (logits / self.cap).tanh() if self.cap else logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **self.loss_options)
        return {"loss": loss, "logits": logits, "hidden": hidden}


def words_batch(rows, length, seed=0, words=37, ignored=-100):
    """Each end of the vocabulary occurs, and the first row has no label at all."""
    rng = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(words, (2, rows, length), generator=rng)
    ids[:, 0], ids[:, -1], labels[:, 1], labels[:, -1] = 0, words - 1, 0, words - 1
    labels[torch.rand(rows, length, generator=rng) < 0.3] = ignored
    if rows > 2:
        labels[0] = ignored
    return {"input_ids": ids, "labels": labels}
