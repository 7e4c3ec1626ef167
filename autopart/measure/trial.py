"""One op with operands of its own, ready to be run forward and backward."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.common import internals, operators
from autopart.schema.graph import Op


@dataclasses.dataclass(frozen=True)
class Operand:
    sample: Any  # a number, a real tensor, or a meta tensor where the values do not matter
    needs_grad: bool
    is_weight: bool


class Trial:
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
        self.operands: dict[int, Any] = {}

    def prepare_forward(self) -> Callable[[], list[Any]]:
        """Return the forward pass. Whatever comes before it is not part of the op's cost."""
        self.operands = dict(self.leaves)
        if self.op.writes or self.op.name.endswith("_"):
            for value in {*self.op.writes, *self.op.inputs()[: not self.op.whole]}:
                self.operands[value] = self.leaves[value].clone()
        return lambda: operators.run(self.op, self.operands.__getitem__, self._sizes, self.device)

    def prepare_backward(self, inputs: bool, weights: bool) -> Callable[[], Any] | None:
        """Return one or both halves of the backward pass, or None if there is nothing to do."""
        wanted = self.inputs * inputs + self.weights * weights
        if not wanted:
            return None
        results = internals.tensors_in(self.prepare_forward()())
        if self.op.writes and self.op.name.endswith("_"):
            results = [self.operands[self.op.inputs()[0]]]
        results = [result for result in results if result.requires_grad]
        if not results:
            return None
        seeds = [torch.ones_like(result) for result in results]
        for weight in self.weights * weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)

        def backward() -> Any:
            gradients = torch.autograd.grad(results, wanted, seeds, allow_unused=True)
            # Adding to the step's gradient is part of what each microbatch costs.
            for leaf, gradient in zip(wanted, gradients, strict=True):
                if leaf.grad is not None and gradient is not None:
                    leaf.grad += gradient
            return gradients

        return backward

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
        others = sum(size for key, size in kept.items() if key not in positions)
        return results, sorted(positions[key] for key in kept if key in positions), others


def _materialise(operand: Operand, device: torch.device) -> Any:
    sample = operand.sample
    if not isinstance(sample, Tensor):
        return sample
    span = 1 + sum(
        (size - 1) * step for size, step in zip(sample.shape, sample.stride(), strict=True)
    )
    storage = torch.empty(span if sample.numel() else 0, dtype=sample.dtype, device=device)
    if not sample.is_meta:
        storage.copy_(sample.as_strided(storage.shape, (1,)))
    elif sample.is_floating_point():
        storage.uniform_(0.01, 0.1)  # valid for log and sqrt, and far from denormals
    else:
        storage.fill_(sample.dtype == torch.bool)
    return (
        storage.as_strided(sample.shape, sample.stride())
        .detach()
        .requires_grad_(operand.needs_grad)
    )
