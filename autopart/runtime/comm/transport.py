"""How ranks reach each other."""

import contextlib
import datetime
import functools
import os
import time
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autopart.errors import AutopartError, RankError, first_line
from autopart.process.environment import environment_defaults
from autopart.runtime.comm.network import interface_to_first_host
from autopart.runtime.comm.watchdog import Watchdog

_NCCL_MARGIN = 30.0  # seconds, so that the cause is shown before NCCL aborts the process
_LARGE_SUM = 2**23  # elements


class Pending(Protocol):
    """A transfer under way. Its tensor is in use until `wait` has returned."""

    def wait(self) -> Any: ...


class Transport(Protocol):
    """One rank's connection to the others. Transfers have no tags, and match in their order."""

    rank: int
    size: int
    device: torch.device

    def connect(
        self, channels: Iterable[tuple[int, int]], groups: Iterable[tuple[int, ...]]
    ) -> None:
        """Prepare these (sender, receiver) pairs and these groups. All ranks pass the same."""

    def send(self, tensor: Tensor, target: int) -> Pending: ...
    def receive(self, tensor: Tensor, source: int) -> Pending: ...

    def all_reduce(
        self, tensor: Tensor, ranks: tuple[int, ...] | None = None, largest: bool = False
    ) -> None:
        """Replace a tensor with its sum, or its maximum, over some ranks or all."""

    def broadcast(self, tensor: Tensor, source: int) -> None: ...

    def note(self, doing: str, is_timed: bool = False) -> None:
        """Record what this rank does next, for errors. `is_timed` applies the time-out to it."""

    def fail(self, cause: str) -> None:
        """Tell the other ranks that this one will not go on."""


def all_reduce_on_host(transport: Transport, tensor: Tensor, largest: bool = False) -> None:
    """As `all_reduce` over all ranks, for a tensor on the CPU.

    A transport may have a method of this name, which does it without waiting for its device.
    """
    if on_host := getattr(transport, "all_reduce_on_host", None):
        on_host(tensor, largest)
    else:
        transport.all_reduce(moved := tensor.to(transport.device), largest=largest)
        tensor.copy_(moved)


def start_all_reduce(
    transport: Transport, tensor: Tensor, ranks: tuple[int, ...] | None
) -> Pending:
    """As `all_reduce`. A transport may have a method of this name, which does not wait."""
    if start := getattr(transport, "start_all_reduce", None):
        return start(tensor, ranks)
    transport.all_reduce(tensor, ranks)
    return types.SimpleNamespace(wait=lambda: None)


def has_host_transfers(transport: Transport) -> bool:
    """Say whether it has `send_on_host` and `receive_on_host`, between any two ranks' CPUs."""
    return hasattr(transport, "send_on_host")


