"""One op with operands of its own, ready to be run forward and backward as the runtime does."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from autopart.compat import internals
from autopart.ir.graph import Op
from autopart.ops import operators
from autopart.ops.autocast import Autocast
from autopart.ops.dtypes import dtype_named
from autopart.ops.split_layers import RECOGNIZERS
from autopart.ops.weight_gradients import WeightGradients

_DRAWN = 2**16 + 1  # random numbers, which a larger operand repeats


@dataclasses.dataclass(frozen=True)
class Operand:
    sample: Any  # a number, a real tensor, or a meta tensor where the values do not matter
    needs_grad: bool
    is_weight: bool


class OpTrial:
    """Each `prepare` method returns a pass. Whatever it does before is not part of the cost."""

    def __init__(
        self,
        op: Op,
        operands: Mapping[int, Operand],
        sizes: Mapping[str, int],
        device: torch.device,
    ) -> None:
        self.op, self.device, self._sizes = op, device, sizes
        self.leaves = {value: _materialise(operand, device) for value, operand in operands.items()}
        trained = [value for value, operand in operands.items() if operand.needs_grad]
        self.weights = [self.leaves[value] for value in trained if operands[value].is_weight]
        self.inputs = [self.leaves[value] for value in trained if not operands[value].is_weight]
        self.stored = {value for value, operand in operands.items() if operand.is_weight}
        for weight in self.weights:
            if weight.is_floating_point() and weight.element_size() < 4:
                weight.grad_dtype = torch.float32  # as during a step
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        self.operands: dict[int, Any] = {}
        self.gradients = WeightGradients(defer=False)
        self.fresh: list[Tensor] = []  # what the op before the next pass would just have written

    def prepare_forward(self, defer: bool = False) -> Callable[[], list[Any]]:
        self.operands, self.gradients = dict(self.leaves), WeightGradients(defer)
        if self.op.writes or self.op.name.endswith("_"):
            for value in {*self.op.writes, *self.op.inputs()[: not self.op.opaque]}:
                self.operands[value] = self.leaves[value].clone()
        self.fresh = internals.tensors_in(
            [operand for value, operand in self.operands.items() if value not in self.stored]
        )
        call = self._bound()

        def forward() -> list[Any]:
            with self.gradients if self.op.opaque is None else contextlib.nullcontext():
                return call()

        return forward

    def _bound(self) -> Callable[[], list[Any]]:
        def bound(op: Op) -> Callable[[], list[Any]]:
            return operators.bound(op, self.operands.__getitem__, self._sizes, self.device)

        op = self.op
        if op.opaque or not op.autocast or self.device.type != "meta" or not self.weights:
            return bound(op)
        # On the meta device the operands are cast beforehand, which would hide a layer's weight.
        call, region = bound(replace(op, autocast="")), Autocast(op.autocast, "cpu")

        def as_a_layer() -> list[Any]:
            with region:
                return call()

        if operators.resolve(op.target) in RECOGNIZERS:
            with contextlib.suppress(RuntimeError), WeightGradients(defer=False):
                if as_a_layer()[0].dtype == dtype_named(op.autocast):
                    return as_a_layer
        return bound(op)

    def prepare_backward(self, results: list[Any], weights: bool) -> Callable[[], Any] | None:
        """`results` are the last forward pass's. Return None if there is nothing to do."""
        if self.op.writes and self.op.name.endswith("_"):
            results = [self.operands[self.op.inputs()[0]]]
        results = [result for result in internals.tensors_in(results) if result.requires_grad]
        wanted = self.inputs + self.weights * weights
        if not wanted or not results:
            return None
        self.fresh = seeds = [torch.ones_like(result) for result in results]

        def backward() -> Any:
            with self.gradients.collecting():
                gradients = torch.autograd.grad(results, wanted, seeds, allow_unused=True)
            # Adding to the step's gradient is part of what each microbatch costs.
            for leaf, gradient in zip(wanted, gradients, strict=True):
                if leaf.grad is not None and gradient is not None:
                    leaf.grad += gradient
            return gradients

        return backward

    def prepare_weight_half(self) -> Callable[[], None]:
        self.fresh = []
        return self.gradients.finish

    def saved_for_backward(self) -> tuple[list[Any], list[int], int]:
        """Return the results, which operands and results autograd keeps, and the other bytes."""
        saved: list[Tensor] = []
        forward = self.prepare_forward()
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
            results = forward()
        own = [*self.operands.values(), *results]
        positions = {
            internals.storage_key(item): position
            for position, item in reversed(list(enumerate(own)))
            if isinstance(item, Tensor)
        }
        kept = {
            internals.storage_key(tensor): tensor.untyped_storage().nbytes() for tensor in saved
        }
        saved.clear()  # the graph holds this list, and the list the graph
        others = sum(size for key, size in kept.items() if key not in positions)
        return results, sorted(positions[key] for key in kept if key in positions), others


def _materialise(operand: Operand, device: torch.device) -> Any:
    sample = operand.sample
    if not isinstance(sample, Tensor):
        return sample
    span = 1 + sum(
        (size - 1) * step for size, step in zip(sample.shape, sample.stride(), strict=True)
    )
    span *= bool(sample.numel())
    storage = torch.empty(span, dtype=sample.dtype, device=device)
    if not sample.is_meta:
        storage.copy_(sample.as_strided(storage.shape, (1,)))
    elif sample.is_floating_point():
        # Valid for log and sqrt, and far from denormals.
        drawn = storage[: span % _DRAWN + _DRAWN].uniform_(0.01, 0.1)
        if span > len(drawn):
            storage[len(drawn) :].view(-1, _DRAWN).copy_(drawn[:_DRAWN])
    else:
        storage.fill_(sample.dtype == torch.bool)
    leaf = storage.as_strided(sample.shape, sample.stride()).detach()
    if operand.is_weight and operand.needs_grad:
        return nn.Parameter(leaf)
    return leaf.requires_grad_(operand.needs_grad)
