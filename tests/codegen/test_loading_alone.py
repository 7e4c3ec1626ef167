"""A stage that gets its weights by `load_state_dict` is right, or raises."""

import copy
import runpy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from autopart.codegen.constants import definition, written_out
from autopart.ops.opaque_code import importable
from autopart.runtime.loading.bundle import Bundle
from tests.support.parity import assert_tidy, close, gradients, split
from tests.support.shared import shared_folder


class Looping(nn.Module):
    """Opaque, since it loops on its data."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.register_buffer("decay", torch.tensor([0.3, 0.4, 0.5, 0.6]), persistent=False)

    def forward(self, x):
        x = self.inner(x)
        while x.abs().max() > 0.5:
            x = x * self.decay
        return x


class Holder(nn.Module):
    """Has a tensor of each kind. The last stage has only a table that is too long to write out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.again, self.frozen, self.last = (nn.Linear(4, 4) for _ in range(4))
        self.again.weight = self.last.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.looping = Looping()
        self.register_buffer("shift", torch.randn(4))
        self.register_buffer("scale", torch.randn(4), persistent=False)
        self.register_buffer("table", torch.randn(4, 300), persistent=False)
        self.plain = torch.randn(4)

    def front(self, x):
        x = self.again(self.first(x) * self.scale + self.shift) + self.plain
        return self.looping(self.frozen(x))

    def forward(self, x):
        return (self.last(self.front(x)) @ self.table).square().mean()


X = torch.linspace(-1, 1, 12).reshape(3, 4)
pytestmark = pytest.mark.filterwarnings("ignore::autopart.AutopartWarning")


@pytest.fixture
def folder():
    return shared_folder("holder", lambda path: split(Holder(), (X,), path, cut_before="last"))


def built(folder, index, device="cpu"):
    stage_class = runpy.run_path(folder / f"stage_0{index}.py")[f"Stage{index}"]
    with torch.device(device):
        return stage_class()


def own_part(stage, model):
    return {name: model.state_dict()[name] for name in stage.state_dict()}


@pytest.mark.parametrize("way", ["copy", "assign", "meta", "to_empty", "nested", "deepcopy"])
def test_outputs_and_gradients_are_the_models(folder, way):
    model = Holder()
    stage = built(folder, 0, "meta" if way in ("meta", "to_empty") else "cpu")
    stage = copy.deepcopy(stage) if way == "deepcopy" else stage
    weights = own_part(stage, Holder())
    if way == "to_empty":
        stage.to_empty(device="cpu")
    if way == "nested":
        nn.Sequential(stage).load_state_dict({f"0.{name}": t for name, t in weights.items()})
    else:
        stage.load_state_dict(weights, assign=way in ("assign", "meta"))
    found, expected = stage(X), model.front(X)
    close(found, expected)
    for each in (found, expected):
        each.square().sum().backward()
    assert stage.again.weight is stage.first.weight
    close(gradients(stage), {name: gradients(model)[name] for name in gradients(stage)})


def test_it_does_not_run_until_it_has_every_tensor(folder):
    stage, weights = built(folder, 0), Holder().state_dict()
    with pytest.raises(RuntimeError, match="is not loaded"):
        stage.forward(X)
    for name in ("shift", "frozen.bias", "looping.inner.weight"):
        stage = built(folder, 0)
        stage.load_state_dict({k: t for k, t in weights.items() if k != name}, strict=False)
        with pytest.raises(RuntimeError, match=f"{name} is not loaded"):
            stage(X)
        stage.load_state_dict({name: weights[name]}, strict=False)
        close(stage(X), Holder().front(X))


def test_a_tensor_that_was_refused_for_its_shape_does_not_count(folder):
    stage, weights = built(folder, 0), Holder().state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        stage.load_state_dict(weights | {"shift": torch.zeros(9, 9)}, strict=False)
    with pytest.raises(RuntimeError, match="shift is not loaded"):
        stage(X)


def test_a_load_that_copied_nothing_does_not_count(folder):
    stage, weights = built(folder, 0, "meta"), Holder().state_dict()
    with pytest.warns(UserWarning, match="meta"):
        stage.load_state_dict(weights, strict=False)
    with pytest.raises(RuntimeError, match="assign=True"):
        stage.to_empty(device="cpu")(X)


