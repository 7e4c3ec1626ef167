"""The memory that parameters take for as long as training lasts."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from autopart.ir.mesh import Shard
from autopart.ir.periods import TWO_VERSIONS, StaleRule
from autopart.ir.plan import Optimizer
from autopart.ir.profile import Profile, Weight
from autopart.ir.targets import Target
from autopart.ir.units import element_bytes


class WeightMemory(NamedTuple):
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    master_copies: int = 0
    second_versions: int = 0  # of weights or of gradients, where steps overlap


SECOND_VERSIONS = "second versions"
# As a plan spells those.
KINDS = ("parameters", "gradients", "optimizer", "master copies", SECOND_VERSIONS)


class Sharding(NamedTuple):
    """What the replicas divide among themselves."""

    kind: Shard = "none"
    replicas: int = 1
    gathered: frozenset[int] = frozenset()  # the weights that FSDP gathers for each use

    @classmethod
    def of(cls, profile: Profile, kind: Shard, replicas: int) -> "Sharding":
        """Under `full`, a weight that FSDP cannot take has only its optimizer state divided."""
        if kind != "full":
            return cls(kind, 1 if kind == "none" else replicas)
        conditional = profile.divisions.conditional if profile.divisions else ()
        usual = element_bytes(profile.dtype)
        gathered = (
            value
            for value, weight in profile.weights.items()
            if weight.is_parameter and weight.shape and value not in conditional
            if weight.bytes == usual * math.prod(weight.shape)
        )
        return cls(kind, replicas, frozenset(gathered))


UNSHARDED = Sharding()


class WeightTable:
    """The bytes of each weight. With no optimizer the work is inference."""

    def __init__(
        self,
        weights: Mapping[int, Weight],
        optimizer: Optimizer | None,
        target: Target,
        sharding: Sharding = UNSHARDED,
        stale_rule: StaleRule = "",
    ) -> None:
        self.whole = {v: _memory(w, optimizer, target) for v, w in weights.items()}
        if stale_rule == TWO_VERSIONS:
            # Once a step is done with the older weights, its gradients wait in their place.
            self.whole = {v: m._replace(second_versions=m.gradients) for v, m in self.whole.items()}
        self._replicas = count = sharding.replicas
        self.memory = {
            value: _sharded(each, count, value in sharding.gathered) if count > 1 else each
            for value, each in self.whole.items()
        }
        self.total = sum(map(sum, self.memory.values()))
        updated = {} if optimizer in (None, "sgd") else weights
        self._scratch = {v: 2 * _state_bytes(w) // count for v, w in updated.items() if w.trainable}

    def resident(self, values: Iterable[int], ungathered: Container[int] = ()) -> WeightMemory:
        """Return what a device with these weights always holds. FSDP leaves some `ungathered`."""
        each = (
            _sharded(self.whole[v], self._replicas, False) if v in ungathered else self.memory[v]
            for v in values
        )
        return WeightMemory(*map(sum, zip(*each, strict=True)))

    def update_temporary(self, values: Iterable[int]) -> int:
        """Return the optimizer's scratch memory, if its batches are no larger than one weight."""
        return max((self._scratch.get(value, 0) for value in values), default=0)


def _sharded(whole: WeightMemory, replicas: int, is_gathered: bool) -> WeightMemory:
    part = WeightMemory(*(-(-size // replicas) for size in whole))
    if not is_gathered:
        return part._replace(parameters=whole.parameters, gradients=whole.gradients)
    return part._replace(parameters=0) if part.master_copies else part  # FSDP casts those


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
