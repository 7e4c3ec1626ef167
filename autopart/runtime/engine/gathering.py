"""Running the gathered stage: once, between all forward passes and all backward passes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.ir.manifest import Port
from autopart.ir.sizes import evaluate_shape
from autopart.ops.dtypes import dtype_named
from autopart.runtime.comm.transport import Transport, as_bytes
from autopart.runtime.engine.calls import MatchedCall
from autopart.runtime.engine.microbatches import joined
from autopart.runtime.engine.stage_runner import StageRunner

Values = dict[int, Tensor]  # of one microbatch


@dataclasses.dataclass
class Gathering:
    """Joins the microbatches' values, runs the last stage, and deals out the gradients.

    Only the first replica runs the stage, so its weights' gradients and its draws count once. The
    others' values reach it by broadcasts, in which every rank takes part.
    """

    whole: MatchedCall
    calls: Sequence[MatchedCall]  # of all replicas' microbatches
    totals: Mapping[int, Any]
    shares: Sequence[range]  # each replica's microbatches
    holders: Sequence[int]  # the rank that has the stage, in each replica
    ports: Sequence[Port]  # that it reads
    transport: Transport

    def run(
        self, runner: StageRunner | None, own: Sequence[Values], loss_scale: float
    ) -> tuple[dict[int, Any], list[Values]]:
        """Return the stage's results, and the gradients of `own`, which holders alone have."""
        rank, first = self.transport.rank, self.holders[0]
        others = list(zip(self.holders, self.shares, strict=True))[1:]
        parts = list(own)
        for holder, share in others:
            parts += self._broadcast(self.ports, share, holder, own)
        bit = self.whole.bit
        trained = [p for p in self.ports if p.needs_grad & bit and torch.is_grad_enabled()]
        results: dict[int, Any] = {}
        gradients: list[Values] = []
        if runner and rank == first:
            results, gradients = self._on_all_rows(runner, parts, trained, loss_scale)
        kept = gradients[: len(own)]
        for holder, share in others:
            sent = self._broadcast(trained, share, first, gradients[share.start : share.stop])
            if holder == rank:
                kept = sent
        return results, kept

    def _on_all_rows(
        self, runner: StageRunner, parts: list[Values], trained: list[Port], loss_scale: float
    ) -> tuple[dict[int, Any], list[Values]]:
        calls, call = self.calls, self.whole
        leaves = {p.value: [part[p.value].detach() for part in parts] for p in self.ports}
        for leaf in (leaf for port in trained for leaf in leaves[port.value]):
            leaf.requires_grad_()
        whole = {port.value: gathered(port, leaves[port.value], calls) for port in self.ports}
        inputs = {v: t.detach().requires_grad_(t.requires_grad) for v, t in whole.items()}
        own = call.on(self.transport.device, runner.ports.arguments.values())
        results = runner.forward(0, own, {**self.totals, **inputs}, split=False)
        if not torch.is_grad_enabled():
            return results, []
        seeds = {
            v: torch.ones_like(results[v]) * loss_scale
            for v in results.keys() & {call.variant.loss}
        }
        of_whole = runner.backward(0, seeds)
        gradients: list[Values] = [{} for _ in parts]
        for value in (port.value for port in trained):
            each = torch.autograd.grad(
                whole[value], leaves[value], of_whole[value], materialize_grads=True
            )
            for found, gradient in zip(gradients, each, strict=True):
                found[value] = gradient
        return results, gradients

    def _broadcast(
        self, ports: Sequence[Port], share: range, source: int, given: Sequence[Values]
    ) -> list[Values]:
        """Return the values that `source` has for one replica's microbatches."""
        calls, device = self.calls[share.start : share.stop], self.transport.device
        found: list[Values] = [{} for _ in calls]
        for port in ports:
            shapes = [torch.Size(evaluate_shape(port.shape_in(c.bit), c.sizes)) for c in calls]
            lengths = [shape.numel() for shape in shapes]
            flat = torch.empty(sum(lengths), dtype=dtype_named(port.dtype), device=device)
            for own, piece, shape in zip(
                found, flat.split(lengths) if calls else (), shapes, strict=True
            ):
                own[port.value] = piece.view(shape)
            if self.transport.rank == source:
                for own, values in zip(found, given, strict=True):
                    own[port.value].copy_(values[port.value].detach())
            if flat.numel():
                self.transport.broadcast(as_bytes(flat), source)
        return found


def gathered(port: Port, parts: Sequence[Tensor], calls: Sequence[MatchedCall]) -> Tensor:
    """Join a value's parts, with its producer's order of axes, so that a later `view` works."""
    tensor = joined(parts, calls[0].variant.join_of(port.value), calls)
    order = list(port.order or range(tensor.dim()))
    return tensor.permute(order).contiguous().permute([order.index(n) for n in range(len(order))])
