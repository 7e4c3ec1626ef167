"""Carrying out one device's actions."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.compat import internals
from autopart.errors import RankError, first_line
from autopart.ir import schedule
from autopart.ir.manifest import Manifest, Port
from autopart.ir.measurement import EXCHANGE
from autopart.ir.schedule import Action, Message
from autopart.ir.sizes import evaluate_shape
from autopart.ops.dtypes import dtype_named
from autopart.runtime.comm.buckets import Buckets
from autopart.runtime.comm.transport import DistributedTransport, Pending, Transport, as_bytes
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.engine.calls import MatchedCall
from autopart.runtime.engine.gathering import Gathering, Values
from autopart.runtime.engine.stage_runner import StageRunner

Routes = dict[tuple[int, int], list[Port]]  # values to a later stage, gradients to an earlier one
Keep = Callable[[int, dict[int, Any]], None]  # takes a microbatch's number and a stage's results
_LAST_PASSES = (schedule.BACKWARD, schedule.WEIGHT_GRADIENT)


@dataclasses.dataclass
class Executor:
    """Runs one step of a rank's schedule, and passes values and gradients between its stages."""

    manifest: Manifest
    runners: Mapping[int, StageRunner]  # by stage
    ranks: Sequence[int]  # of each stage, in this replica
    transport: Transport
    calls: Sequence[MatchedCall]  # of each microbatch, as are the totals
    totals: Sequence[Mapping[int, Any]]
    loss_scales: Sequence[float]  # from which each one's backward pass starts
    keep: Keep  # is shown all results. A gathered stage's are microbatch 0's.
    gathering: Gathering | None = None
    unplanned: Collection[int] = ()  # microbatches for whose activations there is no room
    repeated: Collection[int] = ()  # microbatches that must add nothing to the gradients
    buckets: Buckets | None = None
    can_defer: bool = True  # weight gradients
    can_make_logits: bool = True  # in one stage alone
    has_collectives: bool = False  # inside its stages
    step: int = 0  # tells its microbatches from another executor's on the same runners

    def __post_init__(self) -> None:
        # A chunked head adds to its weight's gradient itself, which a hook would not see.
        self._hooked = {
            stage
            for stage, own in self.runners.items()
            if self.can_make_logits and own.has_gradient_hooks()
        }
        routes = functools.cache(functools.partial(_routes, self.manifest))
        self._routes = [routes(call.bit) for call in self.calls]
        self._messages: dict[Message, list[Tensor]] = {}
        self._pending: dict[Message, list[tuple[Pending, Tensor]]] = {}
        self._losses: dict[tuple[int, int], Tensor] = {}
        self._gathered_stage = len(self.ranks) - 1 if self.gathering else None
        # By microbatch: that stage's inputs, then their gradients.
        self._gathered: list[Values] = []
        self._split: set[tuple[int, int]] = set()
        self._completing: dict[Action, list[Tensor]] = {}
        self._timeline: Timeline | None = None
        self._doing = "at the start of a step"

    def run(self, actions: Sequence[Action], timeline: Timeline | None) -> None:
        """Run the actions of the replica with the most microbatches, which this one may lack."""
        self._timeline = timeline
        self.expect(actions)
        try:
            with self.reporting():
                if self.gathering:
                    # Leaving actions out keeps the order of posts, so each half ends by itself.
                    self.carry_out([action for action in actions if action.is_forward])
                    self._gather(self.gathering)
                    actions = [action for action in actions if not action.is_forward]
                self.carry_out(actions)
                if timeline:
                    timeline.mark(EXCHANGE)
        finally:
            self.transport.note("between steps")
            for runner in self.runners.values():
                runner.reset()

    def expect(self, actions: Sequence[Action]) -> None:
        """Take note of all the step's actions, before any is carried out."""
        splitting = (action for action in actions if action.kind == schedule.INPUT_GRADIENT)
        self._split = {(action.stage, action.microbatch) for action in splitting if self.can_defer}
        self._completing = completed_by(actions, self.runners) if self.buckets else {}

    @contextlib.contextmanager
    def reporting(self, doing: str = "") -> Iterator[None]:
        """Say where an error of this scope was met, and tell the other ranks of it."""
        self._doing = doing or self._doing
        try:
            yield
        except RankError:
            raise
        except BaseException as error:
            if self.has_collectives and isinstance(error, RuntimeError):
                assert isinstance(self.transport, DistributedTransport)
                self.transport.watchdog.raise_others_failure()
            rank = self.transport.rank
            error.add_note(f"On rank {rank}, {self._doing}.")
            self.transport.fail(
                f"Rank {rank} raised {type(error).__name__} {self._doing}: {first_line(error)}"
            )
            raise

    def copy_views_of(self, tensors: Iterable[Tensor]) -> None:
        """Keep the messages that wait here as they are, though these tensors will change."""
        storages = set(map(internals.storage_key, tensors))
        for message, own in self._messages.items():
            self._messages[message] = [
                each.clone() if internals.storage_key(each) in storages else each for each in own
            ]

    def carry_out(self, actions: Sequence[Action]) -> None:
        handlers = {
            schedule.FORWARD: self._forward,
            schedule.RECOMPUTE: lambda a: self.runners[a.stage].recompute(self._key(a)),
            schedule.BACKWARD: self._backward,
            schedule.INPUT_GRADIENT: self._backward,
            schedule.WEIGHT_GRADIENT: self._weight_gradients,
            schedule.SEND: self._send,
            schedule.RECEIVE: self._receive,
            schedule.WAIT: self._wait,
        }
        for action in actions:
            self._doing, handler = self._where(action), handlers[action.kind]
            if action.microbatch >= len(self.calls):
                handler = _skip
            elif self._timeline:
                self._timeline.mark(str(action))
            if action.kind not in schedule.TRANSFERS:
                self.transport.note(self._doing, is_timed=True)
                if action.stage == self._gathered_stage and handler is not _skip:
                    handler = self._in_gathered_stage
            if self.buckets and action in self._completing:
                # At this point in every replica, which keeps the one global order.
                with self.buckets.last_pass(self._completing[action]):
                    handler(action)
            else:
                handler(action)

    def _weight_gradients(self, action: Action) -> None:
        if self.can_defer:
            done = self.buckets.done if self.buckets and action in self._completing else None
            self.runners[action.stage].weight_gradients(self._key(action), done)

    def _in_gathered_stage(self, action: Action) -> None:
        """Its forward only collects a microbatch's values, and its backward deals out gradients."""
        kind, stage, microbatch, _ = action
        if kind == schedule.FORWARD:
            inbox = self._inbox(stage, microbatch, forward=True)
            self._gathered.append({port.value: tensor for port, tensor in inbox})
        elif kind in (schedule.BACKWARD, schedule.INPUT_GRADIENT):
            self._deliver(stage, microbatch, self._gathered[microbatch], forward=False)

    def _gather(self, gathering: Gathering) -> None:
        stage = len(self.ranks) - 1
        self._doing = f"in stage {stage}, which runs on all microbatches at once"
        self.transport.note(self._doing, is_timed=True)
        runner = self.runners.get(stage)
        results, self._gathered = gathering.run(runner, self._gathered, self.loss_scales[0])
        if results:
            self.keep(0, results)

    def _key(self, action: Action) -> tuple[int, int]:
        return self.step, action.microbatch

    def _where(self, action: Action) -> str:
        stage = action.stage if action.stage in self.runners else action.target
        return f"in stage {stage}, at {action} ({action.words})"

    def _inbox(self, stage: int, microbatch: int, forward: bool) -> list[tuple[Port, Tensor]]:
        """Take the values, or else the gradients, that have come for a stage."""
        return [
            pair
            for (source, target), ports in self._routes[microbatch].items()
            if target == stage and (source < stage) == forward
            for pair in zip(ports, self._messages.pop((source, stage, microbatch)), strict=True)
        ]

    def _deliver(
        self, stage: int, microbatch: int, tensors: Mapping[int, Tensor], forward: bool
    ) -> None:
        for (source, target), ports in self._routes[microbatch].items():
            if source == stage and (target > stage) == forward:
                self._messages[stage, target, microbatch] = [tensors[port.value] for port in ports]

    def _forward(self, action: Action) -> None:
        _, stage, microbatch, _ = action
        call, inputs = self.calls[microbatch], dict(self.totals[microbatch])
        for port, tensor in self._inbox(stage, microbatch, forward=True):
            needs_grad = bool(port.needs_grad & call.bit) and torch.is_grad_enabled()
            inputs[port.value] = tensor.detach().requires_grad_(needs_grad)
        call = call.on(self.transport.device, self.runners[stage].ports.arguments.values())
        if stage in self._hooked:
            call = dataclasses.replace(call, loss_only=False)
        is_split, recomputes = (stage, microbatch) in self._split, microbatch in self.unplanned
        results = self.runners[stage].forward(self._key(action), call, inputs, is_split, recomputes)
        self._deliver(stage, microbatch, results, forward=True)
        self.keep(microbatch, results)
        if call.variant.loss in results:
            self._losses[stage, microbatch] = results[call.variant.loss]

    def _backward(self, action: Action) -> None:
        _, stage, microbatch, _ = action
        gradients: dict[int, Tensor] = {}
        if (loss := self._losses.pop((stage, microbatch), None)) is not None:
            value = self.calls[microbatch].variant.loss
            assert value is not None
            gradients[value] = torch.ones_like(loss) * (
                0 if microbatch in self.repeated else self.loss_scales[microbatch]
            )
        for port, gradient in self._inbox(stage, microbatch, forward=False):
            earlier = gradients.get(port.value)
            gradients[port.value] = gradient if earlier is None else earlier + gradient
        of_inputs = self.runners[stage].backward(self._key(action), gradients)
        self._deliver(stage, microbatch, of_inputs, forward=False)

    def _send(self, action: Action) -> None:
        tensors = self._messages.pop(action.message, [])
        self._post(action, tensors, self.transport.send, self.ranks[action.target])

    def _receive(self, action: Action) -> None:
        ports = self._routes[action.microbatch].get((action.stage, action.target), [])
        call = self.calls[action.microbatch]
        # The sender's order of axes is kept, so that a later `view` works as it would have there.
        tensors = [
            torch.empty_permuted(
                evaluate_shape(port.shape_in(call.bit), call.port_sizes),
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
        ports = self._routes[action.microbatch].get((action.stage, action.target), [])
        raw = [as_bytes(tensor, port.order) for port, tensor in zip(ports, tensors, strict=True)]
        self._pending[action.message] = [(post(data, peer), data) for data in raw if data.numel()]

    def _wait(self, action: Action) -> None:
        for pending, _ in self._pending.pop(action.message):
            pending.wait()


def completed_by(
    actions: Sequence[Action], runners: Mapping[int, StageRunner]
) -> dict[Action, list[Tensor]]:
    """Return each stage's last pass, with the weights that no later one adds to."""
    found: dict[Action, list[Tensor]] = {}
    seen: set[Tensor] = set()
    passes = (each for each in reversed(actions) if each.kind in _LAST_PASSES)
    for action in passes:
        if len(found) == len(runners):
            break
        if all(action.stage != other.stage for other in found):
            own = runners[action.stage].parameters
            found[action] = [weight for weight in reversed(own) if weight not in seen]
            seen.update(own)
    return found


def _skip(_: Action) -> None:
    pass


def _routes(manifest: Manifest, variant: int) -> Routes:
    found: Routes = collections.defaultdict(list)
    for stage, ports in enumerate(manifest.stages):
        for port in (port for port in ports.results if port.variants & variant):
            for reader in port.readers:
                found[stage, reader].append(port)
                if port.needs_grad & variant and torch.is_grad_enabled():
                    found[reader, stage].append(port)
    return found
