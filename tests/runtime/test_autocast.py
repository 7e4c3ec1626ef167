"""Autocast around a model and inside it. The oracle is the original under the same autocast."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopart
from autopart.errors import AutopartError, AutopartWarning, InputError
from autopart.ir.graph import Op, Ref
from autopart.ops import autocast, operators
from autopart.runtime.loading.bundle import Bundle
from tests.support import models
from tests.support.fake_devices import faked
from tests.support.parity import ESTIMATED, assert_ranks_hold, assert_tidy, close, gradients, split
from tests.support.ranks import on_ranks


def under(dtype):
    return torch.autocast("cpu", dtype, enabled=dtype is not None)


def by_rows(model, batch, dtype=None):
    """Return the loss and gradients of rows taken one by one, which round as microbatches do."""
    model, losses = copy.deepcopy(model), []
    for row in zip(*(tensor.split(1) for tensor in batch), strict=True):
        with under(dtype):
            losses.append(model(*row) / len(batch[0]))
        losses[-1].backward()
    return sum(losses).detach(), gradients(model)


def assert_exact(folder, model, batch, dtype=None):
    """In float32's own tolerance, so that an op in another precision would show."""
    loaded, original = autopart.load(folder, model.state_dict()), copy.deepcopy(model)
    with under(dtype):
        expected = original(*batch)
    found = loaded(*batch)
    close(found, expected)
    torch.autograd.backward([found, expected])
    close(gradients(loaded), gradients(original))

    def work(pipe):
        with under(dtype):  # which must not reach the backward pass
            return pipe.step(batch), gradients(pipe)

    ranks = on_ranks(folder, model.state_dict(), work)
    loss, expected = by_rows(model, batch, dtype)
    close(ranks[0][0], loss)
    assert_ranks_hold([own for _, own in ranks], expected)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = models.llama(2), tmp_path_factory.mktemp("llama")
    with under(torch.bfloat16):
        split(model, models.tokens(1, 8), folder, recompute="always", cut_before="model.layers.1")
    return model, folder


def test_a_llama_partitioned_under_autocast_is_the_original_under_it(llama):
    model, folder = llama
    batch, original = models.tokens(3, 9), copy.deepcopy(model)
    loaded = autopart.load(folder, model.state_dict())
    with under(torch.bfloat16):
        expected, found = original(**batch), loaded(**batch)
    assert found.logits.dtype == torch.bfloat16
    assert found.logits.equal(expected.logits)
    assert loaded(**batch).logits.equal(expected.logits)
    torch.autograd.backward([found.loss, expected.loss])
    close(gradients(loaded), gradients(original))

    for own in on_ranks(folder, model.state_dict(), lambda p: (p.step(batch), gradients(p))[1]):
        for name, gradient in own.items():
            wanted = gradients(original)[name]
            assert (gradient - wanted).norm() < 0.03 * wanted.norm()
    assert_tidy(folder)
    source = (folder / "stage_01.py").read_text()
    assert "with torch.autocast(device.type, torch.bfloat16" in source
    assert "nn.Linear(" in source


def test_another_autocast_names_the_flag(llama):
    model, folder = llama
    loaded, batch = autopart.load(folder, model.state_dict()), models.tokens(1, 8)
    with under(torch.float16), pytest.raises(InputError, match="--autocast float16"):
        loaded(**batch)
    with pytest.raises(AutopartError, match="made with --autocast bfloat16"):
        autopart.partition(model, batch, 2, folder, profile=folder, autocast="float16")
    with pytest.raises(AutopartError, match="bfloat16 or float16, not torch\\.float64"):
        autopart.profile(model, batch, autocast=torch.float64)


