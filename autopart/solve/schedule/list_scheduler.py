"""Playing a policy out in time, and writing down the result with its transfers."""

import bisect
import collections
import heapq
import itertools

from autopart.ir.schedule import FORWARD, RECEIVE, RECOMPUTE, SEND, WAIT, WEIGHT_HALF, Action
from autopart.ir.targets import OWN_RUNTIME
from autopart.solve.cost.cost_model import CostedPipeline
from autopart.solve.schedule.orders import Policy
from autopart.solve.simulate.simulator import LinkQueues, durations


class ListScheduler:
    """Every transfer is posted and waited for at a point that this run shows to be safe.

    Each device posts its sends and receives in the order in which this run makes the messages,
    which is the one global order. A receive comes before the action during which its message is
    sent, and a send is waited for only after it has arrived.
    """

    def __init__(self, pipeline: CostedPipeline, policy: Policy, margin: float = 0.0) -> None:
        """Where there is other work, a device may be `margin` seconds late and hold up no other."""
        self._pipeline, self._policy, self._margin = pipeline, policy, margin
        # On a GPU a posted receive is a kernel that takes processors from the work beside it.
        self._lead = 0.0 if pipeline.is_gpu else margin
        self._links = LinkQueues(pipeline)
        stages, count = range(len(pipeline.stages)), pipeline.microbatches
        self._seconds = [durations(stage) for stage in pipeline.stages]
        # Indexed by [backward][stage][microbatch].
        self._missing = [
            [[len(pipeline.sources[s][back])] * count for s in stages] for back in (0, 1)
        ]
        self._arrival = [[[0.0] * count for _ in stages] for _ in (0, 1)]
        self._started: list[list[tuple[float, Action]]] = [[] for _ in range(pipeline.pp_size)]
        self._ended: list[list[float]] = [[] for _ in range(pipeline.pp_size)]
        self._after_last_send = [0] * pipeline.pp_size  # as a count of actions
        self._receives: list[dict[int, list[Action]]] = [
            collections.defaultdict(list) for _ in range(pipeline.pp_size)
        ]
        self._sends: list[list[tuple[float, int, Action]]] = [[] for _ in range(pipeline.pp_size)]
        self.step_time = self._run() + pipeline.exchange_seconds

    def _run(self) -> float:
        pipeline, missing, arrival = self._pipeline, self._missing, self._arrival
        now = 0.0

        def is_ready(backward: bool, stage: int, microbatch: int) -> bool:
            return (
                not missing[backward][stage][microbatch]
                and arrival[backward][stage][microbatch] <= now
            )

        order = itertools.count()
        events: list[tuple[float, int, int, Action | None]] = [
            (0.0, next(order), device, None) for device in range(pipeline.pp_size)
        ]
        running = [False] * pipeline.pp_size
        end = 0.0
        while events:
            now, _, device, finished = heapq.heappop(events)
            if finished:
                running[device], end = False, now
                self._ended[device].append(now)
                for time, other in self._hand_on(device, finished, now):
                    heapq.heappush(events, (time, next(order), other, None))
            if running[device] or not (action := self._policy.choose(device, is_ready)):
                continue
            seconds = self._seconds[action.stage]
            duration = seconds[action.kind]
            if (
                action.kind not in (FORWARD, WEIGHT_HALF)
                and pipeline.stages[action.stage].recompute
            ):
                duration += seconds[RECOMPUTE]
            running[device] = True
            self._started[device].append((now, action))
            heapq.heappush(events, (now + duration, next(order), device, action))
            if not pipeline.training:  # taking a microbatch frees a place at its sender
                for source in pipeline.sources[action.stage][0]:
                    heapq.heappush(events, (now, next(order), pipeline.placement[source], None))
        return end

    def _hand_on(self, device: int, action: Action, now: float) -> list[tuple[float, int]]:
        """Send an action's results, and return when which devices will have new work."""
        kind, stage, microbatch, _ = action
        backward, wakes = kind != FORWARD, []
        for target in self._pipeline.targets[stage][backward] if kind != WEIGHT_HALF else ():
            other, time = self._pipeline.placement[target], now
            if other != device:
                time = self._links.carry(stage, target, now) + self._margin
                ended = bisect.bisect(self._ended[other], now - self._lead)
                slot = max(ended, self._after_last_send[other])
                self._after_last_send[device] = len(self._started[device])
                self._receives[other][slot].append(Action(RECEIVE, stage, microbatch, target))
                sent = (time, len(self._started[device]), Action(WAIT, stage, microbatch, target))
                self._sends[device].append(sent)
            arrival, missing = self._arrival[backward][target], self._missing[backward][target]
            arrival[microbatch] = max(arrival[microbatch], time)
            missing[microbatch] -= 1
            if not missing[microbatch]:
                wakes.append((arrival[microbatch], other))
        return wakes

    def actions(self) -> list[list[Action]]:
        return [self._actions_of(device) for device in range(self._pipeline.pp_size)]

    def _actions_of(self, device: int) -> list[Action]:
        pipeline, placement, started = (
            self._pipeline,
            self._pipeline.placement,
            self._started[device],
        )
        starts = [time for time, _ in started]
        send_waits = collections.defaultdict(list)
        for arrival, next_slot, wait in self._sends[device]:
            # One action later than needed, so that a slightly late receiver stalls nobody.
            slot = max(bisect.bisect_left(starts, arrival), next_slot) + 1
            send_waits[min(slot, len(started))].append(wait)

        actions: list[Action] = []
        for slot, (_, action) in enumerate(started):
            kind, stage, microbatch, _ = action
            backward = kind != FORWARD
            actions += self._receives[device][slot] + send_waits[slot]
            if kind == WEIGHT_HALF:
                actions.append(action)
                continue
            is_recomputed = backward and pipeline.stages[stage].recompute
            again = [Action(RECOMPUTE, stage, microbatch)] * is_recomputed
            sources = (s for s in pipeline.sources[stage][backward] if placement[s] != device)
            waits = [Action(WAIT, source, microbatch, stage) for source in sources]
            # Other runtimes recompute inside backward, and so only once the gradients are there.
            actions += again + waits if pipeline.target == OWN_RUNTIME else waits + again
            actions.append(action)
            for target in pipeline.targets[stage][backward]:
                if placement[target] != device:
                    actions.append(Action(SEND, stage, microbatch, target))
        return actions + send_waits[len(started)]
