"""Code that cannot be captured is called as it is, and the rest is still split."""

import dataclasses
import enum
import functools
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopart
from autopart import AutopartWarning
from autopart.errors import CaptureError
from tests.support import models
from tests.support.parity import (
    assert_loaded_matches,
    assert_pipeline_matches,
    assert_same_draws,
    close,
    split,
)


class Layer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.inner, self.out = nn.LayerNorm(4), inner, nn.Linear(4, 4)

    def forward(self, x):
        result = self.inner(x)
        if not isinstance(result, torch.Tensor):
            result = result[0] if isinstance(result, tuple) else result["a"] + result["b"][1]
        return x + self.out(self.norm(result))


class Layers(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.layers = nn.ModuleList(Layer(inner()) for _ in range(3))

    def forward(self, x, y):
        for layer in self.layers:
            x = layer(x)
        return {"loss": F.mse_loss(x, y), "hidden": x}


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3))


class Gate(Two):
    def forward(self, x):
        return self.a(x) if x.sum() > 0 else self.b(x)


class Scan(Two):
    def forward(self, x):
        state, states = torch.zeros_like(x[:, 0]), []
        for at in range(x.shape[1]):
            states.append(state := self.a(state).tanh() + self.b(x[:, at]))
        return {"a": torch.stack(states, 1), "b": (None, state[:, None])}


class ThroughNumpy(Two):
    def forward(self, x):
        return self.a(x) * torch.from_numpy(np.sign(x.detach().numpy()))


class Centring(Two):
    def forward(self, x):
        return self.a(x) - torch.tensor(x.detach().numpy().mean(0))


def test_rows_that_mix_inside_opaque_code_are_noticed(tmp_path):
    with pytest.warns(AutopartWarning) as caught:
        split(Layers(Centring), models.pair(2), tmp_path / "b")
    assert "affect each other in layers.0.inner" in str(caught[0].message)
    # Its first axis is then no batch axis.
    plan, _ = recorded(lambda: split(Layers(Centring), models.pair(6, 2), tmp_path / "c"))
    assert plan.sizes["batch"] == 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class Reversing(Two):
    def forward(self, x):
        return Reverse.apply(self.a(x), 0.5)


class Hooked(Two):
    def forward(self, x):
        hidden = self.a(x)
        if hidden.requires_grad:
            hidden.register_hook(torch.neg)
        return hidden


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 3)
        self.experts = nn.ModuleList(models.Block(4) for _ in range(3))

    def forward(self, x):
        flat = x.reshape(-1, 4)
        weights, chosen = self.router(flat).softmax(-1).max(-1)
        result = torch.zeros_like(flat)
        for index in chosen.unique().tolist():
            rows = chosen == index
            result[rows] = self.experts[index](flat[rows]) * weights[rows, None]
        return result.view_as(x)


def recorded(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function()
    return result, " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("inner", "named", "is_coupled"),
    [
        (Scan, "Scan (layers.0.inner and 2 more)", False),
        (ThroughNumpy, "ThroughNumpy (", True),
        (Reversing, "Reverse.apply", False),
        (Hooked, "Hooked (", False),
        (Experts, "Experts (", True),
        (lambda: nn.GRU(4, 4, batch_first=True), "GRU (", False),
    ],
)
@pytest.mark.end_to_end
def test_the_rest_is_still_split(inner, named, is_coupled, tmp_path):
    model, folder = Layers(inner), tmp_path / "b"
    plan, said = recorded(lambda: split(model, models.pair(2, 6), folder, 3, recompute="always"))
    assert named in said
    assert bool(plan.coupled) == is_coupled
    assert all(device.peak_memory for device in plan.prediction.devices)
    assert any("is kept whole" in path.read_text() for path in folder.glob("stage_*.py"))
    assert_pipeline_matches(folder, model, models.pair(7, 9))
    assert_loaded_matches(folder, model, models.pair(1, 3))
    assert_same_draws(folder, model, models.pair(2, 4))


def test_a_branch_that_goes_the_other_way_at_run_time(tmp_path):
    model, (x, y) = Layers(Gate), models.pair(1, 3)
    plan, said = recorded(lambda: split(model, (x + 5, y), tmp_path / "b", 3))
    assert "test_opaque_calls.py:" in said
    assert "not standalone" in said
    assert plan.coupled[0] == "layers.0.inner"
    for by in (5, -5):
        assert_pipeline_matches(tmp_path / "b", model, (x + by, y))
        assert_loaded_matches(tmp_path / "b", model, (x + by, y))


