"""Stages and their costs: the data that the scheduler and the simulator work on."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from autopart.ir.cluster import Cluster
from autopart.ir.periods import PeriodTimes, StaleRule
from autopart.ir.schedule import BACKWARD, FORWARD, INPUT_GRADIENT, RECOMPUTE, WEIGHT_GRADIENT
from autopart.ir.targets import OWN_RUNTIME, Target
from autopart.solve.cost.activations import ActivationMemory
from autopart.solve.cost.weights import WeightMemory

Neighbours = dict[str, list[list[int]]]  # other stages, by an action's kind and then its stage


class StageSpec(NamedTuple):
    """A stage as the solver chooses it: the chain's ops from `start` up to `stop`, on a device."""

    start: int
    stop: int
    device: int
    recompute: bool = False  # all of it, as an action of its own
    recomputed_blocks: tuple[int, ...] = ()  # module calls, each inside the backward pass
    recomputed_ops: tuple[int, ...] = ()  # positions in the chain, likewise

    def without_recomputation(self) -> "StageSpec":
        return StageSpec(self.start, self.stop, self.device)


@dataclasses.dataclass(frozen=True)
class StageCost:
    """The seconds and the memory that a stage takes for one microbatch."""

    forward: float
    backward: float  # unsplit, with the blocks and ops that it recomputes
    weight_gradient: float = 0.0  # the part of `backward` that can be deferred
    overhead: float = 0.0  # the runtime's own time for an action
    split_overhead: float = 0.0  # the same for a deferred weight gradient
    recomputation: float = 0.0
    recompute: bool = False
    forward_copying: float = 0.0  # the time for which transfers take the device from its work
    backward_copying: float = 0.0
    memory: ActivationMemory = dataclasses.field(default_factory=ActivationMemory)
    weights: frozenset[int] = frozenset()

    def durations(self) -> dict[str, float]:
        """Return the seconds of each kind of action."""
        input_gradient = self.backward - self.weight_gradient
        return {
            FORWARD: self.forward + self.overhead + self.forward_copying,
            RECOMPUTE: self.forward + self.overhead,
            BACKWARD: self.backward + self.overhead + self.backward_copying,
            INPUT_GRADIENT: input_gradient + self.overhead + self.backward_copying,
            WEIGHT_GRADIENT: self.weight_gradient + self.split_overhead,
        }


class Edge(NamedTuple):
    """What one stage hands to another for a microbatch."""

    bytes: int
    tensors: int = 1


@dataclasses.dataclass(frozen=True)
class CostedPipeline:
    """All that the scheduler and the simulator know of a plan."""

    stages: Sequence[StageCost]
    placement: Sequence[int]  # each stage's device
    edges: dict[tuple[int, int], Edge]  # between stages; those that lead back carry gradients
    cluster: Cluster  # of one replica
    microbatches: int
    training: bool = True
    resident: Sequence[WeightMemory] = ()  # for each device, as are the next two
    update_temporary: Sequence[int] = ()
    exchange_temporary: Sequence[int] = ()  # while shards are gathered or scattered, between steps
    communicator_bytes: Sequence[int] = ()  # where NCCL is used
    gathered_bytes: int = 0  # that a gathered stage needs for the whole batch
    exchange_seconds: float = 0.0  # summing the loss and shared gradients, after the last action
    jitter: float = 0.0  # the standard deviation of an action's time, over its mean
    is_gpu: bool = False
    target: Target = OWN_RUNTIME
    output_bytes: int = 0  # what the caller gets for a microbatch
    stale_rule: StaleRule = ""
    period: PeriodTimes | None = None  # with a rule

    @property
    def pp_size(self) -> int:
        return len(self.cluster.devices)

    @property
    def microbatch_numbers(self) -> int:
        """A period has actions of two steps."""
        return self.microbatches * (2 if self.period else 1)

    @property
    def recomputes(self) -> bool:
        return any(stage.recomputation for stage in self.stages)

    @functools.cached_property
    def sources(self) -> Neighbours:
        """The stages whose values or gradients an action needs."""
        found = self._no_neighbours()
        for source, target in sorted(self.edges):
            found[FORWARD if source < target else BACKWARD][target].append(source)
        return found

    @functools.cached_property
    def targets(self) -> Neighbours:
        """The stages that an action sends to, nearest first, since that one needs it soonest."""
        found = self._no_neighbours()
        for source, target in sorted(self.edges, key=lambda edge: abs(edge[0] - edge[1])):
            found[FORWARD if source < target else BACKWARD][source].append(target)
        return found

    def _no_neighbours(self) -> Neighbours:
        kinds = (FORWARD, RECOMPUTE, BACKWARD, WEIGHT_GRADIENT)
        found: Neighbours = {kind: [[] for _ in self.stages] for kind in kinds}
        return found | {INPUT_GRADIENT: found[BACKWARD]}

    def transfer_seconds(self, source: int, target: int) -> float:
        edge = self.edges[source, target]
        link = self.cluster.link(self.placement[source], self.placement[target])
        return link.latency * edge.tensors + edge.bytes / link.bandwidth

    def input_bytes(self, stage: int, kind: str = FORWARD) -> int:
        return sum(self.edges[source, stage].bytes for source in self.sources[kind][stage])
