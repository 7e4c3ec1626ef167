"""A few overlapping steps on the ranks, and the same rule followed in one process.

SGD with a momentum trains both. That momentum holds all the steps' gradients, so it is compared.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autopart.apps.verify.trials import Results, Trial
from autopart.ir.manifest import LOSS_ONLY, Port
from autopart.ir.periods import PREDICTION, early_forwards
from autopart.ir.plan import Plan
from autopart.runtime.engine.calls import match
from autopart.runtime.engine.ports import take_totals
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors
from autopart.runtime.pipeline import Pipeline
from autopart.runtime.precision import MixedPrecision
from autopart.runtime.staleness.periods import versioned_weights

STEPS = 4
_MOMENTUM = 0.5
_DESCENT = 0.03  # of the loss in a step: enough for the wrong weights to give other gradients


class Rates(NamedTuple):
    lr: float
    clip: float


class Model(Protocol):
    parameters: Mapping[str, Tensor]

    def forward(self) -> tuple[Tensor, Callable[[float], object]]:
        """Return one microbatch's loss, and what runs backward from it times a factor."""


def _loss_weights(plan: Plan) -> list[float]:
    """Each microbatch is the same call. Its own weight shows if it is taken for another."""
    count = plan.schedule.microbatches * plan.replicas
    return [2 * (index + 1) / count / (count + 1) for index in range(count)]


def _results(
    losses: list[float], momentum: dict[str, Tensor], weights: dict[str, Tensor]
) -> Results:
    on_cpu = (
        {name: t.detach().to_dense().cpu() for name, t in own.items()}
        for own in (momentum, weights)
    )
    found = {"losses": {f"step {at}": torch.tensor(loss) for at, loss in enumerate(losses)}}
    return found | dict(zip(("gradients", "weights"), on_cpu, strict=True))


def of_pipeline(pipe: Pipeline, trial: Trial) -> tuple[Results, tuple[float, float]]:
    """Also return the `Rates`, which follow from the first gradient so that they suit any model."""
    scale, weights = pipe.loss_scale, _loss_weights(pipe.plan)
    pipe.train(trial.training).zero_grad()
    loss = pipe.step(microbatches=[trial.inputs]).item()
    norm = pipe.clip_grad_norm_(1.0).item() or 1.0
    rates = Rates(2 * _DESCENT * (abs(loss) or 1.0) / norm**2, norm / 2)
    trained = {name: each for name, each in pipe.named_parameters() if each.requires_grad}
    inner = torch.optim.SGD([{"params": list(trained.values())}], rates.lr, _MOMENTUM)
    optimizer, pipe.loss_scale = MixedPrecision(pipe, inner), scale
    given: dict[str, Any] = {"microbatches": [trial.inputs] * len(weights), "loss_weights": weights}
    done = [
        each for _ in range(STEPS) for each in pipe.train_step(optimizer, **given, clip=rates.clip)
    ]
    losses = [each.loss for each in (*done, *pipe.drain())]
    masters = {name: optimizer.masters[each] for name, each in trained.items()}
    return _results(losses, _momentum(inner, masters), masters), (rates.lr, rates.clip)


