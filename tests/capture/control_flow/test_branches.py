"""Branches on data in code that is too large to keep whole."""

import pytest
import torch
from torch import nn

import autopart
from autopart import AutopartWarning
from autopart.errors import CaptureError
from tests.support import models
from tests.support.parity import (
    assert_loaded_matches,
    assert_pipeline_matches,
    assert_same_draws,
    assert_tidy,
    close,
    gradients,
    split,
)
from tests.support.ranks import on_ranks

CUTS = {"cut_before": ["blocks.1", "blocks.3"], "schedule": "1f1b"}


class Looping(nn.Module):
    """Four blocks, called as a given function says."""

    def __init__(self, function):
        super().__init__()
        self.blocks = nn.ModuleList(models.Block(4) for _ in range(4))
        self.other, self.function = nn.Linear(4, 4), function

    def forward(self, x, y):
        hidden = self.function(self, x, y)
        return {"loss": (hidden - y).pow(2).mean(), "hidden": hidden}


def shifted(rows, by):
    x, y = models.pair(rows)
    return x + by, y


def layer_drop(m, x, y):
    for block in m.blocks:
        if m.training and torch.rand(()) < 0.5:
            continue
        x = block(x)
    return m.other(x)


def layer_keep(m, x, y):
    for block in m.blocks:
        keeps = not m.training or torch.rand(1).item() > 0.5
        x = block(x) if keeps else x
    return m.other(x)


@pytest.mark.filterwarnings("error::autopart.AutopartWarning", "ignore:.*memory may run out")
@pytest.mark.parametrize("function", [layer_drop, layer_keep])
def test_layer_drop_skips_the_same_layers(function, tmp_path):
    split(model := Looping(function), models.pair(2), tmp_path / "b", 3, **CUTS)
    assert_same_draws(tmp_path / "b", model, models.pair(3), range(12))
    assert_pipeline_matches(tmp_path / "b", model, models.pair(5))
    assert "for block in" in (tmp_path / "b" / "stage_01.py").read_text()


def test_recomputing_drops_the_layers_that_were_dropped(tmp_path):
    model, found = Looping(layer_drop), []

    def work(pipe):
        torch.manual_seed(3)
        return pipe.step(models.pair(4)), gradients(pipe)

    for recompute in ("never", "always"):
        split(model, models.pair(1), tmp_path / recompute, 1, recompute=recompute)
        found += on_ranks(tmp_path / recompute, model.state_dict(), work)
    close(*found)


def rescaling(m, x, y):
    for block in m.blocks:
        x = block(x)
        if x.mean() > 0:
            x = x * 0.5 - 1
    return x


def either_layer(m, x, y):
    x = m.blocks[0](x)
    x = m.blocks[1](x) if x.sum() > 0 else m.other(x).tanh()
    return m.blocks[3](m.blocks[2](x))


def picking(m, x, y):
    first = m.blocks[0](x)
    second = m.blocks[1](first)
    skip = first if second.sum() > 0 else second
    return m.blocks[3](m.blocks[2](second)) + skip


def in_place(m, x, y):
    for block in m.blocks:
        x = block(x) + 1
        if x.max() > 2.5:
            x -= 3
    return x


@pytest.mark.parametrize("function", [rescaling, either_layer, picking, in_place])
def test_a_small_branch_on_activations_goes_either_way(function, tmp_path):
    with pytest.warns(AutopartWarning, match="gradient accumulation"):
        split(model := Looping(function), shifted(2, 3), tmp_path / "b", 3, **CUTS)
    for by in (3, -3, 0.4):
        assert_loaded_matches(tmp_path / "b", model, shifted(3, by))
        assert_pipeline_matches(tmp_path / "b", model, shifted(1, by))


def on_the_inputs(m, x, y):
    scale = y.sigmoid() if x.sum() > 0 else None
    for block in m.blocks:
        x = block(x) if scale is None else block(x * scale)
    return x


def small_on_the_inputs(m, x, y):
    if x.sum() > 0:
        x = x.sin()
    for block in m.blocks:
        x = block(x)
    return x


@pytest.mark.filterwarnings("error::autopart.AutopartWarning", "ignore:.*memory may run out")
@pytest.mark.parametrize("function", [on_the_inputs, small_on_the_inputs])
def test_a_branch_on_the_inputs_is_decided_by_the_whole_batch(function, tmp_path):
    # In float64, since the large row's terms cancel, and float32's rounding of them would show.
    example = tuple(tensor.double() for tensor in shifted(2, 3))
    split(model := Looping(function).double(), example, tmp_path / "b", 3, **CUTS)
    for sign in (1, -1):
        x, y = (tensor.double() for tensor in shifted(5, -2))
        x[0] += 30  # so that most rows alone would go the other way
        assert_pipeline_matches(tmp_path / "b", model, (sign * x, y))
        assert_loaded_matches(tmp_path / "b", model, (sign * x, y))


def test_the_examples_side_is_the_one_planned_for(tmp_path):
    ops = [
        len(
            [
                n
                for n in autopart.profile(
                    Looping(on_the_inputs), shifted(2, by), hardware="t4"
                ).nodes
                if n.cost
            ]
        )
        for by in (3, -3)
    ]
    assert ops[0] > ops[1]


