"""Microbatches add up to the whole batch for every way of writing a loss, or there is a warning."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import autopart
from autopart.capture import capture
from tests.support import models
from tests.support.parity import assert_pipeline_matches, split
from tests.support.ranks import on_ranks


def classes(y):
    return y.argmax(-1).masked_fill(y[..., 0] > 0.3, -100)


EXACT = {
    "mean": lambda m, h, y: F.mse_loss(h, y),
    "sum": lambda m, h, y: (h - y).abs().sum(),
    "sum over rows": lambda m, h, y: F.mse_loss(h, y, reduction="sum") / h.shape[0],
    "tokens plus rows": lambda m, h, y: (
        F.cross_entropy(h.transpose(1, 2), classes(y)) + 0.5 * h[:, 0].pow(2).mean()
    ),
    "two token counts": lambda m, h, y: (
        (
            F.cross_entropy(h.flatten(0, 1), classes(y).flatten())
            + F.cross_entropy(h.flatten(0, 1), classes(-y).flatten())
        )
        / 2
    ),
    "class weights": lambda m, h, y: F.cross_entropy(
        h.transpose(1, 2), classes(y), torch.tensor([1.0, 2, 3, 9]), label_smoothing=0.1
    ),
    "masked by hand": lambda m, h, y: ((h - y) ** 2 * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "selected": lambda m, h, y: (h[y[..., 0] > 0] ** 2).mean(),
    "selected by cross entropy": lambda m, h, y: F.cross_entropy(
        h[kept := y[..., 0] > 0], y.argmax(-1)[kept]
    ),
    "regularised": lambda m, h, y: h.pow(2).sum() + 0.1 * m.a.weight.pow(2).sum() + 3,
    "stacked": lambda m, h, y: torch.stack([h.pow(2).mean(), h.abs().sum()]).mean(),
    "batch mean": lambda m, h, y: F.kl_div(h.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    "targets scaled by the batch": lambda m, h, y: F.l1_loss(h, y / y.abs().max()),
    "row count as a tensor": lambda m, h, y: h.pow(2).sum() / torch.tensor(h.shape[0]),
    ("row count as a weight"): lambda m, h, y: (
        h.pow(2).sum((1, 2)) * torch.full(h.shape[:1], 1 / h.shape[0])
    ).sum(),
    "squeezed": lambda m, h, y: F.mse_loss(h[:, :1, :1].squeeze(), y[:, :1, :1].squeeze()),
}


@torch.library.custom_op("loss_tests::mean", mutates_args=())
def no_mean(x: torch.Tensor) -> torch.Tensor:
    return x.std()


no_mean.register_fake(lambda x: x.new_empty(()))
COUPLED = {
    "custom op named like a mean": lambda m, h, y: h.mean() + no_mean(h.detach()),
    "root of a mean": lambda m, h, y: F.mse_loss(h, y).sqrt(),
    "product of means": lambda m, h, y: h.mean() * h.pow(2).mean(),
    "centred": lambda m, h, y: F.mse_loss(h - h.mean(0), y),
    "contrastive": lambda m, h, y: (h[:, 0] @ y[:, 0].T).logsumexp(1).mean(),
    "softmax over rows": lambda m, h, y: (h.softmax(0) * y).sum(),
    "neighbouring rows": lambda m, h, y: F.mse_loss(h.roll(1, 0), y),
    "count from the model": lambda m, h, y: h.relu().sum() / (h > 0).sum(),
    "row numbers": lambda m, h, y: (h * torch.arange(h.shape[0]).view(-1, 1, 1)).mean(),
    "scrambled": lambda m, h, y: F.mse_loss(h.reshape(3, -1, 4), y.transpose(0, 1)),
    "flat indices": lambda m, h, y: h.take((y > 0).long()).mean(),
    "rows as a table": lambda m, h, y: F.embedding((y > 0).long(), h[:, 0]).mean(),
    "largest": lambda m, h, y: h.max(),
    "first row": lambda m, h, y: h[0].sum(),
    "shuffled": lambda m, h, y: F.mse_loss(h[torch.randperm(h.shape[0])], y),
}


def with_loss(loss):
    return models.Around(lambda m, x, y: loss(m, m.c(m.b(m.a(x).tanh())), y))


@pytest.mark.parametrize("name", EXACT)
def test_microbatches_add_up_to_the_whole_batch(name, tmp_path):
    model = with_loss(EXACT[name])
    with warnings.catch_warnings(action="error", category=autopart.AutopartWarning):
        split(model, models.pair(2, 3), tmp_path / "b", microbatches=8)
    assert_pipeline_matches(tmp_path / "b", model, models.pair(11, 3, seed=1), modes=[False])


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_are_found(name):
    graph = capture(with_loss(COUPLED[name]), models.pair(2, 3), batch_axes={"x": 0, "y": 0}).graph
    assert graph.interface.variants[0].coupled == ("",)


ACCUMULATED = {
    "perplexity": lambda m, h, y: F.cross_entropy(h.flatten(0, 1), y.argmax(-1).flatten()).exp(),
    "product of masked means": lambda m, h, y: (
        (h.sum() / torch.ones_like(y).sum()) * (h.square().sum() / torch.ones_like(y).sum())
    ),
    "mean of all pairs": lambda m, h, y: (h[:, 0] @ y[:, 0].T).square().mean(),
    "rows as classes": lambda m, h, y: F.cross_entropy(
        h[:, 0] @ y[:, 0].T, torch.arange(y.shape[0])
    ),
}


@pytest.mark.parametrize("name", ACCUMULATED)
def test_a_coupled_loss_is_the_mean_of_the_microbatches_own(name, tmp_path):
    model, (x, y) = with_loss(ACCUMULATED[name]), models.pair(8, 3, seed=1)
    with pytest.warns(autopart.AutopartWarning, match="gradient accumulation"):
        split(model, models.pair(2, 3), tmp_path / "b", microbatches=4, batch_axes={"x": 0, "y": 0})
    expected = sum(model(*part) for part in zip(x.chunk(4), y.chunk(4), strict=True)) / 4
    for loss in on_ranks(tmp_path / "b", model.state_dict(), lambda pipe: pipe.step((x, y))):
        torch.testing.assert_close(loss, expected.detach())


def test_a_loss_function_may_take_inputs_that_the_model_does_not(tmp_path):
    def loss_fn(output, batch):
        return F.cross_entropy(output, batch[1])

    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    batch = (torch.randn(9, 4), torch.tensor([0, 1, 2, -100, -100, 1, 0, 2, 2]))
    split(model, [x[:1] for x in batch], tmp_path / "b", loss_fn=loss_fn)
    assert_pipeline_matches(tmp_path / "b", model, batch, loss_fn)
    torch.testing.assert_close(
        autopart.load(tmp_path / "b", model.state_dict())(batch[0]), model(batch[0])
    )


@pytest.mark.parametrize("microbatches", [1, 2, 8])
def test_one_batch_as_any_number_of_microbatches(microbatches, tmp_path):
    model = with_loss(EXACT["tokens plus rows"])
    split(model, models.pair(8, 3), tmp_path / "b", microbatches=microbatches)
    assert_pipeline_matches(tmp_path / "b", model, models.pair(8, 3, seed=1))
