"""Random ops under tensor parallelism and sharding, with real draws."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopart
from tests.support import own_layers as own
from tests.support.on_gloo import on_gloo
from tests.support.own_layers import WIDTH, Language, words_batch
from tests.support.parity import split

pytestmark = pytest.mark.end_to_end


class Shared(nn.Module):
    """Draws that every rank needs whole: before a layer's columns, and for each row."""

    def __init__(self):
        super().__init__()
        self.mixing, self.inner = own.MixingTokens(), own.feed_forward()

    def forward(self, x):
        kept = torch.rand(len(x), 1, 1, dtype=x.dtype) < 0.8
        return x + kept * self.inner(F.dropout(self.mixing(x).flip(1), 0.3, self.training))


class Twins(nn.Module):
    """Both ranks have the same weights, so only their draws tell them apart."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(WIDTH, 16).repeat(1, 2))
        self.down = nn.Parameter(torch.randn(16, WIDTH).repeat(2, 1))

    def forward(self, x):
        inner = F.dropout((x @ self.up).tanh(), 0.5, self.training)
        return F.dropout(inner @ self.down, 0.5, self.training)


def slopes(folder, weights, transport):
    """Return the loss's slope in a random direction: by its gradients, and by two more losses."""
    batch, rng = words_batch(4, 9), torch.Generator().manual_seed(1)
    direction = {n: torch.randn(w.shape, generator=rng, dtype=w.dtype) for n, w in weights.items()}
    losses = []
    for distance in (1e-6, -1e-6, 0.0):
        moved = {name: each + distance * direction[name] for name, each in weights.items()}
        pipe = autopart.Pipeline(folder, moved, transport=transport)
        torch.manual_seed(5)
        losses.append(pipe.step(batch))
    claimed = sum((each * direction[name]).sum() for name, each in pipe.full_gradients())
    return claimed, (losses[0] - losses[1]) / 2e-6, losses[2], pipe.step(batch)


def draws(folder, weights, transport):
    pipe, batch = autopart.Pipeline(folder, weights, transport=transport), words_batch(2, 12)
    torch.manual_seed(0)  # on every rank, as scripts do
    pipe.step(batch)
    return pipe.predict(batch)["hidden"] == 0, dict(pipe.full_gradients())["layers.0.down"]


def test_gradients_belong_to_the_draws_and_each_rank_draws_its_own(tmp_path):
    model, twins = Language(own.Fused, Shared, own.Fused, Shared).double(), Language(Twins)
    works = {}
    for name, (each, work, recompute) in {
        "kept": (model, slopes, "never"),
        "recomputed": (model, slopes, "always"),
        "twins": (twins, draws, "never"),
    }.items():
        split(each, words_batch(2, 8), tmp_path / name, tensor_parallel=2, recompute=recompute)
        works[name] = functools.partial(work, tmp_path / name, each.state_dict())
    found = on_gloo(2, works, tmp_path)

    for claimed, measured, loss, next_loss in (*found["kept"], *found["recomputed"]):
        torch.testing.assert_close(claimed, measured, rtol=1e-6, atol=0)
        assert loss == found["kept"][0][2] != next_loss
    (dropped, gradient), (on_other, _) = found["twins"]
    assert torch.equal(dropped, on_other)
    assert 0.4 < dropped.float().mean() < 0.6
    assert 0.4 < (dropped[:, :6] == dropped[:, 6:]).float().mean() < 0.6
    assert not torch.allclose(gradient[:16], gradient[16:], rtol=0.1)


def skipping(folder, weights, transport):
    pipe = autopart.Pipeline(folder, weights, transport=transport, timeout=20)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (4, 4, 4, 4, 4, 3):
            pipe.step(words_batch(rows, 8))
    return dict(pipe.full_gradients()), [str(each.message) for each in caught]


def test_ranks_that_skip_different_layers_stay_in_step(tmp_path):
    model, works = Language(own.Gated, own.Skipping, own.Gated, own.Skipping, own.Gated), {}
    with pytest.warns(autopart.AutopartWarning, match="layers.1 makes gradients of its own"):
        for name, layout in {"tensor": {"tensor_parallel": 2}, "full": {"shard": "full"}}.items():
            split(model, words_batch(2, 8), tmp_path / name, **layout)
            works[name] = functools.partial(skipping, tmp_path / name, model.state_dict())
    found = on_gloo(2, works, tmp_path)
    for (first, _), (second, _) in found.values():
        assert first.keys() == dict(model.named_parameters()).keys()
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert any("a replica that lacks a microbatch" in each for each in found["full"][0][1])
    searched = autopart.plan(tmp_path / "full", 2, global_batch=1)
    assert all(each.tensor_parallel == 1 for each in searched.prediction.alternatives)
