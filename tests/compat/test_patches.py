"""What capture does to torch: it is private to one thread, and a failure names the version."""

import concurrent.futures
import contextlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import core_model_loading

from autopart.capture import capture, self_check
from autopart.capture.trace import exporting
from autopart.compat import internals, op_watcher, patches, versions
from autopart.errors import CaptureError
from autopart.frontend import conversions
from tests.support import models


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def trained():
    """Use all that capture intercepts, and return what came of it."""
    layer, seen = nn.Linear(4, 4), []
    nn.init.constant_(layer.weight, 0.1), nn.init.zeros_(layer.bias)
    layer.to(torch.float64)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        hidden = Tripled.apply(layer(torch.ones(2, 4, dtype=torch.float64)))
        hidden.register_hook(lambda gradient: seen.append(gradient.sum().item()))
        with torch.autocast("cpu", torch.bfloat16):
            seen.append((torch.eye(2) @ torch.eye(2)).dtype)
        if hidden.sum() > 0:
            (hidden.sum() / len(hidden)).backward()
        optimizer.step()
    return layer.weight.tolist(), seen


def test_another_thread_trains_while_a_trace_is_paused():
    found = []

    def pausing(m, x, y):
        hidden = m.a(x)
        found.append(other.submit(trained).result(60))
        return F.mse_loss(m.b(hidden), y)

    with concurrent.futures.ThreadPoolExecutor(1) as other:
        graph = capture(models.Around(pausing), models.pair(2), inference=True).graph
    assert found
    assert found == [trained()] * len(found)
    assert [op.name for op in graph.ops].count("linear") == 2


def test_a_function_under_another_name_does_not_lose_its_backward():
    tripled = Tripled.apply
    with pytest.raises(CaptureError, match="its own backward would be lost"):
        capture(models.Around(lambda m, x, y: tripled(m.a(x)).sum()), models.pair(2))


@pytest.fixture
def checked_afresh():
    self_check.check_torch.cache_clear()


@pytest.mark.parametrize(
    ("patch", "missed"),
    [
        ("size_tests", "a branch on a size"),
        ("custom_functions", "autograd.Function"),
        ("module_moves", "Module.to"),
        ("device_reads", "a tensor's device"),
        ("list_reads", "tolist"),
        ("autocast_regions", "own sample fails"),
        ("symbolic_len", "len of a tensor"),
    ],
)
def test_a_patch_that_does_nothing_is_blamed_on_torch(patch, missed, monkeypatch, checked_afresh):
    monkeypatch.setattr(patches, patch, lambda *_: contextlib.nullcontext())
    with pytest.raises(versions.VersionError, match=missed) as caught:
        capture(models.Stack(), models.stack_batch(2))
    assert f"torch {versions.installed('torch')}" in str(caught.value)
    assert f"torch=={versions.WORKING['torch']}" in str(caught.value)
    assert "model" not in str(caught.value)


def test_a_private_name_that_is_gone_is_blamed_on_torch(monkeypatch, checked_afresh):
    monkeypatch.setattr(op_watcher, "proxy_tensor", object())
    with pytest.raises(versions.VersionError, match=r"with torch .*AttributeError"):
        capture(models.Stack(), models.stack_batch(2))


def test_a_failure_in_another_transformers_names_both_versions(monkeypatch):
    model = models.gpt2()
    monkeypatch.setattr(versions, "installed", lambda library: "9.9")
    advice = f"transformers 9.9.*transformers=={versions.WORKING['transformers']}"
    assert re.search(advice, exporting._cause(KeyError("x"), core_model_loading.__file__))
    monkeypatch.delattr(core_model_loading, "revert_weight_conversion")
    with pytest.raises(versions.VersionError, match=advice):
        conversions.stored_forms(model)


def test_the_versions_that_messages_advise_are_the_pinned_ones():
    pins = (Path(__file__).parents[2] / "constraints.txt").read_text().split()
    assert {f"{name}=={version}" for name, version in versions.WORKING.items()} <= set(pins)


def test_transformers_marks_a_model_that_it_has_hooked():
    model = models.llama(1)
    model(torch.ones(1, 2, dtype=torch.long), output_hidden_states=True)
    assert vars(model.model)[internals.HOOKED_BY_TRANSFORMERS]
