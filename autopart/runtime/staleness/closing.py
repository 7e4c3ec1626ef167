"""What all ranks must know of a step before its update. No rank waits as it posts its part."""

import collections
import math
from typing import NamedTuple

import torch
from torch import Tensor

from autopart.runtime.comm.buckets import Summed, gradient_dtype, in_buckets
from autopart.runtime.comm.transport import Pending, start_all_reduce
from autopart.runtime.rank_state import RankState
from autopart.runtime.staleness.step import Step
from autopart.runtime.updates import gradient_norms


class Totals(NamedTuple):
    loss: float
    norm: float  # of the gradients without the loss scale
    had_one_batch: bool  # on all ranks


class Closing:
    """Its three methods are a period's closing actions, in their order."""

    def __init__(self, pipe: RankState) -> None:
        self._pipe, slices = pipe, pipe.slices
        self._shared = slices.trained_on_several()  # all ranks add up a flag for each
        self._how = {
            value: Summed(pipe.tensors[value], slices.copies(value, pipe.rank))
            for value in self._shared
            if value in pipe.tensors
        }
        # The groups overlap, so every rank takes them in one order.
        by_group = collections.defaultdict(list)
        for value, summed in self._how.items():
            by_group[summed.ranks].append(value)
        groups = (by_group[ranks] for ranks in sorted(by_group))
        self._buckets = [each for values in groups for each in in_buckets(values, self._how)]
        self._pending: list[Pending] = []

    @torch.no_grad()
    def post_sums(self, step: Step) -> None:
        weights = (self._pipe.tensors.get(value) for value in self._shared)
        self._had_gradient = [weight in step.gradients for weight in weights]
        for bucket in self._buckets:
            flat = _as_one(step.gradients, [self._how[value].weight for value in bucket])
            ranks = self._how[bucket[0]].ranks
            self._pending.append(start_all_reduce(self._pipe.transport, flat, ranks))

    @torch.no_grad()
    def post_norm(self, step: Step) -> None:
        """One small sum has the squares, the loss, each rank's checksum and the flags."""
        self._wait()
        pipe, size = self._pipe, self._pipe.transport.size
        owned = (step.gradients.get(pipe.tensors[value]) for value in sorted(pipe.owned))
        norms = gradient_norms(each for each in owned if each is not None)
        flags = torch.tensor([0] * (2 + size) + self._had_gradient, device="cpu")
        self._totals = totals = flags.double().to(pipe.device, non_blocking=True)
        totals[0] += torch.stack(norms).square().sum() if norms else 0.0
        totals[1] += sum(term.double().sum() for term in step.terms_of_loss())
        totals[2 + pipe.rank] = step.checksum
        self._pending.append(start_all_reduce(pipe.transport, totals, None))

    def finish(self, step: Step) -> Totals:
        """As under autograd, a shared weight has no gradient if none of its copies had one."""
        self._wait()
        size, (squares, loss, *rest) = self._pipe.transport.size, self._totals.tolist()
        del self._totals
        for value, count in zip(self._shared, rest[size:], strict=True):
            if not count and value in self._how:
                del step.gradients[self._how[value].weight]
        return Totals(loss, math.sqrt(squares) / step.loss_scale, len(set(rest[:size])) == 1)

    def _wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()


def _as_one(gradients: dict[Tensor, Tensor], weights: list[Tensor]) -> Tensor:
    """Make some weights' gradients dense, and parts of the one tensor that is returned."""
    terms = [
        gradients.pop(each).to_dense().contiguous()
        if each in gradients
        else each.new_zeros(each.shape, dtype=gradient_dtype(each))
        for each in weights
    ]
    flat = torch.cat([each.flatten() for each in terms]) if terms[1:] else terms[0].view(-1)
    for weight, part in zip(weights, flat.split([each.numel() for each in terms]), strict=True):
        gradients[weight] = part.view(weight.shape)
    return flat
