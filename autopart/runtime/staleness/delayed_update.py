"""A step's update, which comes while the next step is in flight, and its prediction."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.compat import foreach, internals
from autopart.errors import InputError
from autopart.runtime.precision import MixedPrecision, update_masters
from autopart.runtime.updates import batches_of


class DelayedUpdate:
    """It keeps the optimizer's settings, such as the learning rate, as they are when it is made."""

    def __init__(self, optimizer: torch.optim.Optimizer, clip: float | None) -> None:
        self._inner, self._masters, self._clip = optimizer, dict[Tensor, Tensor](), clip
        if isinstance(optimizer, MixedPrecision):
            self._inner, self._masters = optimizer.inner, optimizer.masters
        self._settings = [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in self._inner.param_groups
        ]
        for each in {optimizer, self._inner}:
            internals.count_as_stepped(each)

    @torch.no_grad()
    def apply(
        self,
        gradients: dict[Tensor, Tensor],
        norm: float,
        loss_scale: float,
        versioned: Container[Tensor],
        before: Callable[[Tensor], None],
    ) -> None:
        """Use up the gradients. A `versioned` weight gets new memory, so its old values stay.

        It takes a few weights at a time, so that their gradients make room for the next ones.
        `before` is shown each one as it is before its update.
        """
        factor = min(self._clip / (norm + 1e-6), 1.0) if self._clip else 1.0
        largest = max(map(Tensor.numel, gradients), default=0)
        # A backward pass that is still to come has saved these, and is meant to see the change.
        with self._with_own_settings(), internals.keeping_versions(gradients):
            for batch in batches_of(list(gradients), largest):
                if factor != loss_scale:
                    foreach.multiply_([gradients[each] for each in batch], factor / loss_scale)
                for weight in batch:
                    before(weight)
                    if weight in versioned:
                        weight.data = weight.data.clone()
                    weight.grad = _laid_out(gradients.pop(weight), weight, self._masters)
                self._step(batch)

    def _step(self, batch: list[Tensor]) -> None:
        try:
            if self._masters:
                own = {each: self._masters[each] for each in batch if each in self._masters}
                update_masters(self._inner, own, 1.0)
            else:
                self._inner.step()
        finally:
            for weight in batch:
                weight.grad = None

    @contextlib.contextmanager
    def _with_own_settings(self) -> Iterator[None]:
        pairs = list(zip(self._inner.param_groups, self._settings, strict=False))
        latest = [{key: group[key] for key in settings} for group, settings in pairs]
        for group, settings in pairs:
            group.update(settings)
        given = [dict(group) for group, _ in pairs]
        try:
            yield
            for (group, _), before in zip(pairs, given, strict=True):
                for key in (key for key in group if group[key] is not before.get(key)):
                    raise InputError(
                        f"{type(self._inner).__name__} keeps {key!r} in its groups, so it cannot "
                        "update a few weights at a time, as --staleness needs."
                    )
        finally:
            for (group, _), settings in zip(pairs, latest, strict=True):
                group.update(settings)

    def predict(self, weight: Tensor, out: Tensor) -> Tensor:
        """Put into `out` where this update would take a weight if its momentum stayed as it is.

        `out` holds the weight's values. An optimizer other than Adam and SGD predicts no change.
        """
        master = self._masters.get(weight, weight)
        if master in self._moves:
            self._moves[master](master.data, out)
        return out

    @functools.cached_property
    def _moves(self) -> dict[Tensor, Callable[[Tensor, Tensor], object]]:
        found: dict[Tensor, Callable[[Tensor, Tensor], object]] = {}
        is_sgd = isinstance(self._inner, torch.optim.SGD)
        for group, settings in zip(self._inner.param_groups, self._settings, strict=False):
            for master in group["params"]:
                state = self._inner.state.get(master, {})
                if state and isinstance(self._inner, torch.optim.Adam | torch.optim.AdamW):
                    found[master] = _as_adam(state, settings)
                elif is_sgd and (momentum := state.get("momentum_buffer")) is not None:
                    found[master] = functools.partial(_along, momentum, float(settings["lr"]))
        return found


def _as_adam(
    state: Mapping[str, Any], settings: Mapping[str, Any]
) -> Callable[[Tensor, Tensor], object]:
    first, second = (1 - float(beta) ** float(state["step"]) for beta in settings["betas"])
    rate, eps = (
        float(settings["lr"]) * math.sqrt(second) / first,
        settings["eps"] * math.sqrt(second),
    )

    def move(weight: Tensor, out: Tensor) -> None:
        denominator = state["exp_avg_sq"].sqrt().add_(eps)
        torch.addcdiv(weight, state["exp_avg"], denominator, value=-rate, out=out)

    return move


def _along(momentum: Tensor, rate: float, weight: Tensor, out: Tensor) -> None:
    torch.add(weight, momentum.to_dense(), alpha=-rate, out=out)


def _laid_out(gradient: Tensor, weight: Tensor, masters: Container[Tensor]) -> Tensor:
    """A fused optimizer needs it in its weight's dtype and order of axes."""
    dtype = gradient.dtype if weight in masters else weight.dtype
    if gradient.is_sparse or gradient.stride() == weight.stride():
        return gradient.to(dtype)
    return torch.empty_like(weight, dtype=dtype).copy_(gradient)
