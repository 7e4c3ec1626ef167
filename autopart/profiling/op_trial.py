"""One op with operands of its own, ready to be run forward and backward as the runtime does."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from autopart.compat import internals
from autopart.ir.graph import Op
from autopart.kernels import standalone_calls
from autopart.ops import autocast, operators
from autopart.ops.dtypes import dtype_named, is_narrow
from autopart.ops.split_layers import RECOGNIZERS
from autopart.ops.weight_gradients import WeightGradients

_DRAWN = 2**16 + 1  # random numbers, which a larger operand repeats
_LOWEST, _HIGHEST = 0.01, 0.1  # valid for log and sqrt, and far from denormals


@dataclasses.dataclass(frozen=True)
class Operand:
    sample: Any  # a number, a real tensor, or a meta tensor where the values do not matter
    needs_grad: bool
    is_weight: bool


class OpTrial:
    """Each `prepare_` method sets up one pass, and returns the function whose cost counts."""

    def __init__(
        self,
        op: Op,
        operands: Mapping[int, Operand],
        sizes: Mapping[str, int],
        device: torch.device,
        function: Callable[..., list[Any]] | None = None,  # of the operands, to run in its place
    ) -> None:
        self.op, self.device, self._sizes, self._function = op, device, sizes, function
        self.leaves = {value: _materialise(operand, device) for value, operand in operands.items()}
        trained = [value for value, operand in operands.items() if operand.needs_grad]
        self.weights = [self.leaves[value] for value in trained if operands[value].is_weight]
        self.inputs = [self.leaves[value] for value in trained if not operands[value].is_weight]
        self.stored = {value for value, operand in operands.items() if operand.is_weight}
        for weight in self.weights:
            if is_narrow(weight.dtype):
                weight.grad_dtype = torch.float32  # as during a step
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        self.operands: dict[int, Any] = {}
        self.gradients = WeightGradients(defer=False)
        self.fresh: list[Tensor] = []  # what the op before the next pass would just have written
        self.calls = 1  # through `torch.ops`, in a forward pass

    @torch.no_grad()
    def centre_weights(self) -> None:
        """Make the matrices keep their inputs' size, so that a run of ops does not overflow."""
        middle, reach = (_HIGHEST + _LOWEST) / 2, (_HIGHEST - _LOWEST) / 2
        for weight in internals.tensors_in([self.leaves[value] for value in self.stored]):
            if weight.dim() > 1 and weight.numel() and weight.is_floating_point():
                weight.sub_(middle).mul_(weight[0].numel() ** -0.5 / reach)

    def argument(self, name: str) -> Any:
        given = self.op.arguments[name]
        return operators.concrete(given, self.leaves.get, self._sizes, self.device)

    def prepare_forward(self, defer: bool = False) -> Callable[[], list[Any]]:
        self.operands, self.gradients = dict(self.leaves), WeightGradients(defer)
        if self.op.writes or self.op.name.endswith("_"):
            first = [] if self.op.opaque else self.op.inputs()[:1]
            for value in {*self.op.writes, *first}:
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
        if self._function:
            return functools.partial(self._function, *self.operands.values())
        op, context = self.op, (self.operands.__getitem__, self._sizes, self.device)
        is_cast_on_meta = op.autocast and self.device.type == "meta" and not op.opaque
        if is_cast_on_meta and self.weights and operators.resolve(op.target) in RECOGNIZERS:
            # `operators` would cast the weight first, and hide the layer from `WeightGradients`.
            # That does its own casts, if it takes the call.
            plain = operators.bound(replace(op, autocast=""), *context)
            call = autocast.around(plain, op.autocast, "cpu")
            with contextlib.suppress(RuntimeError), WeightGradients(defer=False):
                if call()[0].dtype == dtype_named(op.autocast):
                    return call
        return standalone_calls.bound(op, *context)

    def prepare_backward(self, results: list[Any], weights: bool) -> Callable[[], Any] | None:
        """`results` are the last forward pass's. Return None if there is nothing to do."""
        if self.op.is_in_place:
            results = [self.operands[self.op.inputs()[0]]]
        results = [result for result in internals.tensors_in(results) if result.requires_grad]
        wanted = self.inputs + self.weights if weights else self.inputs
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

    def prepare_weight_gradient(self) -> Callable[[], None]:
        self.fresh = []
        return self.gradients.finish

    def saved_for_backward(self) -> tuple[list[Any], list[int], int]:
        """Return the results, which operands and results autograd saves, and its other bytes."""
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
        sizes = {internals.storage_key(t): t.untyped_storage().nbytes() for t in saved}
        saved.clear()  # the graph holds this list, and the list the graph
        others = sum(size for key, size in sizes.items() if key not in positions)
        return results, sorted(positions[key] for key in sizes if key in positions), others


def _materialise(operand: Operand, device: torch.device) -> Any:
    sample = operand.sample
    if not isinstance(sample, Tensor):
        return sample
    reach = ((size - 1) * step for size, step in zip(sample.shape, sample.stride(), strict=True))
    span = 1 + sum(reach) if sample.numel() else 0
    storage = torch.empty(span, dtype=sample.dtype, device=device)
    if not sample.is_meta:
        storage.copy_(sample.as_strided(storage.shape, (1,)))
    elif sample.is_floating_point():
        drawn = storage[: span % _DRAWN + _DRAWN].uniform_(_LOWEST, _HIGHEST)
        if span > len(drawn):
            storage[len(drawn) :].view(-1, _DRAWN).copy_(drawn[:_DRAWN])
    else:
        storage.fill_(sample.dtype == torch.bool)
    leaf = storage.as_strided(sample.shape, sample.stride()).detach()
    if operand.is_weight and operand.needs_grad:
        return nn.Parameter(leaf)
    return leaf.requires_grad_(operand.needs_grad)
