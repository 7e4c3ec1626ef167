"""How ranks reach each other."""

import datetime
import os
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from autopart.errors import AutopartError


class Pending(Protocol):
    def wait(self) -> Any: ...


class Transport(Protocol):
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


class DistributedTransport:
    """torch.distributed, with a process group for each direction of each link.

    NCCL runs a group's transfers one after another. Two neighbours that send to each other at once
    would deadlock in a group that they share.
    """

    def __init__(self, expected: int, device: torch.device | str | None, timeout: float) -> None:
        self._timeout = datetime.timedelta(seconds=timeout)
        self.device = _choose_device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            self._join(expected)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._channels: dict[tuple[int, int], Any] = {}
        self._groups: dict[tuple[int, ...] | None, Any] = {None: None}

    def _join(self, expected: int) -> None:
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if "RANK" in os.environ:
            dist.init_process_group(backend, timeout=self._timeout)
        elif expected == 1:
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        else:
            raise AutopartError(
                f"This bundle runs on {expected} processes. "
                "Start them with `torchrun --nproc-per-node "
                f"{expected} SCRIPT`, or use autopart.load to run it in one."
            )

    def connect(
        self, channels: Iterable[tuple[int, int]], groups: Iterable[tuple[int, ...]]
    ) -> None:
        for channel in channels:
            self._channels[channel] = dist.new_group(sorted(channel), timeout=self._timeout)
        for ranks in groups:
            self._groups[ranks] = dist.new_group(list(ranks), timeout=self._timeout)
        # NCCL connects on first use and blocks while it does, so that is done in one agreed order.
        for source, target in self._channels:
            probe = torch.zeros(1, device=self.device)
            if self.rank in (source, target):
                (
                    self.send(probe, target) if self.rank == source else self.receive(probe, source)
                ).wait()

    def send(self, tensor: Tensor, target: int) -> Pending:
        return dist.isend(tensor, target, self._channels[self.rank, target])  # type: ignore[return-value]

    def receive(self, tensor: Tensor, source: int) -> Pending:
        return dist.irecv(tensor, source, self._channels[source, self.rank])  # type: ignore[return-value]

    def all_reduce(
        self, tensor: Tensor, ranks: tuple[int, ...] | None = None, largest: bool = False
    ) -> None:
        dist.all_reduce(
            tensor, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, self._groups[ranks]
        )

    def broadcast(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor, source)


def _choose_device(asked: torch.device | str | None) -> torch.device:
    on_gpu = "nccl" in dist.get_backend() if dist.is_initialized() else torch.cuda.is_available()
    device = torch.device(asked or ("cuda" if on_gpu else "cpu"))
    if device.type != "cuda" or device.index is not None:
        return device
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
