import pytest
import torch
from torch import nn

import autopart
from autopart.measure import walk
from autopart.schema.hardware import Work
from tests.support import models


def cost_of(profile, op, position=0):
    node = [node for node in profile.nodes if node.op == op][position]
    return node, profile.costs[node.cost]


def test_each_half_of_backward_is_timed_only_where_it_runs():
    model = models.Around(lambda m, x, y: m.c(m.b(m.a(x))).mean(), width=256)
    model.c.requires_grad_(False)
    profile = autopart.profile(model, (torch.randn(64, 256), None), devices=1)
    assert profile.origin.kind == "measured"
    costs = [cost_of(profile, "linear", at)[1] for at in range(3)]
    halves = [[work.flops > 0 for work in cost.work] for cost in costs]
    assert halves == [[True, False, True], [True, True, True], [True, True, False]]
    assert [cost.seconds[2] > 0 for cost in costs] == [True, True, False]


def test_bytes_of_outputs_saved_tensors_and_parameters():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 3, bias=False))
    profile = autopart.profile(
        model, (torch.randn(5, 8),), loss_fn=lambda output: output.mean(), devices=1
    )
    (tanh, _), (_, dropout), (last, _) = (
        cost_of(profile, "tanh"),
        cost_of(profile, "dropout"),
        cost_of(profile, "linear", 1),
    )
    assert tanh.saves == tanh.outputs
    assert dropout.saved_bytes == 5 * 8 * 4
    assert last.inputs[0] in last.saves
    assert profile.activations[last.outputs[0]].bytes == 5 * 3 * 4
    assert {w.name: w.bytes for w in profile.weights.values()} == {
        "0.weight": 256,
        "0.bias": 32,
        "3.weight": 96,
    }


def test_an_estimate_follows_from_flops_and_the_data_sheet():
    with autopart.without_weights():
        model = nn.Linear(4096, 8192, bias=False)
    profile = autopart.profile(
        model, (torch.randn(2048, 4096),), loss_fn=lambda y: y.mean(), hardware="RTX 2080 Ti"
    )
    _, cost = cost_of(profile, "linear")
    flops = 2 * 2048 * 4096 * 8192
    assert cost.work[0] == Work(flops, 4 * (2048 * 4096 + 4096 * 8192 + 2048 * 8192), 1)
    assert cost.seconds[0] == pytest.approx(flops / (0.8 * 13.4e12) + 5e-6, rel=1e-3)
    assert "estimated from the rtx-2080-ti data sheet" in str(profile.origin)


def test_each_distinct_op_is_measured_once_and_then_cached(monkeypatch):
    monkeypatch.setattr("autopart.preparation._local_link", lambda *_: None)
    measured, original = [], walk.cost_of
    monkeypatch.setattr(walk, "cost_of", lambda *args: measured.append(args) or original(*args))

    def count(model, length=6, **options):
        measured.clear()
        autopart.profile(model, models.stack_batch(2, length), **options)
        return len(measured)

    distinct = count(models.Stack(blocks=2))
    assert count(models.Stack(blocks=6)) == distinct > 0
    assert count(models.Stack(blocks=6)) == 0
    assert count(models.Stack(blocks=6), length=7) == distinct
    assert count(models.Stack(blocks=6), threads=2) == distinct
    assert count(models.Stack(blocks=6), cache=False) == distinct
