"""Carrying out one device's actions."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.errors import RankError, first_line
from autopart.ir import schedule
from autopart.ir.manifest import Manifest, Port
from autopart.ir.measurement import EXCHANGE
from autopart.ir.schedule import Action, Message
from autopart.ir.sizes import BATCH, evaluate_shape
from autopart.ops.dtypes import dtype_named
from autopart.runtime.comm.transport import Pending, Transport, as_bytes
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.engine.calls import MatchedCall
from autopart.runtime.engine.stage_runner import StageRunner

Reduce = Callable[[Tensor, range], Tensor]  # takes an output for some rows of the batch


@dataclasses.dataclass
class Executor:
    """Runs one step of a rank's schedule, and passes values and gradients between its stages."""

    manifest: Manifest
    runners: Mapping[int, StageRunner]  # by stage
    ranks: Sequence[int]  # of each stage, in this replica
    transport: Transport
    call: MatchedCall
    rows: Sequence[range]  # of each microbatch
    totals: Mapping[int, Any]

    def __post_init__(self) -> None:
        call = self.call
        # A chunked head adds to its weight's gradient itself, which a hook would not see.
        self._calls = {
            stage: dataclasses.replace(call, loss_only=False) if own.has_gradient_hooks() else call
            for stage, own in self.runners.items()
        }
        # What goes from one stage to another: values to a later one, gradients to an earlier one.
        self._routes: dict[tuple[int, int], list[Port]] = collections.defaultdict(list)
        for stage, ports in enumerate(self.manifest.stages):
            for port in (port for port in ports.results if port.variants & call.bit):
                for reader in port.readers:
                    self._routes[stage, reader].append(port)
                    if port.needs_grad & call.bit and torch.is_grad_enabled():
                        self._routes[reader, stage].append(port)
        self._messages: dict[Message, list[Tensor]] = {}
        self._pending: dict[Message, list[tuple[Pending, Tensor]]] = {}
        self._losses: dict[tuple[int, int], Tensor] = {}

    def run(
        self,
        actions: Sequence[Action],
        wanted: Mapping[int, Reduce | None],
        loss_scale: float,
        timeline: Timeline | None,
    ) -> dict[int, list[Tensor]]:
        """Run the actions, and return each microbatch's part of the wanted values made here."""
        runners, self._wanted, self._loss_scale = self.runners, wanted, loss_scale
        self._parts: dict[int, list[Tensor]] = {value: [] for value in wanted}
        splitting = (action for action in actions if action.kind == schedule.INPUT_GRADIENT)
        self._split = {(action.stage, action.microbatch) for action in splitting}
        handlers = {
            schedule.FORWARD: self._forward,
            schedule.RECOMPUTE: lambda a: runners[a.stage].recompute(a.microbatch),
            schedule.BACKWARD: self._backward,
            schedule.INPUT_GRADIENT: self._backward,
            schedule.WEIGHT_GRADIENT: lambda a: runners[a.stage].weight_gradients(a.microbatch),
            schedule.SEND: self._send,
            schedule.RECEIVE: self._receive,
            schedule.WAIT: self._wait,
        }
        try:
            for action in actions:
                if timeline:
                    timeline.mark(str(action))
                if action.kind not in schedule.TRANSFERS:
                    self.transport.note(self._where(action), is_timed=True)
                handlers[action.kind](action)
            if timeline:
                timeline.mark(EXCHANGE)
            return self._parts
        except RankError:
            raise
        except BaseException as error:
            rank, where = self.transport.rank, self._where(action)
            error.add_note(f"On rank {rank}, {where}.")
            self.transport.fail(
                f"Rank {rank} raised {type(error).__name__} {where}: {first_line(error)}"
            )
            raise
        finally:
            self.transport.note("between steps")
            for runner in runners.values():
                runner.reset()

    def _where(self, action: Action) -> str:
        stage = action.stage if action.stage in self.runners else action.target
        return f"in stage {stage}, at {action} ({action.words})"

    def _inbox(self, stage: int, microbatch: int, forward: bool) -> list[tuple[Port, Tensor]]:
        """Take the values, or else the gradients, that have come for a stage."""
        return [
            pair
            for (source, target), ports in self._routes.items()
            if target == stage and (source < stage) == forward
            for pair in zip(ports, self._messages.pop((source, stage, microbatch)), strict=True)
        ]

    def _deliver(
        self, stage: int, microbatch: int, tensors: Mapping[int, Tensor], forward: bool
    ) -> None:
        for (source, target), ports in self._routes.items():
            if source == stage and (target > stage) == forward:
                self._messages[stage, target, microbatch] = [tensors[port.value] for port in ports]

    def _forward(self, action: Action) -> None:
        _, stage, microbatch, _ = action
        rows, inputs = self.rows[microbatch], dict(self.totals)
        for port, tensor in self._inbox(stage, microbatch, forward=True):
            needs_grad = bool(port.needs_grad & self.call.bit) and torch.is_grad_enabled()
            inputs[port.value] = tensor.detach().requires_grad_(needs_grad)
        read = self.runners[stage].ports.arguments.values()
        call = self._calls[stage].part(rows.start, rows.stop, self.transport.device, read)
        results = self.runners[stage].forward(
            microbatch, call, inputs, (stage, microbatch) in self._split
        )
        self._deliver(stage, microbatch, results, forward=True)
        for value in results.keys() & self._wanted.keys():
            reduce = self._wanted[value]
            self._parts[value].append(reduce(results[value], rows) if reduce else results[value])
        if call.variant.loss in results:
            self._losses[stage, microbatch] = results[call.variant.loss]

    def _backward(self, action: Action) -> None:
        _, stage, microbatch, _ = action
        gradients: dict[int, Tensor] = {}
        if (loss := self._losses.pop((stage, microbatch), None)) is not None:
            assert self.call.variant.loss is not None
            gradients[self.call.variant.loss] = torch.ones_like(loss) * self._loss_scale
        for port, gradient in self._inbox(stage, microbatch, forward=False):
            earlier = gradients.get(port.value)
            gradients[port.value] = gradient if earlier is None else earlier + gradient
        of_inputs = self.runners[stage].backward(microbatch, gradients)
        self._deliver(stage, microbatch, of_inputs, forward=False)

    def _send(self, action: Action) -> None:
        tensors = self._messages.pop(action.message, [])
        self._post(action, tensors, self.transport.send, self.ranks[action.target])

    def _receive(self, action: Action) -> None:
        ports = self._routes.get((action.stage, action.target), [])
        sizes = self.call.sizes | {BATCH: len(self.rows[action.microbatch])}
        # The sender's order of axes is kept, so that a later `view` works as it would have there.
        tensors = [
            torch.empty_permuted(
                evaluate_shape(port.shape_in(self.call.bit), sizes),
                port.order or tuple(range(len(port.shape or ()))),
                dtype=dtype_named(port.dtype),
                device=self.transport.device,
            )
            for port in ports
        ]
        self._post(action, tensors, self.transport.receive, self.ranks[action.stage])
        if ports:
            self._messages[action.message] = tensors

    def _post(self, action: Action, tensors: list[Tensor], post: Any, peer: int) -> None:
        """Start a transfer. Its buffers are held, and must not change, until it is waited for."""
        ports = self._routes.get((action.stage, action.target), [])
        raw = [as_bytes(tensor, port.order) for port, tensor in zip(ports, tensors, strict=True)]
        self._pending[action.message] = [(post(data, peer), data) for data in raw if data.numel()]

    def _wait(self, action: Action) -> None:
        for pending, _ in self._pending.pop(action.message):
            pending.wait()
