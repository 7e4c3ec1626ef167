import copy
import math

import pytest
import torch

import autopart
from tests.support import models
from tests.support.parity import split
from tests.support.ranks import on_ranks


def made(dtype, folder):
    model = models.Stack(tied=True).to(dtype)
    split(model, models.stack_batch(2), folder, cut_before=["blocks.2"], schedule="1f1b")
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