def early_exit(m, x, y):
    for block in m.blocks:
        x = block(x)
        if x.mean() > 10:
            break
    return x


def counting_drops(m, x, y):
    dropped = 0
    for block in m.blocks:
        if x.mean() > 10:
            dropped += 1
        else:
            x = block(x)
    return x * (2 if dropped == 2 else 1)


@pytest.mark.parametrize("function", [early_exit, counting_drops])
def test_a_branch_over_several_layers_is_guarded(function, tmp_path):
    model = nn.Module()
    model.stack = Looping(function)
    model.forward = lambda x, y: model.stack(x, y)
    with pytest.warns(AutopartWarning) as caught:
        split(model, models.pair(2), tmp_path / "b", 3)
    assert any("stack (test_branches.py:" in str(w.message) for w in caught)
    module = autopart.load(tmp_path / "b", model.state_dict())
    close(module(*models.pair(3)), model(*models.pair(3)))
    with pytest.raises(RuntimeError, match=r"branch in stack \(test_branches.py:\d+\)"):
        module(*shifted(3, 50))


def checking(m, x, y):
    if (x > 40).any():
        raise ValueError("too large")
    for block in m.blocks:
        x = block(x)
        assert x.isfinite().all()
    return x


@pytest.mark.filterwarnings("error::autopart.AutopartWarning", "ignore:.*memory may run out")
def test_the_models_own_checks_still_raise(tmp_path):
    split(model := Looping(checking), models.pair(2), tmp_path / "b", 3)
    assert_pipeline_matches(tmp_path / "b", model, models.pair(5))
    for by in (50, -torch.inf):
        with pytest.raises(RuntimeError, match=r"A check in the model \(test_branches.py"):
            autopart.load(tmp_path / "b", model.state_dict())(*shifted(2, by))


def until_small(m, x, y):
    while x.abs().max() > 1:
        x = x / 2
    return m.blocks[1](m.blocks[0](x))


def listing(m, x, y):
    return m.blocks[1](m.blocks[0](x) * float(x.numpy().max()))


@pytest.mark.parametrize("function", [until_small, listing])
@pytest.mark.end_to_end
def test_where_nothing_serves_the_error_has_a_line_and_a_remedy(function, tmp_path):
    with pytest.raises(
        CaptureError, match=r"test_branches.py:\d+: [\s\S]*module of (its|their) own"
    ):
        split(Looping(function), models.pair(2), tmp_path / "b")
    assert not (tmp_path / "b").exists()


def padding(m, x, y):
    length = x.shape[1]
    if length % 3:
        x = nn.functional.pad(x, (0, 0, 0, 3 - length % 3))
    for block in m.blocks:
        x = block(x) + x.mean(1, keepdim=True)
    return x[:, :length]


@pytest.mark.parametrize("planned", [6, 7])
def test_both_sides_of_a_branch_on_a_length_are_captured(planned, tmp_path):
    split(model := Looping(padding), models.pair(2, planned), tmp_path / "b", 3, **CUTS)
    for length in (8, 9):
        assert_pipeline_matches(tmp_path / "b", model, models.pair(4, length))
        assert_loaded_matches(tmp_path / "b", model, models.pair(1, length))


@pytest.mark.filterwarnings("error::autopart.AutopartWarning", "ignore:.*memory may run out")
@pytest.mark.parametrize(
    "term",
    [
        lambda z, chosen: z[chosen].pow(2).mean(),
        lambda z, chosen: (z * chosen).sum() / chosen.sum(),
    ],
)
def test_a_loss_term_that_only_some_batches_have(term, tmp_path):
    def function(m, x, y):
        hidden, chosen = m.b(m.a(x)), y > 5
        loss = m.c(hidden).mean()
        return loss + term(hidden, chosen) if chosen.any() else loss

    split(model := models.Around(function), models.pair(2), tmp_path / "b")
    x, y = models.pair(4)
    for first in (0, 9):
        y[0, :2] = first
        assert_pipeline_matches(tmp_path / "b", model, (x, y))
        assert_loaded_matches(tmp_path / "b", model, (x, y))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, 2, 1)
        self.up, self.head = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(8, 1, 1)

    def forward(self, image, target):
        skip = self.down(image).relu()
        hidden = self.up(self.middle(skip))
        if hidden.shape != skip.shape:
            hidden = nn.functional.interpolate(hidden, size=skip.shape[2:])
        return nn.functional.mse_loss(self.head(torch.cat([hidden, skip], 1)), target)


def test_a_long_skip_whose_sizes_may_not_meet(tmp_path):
    split(model := UNet(), tuple(torch.randn(2, 2, 1, 8, 8)), tmp_path / "b", 3)
    assert not any("torch.ops" in path.read_text() for path in (tmp_path / "b").glob("*.py"))
    assert_tidy(tmp_path / "b")
    for side in (6, 9):
        assert_pipeline_matches(tmp_path / "b", model, tuple(torch.randn(2, 3, 1, side, side)))
        assert_loaded_matches(tmp_path / "b", model, tuple(torch.randn(2, 1, 1, side, side)))
