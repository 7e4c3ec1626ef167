"""Random small graphs, cut at random, give the unsplit model's results."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import models
from tests.support.parity import (
    assert_loaded_matches,
    assert_pipeline_matches,
    assert_same_draws,
    assert_tidy,
    split,
)


def written_in_part(a, b, _):
    result = a * 1.5
    result[:, 1:, :2] = b[:, :-1, 2:]
    return result


def updated_under_a_view(a, b, _):
    result = a + b
    view = result[..., :1]
    result.relu_()
    return result - view


def masked_write(a, b, _):
    result = a.clone()
    result[b > 0] = 0.5
    return result


# Each takes two tensors of [batch, seq, 4] and the mode, and returns such a tensor.
OPS = [
    lambda a, b, _: a - (b - a) / 3,
    lambda a, b, _: 1 - a * -(b.tanh() ** 2),
    lambda a, b, _: (a @ b.transpose(1, 2)).softmax(-1) @ b,
    lambda a, b, _: torch.einsum("bsd,btd->bsd", a, b.sigmoid()) / a.shape[1],
    lambda a, b, _: torch.cat([a[..., 2:], -b[..., :2]], dim=-1),
    lambda a, b, _: torch.stack(a.chunk(2, -1), -1).flatten(2) + b.flip(1),
    lambda a, b, _: torch.where(a > 0, a, b).roll(1, 1),
    lambda a, b, _: a.masked_fill(b < 0, 0.25).cumsum(1) / 4,
    lambda a, b, _: F.pad(a, (0, 0, 1, 0))[:, :-1] + b[:, None, 0],
    lambda a, b, _: a.gather(-1, b.argsort(-1)),
    lambda a, b, _: a.topk(2, -1).values.repeat(1, 1, 2) * b.amax(1, keepdim=True).sin(),
    lambda a, b, _: F.layer_norm(a, (4,)) + F.group_norm(b.transpose(1, 2), 2).transpose(1, 2),
    lambda a, b, _: F.avg_pool1d(a.mT, 3, 1, 1).mT.contiguous().view(a.shape) - F.silu(b),
    lambda a, b, _: F.scaled_dot_product_attention(a, b, b, is_causal=True),
    lambda a, b, _: a.double().clamp(-1, 1).float() + (b.detach() // 1 % 2),
    lambda a, b, _: a * torch.arange(a.shape[1], device=a.device)[:, None].cos() + b.abs(),
    lambda a, b, training: F.dropout(a, 0.3, training) + b,
    lambda a, b, training: a * torch.empty_like(a).uniform_(0.9, 1.1) if training else b,
    lambda a, b, training: a.sin() if training and torch.rand(()) < 0.5 else a + 0 * b,
    lambda a, b, _: (
        torch.batch_norm(a.mT, None, None, a.new_zeros(4), a.new_ones(4), False, 0, 0.1, True).mT
        + b
    ),
    written_in_part,
    updated_under_a_view,
    masked_write,
]


class Random(nn.Module):
    """Each step also reads any earlier value, so that there are long skips."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        chosen = [OPS[(5 * seed + step) % len(OPS)] for step in range(5)] + draw.sample(OPS, 2)
        draw.shuffle(chosen)
        self.steps = [(op, draw.randrange(at + 2)) for at, op in enumerate(chosen)]
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in chosen)
        draw.choice(self.layers).weight = self.layers[0].weight
        draw.choice(self.layers).requires_grad_(False)

    def forward(self, x, y):
        values = [y, x]
        for layer, (op, earlier) in zip(self.layers, self.steps, strict=True):
            values.append(op(layer(values[-1]), values[earlier], self.training))
        return {"loss": F.mse_loss(values[-1], y) + values[4].mean(), "middle": values[3]}


@pytest.mark.parametrize("seed", range(6))
def test_random_cuts_of_a_random_graph(seed, tmp_path):
    draw, model = random.Random(seed), Random(seed)
    cuts = [f"layers.{index}" for index in draw.sample(range(1, 7), draw.randrange(3))]
    options = {"cut_before": cuts, "recompute": draw.choice(["never", "always"])}
    plan = split(model, models.pair(2, 6), tmp_path / "b", draw.randint(3, 9), **options)
    assert not plan.coupled
    assert_pipeline_matches(tmp_path / "b", model, models.pair(5, 3, seed=1))
    assert_loaded_matches(tmp_path / "b", model, models.pair(1, 9, seed=2))
    assert_same_draws(tmp_path / "b", model, models.pair(2, 5))
    assert_tidy(tmp_path / "b")
