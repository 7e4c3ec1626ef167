"""The devices and links that a plan is for, and the file in which people describe them."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from autopart.errors import AutopartError, FileError
from autopart.ir import files
from autopart.ir.files import Document, Record, StrPath, require
from autopart.ir.hardware import DATA_SHEETS, Link, hardware_named
from autopart.ir.profile import Origin
from autopart.ir.units import parse_bandwidth, parse_bytes, parse_seconds

MAX_DEVICES = 4096
ASSUMED_GPU_LINK = Link(12e9, 20e-6, source="assumed")  # PCIe 3.0 x16
ASSUMED_CPU_LINK = Link(2e9, 100e-6, source="assumed")  # gloo over loopback
ASSUMED_NETWORK_LATENCY = 100e-6
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "memory": parse_bytes,
    "reserve": parse_bytes,
    "bandwidth": parse_bandwidth,
    "sum_bandwidth": parse_bandwidth,
    "latency": parse_seconds,
    "hardware": hardware_named,
}


class Device(Record, frozen=True):
    memory: int
    link: Link  # to the other devices of its host
    reserve: int = 0  # for a GPU's context and its allocator's slack
    hardware: str = ""  # a data sheet that replaces the profile's own times
    speed: float = 1.0
    host: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.reserve < self.memory, "`reserve` must be less than `memory`")
        require(1e-3 <= self.speed <= 1e3, "`speed` must be 0.001 to 1000")
        require(0 <= self.host < MAX_DEVICES, "`host` is out of range")
        require(self.hardware in ("", *DATA_SHEETS), f"no data sheet for {self.hardware!r}")

    @property
    def usable_memory(self) -> int:
        return self.memory - self.reserve


class Cluster(Record, frozen=True):
    """Every device of a job, in the order of the ranks."""

    devices: tuple[Device, ...]
    network: Link | None = None  # each host's connection to the others

    def __post_init__(self) -> None:
        require(0 < len(self.devices) <= MAX_DEVICES, f"it needs 1 to {MAX_DEVICES} devices")
        one_host = len({device.host for device in self.devices}) == 1
        require(one_host or self.network, "several hosts need a network")

    def link(self, source: int, target: int) -> Link:
        first, second = self.devices[source], self.devices[target]
        return self.network if self.network and first.host != second.host else first.link


class LinkEntry(Record, frozen=True):
    bandwidth: str | float
    latency: str | float | None = None
    sum_bandwidth: str | float | None = None
    load: float = 0.0

    def __post_init__(self) -> None:
        require(0 <= self.load <= 1, "`load` must be 0 to 1")


class DeviceEntry(Record, frozen=True):
    count: int = 1
    hardware: str = ""
    memory: str | float | None = None
    speed: float = 1.0


class HostEntry(Record, frozen=True):
    devices: tuple[DeviceEntry, ...]
    count: int = 1
    link: LinkEntry | None = None


class ClusterFile(Document, frozen=True):
    """A cluster as people write it: with counts, units and defaults."""

    FORMAT: ClassVar[str] = "cluster"
    REMEDY: ClassVar[str] = "docs/clusters.md describes the format."

    hosts: tuple[HostEntry, ...]
    network: LinkEntry | None = None
    description: str = ""

    def __post_init__(self) -> None:
        entries = [device for host in self.hosts for device in host.devices]
        require(self.hosts and all(host.devices for host in self.hosts), "a host has no devices")
        counts = [*(host.count for host in self.hosts), *(entry.count for entry in entries)]
        require(min(counts) >= 1, "each `count` must be 1 or more")
        require(all(1e-3 <= e.speed <= 1e3 for e in entries), "`speed` must be 0.001 to 1000")
        total = sum(host.count * device.count for host in self.hosts for device in host.devices)
        require(total <= MAX_DEVICES, f"it has {total} devices, and the limit is {MAX_DEVICES}")
        one_host = sum(host.count for host in self.hosts) == 1
        require(one_host or self.network, "several hosts need a `network` with a `bandwidth`")

    def resolve(self, origin: Origin, default_hardware: str = "") -> Cluster:
        """Fill in what the file leaves out from the device that was profiled."""
        devices = []
        hosts = [host for host in self.hosts for _ in range(host.count)]
        for number, host in enumerate(hosts):
            sharing = sum(entry.count for entry in host.devices)
            for entry in host.devices:
                named = entry.hardware or default_hardware
                hardware = named and hardware_named(named)
                is_gpu = bool(hardware) or origin.is_gpu
                if entry.memory is not None:
                    memory = parse_bytes(entry.memory)
                    if memory < 2**20 and str(entry.memory).replace(".", "").isdecimal():
                        raise AutopartError(f"Give the memory {entry.memory} a unit, as in 11GiB.")
                elif hardware:
                    memory = DATA_SHEETS[hardware].memory
                else:
                    memory = origin.memory if is_gpu else origin.memory // sharing
                assumed = ASSUMED_GPU_LINK if is_gpu else ASSUMED_CPU_LINK
                assumed = origin.link if origin.link and not hardware else assumed
                link = _link(host.link, assumed.latency) or assumed
                reserve = min(2**29 + memory // 25, memory // 5) if is_gpu else 0
                device = Device(memory, link, reserve, hardware, entry.speed, number)
                devices += [device] * entry.count
        return Cluster(tuple(devices), _link(self.network, ASSUMED_NETWORK_LATENCY))


def read_cluster(path: StrPath, origin: Origin, default_hardware: str = "") -> Cluster:
    described = files.read(ClusterFile, path, lenient=True, needs_header=False)
    try:
        return described.resolve(origin, default_hardware)
    except AutopartError as error:
        raise FileError(f"{path}: {error}") from error


def in_base_units(data: Any, key: str = "") -> Any:
    """Return a Cluster's fields with numbers in place of quantities such as `11 GB`."""
    if isinstance(data, dict):
        is_given = any(isinstance(data.get(name), str) for name in ("bandwidth", "latency"))
        found = {name: in_base_units(item, name) for name, item in data.items()}
        return found | ({"source": "given"} if is_given else {})
    if isinstance(data, list):
        return [in_base_units(item) for item in data]
    if key == "reserve" and re.fullmatch(r"\s*0\s*[A-Za-z]*\s*", str(data)):
        return 0
    is_typed = isinstance(data, str) and data != ""
    return _PARSERS[key](data) if key in _PARSERS and (is_typed or key == "memory") else data


def _link(entry: LinkEntry | None, assumed_latency: float) -> Link | None:
    if entry is None:
        return None
    latency = assumed_latency if entry.latency is None else parse_seconds(entry.latency)
    summing = None if entry.sum_bandwidth is None else parse_bandwidth(entry.sum_bandwidth)
    return Link(parse_bandwidth(entry.bandwidth), latency, summing, entry.load)
