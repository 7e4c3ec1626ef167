"""What each device does in a step, in order, and the proof that it cannot deadlock."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autopart.ir.files import Record, require

FORWARD, RECOMPUTE, BACKWARD, INPUT_HALF, WEIGHT_HALF = "F", "R", "B", "I", "W"
SEND, RECEIVE, WAIT = "send", "recv", "wait"
TRANSFERS = (SEND, RECEIVE, WAIT)

_TOKEN = re.compile(r"([FRBIW])(\d+)\.(\d+)|(send|recv|wait)(\d+)>(\d+)\.(\d+)")
WORDS = {
    FORWARD: "forward",
    RECOMPUTE: "recomputation",
    BACKWARD: "backward",
    INPUT_HALF: "input gradients",
    WEIGHT_HALF: "weight gradients",
}
_LIFE_CYCLES = {"FB", "FIW", "FRB", "FRIW"}

Message = tuple[int, int, int]  # from which stage, to which stage, for which microbatch


class PostOrderError(ValueError):
    """The actions are sound, except that their sends and receives follow no one global order."""


class Action(NamedTuple):
    """Written `F2.0`, or for a transfer `send2>3.0`. One to an earlier stage carries gradients."""

    kind: str
    stage: int
    microbatch: int
    target: int = -1

    def __str__(self) -> str:
        arrow = f">{self.target}" if self.kind in TRANSFERS else ""
        return f"{self.kind}{self.stage}{arrow}.{self.microbatch}"

    @property
    def words(self) -> str:
        return f"{WORDS.get(self.kind, 'a transfer')} of microbatch {self.microbatch}"

    @property
    def message(self) -> Message:
        return self.stage, self.target, self.microbatch

    @property
    def is_forward(self) -> bool:
        return self.kind == FORWARD or self.target > self.stage

    @classmethod
    def parse(cls, token: str) -> "Action":
        match = _TOKEN.fullmatch(token)
        if match is None:
            raise ValueError(f"{token!r} is not an action")
        if match[1]:
            return cls(match[1], int(match[2]), int(match[3]))
        return cls(match[4], int(match[5]), int(match[7]), int(match[6]))


class Event(NamedTuple):
    """An action as the simulator plays it. A send stands for its whole transfer."""

    device: int
    action: Action
    start: float
    stop: float


class Schedule(Record, frozen=True):
    name: str
    microbatches: int  # that one replica runs
    devices: tuple[str, ...] = ()  # each one's actions, separated by spaces

    @classmethod
    def of(cls, name: str, microbatches: int, actions: Iterable[Iterable[Action]]) -> "Schedule":
        return cls(name, microbatches, tuple(" ".join(map(str, each)) for each in actions))

    def actions(self) -> list[list[Action]]:
        return [[Action.parse(token) for token in line.split()] for line in self.devices]


def resized(actions: Sequence[Action], planned: int, wanted: int) -> list[Action]:
    """Return one device's actions for another number of microbatches.

    Leaving microbatches out, and running the schedule several times over, both keep its global
    order of posts and its memory.
    """
    return [
        action._replace(microbatch=action.microbatch + first)
        for first in range(0, wanted, planned)
        for action in actions
        if action.microbatch + first < wanted
    ]


def check(
    actions: Sequence[Sequence[Action]],
    placement: Sequence[int],
    edges: Iterable[tuple[int, int]],
    microbatches: int,
    backward: bool = True,
) -> None:
    """Raise `ValueError` unless the actions do all the work once, in order, and always finish.

    `edges` are the pairs of stages between which values or gradients flow. A `PostOrderError` says
    that all else is sound, so that moving the receives mends it.
    """
    incoming: list[list[int]] = [[] for _ in placement]
    outgoing: list[list[int]] = [[] for _ in placement]
    for source, target in edges:
        if backward or source < target:
            incoming[target].append(source)
            outgoing[source].append(target)
    for device, own in enumerate(actions):
        _check_device(device, own, placement, incoming, outgoing, microbatches, backward)
    if stuck := _stuck_if_posts_block(actions):
        _check_progress(actions, placement)
        raise PostOrderError(
            f"the sends and receives follow no one global order, with {' and '.join(stuck[:4])}"
        )


def _stuck_if_posts_block(actions: Sequence[Sequence[Action]]) -> list[str]:
    """Return where devices stop for good if each send and receive blocks until its peer's.

    If none does, the order in which the pairs met is one global order of posts. The schedule then
    ends on any transport, since one that blocks less only lets a device go on sooner.
    """
    posts = [(a for a in own if a.kind in (SEND, RECEIVE)) for own in actions]
    blocked: dict[Message, tuple[int, Action]] = {}
    runnable = list(range(len(actions)))
    while runnable:
        device = runnable.pop()
        for post in posts[device]:
            if post.message not in blocked:
                blocked[post.message] = device, post
                break
            runnable.append(blocked.pop(post.message)[0])
    return [f"device {device} at {post}" for device, post in sorted(blocked.values())]


def _check_device(
    device: int,
    actions: Sequence[Action],
    placement: Sequence[int],
    incoming: list[list[int]],
    outgoing: list[list[int]],
    microbatches: int,
    backward: bool,
) -> None:
    history: dict[tuple[int, int], str] = collections.defaultdict(str)
    unsent: set[Message] = set()
    posted: set[Message] = set()
    arrived: set[Message] = set()
    for action in actions:
        kind, stage, microbatch, target = action
        valid = stage < len(placement) > target and microbatch < microbatches
        if valid and kind == SEND:
            valid = action.message in unsent
            unsent.discard(action.message)
            posted.add(action.message)
        elif valid and kind == RECEIVE:
            valid = placement[target] == device != placement[stage] and stage in incoming[target]
            valid &= action.message not in posted
            posted.add(action.message)
        elif valid and kind == WAIT:
            valid = action.message in posted
            posted.discard(action.message)
            if placement[target] == device:
                arrived.add(action.message)
        elif valid:
            valid = placement[stage] == device
            history[stage, microbatch] += kind
            if kind == FORWARD and microbatch:  # outputs are joined in the order that they are made
                require(history[stage, microbatch - 1], f"{action} is out of order")
            if kind not in (RECOMPUTE, WEIGHT_HALF):
                forward = kind == FORWARD
                needed = {(s, stage, microbatch) for s in incoming[stage] if (s < stage) == forward}
                valid &= needed <= arrived
                arrived -= needed
                for other in outgoing[stage]:
                    if (other > stage) == forward:
                        pool = arrived if placement[other] == device else unsent
                        pool.add((stage, other, microbatch))
        require(valid, f"device {device} cannot do {action} at that point")
    for stage in (stage for stage, home in enumerate(placement) if home == device):
        for microbatch in range(microbatches):
            done = history[stage, microbatch]
            require(
                done in _LIFE_CYCLES if backward else done == FORWARD,
                f"stage {stage} does {done or 'nothing'} on microbatch {microbatch}",
            )
    for source, target, microbatch in sorted(unsent | posted | arrived):
        raise ValueError(
            f"device {device} leaves the transfer {source}>{target}.{microbatch} unfinished"
        )


def _check_progress(actions: Sequence[Sequence[Action]], placement: Sequence[int]) -> None:
    """Raise if the transfers fail even where a post never blocks.

    Each direction between two devices is one channel. Its messages have no tags and are matched in
    order, and a send is not done until its receive has been posted.
    """
    channels: dict[tuple[str, int, int], list[Message]] = collections.defaultdict(list)
    for own in actions:
        for action in own:
            if action.kind in (SEND, RECEIVE):
                ends = placement[action.stage], placement[action.target]
                channels[action.kind, *ends].append(action.message)
    for _, source, target in list(channels):
        in_order = channels[SEND, source, target] == channels[RECEIVE, source, target]
        require(in_order, f"device {target} receives from {source} in another order than it sends")

    posts: collections.Counter[Message] = collections.Counter()
    positions = [0] * len(actions)
    waiting: dict[Message, int] = {}
    runnable = list(range(len(actions)))
    while runnable:
        device = runnable.pop()
        while positions[device] < len(actions[device]):
            action = actions[device][positions[device]]
            if action.kind == WAIT and posts[action.message] < 2:
                waiting[action.message] = device
                break
            if action.kind in (SEND, RECEIVE):
                posts[action.message] += 1
                if action.message in waiting:
                    runnable.append(waiting.pop(action.message))
            positions[device] += 1
    stuck = [f"device {d} at {actions[d][positions[d]]}" for d in sorted(waiting.values())]
    require(not stuck, f"the schedule deadlocks, with {' and '.join(stuck[:4])}")
