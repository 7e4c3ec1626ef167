import copy
import json
import math
import shutil
import weakref

import pytest
import torch

import autopart
from autopart.compat import foreach
from autopart.errors import AutopartWarning, FileError
from autopart.report import words
from autopart.report.figures import figures
from autopart.runtime.precision import optimizer_for
from autopart.runtime.updates import planned_optimizer, step_in_batches
from autopart.runtime.weights.gradient_sums import GradientSums
from tests.support import models
from tests.support.parity import split
from tests.support.ranks import on_ranks
from tests.support.shared import sharing_captures, split_shared


def made(dtype, folder):
    model = models.Stack(tied=True).to(dtype)
    split_shared(model, models.stack_batch(2), folder, cut_before=["blocks.2"], schedule="1f1b")
    return model


def masters(pipe, optimizer):
    return {name: optimizer.masters[p].clone() for name, p in pipe.named_parameters()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_updates_too_small_for_the_dtype_add_up_as_in_float32(dtype, tolerance, tmp_path):
    model, batch = made(dtype, tmp_path / "b"), models.stack_batch(8)
    before = copy.deepcopy(model).float()

    def work(pipe):
        optimizer = autopart.MixedPrecision(pipe, torch.optim.SGD(pipe.parameters(), 1e-3))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        while scheduler.last_epoch < 3:
            pipe.step(batch)
            norm = pipe.clip_grad_norm_(1.0)
            if optimizer.step():
                scheduler.step()
        return masters(pipe, optimizer), norm

    ranks = on_ranks(tmp_path / "b", model.state_dict(), work)
    before(**batch)["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(before.parameters(), 1.0)
    assert norm > 1
    for found, found_norm in ranks:
        assert found_norm == pytest.approx(norm.item(), rel=tolerance)
        for name in (name for name in found if found[name].dim() == 2):
            weight = before.get_parameter(name)
            change = -1.75e-3 * weight.grad
            assert (found[name] - weight - change).norm() < tolerance * change.norm()


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_infinity_on_one_stage_makes_every_rank_skip(bad, tmp_path):
    model, batch = made(torch.float16, tmp_path / "b"), models.stack_batch(8)

    def work(pipe):
        optimizer = autopart.MixedPrecision(pipe, torch.optim.AdamW(pipe.parameters()), 2)
        pipe.loss_scale, before = 64.0, masters(pipe, optimizer)
        pipe.step(batch)
        if pipe.rank == 1:
            dict(pipe.named_parameters())["blocks.3.up.bias"].grad[5] = bad
        assert not optimizer.step()
        assert (pipe.loss_scale, len(optimizer.state)) == (32, 0)
        assert all(torch.equal(p.float(), before[name]) for name, p in pipe.named_parameters())
        for _ in range(2):
            pipe.step(batch)
            assert optimizer.step()
        assert pipe.loss_scale == 64
        assert not any(torch.equal(p.float(), before[name]) for name, p in pipe.named_parameters())

    on_ranks(tmp_path / "b", model.state_dict(), work)


def test_master_copies_and_the_scale_are_saved(tmp_path):
    model, batch = made(torch.float16, tmp_path / "b"), models.stack_batch(8)

    def work(pipe, resumes):
        optimizer = autopart.MixedPrecision(pipe, torch.optim.AdamW(pipe.parameters(), 1e-5), 3)
        if resumes:
            pipe.restore(tmp_path / "checkpoint", optimizer)
        else:
            pipe.loss_scale = 16.0
        for step in range(2 * resumes, 4):
            pipe.step(batch)
            assert optimizer.step()
            if step == 1:
                pipe.save(tmp_path / "checkpoint", optimizer)
        return masters(pipe, optimizer), pipe.loss_scale

    whole = on_ranks(tmp_path / "b", model.state_dict(), lambda pipe: work(pipe, False))
    resumed = on_ranks(tmp_path / "b", model.state_dict(), lambda pipe: work(pipe, True))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert whole[0][1] == 32


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision") / "b"
    model = models.Stack(2, tied=True).bfloat16()
    options = {"replicas": 2, "microbatches": 2, "cut_before": ["blocks.1"]}
    split_shared(model, models.stack_batch(1), folder, 4, **options)
    return folder, model


@pytest.mark.parametrize(
    ("rows", "steps", "is_mixed"), [(256, 1, False), (2, 64, False), (2, 64, True)]
)
def test_many_bfloat16_gradients_add_up_in_float32(rows, steps, is_mixed, replicated):
    """All rows are alike, so the sum is a multiple of one row's gradient."""
    (folder, model), row = replicated, models.stack_batch(1)
    batch = {name: tensor.repeat(rows, 1) for name, tensor in row.items()}

    def work(pipe):
        optimizer = torch.optim.AdamW(pipe.parameters())
        optimizer = autopart.MixedPrecision(pipe, optimizer) if is_mixed else optimizer
        for _ in range(steps):
            pipe.step(batch)
        found = {name: p.grad.clone() for name, p in pipe.named_parameters()}
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        return found

    original = copy.deepcopy(model)
    original(**row)["loss"].backward()
    for found in on_ranks(folder, model.state_dict(), work):
        for name, gradient in found.items():
            expected = steps * original.get_parameter(name).grad.float()
            assert gradient.dtype == (torch.float32 if is_mixed else torch.bfloat16)
            assert (gradient - expected).norm() < 0.01 * expected.norm(), name


EDITS = {
    "none": (lambda p: None, [257, 257]),
    "one element": (lambda p: p.grad.data[0].fill_(5), [5, 257]),
    "in place": (lambda p: p.grad.mul_(0.5), [128, 128]),
    "zeroed": (lambda p: p.grad.zero_(), [0, 0]),
    "replaced": (lambda p: setattr(p, "grad", torch.ones_like(p)), [1, 1]),
}


@pytest.mark.parametrize(("edit", "expected"), EDITS.values(), ids=EDITS)
def test_the_next_step_goes_on_from_the_float32_sum_or_the_users_edit(edit, expected):
    sums = GradientSums([parameter := torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))])
    with sums.adding():
        for factor in (256, 1):
            (factor * parameter).sum().backward()
    assert parameter.grad.tolist() == [256, 256]
    edit(parameter)
    with sums.adding():
        assert parameter.grad.tolist() == expected
        total = weakref.ref(parameter.grad)
    parameter.grad = None
    assert total() is None


