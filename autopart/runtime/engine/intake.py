"""Checking on all ranks what a `Pipeline` is given, and making microbatches of it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from autopart.errors import InputError
from autopart.frontend.batches import Batch, as_call, by_name, map_leaves
from autopart.ir.sizes import BATCH
from autopart.runtime.comm.agreement import Comparison, alike_on_all
from autopart.runtime.comm.transport import Transport
from autopart.runtime.engine.calls import MatchedCall, match
from autopart.runtime.engine.microbatches import Microbatches, split
from autopart.runtime.engine.own_split import as_one_batch
from autopart.runtime.engine.ports import HostCopies, take_totals
from autopart.runtime.loading.bundle import Bundle

DIFFERENT_BATCHES = (
    "The ranks were given different batches, or are in different modes or calls. "
    "All must have the same."
)


class Intake:
    """`method` is the name of the pipeline's method that a batch is given to."""

    def __init__(
        self,
        bundle: Bundle,
        totals: nn.Module | None,
        transport: Transport,
        warn_once: Callable[..., None],
    ) -> None:
        self.training = True
        self._plan, self._manifest, self._transport = bundle.plan, bundle.manifest, transport
        self._totals, self._totals_buffers = totals, HostCopies(totals or nn.Module())
        self._warn_once = warn_once

    def own_split(self, first: Batch, calls: list[MatchedCall], are_apart: bool) -> Microbatches:
        """Take the caller's microbatches as they are: as one batch, or each by itself."""
        rows, planned = max(call.rows for call in calls), self._plan.sizes.get(BATCH, 1)
        if rows > planned:
            message = f"A microbatch has {rows} rows, and {planned} were planned"
            self._warn_once("rows", f"{message}, so memory may run out.", stacklevel=5)
        if are_apart:
            return Microbatches(calls, [self._take_totals(call) for call in calls], None)
        rematch = functools.partial(self._rematch, first)
        return as_one_batch(calls, self._manifest, self._plan.gathers, self._take_totals, rematch)

    def matched(
        self, method: str, batches: Sequence[Batch], compare: Comparison
    ) -> list[MatchedCall]:
        loss_only, calls = method in ("step", "loss", "losses"), []
        interface, are_parts = self._manifest.interface, loss_only and len(batches) > 1
        for batch in batches:
            call = match(interface, *as_call(batch), self.training, self._take_totals, are_parts)
            if loss_only and call.variant.loss is None:
                raise InputError(
                    "This call has no loss. Pass labels, or partition with a `loss_fn`."
                )
            kind = call.bit, list(call.inputs), call.variant.constants
            compare(repr((method, kind, call.sizes)).encode())
            compare.sample(call.inputs.values())
            calls.append(dataclasses.replace(call, loss_only=loss_only))
        return calls

    def _rematch(self, batch: Batch, tensors: Mapping[str, Tensor]) -> MatchedCall:
        interface = self._manifest.interface
        named = map_leaves(tensors.get, by_name(*as_call(batch), interface.positional))
        return match(interface, (), named, self.training, self._take_totals)

    def split(self, call: MatchedCall, may_split: bool) -> Microbatches:
        """Divide a call as the plan says, or else leave it as one microbatch."""
        on_host = functools.partial(self._take_totals, device=torch.device("cpu"))
        calls = split(self._plan, call, on_host) if may_split else [call]
        if calls is None:
            assert call.variant.splitting is not None
            self._warn_once(
                "ragged",
                f"{call.variant.splitting.ragged[0]} does not line up with the rows, so this batch "
                "goes through whole: nothing overlaps, and memory may run out. Split it yourself, "
                "and call step(microbatches=[first, second, ...]).",
                stacklevel=5,
            )
            calls = [call]
        return Microbatches(calls, [self._take_totals(call)] * len(calls), call)

    def warn_of_sizes(self, calls: Sequence[MatchedCall]) -> None:
        for name, size in (pair for call in calls for pair in call.sizes.items()):
            if name != BATCH and size > (planned := self._plan.sizes.get(name, size)):
                message = f"{name} is {size} and was planned as {planned}, so memory may run out."
                self._warn_once("sizes", message, stacklevel=5)

    def _take_totals(self, call: MatchedCall, device: torch.device | None = None) -> dict[int, Any]:
        self._totals_buffers.refresh()
        return take_totals(self._totals, self._manifest, call, device or self._transport.device)


def checking(
    transport: Transport, method: str, at_once: bool = True
) -> contextlib.AbstractContextManager[Comparison]:
    """In this scope, a mistake or a difference between the ranks' batches is raised by all.

    Unless that is `at_once`, no rank waits for another, and the caller compares the checksums.
    """
    transport.note(f"checking the batch for `{method}`")
    if at_once:
        return alike_on_all(transport, DIFFERENT_BATCHES)
    return contextlib.nullcontext(Comparison(transport, DIFFERENT_BATCHES))


def listed(method: str, batch: Batch | None, microbatches: Iterable[Batch] | None) -> list[Batch]:
    if (batch is None) == (microbatches is None):
        raise InputError(f"Give `{method}` either a batch or microbatches=[first, second, ...].")
    if microbatches is None:
        return [cast(Batch, batch)]
    if isinstance(microbatches, Mapping | Tensor) or not (batches := list(microbatches)):
        raise InputError("`microbatches` must be a list of one or more batches.")
    return batches
