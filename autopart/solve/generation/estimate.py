"""The time and the memory of generation, for given stages of both passes.

Each group has one pass in flight. So a round of passes lasts as long as the busiest device needs
for all groups, or as long as one pass needs through all stages, whichever is longer. No pass waits
in reserve, so a device that is late by chance holds up the others.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autopart.ir.cluster import Cluster
from autopart.ir.generation import CacheLayout
from autopart.ir.plan import COMMUNICATORS
from autopart.ir.profile import Profile
from autopart.ir.schedule import FORWARD
from autopart.ir.sizes import SEQ
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import CostedPipeline, StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.generation.passes import passes_of

# What the runtime itself is assumed to take.
_CACHE_SECONDS = 3e-6  # to hand a stage the part of one cache tensor that is in use
_CHOICE_SECONDS = 300e-6  # to choose a group's tokens and send its next pass
_LOGIT_SECONDS = 1e-9  # for a CPU to compare one logit with the best so far
_DRAWS = 512  # of the devices' lateness


class Sizes(NamedTuple):
    """Of one replica."""

    groups: int
    group_size: int
    prefill_rows: int  # prompts of the planned length in one pass

    @property
    def sequences(self) -> int:
        return self.groups * self.group_size


class Stages(NamedTuple):
    prefill: Sequence[StageSpec]
    decode: Sequence[StageSpec]


class PassTime(NamedTuple):
    busy: list[float]  # by device
    latency: float  # through all stages
    jitter: float

    def round(self, groups: int) -> float:
        busy = np.array(self.busy) * (1 + self.jitter * _lateness(len(self.busy)))
        return max(groups * float(busy.max(axis=1).mean()), self.latency)


@functools.cache
def _lateness(devices: int) -> np.ndarray:
    """Return normal draws with a mean of exactly zero, the same in every run."""
    half = np.random.RandomState(0).standard_normal((_DRAWS // 2, devices))
    return np.concatenate([half, -half])


@dataclasses.dataclass(frozen=True)
class Estimate:
    sizes: Sizes
    stages: Stages
    seconds: float  # from the prompts to the last tokens
    token_time: float
    busy: list[float]  # by device, as is the rest
    memory: list[dict[str, int]]
    spare: list[int]  # negative where it does not fit

    @property
    def shortfall(self) -> int:
        return -sum(min(each, 0) for each in self.spare)

    @property
    def sequences_that_fit(self) -> int:
        each = [kinds["cache"] / self.sizes.sequences for kinds in self.memory]
        more = min(spare // size for spare, size in zip(self.spare, each, strict=True) if size)
        return self.sizes.sequences + int(more)


class Estimator:
    """For one of `replicas` copies of a pipeline, which share the devices of `whole`."""

    def __init__(self, profile: Profile, whole: Cluster, replicas: int = 1) -> None:
        assert profile.generation is not None
        self.profile, self.whole, self.replicas = profile, whole, replicas
        self.prefill, self.decode = passes_of(profile)
        self.cluster = Replicas(whole, replicas, 1, self.decode.at(1).total_seconds).cluster
        self.cache: CacheLayout = profile.generation.cache
        self.new_tokens = profile.generation.new_tokens
        seq = profile.sizes.get(SEQ, 0)
        self._lengths = self.cache.capacities(self.cache.prompt_length(seq) + self.new_tokens, seq)
        by_name = {each.weight_name: each.row_bytes(self._lengths) for each in self.cache.tensors}
        # The bytes that one sequence needs in each cache tensor, by its value in prefill.
        self.cache_bytes = {
            v: by_name[w.name] for v, w in profile.weights.items() if w.name in by_name
        }

    def estimate(self, sizes: Sizes, stages: Stages) -> Estimate:
        count = math.ceil(sizes.group_size / sizes.prefill_rows)
        prompts = self.time(self.prefill.at(math.ceil(sizes.group_size / count)), stages.prefill)
        tokens = self.time(self.decode.at(sizes.group_size), stages.decode)
        steps, token_time = self.new_tokens - 1, tokens.round(sizes.groups)
        filling = prompts.latency - max(prompts.busy) if sizes.groups > 1 else 0.0
        seconds = filling + count * prompts.round(sizes.groups) + steps * token_time
        pairs = zip(prompts.busy, tokens.busy, strict=True)
        busy = [sizes.groups * (count * prompt + steps * token) for prompt, token in pairs]
        memory = self._memory(sizes, stages)
        usable = (device.usable_memory for device in self.cluster.devices)
        spare = [room - sum(kinds.values()) for room, kinds in zip(usable, memory, strict=True)]
        return Estimate(sizes, stages, seconds, token_time, busy, memory, spare)

    def time(self, model: CostModel, specs: Sequence[StageSpec]) -> PassTime:
        pipeline, profile = self._pipeline(model, specs), model.chain.profile
        busy, last = [0.0] * len(self.cluster.devices), specs[-1].device
        for spec, cost in zip(specs, pipeline.stages, strict=True):
            caches = sum(profile.weights[value].written for value in cost.weights)
            busy[spec.device] += cost.durations()[FORWARD] + caches * _CACHE_SECONDS
        logits = 0 if pipeline.is_gpu else profile.activations[profile.outputs[0]].bytes // 4
        busy[last] += _CHOICE_SECONDS + logits * _LOGIT_SECONDS
        hops = (ends for ends in itertools.pairwise(range(len(specs))) if ends in pipeline.edges)
        sending = sum(pipeline.transfer_seconds(*ends) for ends in hops)
        back = self.cluster.link(last, 0).latency if last else 0.0
        return PassTime(busy, sum(busy) + sending + back, pipeline.jitter)

    def _pipeline(self, model: CostModel, specs: Sequence[StageSpec]) -> CostedPipeline:
        return model.pipeline(specs, Replicas(self.cluster, 1, 1, model.total_seconds))

    def _memory(self, sizes: Sizes, stages: Stages) -> list[dict[str, int]]:
        passes = [
            (self.prefill.at(sizes.prefill_rows), stages.prefill),
            (self.decode.at(sizes.group_size), stages.decode),
        ]
        prefill = self._pipeline(*passes[0])
        working = [self._working(*each) for each in passes]
        found = []
        for device, resident in enumerate(prefill.resident):
            own = (
                c for s, c in zip(stages.prefill, prefill.stages, strict=True) if s.device == device
            )
            cached = sum(self.cache_bytes.get(value, 0) for cost in own for value in cost.weights)
            transfers, temporary = max((each[device] for each in working), key=sum)
            kinds = {"parameters": sum(resident), "cache": cached * sizes.sequences}
            kinds |= {"transfers": transfers, "temporary": temporary}
            if prefill.communicator_bytes:
                kinds[COMMUNICATORS] = prefill.communicator_bytes[device]
            found.append(kinds)
        return found

    def _working(self, model: CostModel, specs: Sequence[StageSpec]) -> list[tuple[int, int]]:
        """Return for each device the bytes of what arrives or has yet to leave, and of a stage."""
        chain, edges = model.chain, self._pipeline(model, specs).edges
        found = [(0, 0)] * len(self.cluster.devices)
        for index, spec in enumerate(specs):
            kept = [*chain.live[spec.stop], *chain.profile.outputs]
            ops = sorted(chain.nodes_run_by(spec.start, spec.stop))
            moving = sum(edge.bytes for ends, edge in edges.items() if index in ends)
            own = moving, model.lifetimes.memory(ops, kept).forward_peak
            found[spec.device] = max(found[spec.device], own, key=sum)
        return found
