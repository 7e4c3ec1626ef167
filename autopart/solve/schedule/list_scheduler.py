"""The list scheduler: runs a policy in time, and writes down the result with its transfers."""

import bisect
import collections

from autopart.ir.schedule import (
    BACKWARD,
    FORWARD,
    INPUT_GRADIENT,
    RECEIVE,
    RECOMPUTE,
    SEND,
    WAIT,
    Action,
)
from autopart.ir.targets import OWN_RUNTIME
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.schedule.orders import FixedOrder, Policy, work_in
from autopart.solve.simulate.event_engine import EventEngine


def with_transfers(pipeline: CostedPipeline, actions: list[list[Action]]) -> list[list[Action]]:
    """Return the same forwards and backwards, with the transfers that this pipeline needs."""
    return ListScheduler(pipeline, FixedOrder(work_in(actions))).actions()


class ListScheduler:
    """Whenever a device is idle, asks a policy what it does next, and adds the transfers.

    Each device posts its sends and receives in the order in which this run makes the messages,
    which is the one global order. A receive comes before the action during which its message is
    sent, and a send is waited for only after it has arrived. Where there is other work, a device
    may be `margin` seconds late and hold up no other.
    """

    def __init__(self, pipeline: CostedPipeline, policy: Policy, margin: float = 0.0) -> None:
        self._pipeline, self._margin = pipeline, margin
        # On a GPU a posted receive is a kernel that takes processors from the work beside it.
        self._lead = 0.0 if pipeline.is_gpu else margin
        self._engine = EventEngine(pipeline, first_come=True)
        # By direction, stage and microbatch: the inputs not yet sent, and when the last arrives.
        sources = {direction: pipeline.sources[direction] for direction in (FORWARD, BACKWARD)}
        count, devices = pipeline.microbatches, range(pipeline.pp_size)
        self._missing = {d: [[len(own)] * count for own in sources[d]] for d in sources}
        self._arrival = {d: [[0.0] * count for _ in sources[d]] for d in sources}
        # By device. Slot n is the gap before its nth forward or backward.
        self._work: list[list[Action]] = [[] for _ in devices]
        self._starts: list[list[float]] = [[] for _ in devices]
        self._ends: list[list[float]] = [[] for _ in devices]
        self._slot_of_last_send = [0 for _ in devices]
        self._sends: list[list[tuple[float, int, Action]]] = [[] for _ in devices]
        self._receives = [collections.defaultdict[int, list[Action]](list) for _ in devices]
        self._run(policy)

    def _run(self, policy: Policy) -> None:
        pipeline, missing, arrival = self._pipeline, self._missing, self._arrival
        engine, running, now = self._engine, [False] * pipeline.pp_size, 0.0

        def is_ready(direction: str, stage: int, microbatch: int) -> bool:
            is_sent = not missing[direction][stage][microbatch]
            return is_sent and arrival[direction][stage][microbatch] <= now

        for now, device, finished in engine:
            if finished:
                running[device] = False
                self._ends[device].append(now)
                self._hand_on(device, finished, now)
            if running[device] or not (action := policy.choose(device, is_ready)):
                continue
            duration = engine.seconds[action.stage][action.kind]
            if self._recomputes_before(action):
                duration += engine.seconds[action.stage][RECOMPUTE]
            running[device] = True
            self._work[device].append(action)
            self._starts[device].append(now)
            engine.wake(now + duration, device, action)
            if not pipeline.training:  # taking a microbatch lets its sender start another
                for source in pipeline.sources[FORWARD][action.stage]:
                    engine.wake(now, pipeline.placement[source])

    def _recomputes_before(self, action: Action) -> bool:
        is_recomputed = self._pipeline.stages[action.stage].recompute
        return is_recomputed and action.kind in (BACKWARD, INPUT_GRADIENT)

    def _hand_on(self, device: int, action: Action, now: float) -> None:
        """Send an action's results, and wake the devices that will then have new work."""
        kind, stage, microbatch, _ = action
        direction = FORWARD if kind == FORWARD else BACKWARD
        for target in self._pipeline.targets[kind][stage]:
            other, time = self._pipeline.placement[target], now
            if other != device:
                time = self._engine.transfer(stage, target, now) + self._margin
                ended = bisect.bisect(self._ends[other], now - self._lead)
                slot = max(ended, self._slot_of_last_send[other])
                self._receives[other][slot].append(Action(RECEIVE, stage, microbatch, target))
                slot = self._slot_of_last_send[device] = len(self._work[device])
                self._sends[device].append((time, slot, Action(WAIT, stage, microbatch, target)))
            arrival, missing = self._arrival[direction][target], self._missing[direction][target]
            arrival[microbatch] = max(arrival[microbatch], time)
            missing[microbatch] -= 1
            if not missing[microbatch]:
                self._engine.wake(arrival[microbatch], other)

    def actions(self) -> list[list[Action]]:
        return [self._actions_of(device) for device in range(self._pipeline.pp_size)]

    def _actions_of(self, device: int) -> list[Action]:
        pipeline, placement, work = self._pipeline, self._pipeline.placement, self._work[device]
        send_waits = collections.defaultdict(list)
        for arrival, sent_in, wait in self._sends[device]:
            # One action later than needed, so that a slightly late receiver stalls nobody.
            slot = max(bisect.bisect_left(self._starts[device], arrival), sent_in) + 1
            send_waits[min(slot, len(work))].append(wait)

        actions: list[Action] = []
        for slot, action in enumerate(work):
            kind, stage, microbatch, _ = action
            sources, targets = pipeline.sources[kind][stage], pipeline.targets[kind][stage]
            before = [Action(WAIT, s, microbatch, stage) for s in sources if placement[s] != device]
            if self._recomputes_before(action):
                # Other runtimes recompute inside backward, so only once the gradients are there.
                at = 0 if pipeline.target == OWN_RUNTIME else len(before)
                before.insert(at, Action(RECOMPUTE, stage, microbatch))
            actions += [*self._receives[device][slot], *send_waits[slot], *before, action]
            actions += [
                Action(SEND, stage, microbatch, t) for t in targets if placement[t] != device
            ]
        return actions + send_waits[len(work)]
