"""A cluster divided into data-parallel copies of one pipeline."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from autopart.ir.cluster import Cluster, Device
from autopart.ir.hardware import Link

_LARGE = 2**14  # from here each simulation takes seconds, so only those that matter most are made


class Replicas:
    """`count` copies of a pipeline, which share a step's microbatches equally.

    The ranks of a tensor-parallel group do the same at the same time, so they count as one device.
    """

    def __init__(
        self,
        whole: Cluster,
        count: int,
        microbatches: int,
        slowness: Callable[[Device], float],
        tp_size: int = 1,
    ) -> None:
        self.whole, self.count, self.tp_size = whole, count, tp_size
        self.pp_size = len(whole.devices) // count // tp_size
        self.microbatches = math.ceil(microbatches / count)
        self.is_large = self.pp_size * self.microbatches > _LARGE
        self._slowness = slowness
        self._ring = functools.cache(self._ring_over)

    def with_microbatches(self, each: int) -> "Replicas":
        """Return the same devices, with so many microbatches for each replica."""
        return Replicas(self.whole, self.count, each * self.count, self._slowness, self.tp_size)

    def _worst(self, alike: Sequence[Device], host: int) -> Device:
        smallest = min(alike, key=lambda device: device.usable_memory)
        link = min((device.link for device in alike), key=lambda link: link.bandwidth)
        slowest = replace(max(alike, key=self._slowness), link=link, host=host)
        return replace(slowest, memory=smallest.memory, reserve=smallest.reserve)

    @functools.cached_property
    def _groups(self) -> Cluster:
        """Each tensor-parallel group as one device. Its ranks share their host's connection."""
        devices, network, size = self.whole.devices, self.whole.network, self.tp_size
        if size == 1:
            return self.whole
        firsts = range(0, len(devices), size)
        if network:
            summing = network.sum_bandwidth and network.sum_bandwidth / size
            network = replace(network, bandwidth=network.bandwidth / size, sum_bandwidth=summing)
        groups = (self._worst(devices[at : at + size], devices[at].host) for at in firsts)
        return Cluster(tuple(groups), network)

    @functools.cached_property
    def cluster(self) -> Cluster:
        """One replica that stands for all: each device is the worst of those at its `pp_rank`."""
        copies = [self._groups.devices[pp_rank :: self.pp_size] for pp_rank in range(self.pp_size)]
        devices, host = [], 0
        for before, alike in itertools.pairwise([copies[0], *copies]):
            if any(a.host != b.host for a, b in zip(before, alike, strict=True)):
                host += 1
            devices.append(self._worst(alike, host))
        return Cluster(tuple(devices), self._groups.network)

    def all_reduce_seconds(self, pp_ranks: Sequence[int], sizes: Sequence[int]) -> float:
        """Time a ring all-reduce of each tensor, over these devices of every replica."""
        return 2 * self.ring_seconds(pp_ranks, sum(sizes), len(sizes))

    def ring_seconds(self, pp_ranks: Sequence[int], size: float, messages: int = 1) -> float:
        """Time one pass of `size` bytes around those devices, as an all-gather takes."""
        latency, per_byte = self._ring(tuple(pp_ranks))
        return messages * latency + size * per_byte

    def _ring_over(self, pp_ranks: tuple[int, ...]) -> tuple[float, float]:
        """Return the seconds of a pass for each message, and for each byte."""
        ranks = [copy * self.pp_size + each for copy in range(self.count) for each in pp_ranks]
        if len(ranks) < 2:
            return 0.0, 0.0
        devices = [self._groups.devices[rank] for rank in ranks]
        links = [device.link for device in devices]
        hosts = collections.Counter(device.host for device in devices)
        latency = (len(ranks) - len(hosts)) * max(link.latency for link in links)
        if len(hosts) > 1 and (network := self._groups.network):
            # With replicas, a host's other devices run their rings over its one connection too.
            sizes_of_hosts = collections.Counter(device.host for device in self._groups.devices)
            rings = max(sizes_of_hosts[h] / n for h, n in hosts.items()) if self.count > 1 else 1
            between = Link((network.sum_bandwidth or network.bandwidth) / rings, network.latency)
            links = [*links, between] if len(hosts) < len(ranks) else [between]
            latency += (len(hosts) - 1) * network.latency
        bandwidth = min(link.sum_bandwidth or link.bandwidth for link in links)
        return latency, (len(ranks) - 1) / len(ranks) / bandwidth