@pytest.mark.end_to_end
def test_an_opaque_module_is_costed_as_one_op():
    with pytest.warns(AutopartWarning, match="gradient accumulation"):
        profile = autopart.profile(Layers(Gate), models.pair(2, 3))
    whole = [node for node in profile.nodes if node.op == "whole"]
    assert [profile.calls[node.call].path for node in whole] == [f"layers.{n}.inner" for n in "012"]
    assert all(min(profile.costs[node.cost].seconds[:2]) > 0 for node in whole[1:])


class Mode(enum.Enum):
    SOFT = 1


@dataclasses.dataclass
class Settings:
    scale: float
    name: str


class Particular(Scan):
    def __init__(self):
        super().__init__()
        self.settings = Settings(2.0, '"""\nraise SystemExit("{0}")\\')
        self.options = {"mode": Mode.SOFT, "limit": float("inf"), "axes": (1,), "{": {3}}
        self.act, self.method = functools.partial(F.gelu, approximate="tanh"), self.doubled
        self.unused = lambda: None
        self.register_buffer("offset", torch.randn(4), persistent=False)
        setattr(self, "class", 3)

    def doubled(self, x):
        return x * self.settings.scale * getattr(self, "class") * len(self.settings.name)

    def forward(self, x):
        assert self.options == {"mode": Mode.SOFT, "limit": float("inf"), "axes": (1,), "{": {3}}
        return super().forward(self.method(self.act(x)) / 100 + self.offset)


def test_an_opaque_module_gets_its_settings_back(tmp_path):
    with pytest.warns(AutopartWarning, match="Particular"):
        split(model := Layers(Particular), models.pair(2, 3), tmp_path / "b")
    assert_loaded_matches(tmp_path / "b", model, models.pair(3, 5))


class Normalised(Gate):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return super().forward(self.norm(x))


@pytest.mark.end_to_end
def test_an_opaque_modules_buffers_are_updated_once(tmp_path):
    model = Layers(Normalised)
    with pytest.warns(AutopartWarning):
        split(model, models.pair(3), tmp_path / "b", recompute="always", microbatches=2)
    assert autopart.verify(tmp_path / "b", model, models.pair(3), timeout=60)


class Pruning(Two):
    def forward(self, x):
        return self.a(x) if x.sum() > -500 else self.a(x)[:, :1]


def test_a_shape_that_was_not_foreseen_is_an_error(tmp_path):
    with pytest.warns(AutopartWarning):
        split(model := Layers(Pruning), models.pair(2, 3), tmp_path / "b")
    x, y = models.pair(2, 3)
    with pytest.raises(RuntimeError, match="Pruning returned an unexpected shape"):
        autopart.load(tmp_path / "b", model.state_dict())(x - 100, y)


def test_a_class_that_cannot_be_imported(tmp_path):
    class Local(Gate):
        pass

    class LocalNumpy(ThroughNumpy):
        pass

    with pytest.warns(AutopartWarning, match="gradient accumulation"):
        split(model := Layers(Local), models.pair(2, 3), tmp_path / "b", 3)
    x, y = models.pair(2, 3)
    for by in (5, -5):
        assert_loaded_matches(tmp_path / "b", model, (x + by, y))
    with pytest.raises(CaptureError, match=r"test_opaque_calls.py:\d+[\s\S]*top level of a file"):
        split(Layers(LocalNumpy), (x, y), tmp_path / "c")


def test_converting_a_submodule_to_the_dtype_that_it_has(tmp_path):
    model = models.Around(lambda m, x, y: m.b.to(x.dtype)(m.a(x)).mean())
    split(model, models.pair(2), tmp_path / "b")
    assert_loaded_matches(tmp_path / "b", model, models.pair(3))


MINE = """
import torch
from torch import nn

class Halting(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(4, 4)

    def forward(self, x):
        for _ in range(int(x.abs().max().clamp(1, 3))):
            x = self.step(x).tanh()
        return x

def build():
    model = nn.Sequential(nn.Linear(4, 4), Halting(), nn.Linear(4, 4))
    return model, (torch.randn(2, 4),), lambda output: output.pow(2).mean()
"""


