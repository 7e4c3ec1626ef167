"""Pricing stretches of the chain as stages, and lists of stages as pipelines."""

import collections
import copy
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from autopart.ir.cluster import Device
from autopart.ir.communicators import communicators
from autopart.ir.mesh import Shard
from autopart.ir.periods import StaleRule
from autopart.ir.plan import Optimizer
from autopart.ir.targets import OWN_RUNTIME, Target
from autopart.solve.cost.activations import Lifetimes
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.costed_pipeline import CostedPipeline, Edge, StageCost, StageSpec
from autopart.solve.cost.fully_sharded import FullSharding
from autopart.solve.cost.gathered_stage import gathered_cost
from autopart.solve.cost.gradient_sums import GradientSums, by_holders
from autopart.solve.cost.nccl import communicator_bytes
from autopart.solve.cost.op_times import node_seconds
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.savings import Savings, SingleOps
from autopart.solve.cost.staleness import Staleness
from autopart.solve.cost.weights import UNSHARDED, Sharding, WeightTable

# What the runtime itself is assumed to take.
ACTION_SECONDS = 100e-6  # for each forward or backward of a stage
DEFERRAL_SECONDS = 50e-6  # for each op whose weight gradient is computed apart, unless measured
RECOMPUTED_OP_SECONDS = 100e-6  # of the host, to record a single op and to run it again