@pytest.mark.parametrize("kind", ["adamw", "adafactor", "sgd"])
def test_a_planned_optimizer_updates_as_torchs_plain_one(kind):
    plain = {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor, "sgd": torch.optim.SGD}
    first = models.Stack(2)
    second = copy.deepcopy(first)
    ours = planned_optimizer(kind, [{"params": list(first.parameters())}, {"params": []}], 0.01)
    theirs = plain[kind](second.parameters(), 0.01, foreach=False)
    assert type(ours).__name__ == type(theirs).__name__  # which a checkpoint records
    for _ in range(3):
        for one, other in zip(first.parameters(), second.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        ours.step()
        theirs.step()
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("fused", "expected"), [(False, [[1, 2, 3], [5], [10]]), (True, [[10, 1, 5, 2, 3]])]
)
def test_no_batch_of_an_update_outgrows_the_largest_weight_unless_it_is_fused(fused, expected):
    parameters, seen = [torch.nn.Parameter(torch.ones(size)) for size in (10, 1, 5, 2, 3, 4)], []
    for parameter in parameters[:-1]:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW(parameters, fused=fused)
    step_in_batches(
        optimizer, lambda: seen.append([*map(len, optimizer.param_groups[0]["params"])])
    )
    assert seen == expected
    assert len(optimizer.param_groups[0]["params"]) == 6


def test_torch_still_has_its_batched_kernels():
    wide, narrow = [torch.full((2,), 6.0)], [torch.zeros(2, dtype=torch.float16)]
    foreach.divide_(wide, 4)
    foreach.copy_(narrow, wide)
    assert narrow[0].tolist() == [1.5, 1.5]


class Faint(models.Stack):
    """Its gradients are too small for float16, unless the loss is scaled."""

    def forward(self, input_ids, labels):
        return {"loss": super().forward(input_ids, labels)["loss"] * 1e-7}


@pytest.fixture(scope="module")
def under_autocast(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("autocast") / "b", Faint(2)
    options = {"autocast": "float16", "optimizer": "sgd", "cut_before": ["blocks.1"]}
    return folder, model, split(model, models.stack_batch(2), folder, schedule="1f1b", **options)


def test_float16_autocast_needs_its_loss_scale_and_gets_it(under_autocast, tmp_path):
    (folder, model, _), batch, rate = under_autocast, models.stack_batch(8), 1e6

    def unscaled(pipe):
        pipe.step(batch)
        return sum(float(p.grad.abs().sum()) for p in pipe.parameters())

    with pytest.warns(AutopartWarning, match="float16 without a loss scale"):
        assert on_ranks(folder, model.state_dict(), unscaled) == [0, 0]

    def scaled(pipe):
        optimizer = optimizer_for(pipe, [{"params": list(pipe.parameters())}], rate)
        pipe.step(batch)
        assert optimizer.step()
        pipe.save(tmp_path, optimizer)
        pipe.loss_scale = 1.0
        pipe.restore(tmp_path, optimizer)
        assert pipe.loss_scale == 2**15
        return dict(pipe.named_parameters())

    original = copy.deepcopy(model)
    original(**batch)["loss"].backward()
    for found in on_ranks(folder, model.state_dict(), scaled):
        for name in (name for name in found if found[name].dim() == 2):
            weight = original.get_parameter(name)
            change = -rate * weight.grad
            assert (found[name] - weight - change).norm() < 0.03 * change.norm(), name


def test_autocast_is_shown_exported_and_kept_by_an_edit(under_autocast, tmp_path):
    folder, _, plan = under_autocast
    assert "float32 under float16 autocast, sgd" in words.workload(plan)
    assert (figures(plan)["autocast"], figures(plan)["compiled"]) == ("float16", False)
    with pytest.warns(AutopartWarning) as caught:
        autopart.export_to(folder, "deepspeed", tmp_path)
    assert any("have no loss scale" in str(each.message) for each in caught)

    path = shutil.copytree(folder, tmp_path / "b") / "plan.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields | {"optimizer": "adamw"}))
    with pytest.warns(AutopartWarning, match="has been edited"):
        assert autopart.api.read_plan(path).autocast == "float16"
    path.write_text(json.dumps(fields | {"autocast": "bfloat16"}))
    with pytest.raises(FileError, match="autocast"):
        autopart.api.read_plan(path)


@pytest.mark.parametrize("recompute", ["never", "always"])
def test_one_process_adds_its_microbatches_in_float32_too(recompute):
    model, row = models.Stack(2).bfloat16(), models.stack_batch(1)
    options = {"hardware": "t4", "recompute": recompute}
    with sharing_captures():
        spread = autopart.parallelize(model, row, ["cpu", "cpu"], **options)
    spread(**{name: tensor.repeat(256, 1) for name, tensor in row.items()})["loss"].backward()
    model(**row)["loss"].backward()
    for name, parameter in spread.named_parameters():
        expected = model.get_parameter(name).grad.float()
        assert parameter.grad.dtype == torch.bfloat16
        assert (parameter.grad - expected).norm() <= 0.01 * expected.norm(), name
