"""What NCCL takes from a GPU: memory outside torch's allocator, and multiprocessors. Estimated."""

import itertools
from collections.abc import Sequence

from autopart.ir.cluster import Device
from autopart.ir.communicators import Communicators
from autopart.ir.hardware import Link
from autopart.ir.profile import Origin
from autopart.solve.cost.replicas import Replicas

_CHANNEL_BYTES = 10 * 2**20  # the buffers of one of NCCL's channels, in one direction
_NVLINK_CHANNELS, _PAIR_CHANNELS, _RING_CHANNELS = 32, 2, 4  # the last two on PCIe or a network
_FAST_LINK = 40e9  # in bytes a second. A faster link within a host is charged as NVLink.
_MULTIPROCESSORS = 108  # of a GPU whose own are unknown
_SMALLEST_GPU = 2**30  # a lower limit is a budget for tensors, and no card's whole memory


def communicator_bytes(needed: Communicators, replicas: Replicas, is_sharded: bool) -> list[int]:
    """Return the bytes on each device of one replica."""
    cluster, devices = replicas.cluster, replicas.cluster.devices
    channels = [0] * len(devices)
    for pair in needed.channels:
        is_local = devices[pair[0]].host == devices[pair[1]].host
        is_nvlink = is_local and _is_nvlink(cluster.link(*pair))
        for end in pair:
            channels[end] += _NVLINK_CHANNELS if is_nvlink else _PAIR_CHANNELS
    everyone = [tuple(range(len(devices)))] if len(devices) * replicas.count > 1 else []
    groups: list[Sequence[int]] = [*{*needed.groups, *everyone}]
    if replicas.tp_size > 1:
        # Its own group, and unless weights are sharded, one for the sums of those that it copies.
        groups += [range(len(devices))] * (2 if replicas.count > 1 and not is_sharded else 1)
    for member in itertools.chain.from_iterable(groups):
        channels[member] += 2 * _ring_channels(devices[member])  # to the next, and from the last
    return [
        count * _CHANNEL_BYTES if device.memory >= _SMALLEST_GPU else 0
        for count, device in zip(channels, devices, strict=True)
    ]


def exposed_seconds(collectives: float, work: float, device: Device, origin: Origin) -> float:
    """Return what collectives add to a GPU's work beside them. A channel takes a multiprocessor."""
    sheet = device.data_sheet(origin)
    taken = _ring_channels(device) / ((sheet and sheet.multiprocessors) or _MULTIPROCESSORS)
    load = min(max(device.link.load, taken), 1.0)
    return max(load * collectives, collectives - work)


def _ring_channels(device: Device) -> int:
    return _NVLINK_CHANNELS if _is_nvlink(device.link) else _RING_CHANNELS


def _is_nvlink(link: Link) -> bool:
    return link.kind != "PCIe" and link.bandwidth > _FAST_LINK
