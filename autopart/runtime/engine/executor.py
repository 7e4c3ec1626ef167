"""Carrying out one device's actions."""

import collections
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


class Executor:
    """Lives for one step."""

    def __init__(
        self,
        manifest: Manifest,
        runners: Mapping[int, StageRunner],
        ranks: Sequence[int],
        transport: Transport,
        whole: MatchedCall,
        rows: Sequence[range],
        totals: Mapping[int, Any],
    ) -> None:
        """`ranks` has each stage's rank in this replica, and `rows` each microbatch's rows."""
        self._runners, self._ranks, self._transport = runners, ranks, transport
        self._whole, self._rows, self._totals = whole, rows, totals
        self._routes: dict[tuple[int, int], list[Port]] = collections.defaultdict(list)
        for stage, ports in enumerate(manifest.stages):
            for port in (port for port in ports.results if port.variants & whole.bit):
                for reader in port.readers:
                    self._routes[stage, reader].append(port)
                    if port.needs_grad & whole.bit and torch.is_grad_enabled():
                        self._routes[reader, stage].append(port)
        self._routes = dict(self._routes)
        self._mail: dict[Message, list[Tensor]] = {}
        self._pending: dict[Message, list[tuple[Pending, Tensor]]] = {}
        self._losses: dict[tuple[int, int], Tensor] = {}
        self.kept: dict[int, list[Tensor]] = collections.defaultdict(list)  # by value, in order

    def run(
        self,
        actions: Sequence[Action],
        keep: Mapping[int, Reduce | None],
        loss_scale: float,
        timeline: Timeline | None,
    ) -> None:
        """Run the actions, and gather in `kept` each microbatch's version of some values."""
        self._keep, self._loss_scale = keep, loss_scale
        self._split = {
            (a.stage, a.microbatch) for a in actions if a.kind == schedule.INPUT_GRADIENT
        }
        handlers = {
            schedule.FORWARD: self._forward,
            schedule.RECOMPUTE: lambda a: self._runners[a.stage].recompute(a.microbatch),
            schedule.BACKWARD: self._backward,
            schedule.INPUT_GRADIENT: self._backward,
            schedule.WEIGHT_GRADIENT: lambda a: self._runners[a.stage].weight_half(a.microbatch),
            schedule.SEND: self._send,
            schedule.RECEIVE: self._receive,
            schedule.WAIT: self._wait,
        }
        try:
            for action in actions:
                if timeline:
                    timeline.mark(str(action))
                if action.kind not in schedule.TRANSFERS:
                    self._transport.note(self._where(action), is_timed=True)
                handlers[action.kind](action)
            if timeline:
                timeline.mark(EXCHANGE)
        except RankError:
            raise
        except BaseException as error:
            rank, where = self._transport.rank, self._where(action)
            error.add_note(f"On rank {rank}, {where}.")
            self._transport.fail(
                f"Rank {rank} raised {type(error).__name__} {where}: {first_line(error)}"
            )
            raise
        finally:
            self._transport.note("between steps")
            for runner in self._runners.values():
                runner.reset()

    def _where(self, action: Action) -> str:
        stage = action.stage if action.stage in self._runners else action.target
        return f"in stage {stage}, at {action} ({action.words})"

    def _collect(self, stage: int, microbatch: int, forward: bool) -> list[tuple[Port, Tensor]]:
        return [
            pair
            for (source, target), ports in self._routes.items()
            if target == stage and (source < stage) == forward
            for pair in zip(ports, self._mail.pop((source, stage, microbatch)), strict=True)
        ]

    def _post(
        self, stage: int, microbatch: int, tensors: Mapping[int, Tensor], forward: bool
    ) -> None:
        for (source, target), ports in self._routes.items():
            if source == stage and (target > stage) == forward:
                self._mail[stage, target, microbatch] = [tensors[port.value] for port in ports]

    def _forward(self, action: Action) -> None:
        _, stage, microbatch, _ = action
        rows, inputs = self._rows[microbatch], dict(self._totals)
        for port, tensor in self._collect(stage, microbatch, forward=True):
            needs_grad = bool(port.needs_grad & self._whole.bit) and torch.is_grad_enabled()
            inputs[port.value] = tensor.detach().requires_grad_(needs_grad)
        read = self._runners[stage].ports.arguments.values()
        call = self._whole.part(rows.start, rows.stop, self._transport.device, read)
        results = self._runners[stage].forward(
            microbatch, call, inputs, (stage, microbatch) in self._split
        )
        self._post(stage, microbatch, results, forward=True)
        for value in results.keys() & self._keep.keys():
            reduce = self._keep[value]
            self.kept[value].append(reduce(results[value], rows) if reduce else results[value])
        if call.variant.loss in results:
            self._losses[stage, microbatch] = results[call.variant.loss]

    def _backward(self, action: Action) -> None:
        _, stage, microbatch, _ = action
        gradients: dict[int, Tensor] = {}
        if (loss := self._losses.pop((stage, microbatch), None)) is not None:
            assert self._whole.variant.loss is not None
            gradients[self._whole.variant.loss] = torch.ones_like(loss) * self._loss_scale
        for port, gradient in self._collect(stage, microbatch, forward=False):
            gradients[port.value] = (
                gradients[port.value] + gradient if port.value in gradients else gradient
            )
        self._post(
            stage, microbatch, self._runners[stage].backward(microbatch, gradients), forward=False
        )

    def _send(self, action: Action) -> None:
        ports, tensors = (
            self._routes.get((action.stage, action.target), []),
            self._mail.pop(action.message, []),
        )
        raw = [as_bytes(tensor, port.order) for port, tensor in zip(ports, tensors, strict=True)]
        target = self._ranks[action.target]
        self._pending[action.message] = [
            (self._transport.send(b, target), b) for b in raw if b.numel()
        ]

    def _receive(self, action: Action) -> None:
        ports = self._routes.get((action.stage, action.target), [])
        sizes = self._whole.sizes | {BATCH: len(self._rows[action.microbatch])}
        # The sender's order of axes is kept, so that a later `view` works as it would have there.
        tensors = [
            torch.empty_permuted(
                evaluate_shape(port.shape_in(self._whole.bit), sizes),
                port.order or tuple(range(len(port.shape or ()))),
                dtype=dtype_named(port.dtype),
                device=self._transport.device,
            )
            for port in ports
        ]
        raw = [as_bytes(tensor, port.order) for port, tensor in zip(ports, tensors, strict=True)]
        source = self._ranks[action.stage]
        self._pending[action.message] = [
            (self._transport.receive(b, source), b) for b in raw if b.numel()
        ]
        if ports:
            self._mail[action.message] = tensors

    def _wait(self, action: Action) -> None:
        for pending, _ in self._pending.pop(action.message):
            pending.wait()
