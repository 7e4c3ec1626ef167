"""The memory that parameters take for as long as training lasts."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autopart.ir.plan import Optimizer
from autopart.ir.profile import Weight
from autopart.ir.targets import Target


class WeightMemory(NamedTuple):
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    master_copies: int = 0


KINDS = ("parameters", "gradients", "optimizer", "master copies")  # as a plan spells those


class WeightTable:
    """The bytes of each weight. With no optimizer the work is inference."""

    def __init__(
        self, weights: Mapping[int, Weight], optimizer: Optimizer | None, target: Target
    ) -> None:
        self.memory = {v: _memory(w, optimizer, target) for v, w in weights.items()}
        self.total = sum(map(sum, self.memory.values()))
        updated = {} if optimizer in (None, "sgd") else weights
        self._scratch = {v: 2 * _state_bytes(w) for v, w in updated.items() if w.trainable}

    def resident(self, values: Iterable[int]) -> WeightMemory:
        """Return what a device with these weights always holds."""
        return WeightMemory(*map(sum, zip(*(self.memory[v] for v in values), strict=True)))

    def update_temporary(self, values: Iterable[int]) -> int:
        """Return the optimizer's scratch memory, if its batches are no larger than one weight."""
        return max((self._scratch.get(value, 0) for value in values), default=0)


def _memory(weight: Weight, optimizer: Optimizer | None, target: Target) -> WeightMemory:
    if optimizer is None or not weight.trainable:
        return WeightMemory(weight.bytes)
    elements = math.prod(weight.shape)
    state = {"sgd": 0, "adafactor": 1, "adamw": 2}[optimizer] * _state_bytes(weight)
    if optimizer == "adafactor" and len(weight.shape) > 1:
        state = _state_bytes(weight, (*weight.shape[:-2], sum(weight.shape[-2:])))
    master = 4 * elements if weight.bytes < 4 * elements else 0
    gradient = master if master and target.sums_in_float32 else weight.bytes
    return WeightMemory(weight.bytes, gradient, state, master)


def _state_bytes(weight: Weight, shape: tuple[int, ...] = ()) -> int:
    """Return the size of one tensor of an optimizer's state, which is float32 or wider."""
    element = max(4, weight.bytes // max(math.prod(weight.shape), 1))
    return element * math.prod(shape or weight.shape)