def _momentum(optimizer: torch.optim.Optimizer, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    states = {name: optimizer.state.get(each) for name, each in masters.items()}
    return {name: state["momentum_buffer"] for name, state in states.items() if state}


def by_the_rule(bundle: Bundle, model: Model, rates: Rates, loss_scale: float) -> Results:
    """Follow the plan's rule as docs/staleness.md states it, one microbatch after another."""
    plan, state, trained = bundle.plan, bundle.interface.state, model.parameters
    early = early_forwards(plan.schedule.actions(), plan.schedule.microbatches)
    versioned = {state[value].name for value in versioned_weights(bundle)}
    stages = enumerate(bundle.manifest.stages)
    early_of = {state[v].name: early[at] for at, ports in stages for v in ports.state.values()}
    newest = {name: t.detach().to(_wide(t), copy=True) for name, t in trained.items()}
    optimizer = torch.optim.SGD(newest.values(), rates.lr, _MOMENTUM)
    stale, losses = {name: each.clone() for name, each in newest.items()}, []

    def read(is_stale: Callable[[str], bool]) -> None:
        for name, parameter in trained.items():
            parameter.data.copy_((stale if name in versioned or is_stale(name) else newest)[name])

    for _ in range(STEPS):
        losses.append(0.0)
        for index, weight in enumerate(_loss_weights(plan)):
            own = index % plan.schedule.microbatches
            read(lambda name, own=own: own < early_of.get(name, 0))  # type: ignore[misc]
            loss, backward = model.forward()
            read(lambda _: False)
            backward(weight * loss_scale)
            losses[-1] += weight * loss.item()
            for name, parameter in trained.items():
                if parameter.grad is not None:
                    term, total = (
                        parameter.grad.to_dense().to(newest[name].dtype),
                        newest[name].grad,
                    )
                    newest[name].grad = term / loss_scale + (0 if total is None else total)
                    parameter.grad = None
        stale = {name: each.clone() for name, each in newest.items()}
        for name, momentum in _momentum(optimizer, newest).items():
            stale[name] -= 0 if name in versioned else rates.lr * momentum
        torch.nn.utils.clip_grad_norm_(newest.values(), rates.clip)
        optimizer.step()
        optimizer.zero_grad()
    return _results(losses, _momentum(optimizer, newest), newest)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def needs_stages(bundle: Bundle) -> bool:
    """Say whether backward makes values again from the newest weights, as the original cannot."""
    plan = bundle.plan
    recomputes = any(s.recompute or s.recomputed_blocks or s.recomputed_ops for s in plan.stages)
    casts = bool(bundle.interface.autocast_dtypes) or plan.compiled
    return plan.stale_rule == PREDICTION and (
        recomputes or casts or LOSS_ONLY in bundle.manifest.flags
    )


class Stages:
    """A bundle's stages in one process, which recompute what the plan says."""

    def __init__(
        self, bundle: Bundle, weights: Mapping[str, Tensor], trial: Trial, device: torch.device
    ) -> None:
        manifest, tensors, totals = (
            bundle.manifest,
            Tensors(bundle, weights, device),
            bundle.totals(),
        )
        modules = [bundle.stage(index) for index in range(len(manifest.stages))]
        for module in filter(None, (*modules, totals)):
            tensors.fill(module.train(trial.training))
        written = {tensors.loaded[value] for value in manifest.written if value in tensors.loaded}
        self._runners = [
            StageRunner(*parts, manifest.flags, written, device, bundle.plan.compiled)
            for parts in zip(modules, manifest.stages, bundle.plan.stages, strict=True)
        ]
        state = bundle.interface.state
        self.parameters = {state[v].name: tensors.get(v) for v in state if state[v].trainable}
        call = dataclasses.replace(
            match(bundle.interface, (), trial.inputs, trial.training), loss_only=True
        )
        self._call = call.on(device, call.inputs)
        self._totals = take_totals(totals, manifest, call, device)

    def forward(self) -> tuple[Tensor, Callable[[float], object]]:
        call, made, ports = self._call, dict[int, Any](), list[Port]()
        for index, runner in enumerate(self._runners):
            received = {
                port.value: made[port.value]
                .clone()
                .requires_grad_(bool(port.needs_grad & call.bit))
                for port in ports
                if index in port.readers and port.variants & call.bit
            }
            made |= runner.forward(0, call, self._totals | received, split=False)
            ports += runner.ports.results
        loss = call.variant.loss
        assert loss is not None

        def backward(factor: float) -> None:
            gradients = {loss: torch.full_like(made[loss], factor)}
            for runner in reversed(self._runners):
                for value, gradient in runner.backward(0, gradients).items():
                    gradients[value] = gradient + gradients.get(value, 0)

        return made[loss], backward
