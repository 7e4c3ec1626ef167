"""Taking passes through the stages, several at a time.

Time goes in *ticks*. In each, at most one pass starts, and every pass in flight goes through one
stage. All that those stages hand on is then posted, by sender and receiver in the same order. So
the ranks follow one global order, whichever way a pass runs over the devices.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.ir.generation import TOTAL
from autopart.ir.manifest import Port
from autopart.ir.measurement import EXCHANGE
from autopart.ir.schedule import FORWARD, Action
from autopart.ir.sizes import BATCH, SEQ, evaluate_shape
from autopart.ops.dtypes import dtype_named
from autopart.runtime.comm.transport import Pending, Transport, as_bytes
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.engine.calls import MatchedCall, moved
from autopart.runtime.engine.ports import call_module, take_totals
from autopart.runtime.generation.cache import GroupCache, Work
from autopart.runtime.generation.stages import Passes, PassStages


@dataclasses.dataclass
class _Flight:
    work: Work
    stages: PassStages
    cache: GroupCache
    call: MatchedCall  # with the inputs that are on the host
    stage: int = 0  # the next
    totals: dict[int, Any] | None = None
    values: dict[int, Any] = dataclasses.field(default_factory=dict)
    arriving: dict[int, Pending] = dataclasses.field(default_factory=dict)

    @property
    def ticks_left(self) -> int:
        return len(self.stages.placement) - self.stage


class Engine:
    """One process's part. `devices` has those of its own `pp_rank`s, and `ranks` all ranks."""

    def __init__(
        self,
        passes: Passes,
        devices: Mapping[int, torch.device],
        transport: Transport | None = None,
        ranks: Sequence[int] = (),
        timeline: Timeline | None = None,
    ) -> None:
        self._passes, self._devices = passes, devices
        self._transport, self._ranks, self._timeline = transport, ranks, timeline
        self._caches: dict[int, GroupCache] = {}
        self._flights: list[_Flight] = []
        self._sending: list[tuple[Pending, Tensor]] = []
        self.doing = "at the start of `generate`"

    def ticks_to_result(self, starting: Work | None) -> int:
        """Return after how many ticks the first pass ends, or 0 if there is none."""
        new = [len(self._stages_of(starting).placement)] if starting else []
        return min([*new, *(flight.ticks_left for flight in self._flights)], default=0)

    def _stages_of(self, work: Work) -> PassStages:
        return self._passes.prefill if work.is_prefill else self._passes.decode

    def tick(self, starting: Callable[[], Work | None]) -> list[tuple[int, Tensor]]:
        """Return the groups whose pass has ended here, with their logits.

        `starting` may have to wait for the driver, so it is asked once the other passes have run.
        """
        for flight in self._flights:
            self._run(flight)
        if work := starting():
            self._flights.append(flight := self._started(work))
            self._run(flight)
        self.finish_sending()
        for flight in self._flights:
            self._post(flight)
            flight.stage += 1
        ended = [flight for flight in self._flights if not flight.ticks_left]
        self._flights = [flight for flight in self._flights if flight.ticks_left]
        if self._passes.driver not in self._devices:
            return []
        return [(flight.work.group, flight.values[flight.stages.logits]) for flight in ended]

    def finish_sending(self) -> None:
        for pending, _ in self._sending:
            pending.wait()
        self._sending = []

    def _started(self, work: Work) -> _Flight:
        cache, stages = self._caches.get(work.group), self._stages_of(work)
        if cache is None or cache.room != (work.most_rows, work.capacities):
            cache = self._caches[work.group] = GroupCache(self._passes.layout, work)
        inputs = {name: torch.as_tensor(each, device="cpu") for name, each in work.inputs.items()}
        cache.prepare(work, inputs)
        if not work.is_prefill:
            masks = (given.name for given in stages.variant.inputs if "mask" in given.name)
            inputs |= {name: cache.view(work, name).contiguous() for name in masks}
        call = MatchedCall(stages.variant, 1, inputs, sizes_of(work, self._passes))
        return _Flight(work, stages, cache, call)

    def _run(self, flight: _Flight) -> None:
        work, stages, call, values = flight.work, flight.stages, flight.call, flight.values
        if flight.stage not in stages.modules:
            return
        device = self._devices[stages.placement[flight.stage]]
        ports = stages.manifest.stages[flight.stage]
        self.doing = f"in stage {flight.stage} of {'prefill' if work.is_prefill else 'decode'}"
        if flight.totals is None:
            flight.totals = take_totals(stages.totals, stages.manifest, call, device)
        inputs, given = {}, {}
        for need in ports.arguments.values():
            if isinstance(need, int):
                if need in flight.arriving:
                    flight.arriving.pop(need).wait()
                given[need] = moved(values.get(need, flight.totals.get(need)), device)
            elif need in call.inputs:
                inputs[need] = moved(call.inputs[need], device)
            elif need in flight.cache:
                inputs[need] = flight.cache.view(work, need)
        if self._transport:
            self._transport.note(self.doing, is_timed=True)
        call, module = dataclasses.replace(call, inputs=inputs), stages.modules[flight.stage]
        if self._timeline:
            self._timeline.mark(str(Action(FORWARD, flight.stage, work.group)))
        results = call_module(module, ports, stages.manifest.flags, call, given, device)
        if self._timeline:
            self._timeline.mark(EXCHANGE)
        for port in ports.results:
            if (name := str(stages.returned.get(port.value))) in flight.cache:
                flight.cache.store(work, name, results[port.value])
            if port.readers or port.value == stages.logits:
                values[port.value] = results[port.value]
        later = (s for s in stages.modules if s > flight.stage)
        needed = {need for s in later for need in stages.manifest.stages[s].arguments.values()}
        for value in given.keys() - needed:
            values.pop(value, None)

    def _post(self, flight: _Flight) -> None:
        placement, transport = flight.stages.placement, self._transport
        sender = placement[flight.stage]
        for port in flight.stages.manifest.stages[flight.stage].results if transport else ():
            assert transport is not None
            readers = {placement[reader] for reader in port.readers}
            for receiver in sorted(readers - {sender}):
                if sender in self._devices:
                    data = as_bytes(flight.values[port.value], port.order)
                    self._sending.append((transport.send(data, self._ranks[receiver]), data))
                elif receiver in self._devices:
                    buffer = _empty(port, flight.call.sizes, self._devices[receiver])
                    data = as_bytes(buffer, port.order)
                    flight.arriving[port.value] = transport.receive(data, self._ranks[sender])
                    flight.values[port.value] = buffer
            if sender in self._devices and readers and sender not in readers:
                del flight.values[port.value]


def sizes_of(work: Work, passes: Passes) -> dict[str, int]:
    """Return the sizes of a pass's graph. That of a decoder's prefill calls its prompt `seq`."""
    sizes = {BATCH: len(work.rows)} | work.lengths
    is_own_prompt = work.is_prefill and not passes.layout.source
    return sizes | {SEQ: sizes[TOTAL]} if is_own_prompt else sizes


def _empty(port: Port, sizes: Mapping[str, int], device: torch.device) -> Tensor:
    shape = evaluate_shape(port.shape or (), sizes)
    order = port.order or tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype_named(port.dtype), device=device)
