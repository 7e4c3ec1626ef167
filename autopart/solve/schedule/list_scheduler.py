"""The list scheduler: runs a policy in time, and writes down the result with its transfers."""

import bisect
import itertools
import math

import numpy as np

from autopart.ir.schedule import BACKWARD, FORWARD, INPUT_GRADIENT, RECOMPUTE, Action
from autopart.ir.targets import OWN_RUNTIME
from autopart.solve.cost.action_table import CODES, RECEIVE, SEND, WAIT, ActionTable
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.schedule.tasks import NO_TASK, Policy, Progress, Tasks
from autopart.solve.simulate.event_engine import EventEngine
from autopart.solve.simulate.player import Playback

_BACKWARDS = [CODES[BACKWARD], CODES[INPUT_GRADIENT]]
# What a device does from the end of one forward or backward to the end of the next, in order.
_SENDS, _RECEIVES, _SEND_WAITS, _EARLY_RECOMPUTE, _INPUT_WAITS, _LATE_RECOMPUTE, _WORK = range(7)


class ListScheduler:
    """Whenever a device is idle, asks a policy what it does next, and adds the transfers.

    Each device posts its sends and receives in the order in which this run makes the messages,
    which is the one global order. A receive comes before the action during which its message is
    sent, and a send is waited for only after it has arrived. Where there is other work, a device
    may be `margin` seconds late and hold up no other.
    """

    def __init__(
        self,
        pipeline: CostedPipeline,
        policy: Policy,
        margin: float = 0.0,
        bounds: tuple[Progress, Progress] | None = None,
    ) -> None:
        """`bounds` are where the work starts and stops, unless it is one whole step."""
        self._pipeline, self._margin = pipeline, margin
        nothing = Progress.even(pipeline, 0, 0)
        self._start, self._stop = bounds or (nothing, nothing.after(pipeline.microbatches))
        self._engine, self._tasks = EventEngine(pipeline), Tasks(pipeline)
        self._is_recomputed = np.array([stage.recompute for stage in pipeline.stages])
        self._recomputation = np.zeros_like(self._engine.seconds)  # before each kind of action
        again = self._engine.seconds[:, CODES[RECOMPUTE]] * self._is_recomputed
        self._recomputation[:, _BACKWARDS] = again[:, None]
        self._seconds = self._engine.seconds + self._recomputation
        # By device. Slot n is the gap before its nth forward or backward.
        self._work: list[list[int]] = [[] for _ in range(pipeline.pp_size)]
        self._starts: list[list[float]] = [[] for _ in self._work]
        self._ends: list[list[float]] = [[] for _ in self._work]
        # In the global order: each one's edge, sending task, receiver's slot and arrival.
        self._transfers: list[float] = []
        self._run(policy)

    def _run(self, policy: Policy) -> None:
        pipeline, engine, margin = self._pipeline, self._engine, self._margin
        add, take, transfer, choose = engine.add, engine.take, engine.transfer, policy.choose
        work, starts, ends, transfers = self._work, self._starts, self._ends, self._transfers
        stride, seconds = self._tasks.stride, self._seconds.ravel().tolist()
        # autopart's runtime recomputes a stage while its gradients are on their way.
        early = (self._recomputation * (pipeline.target == OWN_RUNTIME)).ravel().tolist()
        missing, ready = self._tasks.inputs(self._start, self._stop)
        latest, readers = [0.0] * len(ready), self._tasks.readers(engine.edges)
        # On a GPU a posted receive is a kernel that takes processors from the work beside it.
        lead, to_wake = 0.0 if pipeline.is_gpu else margin, policy.to_wake
        running_until, last_send = [-math.inf] * len(work), [0] * len(work)
        tickets, added = itertools.count(), self._added_seconds()
        for device in range(len(work)):
            add((0.0, next(tickets), device, NO_TASK))

        while engine.queue:
            now, _, device, task = take()
            if task != NO_TASK:
                running_until[device] = -math.inf
                ends[device].append(now)
                for offset, other, edge in readers[task // stride]:
                    time, reader = now, task + offset
                    if other != device:
                        time, slot = transfer(edge, now) + margin, len(ends[other])
                        if lead:
                            last_send[device] = len(ends[device])
                            slot = max(bisect.bisect(ends[other], now - lead), last_send[other])
                        transfers += (edge, task, slot, time)
                    if time < latest[reader]:
                        time = latest[reader]
                    if missing[reader] > 1:
                        missing[reader] -= 1
                        latest[reader] = time
                        continue
                    ready[reader] = time
                    # A device that is busy until then will look for work by itself.
                    if running_until[other] < time and (other != device or time > now):
                        add((time, next(tickets), other, NO_TASK))
            elif running_until[device] >= now:
                continue
            if (task := choose(device, now, ready)) == NO_TASK:
                continue
            work[device].append(task)
            start = now
            if early[task // stride]:
                start = max(now - early[task // stride], ends[device][-1] if ends[device] else 0.0)
            starts[device].append(start)
            running_until[device] = end = start + seconds[task // stride] + added.get(task, 0.0)
            add((end, next(tickets), device, task))
            while to_wake:
                add((now, next(tickets), to_wake.pop(), NO_TASK))

    def _added_seconds(self) -> dict[int, float]:
        """Return what single tasks take beyond the time of their kind."""
        return {}

    def playback(self) -> Playback:
        """Return this run's own times.

        With no margin they are the simulator's, except that two transfers of the same moment may
        take a link in the other order.
        """
        runs = zip(self._starts, self._ends, strict=True)
        busy = [sum(ends) - sum(starts) for starts, ends in runs]
        last = [ends[-1] for ends in self._ends]
        return Playback(max(last), busy, np.subtract(last, busy).tolist(), [], [])

    def actions(self) -> list[list[Action]]:
        return self.table().actions()

    def table(self) -> ActionTable:
        return self._timed_table()[0]

    def _timed_table(self) -> tuple[ActionTable, np.ndarray]:
        """Also return for each row when its work ends or its message is sent, or else -1."""
        pipeline, edges = self._pipeline, self._engine.edges
        counts = np.array([len(own) for own in self._work])
        task = np.fromiter(itertools.chain(*self._work), int, counts.sum())
        stage, kind, microbatch = self._tasks.parts(task)
        device = np.repeat(np.arange(len(counts)), counts)
        # Slots are numbered through all devices, each of which has one more after its last action.
        first_slot, slot = np.cumsum([0, *(counts + 1)]), np.arange(len(task)) + device
        is_backward = np.isin(kind, _BACKWARDS)
        slot_of = np.zeros(self._tasks.count, int)
        slot_of[task] = slot
        slot_of[self._tasks.number(stage, CODES[BACKWARD], microbatch)[is_backward]] = slot[
            is_backward
        ]

        *numbers, arrival = np.array(self._transfers).reshape(-1, 4).T
        edge, sender, received_in = (column.astype(int) for column in numbers)
        source, target = np.array(edges, int).reshape(-1, 2)[edge].T
        placement, carried = np.array(pipeline.placement), sender % self._tasks.stride
        sent_in, received_in = slot_of[sender] + 1, first_slot[placement[target]] + received_in
        direction = np.where(source < target, CODES[FORWARD], CODES[BACKWARD])
        # What a period leaves unread, the next reads as the earlier step's.
        stops = np.array(self._stop)[(source > target).astype(int), target]
        read = np.where(carried < stops, carried, carried - pipeline.microbatches)
        read_in = slot_of[self._tasks.number(target, direction, read)]
        ended = np.zeros(self._tasks.count)
        ended[task] = np.fromiter(itertools.chain(*self._ends), float, len(task))
        arrived_in, home = np.zeros(len(edge), int), placement[source]
        for own, starts in enumerate(self._starts):
            sent = np.flatnonzero(home == own)
            arrived_in[sent] = first_slot[own] + np.searchsorted(starts, arrival[sent])
        # One action later than needed, so that a slightly late receiver stalls nobody.
        waited_in = np.minimum(np.maximum(arrived_in, sent_in) + 1, first_slot[home + 1] - 1)

        # Other runtimes recompute inside backward, so only once the gradients are there.
        recompute_turn = _EARLY_RECOMPUTE if pipeline.target == OWN_RUNTIME else _LATE_RECOMPUTE
        again = np.flatnonzero(is_backward & self._is_recomputed[stage])
        by_source = np.argsort(edge, kind="stable")
        groups: list[tuple[np.ndarray | int, ...]] = [
            (slot, _WORK, kind, stage, microbatch, task),
            (slot[again], recompute_turn, CODES[RECOMPUTE], stage[again], microbatch[again], -1),
            (sent_in, _SENDS, SEND, edge, carried, sender),
            (received_in, _RECEIVES, RECEIVE, edge, carried, sender),
            (waited_in, _SEND_WAITS, WAIT, edge, carried, -1),
            (read_in[by_source], _INPUT_WAITS, WAIT, edge[by_source], read[by_source], -1),
        ]
        slots, turns, *columns = np.hstack([np.broadcast_arrays(*group) for group in groups])
        order = np.argsort(slots * (_WORK + 1) + turns, kind="stable")
        kind, subject, microbatch, cause = (column[order] for column in columns)
        bounds = np.searchsorted(slots[order], first_slot).tolist()
        times = np.where(cause < 0, -1.0, ended[cause])
        return ActionTable(kind, subject, microbatch, bounds, edges), times
