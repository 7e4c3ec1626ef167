"""A forward pass over several devices of one process, with microbatches overlapping."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopart.errors import AutopartWarning, InputError
from autopart.ops.modes import in_mode
from autopart.runtime.engine.calls import (
    MatchedCall,
    OutputBuilder,
    check_device,
    match,
    split_rows,
)
from autopart.runtime.engine.gradient_sums import SummedUses, is_narrow
from autopart.runtime.engine.ports import call_module, take_totals
from autopart.runtime.engine.replay import Reusable, Snapshot, recompute_in_backward
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import home_places, slots_of


class _Copy(NamedTuple):
    """Stands in for a weight during one call, as on another device. Its gradient goes back."""

    own: dict[str, Any]
    key: str
    tensor: Tensor


class _Summed(NamedTuple):
    own: dict[str, Any]
    key: str
    uses: SummedUses


def _another(weights: list[_Summed]) -> list[_Copy]:
    return [_Copy(own, key, uses.another()) for own, key, uses in weights]


def moved(value: Any, device: torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, non_blocking=device.type == "cuda")


class Overlap:
    """One thread queues all the work, in an order that lets the devices do theirs at once."""

    def __init__(self, bundle: Bundle, devices: Sequence[torch.device]) -> None:
        self._plan, self._manifest, self._devices = bundle.plan, bundle.manifest, list(devices)
        self._stages = [bundle.stage(index) for index in range(len(bundle.plan.stages))]
        self._totals, self._homes = bundle.totals(), home_places(bundle)
        names = {name: v for v, state in bundle.interface.state.items() for name in state.names}
        self._slots = [
            [(own, key, names[name]) for own, key, name in slots_of(module)] if module else []
            for module in (*self._stages, self._totals)
        ]
        self._outputs = OutputBuilder()
        self._warned: set[str] = set()
        self._planned_count = len({torch.empty(0, device=device).device for device in devices})

    def __call__(
        self, tensors: Mapping[int, Tensor], training: bool, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        """`tensors` are the model's, by value. Each stage runs where its own now are."""
        devices = self._devices_of(tensors)
        for device in devices:
            check_device(self._manifest.interface, device)
        *copies, totals_copies = self._link(tensors, [*devices, devices[0]])
        for module in filter(None, (*self._stages, self._totals)):
            module.train(training)

        def totals_of(call: MatchedCall) -> dict[int, Any]:
            with _holding(totals_copies):
                return take_totals(self._totals, self._manifest, call, devices[0])

        call = match(self._manifest.interface, args, kwargs, training, totals_of)
        totals, rows = totals_of(call), self._rows(call)
        written = {tensors[value] for value in self._manifest.written}
        with contextlib.ExitStack() as arranged:
            for own in copies:
                arranged.enter_context(_holding(own))
            uses = self._summed_uses() if len(rows) > 1 and torch.is_grad_enabled() else {}
            for index, own in enumerate(copies):
                snapshot = functools.partial(Snapshot, written=written, device=devices[index])
                as_called = [*own, *_another(uses.get(index, []))]
                arranged.enter_context(self._recomputing(index, snapshot, as_called))
            results = self._run(call, rows, totals, devices, uses)

        home, variant = next(iter(call.inputs.values())).device, call.variant

        @functools.cache
        def joined(value: int) -> Any:
            parts = [moved(values[value], home) for values in results]
            if len(parts) == 1:
                return parts[0]
            if value == variant.loss:
                return torch.stack(parts).sum()
            return torch.cat(parts, variant.row_axes[value])

        return self._outputs.build(variant.output, joined)

    def _devices_of(self, tensors: Mapping[int, Tensor]) -> list[torch.device]:
        """Return each stage's. They follow the model if it has been moved."""
        state = self._manifest.interface.state
        held = {self._homes[v]: t.device for v, t in tensors.items() if state[v].kind != "constant"}
        devices = [held.get(place, device) for place, device in enumerate(self._devices)]
        if len(set(held.values())) < min(self._planned_count, len(held)):
            self._warn("The model has been moved, and no longer uses all of its devices.")
        return [devices[stage.device] for stage in self._plan.stages]

    def _link(
        self, tensors: Mapping[int, Tensor], devices: list[torch.device]
    ) -> list[list[_Copy]]:
        """Hand each stage the model's tensors, and return the copies that it needs of some."""
        copy_on = functools.cache(lambda value, device: moved(tensors[value], device))
        copies: list[list[_Copy]] = []
        for slots, device in zip(self._slots, devices, strict=True):
            copies.append([])
            for own, key, value in slots:
                own[key] = tensors[value]
                if tensors[value].device == device:
                    continue
                if value in self._manifest.written:
                    name = self._manifest.interface.state[value].name
                    raise InputError(f"{name} is updated on {device}. Move it back there.")
                copies[-1].append(_Copy(own, key, copy_on(value, device)))
        return copies

    def _summed_uses(self) -> dict[int, list[_Summed]]:
        """Return each stage's trained 16-bit weights."""
        shared = functools.cache(SummedUses)
        return {
            index: [
                _Summed(own, key, shared(own[key]))
                for own, key, _ in slots
                if own[key].requires_grad and is_narrow(own[key])
            ]
            for index, slots in enumerate(self._slots)
        }

    @contextlib.contextmanager
    def _recomputing(
        self, index: int, snapshot: Callable[[nn.Module], Snapshot], copies: list[_Copy]
    ) -> Iterator[None]:
        planned = self._plan.stages[index]
        paths = [""] if planned.recompute else planned.recomputed_blocks
        blocks = [module for path, module in self._stages[index].named_modules() if path in paths]
        for block in blocks:
            as_now = Reusable(functools.partial(_as_called, block, block.training, copies))
            recompute_in_backward(block, snapshot, lambda scope=as_now: scope)  # type: ignore[misc]
        try:
            yield
        finally:
            for block in blocks:
                del block.forward

    def _rows(self, call: MatchedCall) -> list[range]:
        variant = call.variant
        rows = split_rows(self._plan, call.rows)
        can_join = all(v in variant.row_axes or v == variant.loss for v in variant.output.values())
        if len(rows) == 1 or (can_join and not variant.coupled):
            return rows
        reason = "An output has no batch axis"
        if variant.coupled:
            reason = f"Rows affect each other in {variant.coupled[0] or 'the model'}"
        self._warn(f"{reason}, so a batch goes through whole, and one device works at a time.")
        return [range(call.rows)]

    def _run(
        self,
        call: MatchedCall,
        rows: list[range],
        totals: dict[int, Any],
        devices: list[torch.device],
        uses: Mapping[int, list[_Summed]],
    ) -> list[dict[int, Any]]:
        """Return each microbatch's outputs."""
        stages, outputs = self._manifest.stages, set(call.variant.output.values())
        last_use = {
            source: i for i, ports in enumerate(stages) for source in ports.arguments.values()
        }
        values = [dict(totals) for _ in rows]
        for tick in range(len(rows) + len(stages) - 1):
            # A copy makes both its devices wait, so all of a tick's come before any of its work.
            ready = []
            for index in reversed(range(max(tick - len(rows) + 1, 0), min(tick + 1, len(stages)))):
                own, known = rows[tick - index], values[tick - index]
                read = stages[index].arguments.values()
                received = {v: moved(known[v], devices[index]) for v in known if v in read}
                for value in [v for v in known if last_use.get(v, 0) <= index and v not in outputs]:
                    del known[value]
                ready.append(
                    (index, call.part(own.start, own.stop, devices[index], read), received)
                )
            for index, part, received in ready:
                with _holding(_another(uses.get(index, []))):
                    values[tick - index] |= call_module(
                        self._stages[index],
                        stages[index],
                        self._manifest.flags,
                        part,
                        received,
                        devices[index],
                    )
        return values

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, AutopartWarning, stacklevel=2)


@contextlib.contextmanager
def _as_called(block: nn.Module, training: bool, copies: list[_Copy]) -> Iterator[None]:
    """Other calls, in another mode too, may come between a forward pass and its backward."""
    with in_mode(block, training), _holding(copies):
        yield


@contextlib.contextmanager
def _holding(copies: list[_Copy]) -> Iterator[None]:
    before = [own[key] for own, key, _ in copies]
    for own, key, tensor in copies:
        own[key] = tensor
    try:
        yield
    finally:
        for (own, key, _), tensor in zip(copies, before, strict=True):
            own[key] = tensor
