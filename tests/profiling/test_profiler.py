import ctypes
import os
import types

import pytest
import torch
from torch import nn

import autopart
from autopart.ir.hardware import DATA_SHEETS, Work
from autopart.profiling import machine, walk
from tests.support import models


def cost_of(profile, op, position=0):
    node = [node for node in profile.nodes if node.op == op][position]
    return node, profile.costs[node.cost]


def test_each_gradient_is_timed_only_where_it_is_computed():
    model = models.Around(lambda m, x, y: m.c(m.b(m.a(x))).mean(), width=256)
    model.c.requires_grad_(False)
    profile = autopart.profile(model, (torch.randn(64, 256), None), devices=1)
    assert profile.origin.kind == "measured"
    costs = [cost_of(profile, "linear", at)[1] for at in range(3)]
    passes = [[work.flops > 0 for work in cost.work] for cost in costs]
    assert passes == [[True, False, True], [True, True, True], [True, True, False]]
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
    assert cost.seconds[0] == pytest.approx(flops / 12.4e12, rel=0.06)
    assert "estimated from the rtx-2080-ti data sheet" in str(profile.origin)


@pytest.mark.end_to_end
def test_each_distinct_op_is_measured_once_and_then_cached(monkeypatch):
    monkeypatch.setattr("autopart.api.preparation.local_link", lambda *_: None)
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


def estimate(model, *example, hardware="a100-80gb", **options):
    return autopart.profile(
        model, example, loss_fn=lambda y: y.float().mean(), hardware=hardware, **options
    )


@pytest.mark.parametrize("hardware", ["a100-40gb", "a100-80gb"])
def test_a_16_bit_product_nears_the_peak_as_it_grows(hardware):
    def share_of_peak(size):
        work, sheet = Work(2 * size**3, 3 * 2 * size**2, 1), DATA_SHEETS[hardware]
        return work.flops / sheet.seconds(work, "bfloat16") / (sheet.float16_tflops * 1e12)

    assert share_of_peak(1024) < 0.55 < share_of_peak(2048) < 0.76
    assert 0.76 < share_of_peak(8192) < 0.87


def test_under_autocast_a_layer_is_costed_in_16_bits_and_keeps_no_weight():
    with autopart.without_weights():
        model = nn.Sequential(nn.LayerNorm(4096), nn.Linear(4096, 4096, bias=False))
    example = torch.randn(4096, 4096)
    _, wide = cost_of(estimate(model, example), "linear")
    _, narrow = cost_of(estimate(model, example, autocast="bfloat16"), "linear")
    assert (wide.precision, narrow.precision) == ("", "bfloat16")
    assert sum(narrow.seconds) < sum(wide.seconds) / 8
    assert narrow.deferrable
    assert narrow.saved_bytes == example.nbytes // 2
    assert narrow.work[2] == Work(wide.work[2].flops, 3 * example.nbytes, 1)


def test_convolutions_take_tf32_where_the_gpu_has_it():
    with autopart.without_weights():
        model = nn.Conv2d(256, 256, 3)
    _, cost = cost_of(estimate(model, torch.randn(8, 256, 64, 64)), "conv2d")
    assert cost.precision == "tf32"
    assert cost.work[0].flops / cost.seconds[0] > 19.5e12 * 4
    on_v100 = cost.estimated(DATA_SHEETS["v100"], "float32")
    assert on_v100.work[0].flops / on_v100.seconds[0] < 15.7e12


class Attending(nn.Linear):
    def forward(self, hidden):
        hidden = super().forward(hidden)
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden)


def test_without_a_fused_kernel_attention_keeps_its_scores():
    model, example = Attending(8, 8).bfloat16(), torch.randn(1, 2, 512, 8).bfloat16()
    profiles = [estimate(model, example, hardware=name) for name in ("a100-80gb", "v100")]
    fused, unfused = (cost_of(each, "scaled_dot_product_attention")[1] for each in profiles)
    assert fused.saved_bytes < 2 * 512 * 512 * 4 <= unfused.saved_bytes
    assert (fused.is_attention, unfused.is_attention) == (True, False)
    with pytest.raises(autopart.AutopartError, match=r"no fused attention.*--hardware v100"):
        autopart.plan(profiles[0], 1, hardware="v100")


def test_memory_is_found_without_sysconf(monkeypatch):
    def fill_in(status):
        assert status[0] == 64
        status[1] = 2**34

    kernel32 = types.SimpleNamespace(GlobalMemoryStatusEx=fill_in)
    monkeypatch.delattr(os, "sysconf")
    monkeypatch.setattr(ctypes, "windll", types.SimpleNamespace(kernel32=kernel32), raising=False)
    assert machine.host_memory() == 2**34