def region(m, x, y):
    hidden = m.a(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        hidden = m.c(m.b(hidden).relu())
    return F.mse_loss(hidden.float() @ m.a.weight, y)


def hole(m, x, y):
    hidden = m.a(x)
    with torch.autocast(x.device.type, enabled=False):
        hidden = m.b(hidden.float()) @ m.a.weight
    return F.mse_loss(m.c(hidden), y)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient.float() @ ctx.saved_tensors[0].T, None


def opaque(m, x, y):
    hidden = m.a(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        hidden = m.b(Doubled.apply(hidden, m.b.weight.detach()))
    return F.mse_loss(m.c(hidden.float()), y)


@pytest.mark.filterwarnings("ignore:.*kept whole")
@pytest.mark.parametrize(
    ("function", "dtype"), [(region, None), (hole, torch.bfloat16), (opaque, None)]
)
def test_regions_inside_a_model_are_kept_across_a_cut(function, dtype, tmp_path):
    model = models.Around(function)
    split(model, models.pair(1), tmp_path, cut_before="c", microbatches=4, autocast=dtype)
    assert Bundle(tmp_path).interface.autocast_dtypes == {"bfloat16"}
    assert_exact(tmp_path, model, models.pair(4), dtype)


def test_a_float16_region_asks_for_a_loss_scale(tmp_path):
    def halved(m, x, y):
        with torch.autocast(x.device.type, torch.float16):
            hidden = m.a(x)
        return F.mse_loss(m.b(hidden.float()), y)

    assert split(models.Around(halved), models.pair(1), tmp_path).needs_loss_scale


def on_the_cpu(m, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = m.b(m.a(x))
    return F.mse_loss(m.c(hidden.float()), y)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the GPU's side is taken")
def test_a_region_that_names_the_cpu_runs_only_there(tmp_path):
    model = models.Around(on_the_cpu)
    with pytest.warns(AutopartWarning, match="only on a CPU"):
        split(model, models.pair(1), tmp_path, microbatches=4)
    assert_exact(tmp_path, model, models.pair(4))


def softened(m, x, y):
    return F.mse_loss(m.c(m.a(x).softmax(-1)), y)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs torch's CUDA build")
def test_a_cut_has_its_dtype_under_the_rules_of_a_gpu(tmp_path, monkeypatch):
    """A GPU's softmax returns float32, and the traced one bfloat16."""
    split(models.Around(softened), models.pair(1), tmp_path, cut_before="c", autocast="bfloat16")
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    stage = Bundle(tmp_path).stage(0)
    with faked(stage, lambda name: "cuda"), torch.no_grad():
        x = torch.empty(2, 4, device="cuda")
        with autocast.Autocast("bfloat16", "cuda"):
            assert x.bfloat16().softmax(-1).dtype == torch.float32
        assert stage(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("target", "given", "device", "expected"),
    [
        ("aten.mm.default", torch.float32, "cpu", torch.bfloat16),
        ("aten.mm.default", torch.float32, "meta", torch.bfloat16),
        ("aten.exp.default", torch.bfloat16, "meta", torch.float32),  # as on a GPU
        ("aten.relu.default", torch.float32, "meta", torch.float32),
    ],
)
def test_an_op_is_costed_under_its_autocast(target, given, device, expected):
    arguments = {"self": Ref(0), "mat2": Ref(0)} if "mm" in target else {"self": Ref(0)}
    operand = torch.ones(2, 2, dtype=given, device=device)
    op = Op(target, arguments, (1,), 0, autocast="bfloat16")
    (result,) = operators.run(op, lambda _: operand, {}, torch.device(device))
    assert result.dtype == expected


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(models.Block(4) for _ in range(3)))

    def forward(self, x, y):
        return F.mse_loss(self.blocks(x).float(), y)


def test_parallelize_follows_an_autocast_that_arrives_with_the_call():
    """Each update falls inside the caller's autocast, whose cache would keep the old weights."""
    model, batch = Regression(), models.pair(1)
    module = autopart.parallelize(model, batch, ["cpu:0", "cpu:1"], **ESTIMATED)
    with torch.inference_mode(), under(torch.bfloat16):
        module(*batch)
    for dtype in (torch.bfloat16, None):
        with under(dtype):
            for _ in range(2):
                torch.clear_autocast_cache()
                expected = model(*batch)
                found = module(*batch)
                close(found, expected)
                with under(None):
                    torch.autograd.backward([found, expected])
                close(gradients(module), gradients(model))
                with torch.no_grad():
                    for parameter in (*module.parameters(), *model.parameters()):
                        parameter -= 0.1 * parameter.grad
                    close(module(*batch), copy.deepcopy(model)(*batch))


def test_verify_takes_float16_gradients_that_would_underflow(tmp_path):
    def faint(m, x, y):
        return 1e-6 * F.mse_loss(m.c(m.b(m.a(x))), y)

    model, batch = models.Around(faint), models.pair(2)
    split(model, batch, tmp_path, microbatches=4, autocast="float16")
    verdict = autopart.verify(tmp_path, model, batch)
    assert verdict, verdict
    assert {check.tolerance for check in verdict.checks} == {2e-2}