class DistributedTransport:
    """torch.distributed, with a process group for each pair of neighbours.

    On NCCL such a group is one communicator and one stream, whether the default group was bound to
    a device or not. It runs the pair's transfers in turn, so both must post them in one order.
    NCCL only queues its work, so what the hosts must agree on goes through a gloo group.
    """

    def __init__(self, expected: int, device: torch.device | str | None, timeout: float) -> None:
        self.device = _choose_device(device)
        self._is_gpu = self.device.type == "cuda"
        self._variables: dict[str, str] = {}  # torch reads these as it makes a group
        if interface := interface_to_first_host():
            self._variables["GLOO_SOCKET_IFNAME"] = interface
        if self._is_gpu:
            torch.cuda.set_device(self.device)
            # It warns that a group's transfers take turns, which the schedule allows for.
            self._variables["TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"] = "0"
        margin = _NCCL_MARGIN if self._is_gpu else 0.0
        self._timeout = datetime.timedelta(seconds=timeout + margin)
        self._pairs: dict[tuple[int, int], Any] = {}  # both directions have the same group
        token = torch.tensor(uuid.uuid4().int >> 66, device="cpu")
        try:
            with environment_defaults(self._variables):
                if not dist.is_initialized():
                    self._join(expected)
                # Not the default group, which may have another time-out.
                self._everyone = self._hosts = dist.new_group(timeout=self._timeout)
                if self.device.type != "cpu":
                    self._hosts = dist.new_group(timeout=self._timeout, backend="gloo")
            dist.broadcast(token, 0, self._hosts)
        except RuntimeError as error:
            raise RankError(
                f"The ranks could not all connect within {timeout:g} s: {first_line(error)}\n"
                "Check that all have started. GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME can name "
                "the network interface."
            ) from error
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._groups: dict[tuple[int, ...], Any] = {tuple(range(self.size)): self._everyone}
        store = dist.PrefixStore(f"autopart/{token.item()}", self._hosts.get_group_store())  # type: ignore[attr-defined]
        self.watchdog = Watchdog(store, self.rank, self.size, timeout)
        weakref.finalize(self, self.watchdog.stop)
        self.broadcast(torch.zeros(1, device=self.device), 0)
        self._warm_up(None)

    def _join(self, expected: int) -> None:
        # Left alone, a recent torch binds the group to a GPU of its own choice.
        backend, bound = ("nccl", self.device) if self._is_gpu else ("gloo", None)
        if "RANK" in os.environ:
            dist.init_process_group(backend, timeout=self._timeout, device_id=bound)
        elif expected == 1:
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=bound)
        else:
            raise AutopartError(
                f"This bundle runs on {expected} processes. Start them with `torchrun "
                f"--nproc-per-node {expected} SCRIPT`, or use autopart.load to run it in one."
            )

    def connect(
        self, channels: Iterable[tuple[int, int]], groups: Iterable[tuple[int, ...]]
    ) -> None:
        # NCCL connects on first use and blocks while it does, so each is used here, in one order.
        for source, target in channels:
            if (pair := (source, target)) not in self._pairs:
                self._pairs[pair] = self._pairs[target, source] = self._new_group(pair)
            probe = torch.zeros(1, device=self.device)
            if self.rank == source:
                self.send(probe, target).wait()
            elif self.rank == target:
                self.receive(probe, source).wait()
            self._synchronize()
        for ranks in groups:
            if ranks not in self._groups:
                self._groups[ranks] = self._new_group(ranks)
                if self.rank in ranks:
                    self._warm_up(ranks)

    def _new_group(self, ranks: Iterable[int]) -> Any:
        with self.waiting(), environment_defaults(self._variables):
            return dist.new_group(sorted(ranks), timeout=self._timeout)

    def _warm_up(self, ranks: tuple[int, ...] | None) -> None:
        """NCCL picks an algorithm by the size of a sum, and connects each when it is first used."""
        for elements in (1, _LARGE_SUM) if self._is_gpu else (1,):
            self.all_reduce(torch.zeros(elements, device=self.device), ranks)
        self._synchronize()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """In its scope, a transfer that fails raises the first cause and not its own symptom."""
        if self.watchdog.cause:
            raise RankError(f"The pipeline has failed, and cannot go on. {self.watchdog.cause}")
        self.watchdog.waiting_since = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            raise RankError(self.watchdog.explain(first_line(error))) from None
        finally:
            self.watchdog.waiting_since = None

    def send(self, tensor: Tensor, target: int) -> Pending:
        with self.waiting():
            return _Transfer(
                self.waiting_on_device, dist.isend(tensor, target, self._pairs[self.rank, target])
            )

    def receive(self, tensor: Tensor, source: int) -> Pending:
        with self.waiting():
            return _Transfer(
                self.waiting_on_device, dist.irecv(tensor, source, self._pairs[source, self.rank])
            )

    def all_reduce(
        self, tensor: Tensor, ranks: tuple[int, ...] | None = None, largest: bool = False
    ) -> None:
        group = self._everyone if ranks is None else self._groups[ranks]
        with self.waiting_on_device():
            dist.all_reduce(tensor, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, group)

    def start_all_reduce(self, tensor: Tensor, ranks: tuple[int, ...] | None) -> Pending:
        group = self._everyone if ranks is None else self._groups[ranks]
        with self.waiting():
            work = dist.all_reduce(tensor, group=group, async_op=True)
        return _Transfer(self.waiting_on_device, work)

    def device_mesh(self, lines: Mapping[str, tuple[int, ...]]) -> DeviceMesh:
        """Return the mesh whose axes run through this rank along some connected groups, by name."""
        offsets = (torch.tensor(ranks, device="cpu") - self.rank for ranks in lines.values())
        ranks = self.rank + sum(
            torch.meshgrid(*offsets, indexing="ij"), torch.tensor(0, device="cpu")
        )
        groups = [self._groups[ranks] for ranks in lines.values()]
        given = groups if groups[1:] else groups[0]
        return DeviceMesh.from_group(given, self.device.type, ranks, mesh_dim_names=tuple(lines))

    def all_reduce_on_host(self, tensor: Tensor, largest: bool = False) -> None:
        operation = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        with self.waiting():
            dist.all_reduce(tensor, operation, self._hosts)

    def send_on_host(self, tensor: Tensor, target: int) -> Pending:
        with self.waiting():
            return _Transfer(self.waiting, dist.isend(tensor, target, self._hosts))

    def receive_on_host(self, tensor: Tensor, source: int) -> Pending:
        with self.waiting():
            return _Transfer(self.waiting, dist.irecv(tensor, source, self._hosts))

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self.waiting_on_device():
            dist.broadcast(tensor, source, self._everyone)

    @contextlib.contextmanager
    def waiting_on_device(self) -> Iterator[None]:
        """As `waiting`. NCCL holds up the stream and not the host, so the watchdog follows that."""
        with self.waiting():
            yield
        if self._is_gpu:
            passed = torch.cuda.Event(blocking=True)  # so that its thread sleeps, and does not spin
            passed.record(torch.cuda.current_stream(self.device))
            self.watchdog.follow(functools.partial(_wait_for, passed, self.device))

    def _synchronize(self) -> None:
        if self._is_gpu:
            with self.waiting():
                torch.cuda.current_stream(self.device).synchronize()

    def note(self, doing: str, is_timed: bool = False) -> None:
        self.watchdog.note(doing, is_timed and self.size > 1)

    def fail(self, cause: str) -> None:
        if self.size > 1:
            self.watchdog.declare(cause)

    def close(self) -> None:
        """Leave the process group, once every rank has finished."""
        self.all_reduce(torch.zeros(1, device=self.device))
        self._synchronize()
        self.watchdog.stop()
        dist.destroy_process_group()


