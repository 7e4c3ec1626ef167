"""The devices and links that a plan is for, and the file in which people describe them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from autopart.errors import AutopartError, FileError
from autopart.ir import files
from autopart.ir.data_sheet_file import LinkEntry, read_hardware
from autopart.ir.files import Document, Record, StrPath, require
from autopart.ir.hardware import (
    DATA_SHEETS,
    GPUS_ON_A_BOARD,
    PCIE_3,
    DataSheet,
    Hardware,
    Link,
    hardware_named,
    sheet_of,
)
from autopart.ir.profile import Origin
from autopart.ir.units import parse_bandwidth, parse_bytes, parse_seconds

MAX_DEVICES = 4096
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
    hardware: Hardware = ""  # a data sheet that replaces the profile's own times
    speed: float = 1.0
    host: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.reserve < self.memory, "`reserve` must be less than `memory`")
        require(1e-3 <= self.speed <= 1e3, "`speed` must be 0.001 to 1000")
        require(0 <= self.host < MAX_DEVICES, "`host` is out of range")
        is_known = isinstance(self.hardware, DataSheet) or self.hardware in ("", *DATA_SHEETS)
        require(is_known, f"no data sheet for {self.hardware!r}")

    def data_sheet(self, origin: Origin) -> DataSheet | None:
        """Return its own, or else that of the device which was profiled, if there is one."""
        return sheet_of(self.hardware) if self.hardware else origin.data_sheet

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

    def has_gpus(self, origin: Origin) -> bool:
        """Say whether some device is a GPU. One without a data sheet is like the profiled one."""
        return origin.is_gpu or any(device.hardware for device in self.devices)

    @property
    def has_assumed_hosts(self) -> bool:
        return self.network is not None and self.network.source == "assumed"

    @property
    def has_equal_devices(self) -> bool:
        """Whether flags can describe it, without a cluster file."""
        devices = set(self.devices)
        return (
            len({replace(d, host=0) for d in devices} if self.has_assumed_hosts else devices) == 1
        )

    def assumptions(self) -> list[str]:
        """Say what was assumed about the hosts of more GPUs than one usually holds."""
        count, link = len(self.devices), self.devices[0].link
        remedy = "Describe yours with --cluster."
        if self.has_assumed_hosts:
            return [f"Assumed: hosts of {GPUS_ON_A_BOARD} GPUs, on the vendor's network. {remedy}"]
        if count > GPUS_ON_A_BOARD and not self.network and (link.kind or link == PCIE_3):
            return [f"Assumed: {link.kind or 'PCIe'} joins all {count} GPUs. {remedy}"]
        return []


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

    def resolve(
        self, origin: Origin, default_hardware: Hardware = "", folder: Path = Path()
    ) -> Cluster:
        """Fill in what the file leaves out from the data sheets, or the device that was profiled.

        `folder` is the file's own, from which it names those of data sheets.
        """
        named = dict.fromkeys(entry.hardware for host in self.hosts for entry in host.devices)
        kinds = {text: read_hardware(text, folder) or default_hardware for text in named}
        devices = []
        hosts = [host for host in self.hosts for _ in range(host.count)]
        for number, host in enumerate(hosts):
            sharing = sum(entry.count for entry in host.devices)
            usual = (_usual_link(kinds[entry.hardware], origin) for entry in host.devices)
            between_unlike = max(min(usual, key=_bandwidth), PCIE_3, key=_bandwidth)
            for entry in host.devices:
                hardware = kinds[entry.hardware]
                is_gpu = bool(hardware) or origin.is_gpu
                link = min(_usual_link(hardware, origin), between_unlike, key=_bandwidth)
                link = host.link.resolve(link.latency) if host.link else link
                if entry.memory is not None:
                    memory = parse_bytes(entry.memory)
                    if memory < 2**20 and str(entry.memory).replace(".", "").isdecimal():
                        raise AutopartError(f"Give the memory {entry.memory} a unit, as in 11GiB.")
                elif hardware:
                    memory = sheet_of(hardware).memory
                else:
                    memory = origin.memory if is_gpu else origin.memory // sharing
                reserve = min(2**29 + memory // 25, memory // 5) if is_gpu else 0
                device = Device(memory, link, reserve, hardware, entry.speed, number)
                devices += [device] * entry.count
        network = self.network.resolve(ASSUMED_NETWORK_LATENCY) if self.network else None
        return Cluster(tuple(devices), network)


def _bandwidth(link: Link) -> float:
    return link.bandwidth


def _usual_link(hardware: Hardware, origin: Origin) -> Link:
    if hardware:
        return sheet_of(hardware).link
    if origin.link:
        return origin.link
    if origin.data_sheet:
        return origin.data_sheet.link
    return PCIE_3 if origin.is_gpu else ASSUMED_CPU_LINK


def equal_devices(
    count: int,
    origin: Origin,
    hardware: Hardware = "",
    memory: str | int | None = None,
    bandwidth: str | float | None = None,
) -> Cluster:
    """Return the cluster that the flags describe: one host, or several if their link needs that."""
    link = None if bandwidth is None else LinkEntry(bandwidth)
    host = HostEntry((DeviceEntry(count, memory=memory),), link=link)
    cluster = ClusterFile((host,)).resolve(origin, hardware)
    first = cluster.devices[0]
    sheet = first.data_sheet(origin)
    if count <= GPUS_ON_A_BOARD or not sheet or not sheet.network or first.link != sheet.link:
        return cluster
    devices = (replace(first, host=rank // GPUS_ON_A_BOARD) for rank in range(count))
    return Cluster(tuple(devices), sheet.network)


def read_cluster(path: StrPath, origin: Origin, default_hardware: Hardware = "") -> Cluster:
    described = files.read(ClusterFile, path, lenient=True, needs_header=False)
    try:
        return described.resolve(origin, default_hardware, Path(path).parent)
    except AutopartError as error:
        raise FileError(f"{path}: {error}") from error


def in_base_units(data: Any, key: str = "") -> Any:
    """Return a Cluster's fields with numbers in place of quantities such as `11 GB`."""
    if isinstance(data, dict):
        is_given = any(isinstance(data.get(name), str) for name in ("bandwidth", "latency"))
        found = {name: in_base_units(item, name) for name, item in data.items()}
        return found | ({"source": "given", "kind": ""} if is_given else {})
    if isinstance(data, list):
        return [in_base_units(item) for item in data]
    if key == "reserve" and re.fullmatch(r"\s*0\s*[A-Za-z]*\s*", str(data)):
        return 0
    is_typed = isinstance(data, str) and data != ""
    return _PARSERS[key](data) if key in _PARSERS and (is_typed or key == "memory") else data
