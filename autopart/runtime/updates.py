"""Optimizers' updates in few kernels, and within the scratch memory that a plan has for them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopart.ir.plan import Optimizer
from autopart.ops.sparse_gradients import elements_of


class StepResult(NamedTuple):
    """What `Pipeline.train_step` knows of a step once that is finished."""

    loss: float
    grad_norm: float  # of the whole model, before clipping
    updated: bool  # False if a gradient was not finite
    loss_scale: float  # that its backward passes had


def gradient_norms(gradients: Iterable[Tensor]) -> list[Tensor]:
    """Return the norm of each, in float64."""
    return [
        torch.linalg.vector_norm(
            each, dtype=torch.promote_types(each.dtype, torch.float32)
        ).double()
        for each in map(elements_of, gradients)
    ]


def step_in_batches(optimizer: torch.optim.Optimizer, step: Callable[[], object]) -> None:
    """Call `step` with the optimizer narrowed to each batch of its parameters in turn.

    A `foreach` update has temporaries as large as its parameters, and a plan has room for those of
    the largest one. So no batch has more elements than that. A fused update has no temporaries.
    """
    groups = optimizer.param_groups
    limit = max((each.numel() for group in groups for each in group["params"]), default=0)
    try:
        for group in groups:
            updated = [each for each in group["params"] if each.grad is not None]
            for batch in [updated] if group.get("fused") else batches_of(updated, limit):
                optimizer.param_groups = [group | {"params": batch}]
                step()
    finally:
        optimizer.param_groups = groups


def batches_of(parameters: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    elements = 0
    for parameter in sorted(parameters, key=Tensor.numel):
        if elements + parameter.numel() > limit:
            yield batch
            batch, elements = [], 0
        batch.append(parameter)
        elements += parameter.numel()
    if batch:
        yield batch


class Adafactor(torch.optim.Adafactor):
    """torch's Adafactor, stepped in batches. Checkpoints record this class's name, so keep it."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        step_in_batches(self, super().step)


def planned_optimizer(
    kind: Optimizer, groups: list[dict[str, Any]], lr: float
) -> torch.optim.Optimizer:
    """Build the optimizer that a plan names, in the form whose memory the plan allows for."""
    optimizer: torch.optim.Optimizer
    if kind == "adafactor":
        optimizer = Adafactor(groups, lr=lr, foreach=True)
    else:
        can_fuse = all(each.is_floating_point() for group in groups for each in group["params"])
        build = torch.optim.AdamW if kind == "adamw" else torch.optim.SGD
        optimizer = build(groups, lr=lr, fused=can_fuse, foreach=False)
    optimizer.register_step_pre_hook(_make_gradients_dense)
    return optimizer


def _make_gradients_dense(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """None of those takes a sparse gradient, and a plan has room for a dense one."""
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
