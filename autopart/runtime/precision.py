"""Updating half-precision weights, and scaling the loss for float16."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autopart.compat import foreach
from autopart.errors import InputError
from autopart.ops.dtypes import is_narrow
from autopart.ops.sparse_gradients import elements_of
from autopart.runtime.comm.collectives import anywhere
from autopart.runtime.loading.slices import local_of
from autopart.runtime.rank_state import PrecisionState, RankState
from autopart.runtime.updates import StepResult, planned_optimizer, step_in_batches

_FIRST_SCALE = 2.0**15  # the largest power of two in float16


class MixedPrecision(torch.optim.Optimizer):
    """Makes an optimizer work on float32 master copies, and scales the loss for float16.

    Every rank needs one, even with nothing to train: all agree on whether to take each step.
    """

    def __init__(
        self, pipeline: RankState, optimizer: torch.optim.Optimizer, growth_interval: int = 2000
    ) -> None:
        """The loss scale doubles after `growth_interval` steps without an overflow."""
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError("MixedPrecision takes the pipeline, and then an optimizer.")
        if optimizer.state:
            raise InputError("Wrap the optimizer before its first step, and before `restore`.")
        # The base class is not set up: the groups and the state are the inner optimizer's.
        self.inner, self._pipeline = optimizer, pipeline
        self.masters: dict[Tensor, Tensor] = {}  # of each weight, which may be its own
        for group in optimizer.param_groups:
            for index, weight in enumerate(group["params"]):
                needs_master = weight.requires_grad and is_narrow(weight.dtype)
                master = weight.detach().float() if needs_master else weight
                group["params"][index] = self.masters[weight] = master
        is_scaled = pipeline.plan.needs_loss_scale
        pipeline.precision = PrecisionState(self.masters, is_scaled, growth_interval)
        pipeline.loss_scale = _FIRST_SCALE if is_scaled else 1.0

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pipeline.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        raise InputError("Use `pipe.save(path, optimizer)`, which keeps the master copies too.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise InputError("Use `pipe.restore(path, optimizer)`.")

    @torch.no_grad()
    def step(self, closure: None = None) -> bool:  # type: ignore[override]
        """Update the weights, unless a gradient on any rank is not finite. Say if it did.

        The gradients are used up either way, since the scale that they carry may have changed.
        """
        if closure is not None:
            raise InputError("MixedPrecision takes no closure. Call `pipe.step` first.")
        pipeline = self._pipeline
        gradients = [elements_of(local_of(w.grad)) for w in self.masters if w.grad is not None]
        largest = nn.utils.get_total_norm([g for g in gradients if g.numel()], math.inf)
        overflowed = anywhere(pipeline.transport, ~largest.isfinite())
        del gradients
        if not overflowed:
            update_masters(self.inner, self.masters, pipeline.loss_scale)
        pipeline.zero_grad()
        pipeline.adapt_loss_scale(overflowed, pipeline.loss_scale)
        return not overflowed


def update_masters(
    optimizer: torch.optim.Optimizer, masters: Mapping[Tensor, Tensor], scale: float
) -> None:
    """Step the master copies by the weights' float32 gradients, and copy them back."""
    updated = [weight for weight in masters if weight.grad is not None]
    gradients = []
    for weight in updated:
        master, gradient, weight.grad = masters[weight], weight.grad, None
        assert gradient is not None
        master.grad = gradient.to(master.dtype)
        gradients.append(local_of(master.grad))
    try:
        if scale != 1:
            foreach.divide_(gradients, scale)
        step_in_batches(optimizer, optimizer.step)
    finally:
        for master in masters.values():
            master.grad = None
    narrow = [weight for weight in updated if masters[weight] is not weight]
    foreach.copy_(narrow, [masters[weight] for weight in narrow])


def update_at_once(
    pipeline: RankState, optimizer: torch.optim.Optimizer, loss: Tensor, norm: Tensor
) -> StepResult:
    """Use up a synchronous step's gradients, whose `norm` all ranks know."""
    result = StepResult(loss.item(), norm.item(), bool(norm.isfinite()), pipeline.loss_scale)
    if pipeline.precision:
        return result._replace(updated=bool(optimizer.step()))
    if result.updated:
        if result.loss_scale != 1:
            gradients = (each.grad for each in pipeline.parameters() if each.grad is not None)
            foreach.divide_(list(map(local_of, gradients)), result.loss_scale)
        optimizer.step()
    pipeline.zero_grad()
    return result


def optimizer_for(
    pipeline: RankState, groups: list[dict[str, Any]], lr: float
) -> torch.optim.Optimizer:
    """Build the optimizer that was planned for, with what the plan's precision needs."""
    plan = pipeline.plan
    optimizer = planned_optimizer(plan.optimizer, groups, lr)
    is_mixed = plan.is_half or plan.needs_loss_scale
    return MixedPrecision(pipeline, optimizer) if is_mixed else optimizer
