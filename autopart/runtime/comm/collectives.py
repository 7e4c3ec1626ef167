"""Collectives for small data, and for work whose mistakes every rank must hear of."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from autopart import errors
from autopart.errors import AutopartError, FileError
from autopart.ops.dtypes import dtype_name, dtype_named
from autopart.runtime.comm.transport import Transport, all_reduce_on_host, as_bytes


def gather(transport: Transport, item: Any) -> list[Any]:
    """Return each rank's JSON data."""
    data = torch.frombuffer(bytearray(json.dumps(item).encode()), dtype=torch.uint8)
    sizes = torch.zeros(transport.size, dtype=torch.int64, device="cpu")
    sizes[transport.rank] = len(data)
    all_reduce_on_host(transport, sizes)
    joined = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device="cpu")
    joined.split(sizes.tolist())[transport.rank].copy_(data)
    all_reduce_on_host(transport, joined)
    return [json.loads(part.numpy().tobytes()) for part in joined.split(sizes.tolist())]


def on_all(transport: Transport, doing: str, work: Callable[[], Any]) -> list[Any]:
    """Return what `work` gives on each rank. A mistake that one of them meets is raised by all."""
    transport.note(doing)
    result, mistake = None, None
    try:
        result = work()
    except AutopartError as error:
        mistake = error
    except (OSError, SafetensorError) as error:
        mistake = FileError(f"Rank {transport.rank} failed while {doing}: {error}")
    found = gather(transport, [result, mistake and [type(mistake).__name__, str(mistake)]])
    transport.note(f"after {doing}")
    if mistake:
        raise mistake
    for kind, message in (failure for _, failure in found if failure):
        raise getattr(errors, kind, AutopartError)(message)
    return [result for result, _ in found]


def on_first(transport: Transport, doing: str, work: Callable[[], Any]) -> Any:
    """Do the work on rank 0 alone, and give its result or its mistake to all."""
    return on_all(transport, doing, work if transport.rank == 0 else lambda: None)[0]


def anywhere(transport: Transport, holds: bool | Tensor) -> bool:
    return each_anywhere(transport, [bool(holds)])[0]


def each_anywhere(transport: Transport, flags: Sequence[bool]) -> list[bool]:
    """Say for each flag whether some rank has it set."""
    all_reduce_on_host(transport, counts := torch.tensor(flags, dtype=torch.int64, device="cpu"))
    return counts.bool().tolist()


def sum_over_ranks(transport: Transport, numbers: Sequence[Tensor]) -> Tensor:
    """Return the sum of all ranks' numbers, in float64."""
    zero = torch.zeros((), dtype=torch.float64, device=transport.device)
    transport.all_reduce(total := sum((number.double() for number in numbers), zero))
    return total


def from_rank(transport: Transport, source: int, own: Tensor | None) -> Tensor:
    """Return the tensor that `source` has, whatever its shape."""
    own = None if own is None else own.contiguous()
    described = None if own is None else [own.shape, dtype_name(own.dtype)]
    shape, dtype = gather(transport, described)[source]
    if own is None:
        own = torch.empty(shape, dtype=dtype_named(dtype), device=transport.device)
    transport.broadcast(as_bytes(own), source)
    return own


class RankRandomness:
    """Gives this rank its own random numbers, seeded from torch's global generator and its rank.

    The global generator stays in step on all ranks, so their data loaders go on shuffling alike.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport, self.has_drawn = transport, False

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        transport = self._transport
        if transport.size == 1:
            yield
            return
        gpus = [transport.device] if transport.device.type == "cuda" else []
        generators, seed = self._generators(), self._seed()
        with torch.random.fork_rng(gpus):
            # A GPU generator's state is a seed and an offset, which the host holds.
            before = [generator.manual_seed(seed).get_state() for generator in generators]
            yield
            states = zip(generators, before, strict=True)
            self.has_drawn = any(not each.get_state().equal(state) for each, state in states)

    def _generators(self) -> list[torch.Generator]:
        device = self._transport.device
        on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        return [torch.default_generator, *on_gpu]

    def _seed(self) -> int:
        key = torch.get_rng_state().numpy().tobytes() + self._transport.rank.to_bytes(4)
        return int.from_bytes(hashlib.sha256(key).digest()[:7])

    def advance(self) -> None:
        """Make the next scope draw other numbers. Every rank calls this if any has drawn."""
        torch.rand((), device="cpu")


class StepRandomness(RankRandomness):
    """The same for one step, whose work takes turns with another's. Each scope goes on drawing."""

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        seed, generators = self._seed(), self._generators()
        self._states = [each.clone_state().manual_seed(seed).get_state() for each in generators]
        self.advance()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        generators = self._generators()
        others, self._states = self._states, [each.get_state() for each in generators]
        for generator, state in zip(generators, others, strict=True):
            generator.set_state(state)