def test_a_long_constant_is_asked_for_and_a_tied_weight_goes_by_any_name(folder):
    model, stage = Holder(), built(folder, 1)
    stage.load_state_dict(own_part(stage, model))
    arguments = (model.front(X), torch.tensor(3))[
        : len(Bundle(folder).manifest.stages[1].arguments)
    ]
    with pytest.raises(RuntimeError, match=r"table is not loaded.*constants\.safetensors"):
        stage(*arguments)
    assert 'load_file("constants.safetensors")' in (folder / "stage_01.py").read_text()
    with pytest.raises(RuntimeError, match="table must be"):
        stage.load_state_dict({"table": model.table[:1]}, strict=False)

    stage = built(folder, 1)
    stored = {name: t for name, t in model.state_dict().items() if name != "last.weight"}
    stage.load_state_dict(stored | load_file(folder / "constants.safetensors"), strict=False)
    close(stage(*arguments), model(X))
    assert_tidy(folder)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_weights_of_the_pipeline(folder, device):
    def pipeline():
        bundle = Bundle(folder)
        names = [name for name in bundle.manifest.files if name != "pipeline.py"]
        with importable({name[:-3]: bundle._import(name) for name in names}):
            pipeline_class = runpy.run_path(folder / "pipeline.py")["Pipeline"]
        with torch.device(device):
            return pipeline_class()

    model, module = Holder(), pipeline()
    weights = Holder().state_dict()
    with pytest.raises(KeyError, match="table is missing"):
        pipeline().load_weights(weights)
    weights |= load_file(folder / "constants.safetensors")
    with pytest.raises(RuntimeError, match="size mismatch"):  # it would broadcast
        pipeline().load_weights(weights | {"shift": torch.ones(1)})
    module.load_weights(weights)
    module(X)["loss"].backward()
    model(X).backward()
    close(module.stage_1.last.weight.grad, model.first.weight.grad)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_a_later_load_does_not_reset_what_forward_updates(tmp_path):
    model = nn.Sequential(Counting())
    split(model, (X,), tmp_path, 1, inference=True)
    stage = built(tmp_path, 0)
    stage.load_state_dict(model.state_dict() | load_file(tmp_path / "constants.safetensors"))
    for _ in range(2):
        close(stage(X), model(X))
        stage.load_state_dict(model.state_dict())


class ByLength(nn.Linear):
    def forward(self, x):
        if x.shape[1] > 8:
            raise NotImplementedError
        return super().forward(x)


def test_it_refuses_a_size_that_was_not_captured(tmp_path):
    model, x = nn.Sequential(ByLength(4, 4)), torch.randn(2, 12, 4)
    split(model, (x[:, :6],), tmp_path, 1, inference=True)
    stage = built(tmp_path, 0)
    stage.load_state_dict(model.state_dict())
    close(stage(x[:, :8]), model(x[:, :8]))
    with pytest.raises(ValueError, match="seq <= 8"):
        stage(x)


def test_constants_are_written_bit_for_bit():
    odd = torch.tensor([0.0, -0.0, 1e-45, 1 / 3, -torch.inf, torch.finfo().max])
    ones = torch.ones(1, 40, 40)
    tensors = {
        **{str(dtype): odd.to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)},
        'a "double"': torch.randn(3, 2, dtype=torch.float64).T,
        "random": torch.randn(256),
        "the same": odd,
        "scalar": torch.tensor(0.1),
        "empty": torch.zeros(2, 0),
        "large integers": torch.tensor([2**62 + 1, -3]),
        "positions": torch.arange(512).expand(2, -1),
        "causal": ones.tril().bool(),
        "additive": (ones * torch.finfo().min).triu(1),
        "negative zeros": -0.0 * ones,
    }
    nearly = ones.tril()
    nearly[0, 30, 3] = 0
    sources = written_out(tensors | {"nearly causal": nearly, "long": torch.randn(257)})
    found = {}
    scope = {"torch": torch, "Any": object, "set_buffer": dict.__setitem__}
    exec(definition(sources), scope)
    scope["set_constants"](found)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert all(found[name].signbit().equal(tensors[name].signbit()) for name in tensors)
