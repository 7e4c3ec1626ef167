"""A forward pass over several devices of one process, with microbatches overlapping."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopart.errors import AutopartWarning, InputError
from autopart.ir.plan import Plan
from autopart.ops.dtypes import is_narrow
from autopart.ops.modes import in_mode
from autopart.runtime.engine.calls import MatchedCall, check_device, match, moved
from autopart.runtime.engine.gathering import gathered
from autopart.runtime.engine.microbatches import TakeTotals, join_of, joined, obstacle, split
from autopart.runtime.engine.output_builder import OutputBuilder
from autopart.runtime.engine.ports import call_module, take_totals
from autopart.runtime.engine.replay import Snapshot, recompute_in_backward, remembering_parts
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Slot, Tensors, holding, home_pp_ranks, slots_of
from autopart.runtime.weights.gradient_sums import SummedUses

_Filling = list[tuple[Slot, Tensor]]  # a tensor for each of a module's slots


class Overlap:
    """Runs a bundle's stages on a model's tensors, wherever those are at each call.

    One thread queues all the work, in an order that lets the devices do theirs at once. The
    autograd graph stays connected, and the caller runs backward.
    """

    def __init__(self, bundle: Bundle, devices: Sequence[torch.device], splitting: Plan) -> None:
        """A call is divided into the microbatches of `splitting`, which the user has chosen."""
        self._plan, self._manifest, self._splitting = bundle.plan, bundle.manifest, splitting
        self._state, homes = bundle.interface.state, home_pp_ranks(bundle)
        reader = Tensors(bundle, {}, devices[0])
        self._constants = {
            value: reader.get(value, devices[homes[value]])
            for value, tensor in self._state.items()
            if tensor.kind == "constant"
        }
        self._stages = [bundle.stage(index) for index in range(len(bundle.plan.stages))]
        self.remembering = [each for s in self._stages for each in remembering_parts(s).items()]
        self._totals = bundle.totals()
        self._slots = {
            module: [(slot, reader.value_named[slot.name]) for slot in slots_of(module)]
            for module in filter(None, (*self._stages, self._totals))
        }
        stages = enumerate(bundle.manifest.stages)
        self._last_use = {source: i for i, ports in stages for source in ports.arguments.values()}
        self._outputs = OutputBuilder()
        self._warned: set[str] = set()
        self._prepared_for: tuple[list[torch.device], bool] | None = None

    def __call__(
        self,
        model: nn.Module,
        by_pp_rank: Sequence[torch.device],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Return the model's output, or raise `UncapturedCall` before any stage has run."""
        devices, training = [by_pp_rank[rank] for rank in self._plan.placement], model.training
        present = {slot.name: slot.tensor for slot in slots_of(model)}
        tensors = {
            value: self._constants[value] if value in self._constants else present[state.name]
            for value, state in self._state.items()
        }
        if self._prepared_for != (devices, training):
            for device in devices:
                check_device(self._manifest.interface, device)
            for module in self._slots:
                module.train(training)
            self._prepared_for = devices, training
        for slot, value in itertools.chain(*self._slots.values()):
            slot.put(tensors[value])

        @functools.cache
        def on_device(value: int, device: torch.device) -> Tensor:
            """A tied weight's other users get a copy, whose gradient flows back."""
            if value in self._manifest.written and tensors[value].device != device:
                name = self._state[value].name
                raise InputError(f"{name} is updated on {device}. Move it back there.")
            return moved(tensors[value], device)

        def totals_of(call: MatchedCall) -> dict[int, Any]:
            slots = self._slots[self._totals] if self._totals else []
            with holding([(slot, on_device(value, devices[0])) for slot, value in slots]):
                return take_totals(self._totals, self._manifest, call, devices[0])

        call = match(self._manifest.interface, args, kwargs, training, totals_of)
        totals = totals_of(call)
        parts = self._microbatches(call, lambda _: totals)
        summed = functools.cache(SummedUses) if len(parts) > 1 and torch.is_grad_enabled() else None

        def filling(index: int) -> _Filling:
            """Return a stage's tensors for one microbatch."""
            found = []
            for slot, value in self._slots[self._stages[index]]:
                tensor = on_device(value, devices[index])
                if summed and tensor.requires_grad and is_narrow(tensor.dtype):
                    tensor = summed(tensor).another()
                found.append((slot, tensor))
            return found

        written = {tensors[value] for value in self._manifest.written}
        with contextlib.ExitStack() as arranged:
            for index, device in enumerate(devices):
                # The copies between devices are made here, before any of the work is queued.
                arranged.enter_context(self._recomputing(index, filling(index), written, device))
            results = self._run(call, parts, totals, devices, filling)

        home, variant = next(iter(call.inputs.values())).device, call.variant

        @functools.cache
        def whole(value: int) -> Any:
            made = [moved(values[value], home) for values in results if value in values]
            return joined(made, join_of(self._plan, call, value), parts)

        return self._outputs.build(variant.output, whole)

    @contextlib.contextmanager
    def _recomputing(
        self, index: int, filling: _Filling, written: set[Tensor], device: torch.device
    ) -> Iterator[None]:
        """Have a stage recompute what its plan says, for the forward passes in this scope."""
        planned, stage = self._plan.stages[index], self._stages[index]
        paths = [""] if planned.recompute else planned.recomputed_blocks
        blocks = [block for path, block in stage.named_modules() if path in paths] if paths else []
        snapshot = functools.partial(Snapshot, written=written, device=device)
        for block in blocks:
            as_now = functools.partial(_as_called, block, block.training, filling)
            recompute_in_backward(block, snapshot, as_now)
        try:
            yield
        finally:
            for block in blocks:
                del block.forward

    def _microbatches(self, call: MatchedCall, take_totals: TakeTotals) -> list[MatchedCall]:
        parts = split(self._splitting, call, take_totals)
        if parts is not None and len(parts) == 1:
            return parts
        reason = obstacle(self._plan, call, call.variant.output.values())
        if parts is None:
            reason = "An input does not line up with the rows"
        elif not reason:
            return parts
        splitting = call.variant.splitting
        can_gather = splitting and splitting.gathered and not self._plan.gathers
        remedy = ' Give parallelize coupled="exact" to split it.' if can_gather else ""
        self._warn(
            f"{reason}, so a batch goes through whole, and one device works at a time.{remedy}"
        )
        return [call]

    def _run(
        self,
        call: MatchedCall,
        parts: list[MatchedCall],
        totals: dict[int, Any],
        devices: list[torch.device],
        filling: Callable[[int], _Filling],
    ) -> list[dict[int, Any]]:
        """Return each microbatch's outputs. In wave `w`, stage `s` runs microbatch `w - s`."""
        ports, flags = self._manifest.stages, self._manifest.flags
        outputs = set(call.variant.output.values())
        values = [dict(totals) for _ in parts]

        def run(index: int, part: MatchedCall, received: dict[int, Any]) -> dict[int, Any]:
            with holding(filling(index)):
                stage, device = self._stages[index], devices[index]
                return call_module(stage, ports[index], flags, part, received, device)

        pipelined = len(ports) - self._plan.gathers
        for wave in range(len(parts) + pipelined - 1):
            # A copy makes both its devices wait, so all of a wave's come before any of its work.
            ready = []
            for index in reversed(range(max(wave - len(parts) + 1, 0), min(wave + 1, pipelined))):
                own, known, device = parts[wave - index], values[wave - index], devices[index]
                read = ports[index].arguments.values()
                received = {v: moved(known[v], device) for v in known if v in read}
                for value in known.keys() - outputs:
                    if self._last_use.get(value, 0) <= index:
                        del known[value]
                ready.append((index, own.on(device, read), received))
            for index, part, received in ready:
                values[wave - index] |= run(index, part, received)
        if self._plan.gathers:
            read, device = ports[-1].arguments.values(), devices[-1]
            received = {value: moved(total, device) for value, total in totals.items()}
            for port in (port for stage in ports for port in stage.results):
                if pipelined in port.readers and port.value in values[0]:
                    each = [moved(known[port.value], device) for known in values]
                    received[port.value] = gathered(port, each, parts)
            values[0] |= run(pipelined, call.on(device, read), received)
        return values

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, AutopartWarning, stacklevel=2)


@contextlib.contextmanager
def _as_called(block: nn.Module, training: bool, filling: _Filling) -> Iterator[None]:
    """Put a block back as it was in forward. Other calls may have come before its backward."""
    with in_mode(block, training), holding(filling):
        yield