@pytest.mark.end_to_end
def test_the_users_file_is_found_from_another_process_after_a_move(tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "my-model.py").write_text(MINE)
    with pytest.warns(AutopartWarning):
        autopart.partition(f"{tmp_path}/here/my-model.py:build", devices=2, out=tmp_path / "here/b")
    shutil.move(tmp_path / "here", tmp_path / "there")
    command = [sys.executable, "-m", "autopart_cli", "verify", tmp_path / "there" / "b"]
    subprocess.run(command, check=True, timeout=200)


class Penalised(Gate):
    def forward(self, x):
        hidden = super().forward(x)
        self.penalty = hidden.pow(2).mean()
        return hidden


class Collecting(Gate):
    def forward(self, x, notes):
        notes["penalty"] = self.a(x).pow(2).mean()
        return super().forward(x)


class SometimesMore(Gate):
    def forward(self, x):
        return (self.a(x), self.b(x).mean()) if x.sum() > 100 else (self.a(x), None)


class SometimesInPlace(Gate):
    def forward(self, x):
        return self.a(x.mul_(0.5) if x.sum() > 100 else x)


def reading_an_attribute(m, x, y):
    return m.c(m.inner(m.a(x))).mean() + m.inner.penalty


def passing_a_dict(m, x, y):
    notes = {"penalty": 0}
    return m.c(m.inner(m.a(x), notes)).mean() + notes["penalty"]


def adding_what_is_there(m, x, y):
    hidden, more = m.inner(m.a(x) + x)
    return m.c(hidden).mean() + (0 if more is None else more)


def reading_again(m, x, y):
    hidden = m.a(x) + x
    return (m.inner(hidden) + m.c(hidden)).mean()


@pytest.mark.parametrize(
    ("inner", "function"),
    [
        (Penalised, reading_an_attribute),
        (Collecting, passing_a_dict),
        (SometimesInPlace, reading_again),
    ],
)
def test_what_a_module_does_besides_returning_is_not_lost(inner, function, tmp_path):
    model, (x, y) = models.Around(function), models.pair(1)
    model.inner = inner()
    with torch.no_grad():
        model(x, y)
    with pytest.warns(AutopartWarning):
        split(model, (x, y), tmp_path / "b", 3, cut_before=["inner"])
    for by in (0, 90):
        assert_loaded_matches(tmp_path / "b", model, (x + by, y))
        assert_pipeline_matches(tmp_path / "b", model, (x + by, y))


def test_a_result_that_is_only_sometimes_there_is_not_dropped(tmp_path):
    model, (x, y) = models.Around(adding_what_is_there), models.pair(1)
    model.inner = SometimesMore()
    with pytest.warns(AutopartWarning):
        split(model, (x, y), tmp_path / "b")
    outcomes = []
    for by in (0, 90):
        try:
            assert_loaded_matches(tmp_path / "b", model, (x + by, y))
        except RuntimeError as error:
            outcomes.append(str(error))
    assert len(outcomes) == 1
    assert "branch in inner" in outcomes[0]


class Levelling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


class LevelledBackward(Two):
    def forward(self, x):
        return Levelling.apply(self.a(x))


class ClosedGate(Hooked):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return super().forward(x) + self.gate * x.mean(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inner", [LevelledBackward, ClosedGate])
def test_coupling_that_does_not_show_in_todays_outputs_is_noticed(inner, dtype):
    batch = tuple(tensor.to(dtype) for tensor in models.pair(2))
    with pytest.warns(AutopartWarning, match="affect each other in layers.0.inner"):
        autopart.profile(Layers(inner).to(dtype), batch, hardware="t4")


LIMIT = 0.0


class Configured(Two):
    scale = 1.0

    def forward(self, x):
        return self.a(x) * self.scale if x.sum() > LIMIT else x


def test_settings_outside_the_instance_are_carried_or_checked(tmp_path, monkeypatch):
    model, batch = Layers(Configured), models.pair(2)
    with monkeypatch.context() as patch, pytest.warns(AutopartWarning):
        patch.setattr(Configured, "scale", 0.25)
        expected = model(batch[0] + 3, batch[1])
        split(model, batch, tmp_path / "b")
    close(autopart.load(tmp_path / "b", model.state_dict())(batch[0] + 3, batch[1]), expected)
    monkeypatch.setitem(globals(), "LIMIT", 1.0)
    with pytest.raises(autopart.AutopartError, match=r"LIMIT was 0\.0"):
        autopart.load(tmp_path / "b", model.state_dict())
