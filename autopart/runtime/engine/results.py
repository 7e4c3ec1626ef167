"""Bringing what some ranks have made to all of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.ir.interface import Join
from autopart.ir.manifest import Manifest, Port
from autopart.ir.plan import Plan
from autopart.ops.dtypes import dtype_named
from autopart.runtime.comm.collectives import from_rank, sum_over_ranks
from autopart.runtime.comm.transport import Transport
from autopart.runtime.engine.calls import MatchedCall
from autopart.runtime.engine.microbatches import Microbatches, evenly, join_of, joined

Results = dict[int, Any]  # by value
Kept = dict[int, Results]  # by microbatch
Choose = Callable[[int, MatchedCall, Results], Results]  # what to keep of a microbatch's results


def loss_of(_: int, call: MatchedCall, results: Results) -> Results:
    return {value: results[value] for value in results.keys() & {call.variant.loss}}


def outputs_of(_: int, call: MatchedCall, results: Results) -> Results:
    return {value: results[value] for value in results.keys() & call.variant.output.values()}


@dataclasses.dataclass
class Collector:
    """Every rank makes the same calls on it, with what it has kept of its own results."""

    _plan: Plan
    _manifest: Manifest
    _transport: Transport

    def loss(self, divided: Microbatches, kept: Kept) -> Tensor:
        loss = divided.calls[0].variant.loss
        assert loss is not None
        total = sum_over_ranks(self._transport, self.terms_of_loss(divided, kept))
        return total.to(dtype_named(self._maker_of(loss)[1].dtype))

    def terms_of_loss(self, divided: Microbatches, kept: Kept) -> list[Tensor]:
        """Return those that this rank has made."""
        weights = divided.loss_weights
        return [each * weights[at] if weights else each for at, each in self._own_losses(kept)]

    def losses(self, divided: Microbatches, kept: Kept) -> Tensor:
        """Return that of each call, where those are apart."""
        found = torch.zeros(len(divided.calls), dtype=torch.float32, device=self._transport.device)
        for index, loss in self._own_losses(kept):
            found[index] += loss
        self._transport.all_reduce(found)
        return found

    def _own_losses(self, kept: Kept) -> list[tuple[int, Tensor]]:
        if self._plan.mesh.coordinates(self._transport.rank).tp_rank > 0:
            return []  # they are copies
        return [(index, each) for index, own in kept.items() for each in own.values()]

    def value(
        self,
        divided: Microbatches,
        kept: Kept,
        indices: Sequence[int],
        value: int,
        join: Join | None = None,
    ) -> Tensor:
        """Return on every rank a value that is joined from some of the microbatches."""
        calls, (stage, _) = divided.calls, self._maker_of(value)
        join = join or join_of(self._plan, calls[indices[0]], value)
        if self._plan.gathers and stage == len(self._plan.stages) - 1:
            indices = indices[:1]
        shares = evenly(len(calls), self._plan.replicas)
        parts, sources = [], []
        for replica, share in enumerate(shares):
            own = [index for index in indices if index in share]
            # A mean is joined only once, since that needs each microbatch's own weight.
            groups = [[index] for index in own] if join and join.kind == "mean" else [own]
            source = self._plan.mesh.rank(replica, self._plan.placement[stage])
            for group in filter(None, groups):
                part = None
                if source == self._transport.rank:
                    made = [kept[index].pop(value) for index in group]
                    part = joined(made, join, [calls[index] for index in group])
                parts.append(from_rank(self._transport, source, part))
                sources.append(calls[group[0]])
        return joined(parts, join, sources)

    def _maker_of(self, value: int) -> tuple[int, Port]:
        """Return the stage that returns a value, and the port through which it does."""
        stages = enumerate(self._manifest.stages)
        return next((i, port) for i, own in stages for port in own.results if port.value == value)