class _Transfer:
    def __init__(self, waiting: Callable[[], AbstractContextManager[None]], work: Any) -> None:
        self._waiting, self._work = waiting, work

    def wait(self) -> None:
        with self._waiting():
            self._work.wait()


def _wait_for(event: torch.cuda.Event, device: torch.device) -> None:
    torch.cuda.set_device(device)  # or this thread could open a context on the first GPU
    event.synchronize()


def check_available(device_type: str | None) -> None:
    if device_type == "cuda" and not torch.cuda.is_available():
        raise AutopartError("There is no GPU here that torch can use. Give --device cpu.")


def _choose_device(asked: torch.device | str | None) -> torch.device:
    """Return this rank's device: the one asked for, or else its own GPU if there is one."""
    on_gpu = (
        "nccl" in dist.get_backend_config() if dist.is_initialized() else torch.cuda.is_available()
    )
    device = torch.device(asked or ("cuda" if on_gpu else "cpu"))
    check_available(device.type)
    if device.type != "cuda" or device.index is not None:
        return device
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        return bound  # every group that is made from the default one has its GPU
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise AutopartError(
            f"Local rank {index} has no GPU: this host has {torch.cuda.device_count()}. "
            'Start fewer processes on it, or pass device="cpu".'
        )
    return torch.device("cuda", index)


def as_bytes(tensor: Tensor, order: Sequence[int] = ()) -> Tensor:
    """Return a tensor's elements as bytes, axes in this order. Any backend can send those."""
    dense = (tensor.permute(*order) if order else tensor).detach().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
