"""What a stretch of the chain costs as a stage on some device."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from autopart.ir.cluster import Cluster, Device
from autopart.ir.communicators import communicators
from autopart.ir.plan import Optimizer
from autopart.ir.targets import EXPORTS, ONE_PROCESS, OWN_RUNTIME, Target
from autopart.solve.cost.activations import ActivationMemory, activation_memory
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.communicator_memory import communicator_bytes
from autopart.solve.cost.op_times import node_seconds
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.weights import sums_in_float32, update_temporary, weight_memory

# What the runtime itself is assumed to take.
ACTION_SECONDS = 100e-6  # for each forward or backward of a stage
DEFERRAL_SECONDS = 50e-6  # for each op whose weight gradient is computed apart, unless measured
_AGREEMENTS = 3  # small all-reduces in a step: on the batch, on what it has made, and the loss
_IN_ONE_PROCESS = (ONE_PROCESS, EXPORTS["device-map"])


@dataclasses.dataclass(frozen=True)
class StageSpec:
    """A stage as the solver sees it."""

    start: int
    stop: int
    device: int
    recompute: bool = False
    recomputed_blocks: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class StageCost:
    forward: float
    backward: float  # whole, with the blocks that it recomputes
    weight_half: float = 0.0  # the part of `backward` that can be deferred
    overhead: float = 0.0
    split_overhead: float = 0.0
    recomputation: float = 0.0
    recompute: bool = False
    copying: tuple[float, float] = (0.0, 0.0)  # its part in the transfers forward, and back
    memory: ActivationMemory = dataclasses.field(default_factory=ActivationMemory)
    weights: frozenset[int] = frozenset()

    @property
    def working_bytes(self) -> int:
        """The most that one pass needs on top of what the microbatches in flight hold."""
        memory = self.memory
        if self.recompute:
            return max(memory.forward_peak, memory.saved + memory.backward_peak)
        return max(memory.forward_peak - memory.saved, memory.backward_peak)

    @property
    def useful(self) -> float:
        return self.forward + self.backward - (0 if self.recompute else self.recomputation)


@dataclasses.dataclass(frozen=True)
class Edge:
    """What one stage hands to another for a microbatch."""

    bytes: int
    values: tuple[int, ...] = (0,)


@dataclasses.dataclass(frozen=True)
class CostedPipeline:
    """All that the scheduler and the simulator know of a plan."""

    stages: Sequence[StageCost]
    placement: Sequence[int]
    edges: dict[tuple[int, int], Edge]  # those that lead back carry gradients
    cluster: Cluster  # of one replica
    microbatches: int
    training: bool = True
    resident: Sequence[tuple[int, ...]] = ()  # for each device, bytes by `weights.KINDS`
    update_temporary: Sequence[int] = ()
    communicator_bytes: Sequence[int] = ()  # for each device, where NCCL is used
    exchange_seconds: float = 0.0  # summing the loss and shared gradients, after the last action
    jitter: float = 0.0  # the standard deviation of an action's time, over its mean
    is_gpu: bool = False
    target: Target = OWN_RUNTIME
    output_bytes: Sequence[int] = ()  # what each stage returns to the caller for a microbatch

    @property
    def pp_size(self) -> int:
        return len(self.cluster.devices)

    @functools.cached_property
    def sources(self) -> list[tuple[list[int], list[int]]]:
        """For each stage, those that it gets values from, and those that it gets gradients from."""
        found: list[tuple[list[int], list[int]]] = [([], []) for _ in self.stages]
        for source, target in sorted(self.edges):
            found[target][source > target].append(source)
        return found

    @functools.cached_property
    def targets(self) -> list[tuple[list[int], list[int]]]:
        """The same for what it sends, nearest first, since the nearest needs it soonest."""
        found: list[tuple[list[int], list[int]]] = [([], []) for _ in self.stages]
        for source, target in sorted(self.edges, key=lambda edge: abs(edge[0] - edge[1])):
            found[source][source > target].append(target)
        return found

    def transfer_seconds(self, source: int, target: int) -> float:
        edge = self.edges[source, target]
        link = self.cluster.link(self.placement[source], self.placement[target])
        return link.latency * len(edge.values) + edge.bytes / link.bandwidth

    def input_bytes(self, stage: int) -> int:
        return sum(self.edges[source, stage].bytes for source in self.sources[stage][0])

    def fixed_bytes(self, device: int) -> int:
        """Return all that a device holds whatever the order of its work."""
        connected = self.communicator_bytes[device] if self.communicator_bytes else 0
        return sum(self.resident[device]) + connected + self.standing_bytes(device)

    def standing_bytes(self, device: int) -> int:
        """Return what a target holds there for all the microbatches of a step."""
        placement, each = self.placement, 0
        if self.target.keeps_buffers:
            # With several stages on a device, what was sent is kept until the step ends too.
            keeps_sent = len(placement) > self.pp_size
            for (source, target), edge in self.edges.items():
                is_held = placement[target] == device or (
                    keeps_sent and placement[source] == device
                )
                each += edge.bytes * is_held
        if self.target.gathers_outputs:  # on the first device, as parts and then joined
            each += 2 * sum(self.output_bytes) * (device == 0)
        return each * self.microbatches


class CostModel:
    def __init__(
        self,
        chain: Chain,
        blocks: list[int],
        optimizer: Optimizer | None,
        target: Target = OWN_RUNTIME,
    ) -> None:
        """With no optimizer the work is inference."""
        self.blocks, self.optimizer, self.target = blocks, optimizer, target
        self.training = optimizer is not None
        self.chain = chain.with_chunked_loss(self.training and target.chunks_loss)
        weights = chain.profile.weights
        self.weight_bytes = {
            value: weight_memory(weight, optimizer, sums_in_float32(target))
            for value, weight in weights.items()
        }
        self._widened = {v: own[1] for v, own in self.weight_bytes.items() if own[1] > own[0]}
        self._seconds: dict[tuple[str, float], np.ndarray] = {}
        self._stages: dict[tuple[object, ...], StageCost] = {}
        # The runtime finds a block by its path, so one that is called twice cannot be singled out.
        calls = collections.Counter(call.path for call in chain.profile.calls)
        self.recomputable = [b for b in blocks if calls[chain.profile.calls[b].path] == 1]

    def seconds(self, device: Device) -> np.ndarray:
        """Return, for each node of the profile, its forward, input half and deferrable time."""
        key = (device.hardware, device.speed)
        if key not in self._seconds:
            self._seconds[key] = node_seconds(self.chain, self.blocks, device, self.training)
        return self._seconds[key]

    def total_seconds(self, device: Device) -> float:
        return float(self.seconds(device).sum())

    def stage(self, spec: StageSpec, device: Device) -> StageCost:
        work = spec.start, spec.stop, spec.recompute, spec.recomputed_blocks
        key = (work, device.hardware, device.speed)
        if key not in self._stages:
            self._stages[key] = self._stage(spec, device)
        return self._stages[key]

    def _stage(self, spec: StageSpec, device: Device) -> StageCost:
        chain, profile = self.chain, self.chain.profile
        span = slice(spec.start, spec.stop)
        indices = sorted({*chain.indices[span]}.union(*chain.local_needs[span]))
        nodes = [profile.nodes[index] for index in indices]
        block_at = {chain.indices[at]: b for b in spec.recomputed_blocks for at in chain.spans[b]}
        recomputed = [block_at.get(index) for index in indices]
        memory = activation_memory(
            profile, nodes, chain.live[spec.stop], recomputed, self.training, self._widened
        )

        seconds = self.seconds(device)[indices]
        splitting = DEFERRAL_SECONDS * int(np.count_nonzero(seconds[:, 2]))
        if profile.origin.kind == "measured" and not device.hardware:
            splitting = ACTION_SECONDS  # the ops were timed in halves
        forward, input_half, weight_half = map(float, seconds.sum(axis=0))
        in_blocks = float(seconds[[block is not None for block in recomputed], 0].sum())
        return StageCost(
            forward=forward,
            backward=input_half + weight_half + in_blocks,
            weight_half=weight_half,
            overhead=ACTION_SECONDS,
            split_overhead=splitting,
            recomputation=forward if spec.recompute else in_blocks,
            recompute=spec.recompute,
            memory=memory,
            weights=frozenset(value for values in chain.weights_at[span] for value in values),
        )

    def edges(self, specs: Sequence[StageSpec]) -> dict[tuple[int, int], Edge]:
        chain, activations = self.chain, self.chain.profile.activations
        stage_at = [s for s, spec in enumerate(specs) for _ in range(spec.start, spec.stop)]
        carried = collections.defaultdict(list)
        for value in sorted({value for spec in specs for value in chain.live[spec.start]}):
            source = stage_at[chain.producer[value]]
            readers = {stage_at[reader] for reader in chain.readers[value]} - {source}
            hops = [(source, reader) for reader in readers]
            if self.target.relays:
                hops = list(itertools.pairwise(range(source, max(readers) + 1)))
            for ends in hops:
                carried[ends].append(value)
                if self.training and activations[value].needs_grad:
                    carried[ends[::-1]].append(value)
        # Neighbours that relay keep step with each other even where nothing crosses.
        for ends in itertools.pairwise(range(len(specs))) if self.target.relays else ():
            carried.setdefault(ends, [])
            carried.setdefault(ends[::-1], [])
        inputs = chain.profile.input_bytes * self.target.relays_inputs
        return {
            (source, target): Edge(
                sum(activations[value].bytes for value in values) + inputs * (source < target),
                tuple(values),
            )
            for (source, target), values in sorted(carried.items())
        }

    def _output_bytes(self, spec: StageSpec) -> int:
        chain = self.chain
        made = (
            v for v in chain.profile.outputs if spec.start <= chain.producer.get(v, 0) < spec.stop
        )
        return sum(chain.profile.activations[value].bytes for value in made)

    def pipeline(self, specs: Sequence[StageSpec], replicas: Replicas) -> CostedPipeline:
        cluster, weights = replicas.cluster, self.chain.profile.weights
        stages = [self.stage(spec, cluster.devices[spec.device]) for spec in specs]
        held: list[set[int]] = [set() for _ in cluster.devices]
        for spec, stage in zip(specs, stages, strict=True):
            held[spec.device] |= stage.weights
        placement, edges = [spec.device for spec in specs], self.edges(specs)
        gradients = self._gradients_by_holders(held)
        is_gpu = self.chain.profile.origin.is_gpu or any(d.hardware for d in cluster.devices)
        connected: list[int] = []
        if is_gpu and self.target not in _IN_ONE_PROCESS:
            needed = communicators(placement, edges, gradients, replicas.count)
            connected = communicator_bytes(needed, cluster, replicas.count)
        pipeline = CostedPipeline(
            stages=stages,
            placement=placement,
            edges=edges,
            cluster=cluster,
            microbatches=replicas.microbatches,
            training=self.training,
            resident=[
                tuple(sum(self.weight_bytes[value][kind] for value in own) for kind in range(4))
                for own in held
            ],
            update_temporary=[
                max((update_temporary(weights[value], self.optimizer) for value in own), default=0)
                for own in held
            ],
            communicator_bytes=connected,
            exchange_seconds=_exchange_seconds(gradients, replicas) if self.training else 0.0,
            is_gpu=is_gpu,
            jitter=self.chain.profile.jitter * any(not d.hardware for d in cluster.devices),
            target=self.target,
            output_bytes=list(map(self._output_bytes, specs)),
        )
        return _with_copying(pipeline)

    def _gradients_by_holders(self, held: list[set[int]]) -> dict[tuple[int, ...], list[int]]:
        """Return the bytes of each gradient, under the devices that hold its weight."""
        holders = collections.defaultdict(list)
        for device, own in enumerate(held):
            for value in own:
                holders[value].append(device)
        found = collections.defaultdict(list)
        for value, devices in holders.items():
            if self.weight_bytes[value][1]:
                found[tuple(devices)].append(self.weight_bytes[value][1])
        return found


def _exchange_seconds(gradients: dict[tuple[int, ...], list[int]], replicas: Replicas) -> float:
    """Every rank sums the loss, then each group of ranks sums the gradients that it shares."""
    everyone = range(replicas.pp_size)
    finished = [replicas.all_reduce_seconds(everyone, [8] * _AGREEMENTS)] * replicas.pp_size
    for group, sizes in sorted(gradients.items()):
        end = max(finished[device] for device in group) + replicas.all_reduce_seconds(group, sizes)
        for device in group:
            finished[device] = end
    return max(finished)


def _with_copying(pipeline: CostedPipeline) -> CostedPipeline:
    """Where a device's own processor moves the data, as with gloo, that holds up its work."""
    copying = [[0.0, 0.0] for _ in pipeline.stages]
    for source, target in pipeline.edges:
        ends = pipeline.placement[source], pipeline.placement[target]
        load = 1.0 if pipeline.target.waits_for_transfers else pipeline.cluster.link(*ends).load
        if ends[0] != ends[1] and load:
            for stage in (source, target):
                copying[stage][source > target] += load * pipeline.transfer_seconds(source, target)
    stages = [
        dataclasses.replace(stage, copying=(forward, back)) if forward or back else stage
        for stage, (forward, back) in zip(pipeline.stages, copying, strict=True)
    ]
    return dataclasses.replace(pipeline, stages=stages)
