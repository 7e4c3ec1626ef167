"""Measuring latency and bandwidth between real ranks."""

import itertools
import os
import socket
import statistics
import time
from collections.abc import Callable

import torch

from autopart.ir.hardware import Link
from autopart.ir.measurement import LinkSurvey
from autopart.profiling import machine
from autopart.runtime.comm.collectives import gather
from autopart.runtime.comm.transport import Transport

_SMALL, _LARGE, _SUMMED = 4, 2**22, 2**25  # bytes
_ROUND_TRIPS = {_SMALL: 60, _LARGE: 15, _SUMMED: 5}


def survey(transport: Transport) -> LinkSurvey:
    """Measure one link in each kind of host, and the network from the first host to the last."""
    origin = machine.origin_of(transport.device, 1, 1)
    where = socket.gethostname(), os.environ.get("GROUP_RANK")
    described = gather(transport, [where, origin.device, origin.memory])
    groups = itertools.groupby(range(transport.size), lambda rank: described[rank][0])
    hosts = [list(ranks) for _, ranks in groups]
    kinds = [(len(ranks), described[ranks[0]][1]) for ranks in hosts]
    within = {
        kind: _link(transport, *hosts[kinds.index(kind)][:2]) if kind[0] > 1 else None
        for kind in dict.fromkeys(kinds)
    }
    return LinkSurvey(
        hosts=tuple(map(len, hosts)),
        memory=tuple(
            described[rank][2] // (1 if origin.is_gpu else len(ranks))
            for ranks in hosts
            for rank in ranks
        ),
        within=tuple(within[kind] for kind in kinds),
        network=_link(transport, 0, transport.size - 1) if len(hosts) > 1 else None,
    )


def _link(transport: Transport, first: int, second: int) -> Link:
    transport.note(f"measuring the link between ranks {first} and {second}")
    transport.connect([(first, second), (second, first)], [(first, second)])
    own = _figures(transport, first, second) if transport.rank in (first, second) else None
    ends = [figures for figures in gather(transport, own) if figures]
    bandwidth, latency, sum_bandwidth, load = (
        float(f"{statistics.fmean(pair):.3g}") for pair in zip(*ends, strict=True)
    )
    return Link(bandwidth, latency, sum_bandwidth, load, "measured")


def _figures(transport: Transport, first: int, second: int) -> list[float]:
    """Return the bandwidth, latency, all-reduce bandwidth and load that this end sees."""
    other = first + second - transport.rank

    def round_trip(data: torch.Tensor) -> None:
        order = transport.send, transport.receive
        for post in order if transport.rank == first else reversed(order):
            post(data, other).wait()

    def timed(exchange: Callable[[torch.Tensor], None], size: int) -> tuple[float, float]:
        """Return the seconds that an exchange takes, and the share of them spent computing."""
        data, samples = torch.zeros(size // 4, device=transport.device), []
        exchange(data)
        processor = time.process_time()
        for _ in range(_ROUND_TRIPS[size]):
            start = time.perf_counter()
            exchange(data)
            if data.is_cuda:
                torch.cuda.synchronize(data.device)
            samples.append(time.perf_counter() - start)
        return statistics.median(samples), (time.process_time() - processor) / sum(samples)

    latency = timed(round_trip, _SMALL)[0] / 2
    there_and_back, load = timed(round_trip, _LARGE)
    summing, _ = timed(lambda data: transport.all_reduce(data, (first, second)), _SUMMED)
    return [
        _LARGE / max(there_and_back / 2 - latency, there_and_back / 20),
        latency,
        _SUMMED / max(summing - 2 * latency, summing / 10),
        min(load, 1.0) if transport.device.type == "cpu" else 0.0,  # a GPU's host only waits
    ]
