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
    """`count` copies of a pipeline, which share a step's microbatches equally."""

    def __init__(
        self, whole: Cluster, count: int, microbatches: int, slowness: Callable[[Device], float]
    ) -> None:
        self.whole, self.count = whole, count
        self.pp_size = len(whole.devices) // count
        self.microbatches = math.ceil(microbatches / count)
        self.is_large = self.pp_size * self.microbatches > _LARGE
        self._slowness = slowness

    @functools.cached_property
    def cluster(self) -> Cluster:
        """One replica that stands for all: each device is the worst of those at its `pp_rank`."""
        copies = [self.whole.devices[pp_rank :: self.pp_size] for pp_rank in range(self.pp_size)]
        devices, host = [], 0
        for before, alike in itertools.pairwise([copies[0], *copies]):
            if any(a.host != b.host for a, b in zip(before, alike, strict=True)):
                host += 1
            smallest = min(alike, key=lambda device: device.usable_memory)
            link = min((device.link for device in alike), key=lambda link: link.bandwidth)
            slowest = replace(max(alike, key=self._slowness), link=link, host=host)
            devices.append(replace(slowest, memory=smallest.memory, reserve=smallest.reserve))
        return Cluster(tuple(devices), self.whole.network)

    def all_reduce_seconds(self, pp_ranks: Sequence[int], sizes: Sequence[int]) -> float:
        """Time a ring all-reduce of each tensor, over these devices of every replica."""
        ranks = [copy * self.pp_size + each for copy in range(self.count) for each in pp_ranks]
        if len(ranks) < 2:
            return 0.0
        devices = [self.whole.devices[rank] for rank in ranks]
        links = [device.link for device in devices]
        hosts = collections.Counter(device.host for device in devices)
        if len(hosts) > 1 and (network := self.whole.network):
            # With replicas, a host's other devices run their rings over its one connection too.
            sizes_of_hosts = collections.Counter(device.host for device in self.whole.devices)
            rings = max(sizes_of_hosts[h] / n for h, n in hosts.items()) if self.count > 1 else 1
            between = Link((network.sum_bandwidth or network.bandwidth) / rings, network.latency)
            links = [*links, between] if len(hosts) < len(ranks) else [between]
        steps = 2 * (len(ranks) - 1)
        latency = max(link.latency for link in links)
        bandwidth = min(link.sum_bandwidth or link.bandwidth for link in links)
        return steps * (len(sizes) * latency + sum(sizes) / len(ranks) / bandwidth)
