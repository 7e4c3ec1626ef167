"""Updating half-precision weights."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.runtime.together import anywhere

if TYPE_CHECKING:
    from autopart.runtime.pipeline import Pipeline

_FIRST_SCALE = 2.0**15  # the largest power of two in float16


class MixedPrecision(torch.optim.Optimizer):
    """Makes an optimizer work on float32 master copies, and scales a float16 pipeline's loss.

    Every rank needs one, even with nothing to train: all agree on whether to take each step.
    """

    def __init__(
        self, pipeline: "Pipeline", optimizer: torch.optim.Optimizer, growth_interval: int = 2000
    ) -> None:
        """The loss scale doubles after `growth_interval` steps without an overflow."""
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError("MixedPrecision takes the pipeline, and then an optimizer.")
        if optimizer.state:
            raise InputError("Wrap the optimizer before its first step, and before `restore`.")
        # The base class is not set up: the groups and the state are the inner optimizer's.
        self.inner, self._pipeline, self._growth_interval = optimizer, pipeline, growth_interval
        self.masters: dict[Tensor, Tensor] = {}  # of each weight, which may be its own
        for group in optimizer.param_groups:
            for index, weight in enumerate(group["params"]):
                is_narrow = weight.requires_grad and weight.element_size() < 4
                master = weight.detach().float() if is_narrow else weight
                group["params"][index] = self.masters[weight] = master
        self.is_scaled = pipeline.plan.dtype == "float16"
        self.clean_steps = 0
        pipeline.loss_scale = _FIRST_SCALE if self.is_scaled else 1.0
        pipeline.precision = self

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
        """Update the weights, unless a gradient on any rank is not finite. Say which it was.

        The gradients are used up either way, since the scale that they carry may have changed.
        """
        if closure is not None:
            raise InputError("MixedPrecision takes no closure. Call `pipe.step` first.")
        pipeline = self._pipeline
        gradients = [weight.grad for weight in self.masters if weight.grad is not None]
        extremes = [each.float() for g in gradients if g.numel() for each in g.aminmax()]
        is_bad = ~torch.stack(extremes).isfinite().all() if extremes else False
        overflowed = anywhere(pipeline.transport, is_bad)
        del gradients
        if not overflowed:
            self._update(pipeline.loss_scale)
        pipeline.zero_grad()
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if self.is_scaled and overflowed:
            pipeline.loss_scale /= 2
        elif self.is_scaled and self.clean_steps % self._growth_interval == 0:
            pipeline.loss_scale *= 2
        return not overflowed

    def _update(self, scale: float) -> None:
        """One tensor at a time, as the plan has no room for all gradients in float32."""
        weight_of = {master: weight for weight, master in self.masters.items()}
        groups = self.inner.param_groups
        try:
            for group in groups:
                for master in group["params"]:
                    weight = weight_of[master]
                    if weight.grad is not None:
                        master.grad = weight.grad.to(master.dtype).div_(scale)
                        self.inner.param_groups = [group | {"params": [master]}]
                        self.inner.step()
                        master.grad = None
                        weight.copy_(master)
        finally:
            self.inner.param_groups = groups