class CostModel:
    """Prices one model under one optimizer and target. With no optimizer the work is inference."""

    def __init__(
        self,
        chain: Chain,
        blocks: list[int],
        optimizer: Optimizer | None,
        target: Target = OWN_RUNTIME,
        sharding: Sharding = UNSHARDED,
        stale_rule: StaleRule = "",
    ) -> None:
        self.stale_rule = stale_rule
        self.blocks, self.optimizer, self.target = blocks, optimizer, target
        self.training = optimizer is not None
        self.chain = chain.with_chunked_loss(self.training and target.chunks_loss)
        sizes = WeightTable(chain.profile.weights, optimizer, target).memory.items()
        self._widened = {v: size.gradients for v, size in sizes if size.gradients > size.parameters}
        self._savings: dict[tuple[object, ...], Savings] = {}
        self._seconds: dict[tuple[object, float], np.ndarray] = {}
        self._stages: dict[tuple[object, ...], StageCost] = {}
        # The runtime finds a block by its path, so one that is called twice cannot be singled out.
        calls = collections.Counter(call.path for call in chain.profile.calls)
        self.recomputable = [b for b in blocks if calls[chain.profile.calls[b].path] == 1]
        self._shard(sharding)

    def _shard(self, sharding: Sharding) -> None:
        chain, target, self.sharding = self.chain, self.target, sharding
        optimizer, rule = self.optimizer, self.stale_rule
        self.weights = WeightTable(chain.profile.weights, optimizer, target, sharding, rule)
        self._staleness = None
        if optimizer and rule:
            self._staleness = Staleness(chain.profile, self.weights, optimizer, rule)
        self.fsdp: FullSharding | None = None
        if sharding.kind == "full":
            self.fsdp = FullSharding(chain, self.recomputable, self.weights, sharding)
        self.splits_backward = target.splits_backward and not self.fsdp
        # A single op may be run again after FSDP has freed its weights.
        is_eager = not chain.profile.compiled and not self.fsdp
        self.recomputes_ops = self.training and target.recomputes == "anything" and is_eager

    def sharded(self, kind: Shard, replicas: int) -> "CostModel":
        """Return the same ops' costs, with the weights divided among so many replicas."""
        if (sharding := Sharding.of(self.chain.profile, kind, replicas)) == self.sharding:
            return self
        self.lifetimes  # noqa: B018  # made now, so that all copies share it
        other = copy.copy(self)
        other._shard(sharding)
        vars(other).pop("single_ops", None)
        return other

    def for_target(self, target: Target) -> "CostModel":
        settings = self.optimizer, target, self.sharding, self.stale_rule
        return CostModel(self.chain, self.blocks, *settings)

    def is_gpu(self, device: Device) -> bool:
        return bool(device.hardware) or self.chain.profile.origin.is_gpu

    @functools.cached_property
    def lifetimes(self) -> Lifetimes:
        return Lifetimes(self.chain.profile, self.training, self._widened)

    @functools.cached_property
    def _single_ops(self) -> SingleOps:
        return SingleOps(self.chain, self.lifetimes)

    @functools.cached_property
    def single_ops(self) -> frozenset[int]:
        """The positions of the ops that can be recomputed by themselves."""
        return self._single_ops.positions if self.recomputes_ops else frozenset()

    def without_single_ops(self) -> "CostModel":
        """Return the same costs, for a plan that recomputes only blocks and whole stages."""
        other = copy.copy(self)
        other.recomputes_ops, other.single_ops = False, frozenset()
        return other

    def savings(self, device: Device) -> Savings:
        """Return what recomputation can free on a device, and for what time."""
        key = (device.hardware, device.speed, self.recomputes_ops)
        if key not in self._savings:
            indices = self.chain.indices
            offered = {at: self._seconds_again(indices[at], device) for at in self.single_ops}
            self._savings[key] = Savings(self.chain, self.lifetimes, self.blocks, offered)
        return self._savings[key]

    def _seconds_again(self, index: int, device: Device) -> float:
        """Return the time to recompute a node by itself."""
        forward = float(self.seconds(device)[index, 0])
        if self.is_gpu(device):  # its host works beside it
            return max(forward, RECOMPUTED_OP_SECONDS)
        return forward + RECOMPUTED_OP_SECONDS

    def cheap_recomputation(self, device: Device) -> tuple[np.ndarray, np.ndarray]:
        """Return by position the bytes and the seconds of the single ops that are good value."""
        return self.savings(device).cheaper_than(self.seconds(device)[self.chain.indices, 0])

    def seconds(self, device: Device) -> np.ndarray:
        """Return the table of `node_seconds` for a device."""
        key = (device.hardware, device.speed)
        if key not in self._seconds:
            self._seconds[key] = node_seconds(self.chain, self.blocks, device, self.training)
        return self._seconds[key]

    def total_seconds(self, device: Device) -> float:
        return float(self.seconds(device).sum())

    def stage(self, spec: StageSpec, device: Device) -> StageCost:
        cost = self._unsharded_stage(spec, device)
        if self._staleness:
            users, own = self.chain.weight_users, range(spec.start, spec.stop)
            shared = [v for v in cost.weights if not all(at in own for at in users[v])]
            return self._staleness.stage(cost, shared)
        if not self.fsdp:
            return cost
        in_blocks = self._unsharded_stage(self.fsdp.of_blocks(spec), device).memory
        return self.fsdp.with_memory(spec, cost, in_blocks, self.is_gpu(device))

    def _unsharded_stage(self, spec: StageSpec, device: Device) -> StageCost:
        work = spec.start, spec.stop, spec.recompute, spec.recomputed_blocks, spec.recomputed_ops
        key = (work, device.hardware, device.speed)
        if key not in self._stages:
            self._stages[key] = self._stage(spec, device)
        return self._stages[key]

    def _stage(self, spec: StageSpec, device: Device) -> StageCost:
        chain, profile = self.chain, self.chain.profile
        indices = sorted(chain.nodes_run_by(spec.start, spec.stop))
        block_of = {chain.indices[at]: b for b in spec.recomputed_blocks for at in chain.spans[b]}
        unplaced = (
            self._single_ops.unplaced_behind(spec.recomputed_ops) if spec.recomputed_ops else ()
        )
        single = {*unplaced, *(chain.indices[at] for at in spec.recomputed_ops)}
        memory = self.lifetimes.memory(indices, chain.live[spec.stop], block_of, single)

        seconds = self.seconds(device)[indices]
        splitting = DEFERRAL_SECONDS * int(np.count_nonzero(seconds[:, 2]))
        if profile.origin.kind == "measured" and not device.hardware:
            splitting = ACTION_SECONDS  # the two gradients were timed apart
        forward, input_gradient, weight_gradient = map(float, seconds.sum(axis=0))
        again = float(seconds[[i in block_of for i in indices], 0].sum()) if block_of else 0.0
        if single:
            offered = self.savings(device).offered
            again += sum(offered[at] for at in spec.recomputed_ops)
            again += sum(self._seconds_again(index, device) for index in sorted(unplaced))
        return StageCost(
            forward=forward,
            backward=input_gradient + weight_gradient + again,
            weight_gradient=weight_gradient,
            overhead=ACTION_SECONDS,
            split_overhead=splitting,
            recomputation=forward if spec.recompute else again,
            recompute=spec.recompute,
            memory=memory,
            weights=frozenset().union(*chain.weights_at[spec.start : spec.stop]),
        )

    def with_gathered_stage(self, specs: Sequence[StageSpec]) -> list[StageSpec]:
        """Part the gathered ops from the last stage, as a stage of their own on the same device."""
        if (start := self.chain.gathered_from) is None:
            return list(specs)
        *earlier, last = specs
        if last.start < start:
            blocks = tuple(b for b in last.recomputed_blocks if self.chain.spans[b].stop <= start)
            earlier.append(last._replace(stop=start, recomputed_blocks=blocks))
        return [*earlier, StageSpec(start, last.stop, last.device)]

    def carried(self, specs: Sequence[StageSpec]) -> dict[tuple[int, int], list[int]]:
        """Return the values, or the values' gradients, that each stage hands to each other."""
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
        if self.target.relays:  # neighbours keep step with each other even where nothing crosses
            for ends in itertools.pairwise(range(len(specs))):
                carried.setdefault(ends, [])
                carried.setdefault(ends[::-1], [])
        return dict(sorted(carried.items()))

    def pipeline(self, specs: Sequence[StageSpec], replicas: Replicas) -> CostedPipeline:
        cluster, profile = replicas.cluster, self.chain.profile
        stages = [self.stage(spec, cluster.devices[spec.device]) for spec in specs]
        gathered_bytes, gathering_seconds = 0, 0.0
        if self.chain.gathered_from is not None:
            seconds = self.seconds(cluster.devices[specs[-1].device])
            whole = gathered_cost(self.chain, seconds, stages[-1], replicas)
            stages[-1], gathered_bytes, gathering_seconds = whole
        held: list[set[int]] = [set() for _ in cluster.devices]
        for spec, stage in zip(specs, stages, strict=True):
            held[spec.device] |= stage.weights
        placement, edges = [spec.device for spec in specs], {}
        for (source, target), values in self.carried(specs).items():
            size = sum(profile.activations[value].bytes for value in values)
            if self.target.relays_inputs and source < target:
                size += profile.input_bytes
            edges[source, target] = Edge(size, len(values))
        gradients, is_gpu = by_holders(held, self.weights), cluster.has_gpus(profile.origin)
        connected: list[int] = []
        if is_gpu and not self.target.in_one_process:
            needed = communicators(placement, edges, gradients, replicas.count)
            connected = communicator_bytes(needed, replicas, self.sharding.kind != "none")
        sums = GradientSums(profile, self.weights, self.sharding, replicas)
        summing_seconds = sums.seconds(gradients, _windows(specs, stages)) if self.training else 0.0
        ungathered: list[set[int]] = [set() for _ in held]
        if self.fsdp:  # it cannot give one weight to two stages
            pairs = list(zip(specs, stages, strict=True))
            for (a, first), (b, second) in itertools.combinations(pairs, 2):
                if a.device == b.device:
                    ungathered[a.device] |= first.weights & second.weights
            stages = [self.fsdp.with_waits(spec, cost, replicas, is_gpu) for spec, cost in pairs]
        pipeline = CostedPipeline(
            stages=stages,
            placement=placement,
            edges=edges,
            cluster=cluster,
            microbatches=replicas.microbatches,
            training=self.training,
            resident=list(map(self.weights.resident, held, ungathered)),
            update_temporary=[self.weights.update_temporary(values) for values in held],
            exchange_temporary=[sums.temporary(values) for values in held],
            communicator_bytes=connected,
            gathered_bytes=gathered_bytes,
            exchange_seconds=gathering_seconds + summing_seconds,
            is_gpu=is_gpu,
            jitter=0.0 if all(device.hardware for device in cluster.devices) else profile.jitter,
            target=self.target,
            output_bytes=sum(profile.activations[value].bytes for value in profile.outputs),
        )
        if self._staleness:
            pipeline = self._staleness.pipeline(pipeline, gradients, replicas)
        return _with_copying(pipeline)


