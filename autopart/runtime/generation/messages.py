"""What the driver tells the other ranks of its replica. It goes from host to host."""

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.runtime.comm.transport import Pending, Transport, has_host_transfers
from autopart.runtime.generation.cache import Work

_FIRST_PART = 4096  # bytes, which hold the length and nearly every message whole
_HEADER = 8


@dataclasses.dataclass
class Message:
    events: list[tuple[str, Any]]  # for the caller's streamer or progress bar
    work: Work | None = None  # that starts now
    ticks: int = 1  # until the next message
    shares_answers: bool = False  # whether all ranks now gather those of the replicas
    is_last: bool = False
    outcome: Any = None  # in the last: the result, or an exception


class Wire:
    def __init__(self, transport: Transport, driver: int, followers: Sequence[int]) -> None:
        self._driver, self._followers = driver, followers
        own: Any = transport
        on_host = has_host_transfers(transport)
        self._send = own.send_on_host if on_host else own.send
        self._receive = own.receive_on_host if on_host else own.receive
        self._device = torch.device("cpu") if on_host else transport.device
        self._pending: list[tuple[Pending, Tensor]] = []

    def send(self, message: Message) -> None:
        self.finish()
        data = pickle.dumps(message)
        framed = (len(data).to_bytes(_HEADER) + data).ljust(_FIRST_PART, b"\0")
        whole = torch.frombuffer(bytearray(framed), dtype=torch.uint8).to(self._device)
        parts = [part for part in (whole[:_FIRST_PART], whole[_FIRST_PART:]) if len(part)]
        self._pending = [(self._send(p, rank), p) for rank in self._followers for p in parts]

    def finish(self) -> None:
        for pending, _ in self._pending:
            pending.wait()
        self._pending = []

    def receive(self) -> Message:
        data = self._read(_FIRST_PART)
        if (rest := _HEADER + int.from_bytes(data[:_HEADER]) - _FIRST_PART) > 0:
            data += self._read(rest)
        return pickle.loads(data[_HEADER:])

    def _read(self, size: int) -> bytes:
        buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._receive(buffer, self._driver).wait()
        return buffer.cpu().numpy().tobytes()
