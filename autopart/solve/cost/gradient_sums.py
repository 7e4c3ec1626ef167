"""The time that a step spends on summing gradients over ranks, beyond its last action."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

from autopart.ir.communicators import BUCKET_BYTES, SMALL_GRADIENT
from autopart.ir.profile import Profile
from autopart.solve.cost.nccl import exposed_seconds
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.tensor_parallel import ring_seconds, tensor_link
from autopart.solve.cost.weights import Sharding, WeightTable

_AGREEMENTS = 3  # small all-reduces in a step: on the batch, on what it has made, and the loss

Holders = Mapping[tuple[int, ...], Sequence[int]]  # the trained weights, by the devices with them


def by_holders(held: Sequence[set[int]], table: WeightTable) -> Holders:
    holders, found = collections.defaultdict(list), collections.defaultdict(list)
    for device, values in enumerate(held):
        for value in values:
            holders[value].append(device)
    for value, devices in holders.items():
        if table.whole[value].gradients:
            found[tuple(devices)].append(value)
    return found


def messages(sizes: Sequence[int]) -> int:
    small = sum(size for size in sizes if size < SMALL_GRADIENT)
    return sum(size >= SMALL_GRADIENT for size in sizes) + math.ceil(small / BUCKET_BYTES)


class GradientSums:
    def __init__(
        self, profile: Profile, table: WeightTable, sharding: Sharding, replicas: Replicas
    ) -> None:
        self._profile, self._table, self._sharding = profile, table, sharding
        self._replicas = replicas
        self._is_gpu = replicas.cluster.has_gpus(profile.origin)

    def seconds(self, holders: Holders, windows: Sequence[float]) -> float:
        """`windows` has each device's time from its first finished gradient to its last."""
        replicas, is_sharded = self._replicas, self._sharding.kind != "none"
        everyone = range(replicas.pp_size)
        agreeing = replicas.all_reduce_seconds(everyone, [8] * _AGREEMENTS)
        early: list[list[int]] = [[] for _ in everyone]
        for group, values in holders.items():
            for device in group if is_sharded or len(group) == 1 else ():
                early[device] += values
        finished = [agreeing + self._of_device(d, early[d], windows[d]) for d in everyone]
        # A tied weight's terms come from several devices, so they are summed after the step.
        for group, values in sorted(holders.items()):
            if len(group) > 1:
                sizes = [self._table.whole[v].gradients // self._sharding.replicas for v in values]
                seconds = 2 * replicas.ring_seconds(group, sum(sizes), messages(sizes))
                end = max(finished[device] for device in group) + seconds
                finished = [end if d in group else each for d, each in enumerate(finished)]
        return max(finished)

    def temporary(self, values: Iterable[int]) -> int:
        """Return the most that ZeRO-1 adds while it scatters a gradient or gathers a weight."""
        sharding, most = self._sharding, 0
        for value in set(values) - sharding.gathered if sharding.replicas > 1 else ():
            size = self._table.whole[value]
            most = max(most, size.gradients // sharding.replicas)
            if size.gradients and self._is_even(value):  # DTensor makes a copy, and gloo another
                most = max(most, size.parameters * (1 if self._is_gpu else 2))
        return most

    def _is_even(self, value: int) -> bool:
        """Other weights are summed whole, since padding their shards would take three copies."""
        return not any(n % self._sharding.replicas for n in self._profile.weights[value].shape[:1])

    def _of_device(self, device: int, values: list[int], window: float) -> float:
        """Buckets are summed while backward goes on. ZeRO-1 also gathers the weights."""
        replicas, sharding, whole = self._replicas, self._sharding, self._table.whole
        bucketed = {value: whole[value] for value in values if value not in sharding.gathered}
        halved = set(filter(self._is_even, bucketed)) if sharding.kind != "none" else set()

        def passes(sizes: dict[int, int], once: set[int]) -> float:
            total = sum(size * (1 if value in once else 2) for value, size in sizes.items())
            return replicas.ring_seconds([device], total, 2 * messages([*sizes.values()]))

        sizes = {value: each.gradients for value, each in bucketed.items()}
        summing = passes(sizes, halved if self._is_gpu else set())  # gloo sums all of it anyway
        seconds = summing
        if self._is_gpu and sizes:  # a CPU does the summing itself, so nothing hides it
            last, own = (
                summing * max(sizes.values()) / sum(sizes.values()),
                replicas.cluster.devices[device],
            )
            seconds = last + exposed_seconds(summing - last, window, own, self._profile.origin)
        if sharding.kind != "none":
            seconds += passes({value: each.parameters for value, each in bucketed.items()}, halved)
        if replicas.tp_size > 1:
            copied = (v for v in values if not self._profile.weights[v].is_part)
            copies = [whole[value].gradients // sharding.replicas for value in copied]
            link = tensor_link(replicas.whole, replicas.tp_size)
            seconds += 2 * ring_seconds(link, replicas.tp_size, sum(copies), messages(copies))
        return seconds