def _windows(specs: Sequence[StageSpec], stages: Sequence[StageCost]) -> list[float]:
    """Return for each device the time behind which its gradients can be summed.

    That is its last backward pass. In a pipeline it may be only the weight gradients of that.
    """
    found = [0.0] * (max(spec.device for spec in specs) + 1)
    for spec, cost in zip(specs, stages, strict=True):
        found[spec.device] += cost.weight_gradient if specs[1:] else cost.backward
    return found


def _with_copying(pipeline: CostedPipeline) -> CostedPipeline:
    """Where a device's own processor moves the data, as with gloo, that holds up its work."""
    forward, backward = [0.0] * len(pipeline.stages), [0.0] * len(pipeline.stages)
    for source, target in pipeline.edges:
        ends = pipeline.placement[source], pipeline.placement[target]
        load = 1.0 if pipeline.target.waits_for_transfers else pipeline.cluster.link(*ends).load
        if ends[0] != ends[1] and load:
            copying = forward if source < target else backward
            for stage in (source, target):
                copying[stage] += load * pipeline.transfer_seconds(source, target)
    stages = [
        dataclasses.replace(
            stage,
            forward_copying=stage.forward_copying + f,
            backward_copying=stage.backward_copying + b,
        )
        if f or b
        else stage
        for stage, f, b in zip(pipeline.stages, forward, backward, strict=True)
    ]
    return dataclasses.replace(pipeline, stages=stages)
