"""Comparing a bundle with the unsplit model: outputs, loss and each parameter's gradient."""

import copy
import re
import subprocess
import sys

import torch

import autopart
from autopart.apps.verify.trials import results_of
from autopart.frontend.batches import as_call
from autopart.frontend.model_with_loss import ModelWithLoss
from autopart.ops.fixed_draws import FixedDraws
from tests.support.ranks import on_ranks

# Estimated costs give the same plan on every machine.
ESTIMATED = {"hardware": "t4"}


def split(model, batch, folder, devices=2, **options):
    return autopart.partition(model, batch, devices, folder, **ESTIMATED | options)


def close(found, expected, scale=1.0):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-6 * scale)


def gradients(holder):
    return {name: parameter.grad for name, parameter in holder.named_parameters()}


def assert_same_outputs(found, expected):
    assert type(found) is type(expected)
    found, expected = results_of(found), results_of(expected)
    assert list(found) == list(expected)
    for path, leaf in expected.items():
        if isinstance(leaf, torch.Tensor):
            # Rounding follows the size of a tensor's largest elements.
            scale = (
                max(1.0, float(leaf.double().nan_to_num(0, 0, 0).abs().max()))
                if leaf.numel()
                else 1.0
            )
            close({path: found[path]}, {path: leaf}, scale if scale < 1e4 else 1.0)
        else:
            assert found[path] == leaf


def assert_ranks_hold(by_rank, expected):
    """Each tensor is on some rank, and every copy of it is right."""
    assert {name for own in by_rank for name in own} == set(expected)
    for own in by_rank:
        close(own, {name: expected[name] for name in own})


def _objective(losses):
    return (losses * torch.tensor([1, -2, 0, 3, 1][: len(losses)])).sum().square()


def weighted_step(pipe, calls):
    """As docs/batches.md shows it."""
    losses = pipe.eval().losses(calls).requires_grad_()
    (weights,) = torch.autograd.grad(_objective(losses), losses)
    loss = pipe.step(microbatches=calls, loss_weights=weights)
    return losses.detach(), loss, dict(pipe.full_gradients())


def assert_weighted_steps_match(by_rank, model, calls):
    model = copy.deepcopy(model).eval()
    losses = torch.stack([model(**call)["loss"] for call in calls])
    (objective := _objective(losses)).backward()
    for own_losses, loss, own in by_rank:
        close((own_losses, loss), (losses.detach(), 2 * objective.detach()))
        close(own, gradients(model))


def reference(model, batch, training, loss_fn=None):
    model = copy.deepcopy(model).train(training)
    with_loss = ModelWithLoss(model, loss_fn, batch)
    with FixedDraws():
        output, loss = with_loss.call(copy.deepcopy(with_loss.named(batch)))
        loss.backward()
    return output, loss.detach(), gradients(model)


def assert_loaded_matches(folder, model, batch):
    for training in (False, True):
        output, _, expected = reference(model, batch, training)
        module = autopart.load(folder, model.state_dict()).train(training)
        args, kwargs = as_call(batch)
        with FixedDraws():
            found = module(*args, **kwargs)
            _loss(found).backward()
        assert_same_outputs(found, output)
        assert list(gradients(module)) == list(expected)
        close(gradients(module), expected)


def assert_same_draws(folder, model, batch, seeds=range(3)):
    """Under one seed, the stages in one process drop what the original drops."""
    module, original = (
        autopart.load(folder, model.state_dict()).train(),
        copy.deepcopy(model).train(),
    )
    args, kwargs = as_call(batch)
    for seed in seeds:
        outputs = []
        for each in (module, original):
            each.zero_grad()
            torch.manual_seed(seed)
            outputs.append(each(*args, **kwargs))
            _loss(outputs[-1]).backward()
        close(_loss(outputs[0]), _loss(outputs[1]))
        close(gradients(module), gradients(original))


def _loss(output):
    if isinstance(output, torch.Tensor):
        return output
    return output["loss"] if isinstance(output, dict) else output.loss


def assert_pipeline_matches(folder, model, batch, loss_fn=None, modes=(False, True)):
    def work(pipe):
        results = []
        for training in modes:
            pipe.train(training).zero_grad()
            with FixedDraws():
                output = None if training else pipe.predict(batch)
                results.append((output, pipe.step(batch), gradients(pipe)))
        return results

    by_mode = zip(*on_ranks(folder, model.state_dict(), work), strict=True)
    for training, ranks in zip(modes, by_mode, strict=True):
        output, loss, expected = reference(model, batch, training, loss_fn)
        for found_output, found_loss, _ in ranks:
            close(found_loss, loss)
            if not training:
                assert_same_outputs(found_output, output)
        assert_ranks_hold([found for _, _, found in ranks], expected)


def assert_tidy(folder):
    """The files are formatted, pass ruff's default rules and name no device."""
    for task in (["check"], ["format", "--check"]):
        command = [sys.executable, "-m", "ruff", *task, "--isolated", "--no-cache", folder]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert not done.returncode, done.stdout
    for path in folder.glob("*.py"):
        assert not re.search(r"[\"'](cpu|cuda|meta)\b|\.(cpu|cuda)\(", path.read_text())
