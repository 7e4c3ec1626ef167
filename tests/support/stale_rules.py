"""The two rules of docs/staleness.md, followed on the unsplit model."""

import collections
import copy
import functools

import torch
from torch.utils.checkpoint import checkpoint

from autopart.ir.periods import early_forwards
from autopart.runtime.loading.bundle import Bundle

CLIP = 0.5


def adamw(parameters, lr=0.03):
    # A large epsilon, or a gradient that is only rounding noise would make a whole step.
    return torch.optim.AdamW([{"params": list(parameters)}], lr=lr, eps=1e-3)


def decaying(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def with_two_versions(model, batches, between=lambda *_: None):
    """Return each step's loss and gradient norm, and the last weights."""
    newest, older = copy.deepcopy(model), copy.deepcopy(model)
    scheduler, figures = decaying(optimizer := adamw(newest.parameters())), []
    for number, batch in enumerate(batches):
        older.zero_grad()
        (loss := older(**batch)["loss"]).backward()
        for weight, stale in zip(newest.parameters(), older.parameters(), strict=True):
            weight.grad = stale.grad
        older.load_state_dict(newest.state_dict())
        figures.append(
            (loss.item(), torch.nn.utils.clip_grad_norm_(newest.parameters(), CLIP).item())
        )
        optimizer.step()
        scheduler.step()
        between(older, optimizer, number)
    return figures, dict(newest.named_parameters())


def with_prediction(model, steps, folder):
    """The same for steps of several microbatches, whose losses are averaged."""
    bundle, model = Bundle(folder), copy.deepcopy(model)
    plan, weights = bundle.plan, dict(model.named_parameters())
    early, readers = (
        early_forwards(plan.schedule.actions(), plan.schedule.microbatches),
        collections.defaultdict(set),
    )
    for stage, ports in enumerate(bundle.manifest.stages):
        for value in ports.state.values():
            readers[bundle.interface.state[value].name].add(stage)
    for path in (path for stage in plan.stages for path in stage.recomputed_blocks):
        block = model.get_submodule(path)
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    scheduler, figures = decaying(optimizer := adamw(weights.values())), []
    stale = {name: each.detach().clone() for name, each in weights.items()}

    def read(newest, is_stale):
        for name, weight in weights.items():
            is_shared = len(readers[name]) > 1
            weight.data.copy_(
                (stale if is_shared or is_stale(min(readers[name])) else newest)[name]
            )

    for microbatches in steps:
        newest, total = {name: each.detach().clone() for name, each in weights.items()}, 0
        for index, batch in enumerate(microbatches):
            read(newest, lambda stage, index=index: index < early[stage])
            loss = model(**batch)["loss"] / len(microbatches)
            read(newest, lambda _: False)
            loss.backward()
            total += loss.item()
        for name, weight in weights.items():
            weight.data.copy_(newest[name])
            is_predicted = len(readers[name]) == 1 and weight in optimizer.state
            stale[name] = newest[name] - (_adam_step(optimizer, weight) if is_predicted else 0)
        figures.append((total, torch.nn.utils.clip_grad_norm_(weights.values(), CLIP).item()))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return figures, weights


def _adam_step(optimizer, weight):
    (group,), state = optimizer.param_groups, optimizer.state[weight]
    mean = state["exp_avg"] / (1 - group["betas"][0] ** state["step"])
    square = state["exp_avg_sq"] / (1 - group["betas"][1] ** state["step"])
    return group["lr"] * mean / (square.sqrt() + group["eps"])


def trained(pipe, steps, between=lambda *_: None, lr=0.03):
    """Return the same from one rank. A step is a batch, or a list of microbatches."""
    scheduler, done = decaying(optimizer := adamw(pipe.parameters(), lr)), []
    for number, step in enumerate(steps):
        given = {"batch": step}
        if isinstance(step, list):
            given = {"microbatches": step, "loss_weights": [1 / len(step)] * len(step)}
        done += pipe.train_step(optimizer, **given, clip=CLIP)
        scheduler.step()
        between(pipe, optimizer, number)
    done += pipe.drain()
    return [(each.loss, each.grad_norm) for each in done], dict(pipe.named_parameters())


def assert_same_training(by_rank, expected):
    figures, weights = expected
    assert {name for _, own in by_rank for name in own} == set(weights)
    for own_figures, own in by_rank:
        torch.testing.assert_close(own_figures, figures, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(own, {name: weights[name] for name in own}, rtol=1e-3, atol=2e-5)
