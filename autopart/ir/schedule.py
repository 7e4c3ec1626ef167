"""What each device does in a step, in order, and the proof that it cannot deadlock."""

import collections
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from autopart.ir.files import Record, require

FORWARD, RECOMPUTE, BACKWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "F", "R", "B", "I", "W"
SEND, RECEIVE, WAIT = "send", "recv", "wait"  # the first two *post* a transfer, without blocking
TRANSFERS = (SEND, RECEIVE, WAIT)
# What closes a step of an asynchronous pipeline, in this order: see `periods.py`.
SUM, NORM, UPDATE = CLOSING = ("sum", "norm", "update")

_HEAD = re.compile(r"([FRBIW])(\d+)|(send|recv|wait)(\d+)>(\d+)")  # a token up to its dot
WORDS = {
    FORWARD: "forward",
    RECOMPUTE: "recomputation",
    BACKWARD: "backward",
    INPUT_GRADIENT: "input gradients",
    WEIGHT_GRADIENT: "weight gradients",
    SUM: "summing shared gradients",
    NORM: "the gradient norm",
    UPDATE: "the update",
}
_LIFE_CYCLES = {"FB", "FIW", "FRB", "FRIW"}

Message = tuple[int, int, int]  # from which stage, to which stage, for which microbatch


class PostOrderError(ValueError):
    """The actions are sound, except that their sends and receives follow no one global order."""


class Action(NamedTuple):
    """One thing that a device does: `F2.0` is the forward of stage 2 on microbatch 0.

    `send2>3.0` is a transfer to the `target` stage 3. One to an earlier stage carries gradients.
    An action that closes a step is only its kind.
    """

    kind: str
    stage: int = -1
    microbatch: int = -1
    target: int = -1

    def __str__(self) -> str:
        if self.kind in CLOSING:
            return self.kind
        arrow = f">{self.target}" if self.kind in TRANSFERS else ""
        return f"{self.kind}{self.stage}{arrow}.{self.microbatch}"

    @property
    def words(self) -> str:
        if self.kind in CLOSING:
            return WORDS[self.kind]
        return f"{WORDS.get(self.kind, 'a transfer')} of microbatch {self.microbatch}"

    @property
    def message(self) -> Message:
        return self.stage, self.target, self.microbatch

    @property
    def is_forward(self) -> bool:
        return self.kind == FORWARD or self.target > self.stage

    @classmethod
    def parse(cls, token: str) -> "Action":
        head, _, microbatch = token.rpartition(".")
        if not (parts := _parsed_head(head)) or not microbatch.isdecimal():
            if token in CLOSING:
                return cls(token)
            raise ValueError(f"{token!r} is not an action")
        return tuple.__new__(cls, (parts[0], parts[1], int(microbatch), parts[2]))


@functools.lru_cache(maxsize=1024)
def _parsed_head(head: str) -> tuple[str, int, int] | None:
    """Return the kind, stage and target. A device has few of these, and many microbatches."""
    if (match := _HEAD.fullmatch(head)) is None:
        return None
    return (match[1], int(match[2]), -1) if match[1] else (match[3], int(match[4]), int(match[5]))


class Event(NamedTuple):
    """An action as the simulator plays it. A send stands for its whole transfer."""

    device: int
    action: Action
    start: float
    stop: float
    step: int = 0  # where steps overlap


class Schedule(Record, frozen=True):
    name: str
    microbatches: int  # that one replica runs
    devices: tuple[str, ...] = ()  # each one's actions, separated by spaces

    @classmethod
    def of(cls, name: str, microbatches: int, actions: Iterable[Iterable[Action]]) -> "Schedule":
        return cls(name, microbatches, tuple(" ".join(map(str, each)) for each in actions))

    def actions(self) -> list[list[Action]]:
        return [list(map(Action.parse, line.split())) for line in self.devices]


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
    for source, target in dict.fromkeys(edges):
        if backward or source < target:
            incoming[target].append(source)
            outgoing[source].append(target)
    for device, own in enumerate(actions):
        _check_device(device, own, placement, incoming, outgoing, microbatches, backward)
    # If it ends even where posts block, the order in which they met is one global order. It then
    # ends on any transport, since one that blocks less only lets a device go on sooner.
    if unordered := stuck(actions, blocking=(SEND, RECEIVE)):
        _check_channels(actions, placement)
        deadlocked = stuck(actions, blocking=(WAIT,))
        require(not deadlocked, f"the schedule deadlocks, with {deadlocked}")
        raise PostOrderError(f"the sends and receives follow no one global order, with {unordered}")


def stuck(actions: Sequence[Sequence[Action]], blocking: Collection[str]) -> str:
    """Say where devices stop for good, if these kinds block until both ends have posted.

    This does not run on the solver's event engine: the proof must hold whatever the timing.
    """
    kinds = {SEND, RECEIVE, *blocking}
    remaining = [iter([action for action in own if action[0] in kinds]) for own in actions]
    posts: dict[Message, int] = {}
    blocked: dict[Message, tuple[int, Action]] = {}
    runnable = list(range(len(actions)))
    while runnable:
        device = runnable.pop()
        for action in remaining[device]:
            kind, stage, microbatch, target = action
            count = posts.get(message := (stage, target, microbatch), 0)
            if kind != WAIT:
                posts[message] = count = count + 1
                if message in blocked:
                    runnable.append(blocked.pop(message)[0])
            if count < 2 and kind in blocking:
                blocked[message] = device, action
                break
    return " and ".join(f"device {d} at {action}" for d, action in sorted(blocked.values())[:4])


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
    stages = len(placement)
    for action in actions:
        kind, stage, microbatch, target = action
        message = stage, target, microbatch
        if not (0 <= stage < stages > target and microbatch < microbatches):
            valid = False
        elif kind == WAIT:
            valid = message in posted
            posted.discard(message)
            if placement[target] == device:
                arrived.add(message)
        elif kind == SEND:
            valid = message in unsent
            unsent.discard(message)
            posted.add(message)
        elif kind == RECEIVE:
            valid = placement[target] == device != placement[stage] and stage in incoming[target]
            valid &= message not in posted
            posted.add(message)
        else:
            valid, forward = placement[stage] == device, kind == FORWARD
            history[stage, microbatch] += kind
            if forward and microbatch and not history[stage, microbatch - 1]:
                raise ValueError(f"{action} is out of order")  # outputs are joined as they are made
            if kind not in (RECOMPUTE, WEIGHT_GRADIENT):
                for other in incoming[stage]:
                    if (other < stage) == forward:
                        valid &= (other, stage, microbatch) in arrived
                        arrived.discard((other, stage, microbatch))
                for other in outgoing[stage]:
                    if (other > stage) == forward:
                        pool = arrived if placement[other] == device else unsent
                        pool.add((stage, other, microbatch))
        if not valid:
            raise ValueError(f"device {device} cannot do {action} at that point")
    for stage in (stage for stage, home in enumerate(placement) if home == device):
        for microbatch in range(microbatches):
            done = history[stage, microbatch]
            if not (done in _LIFE_CYCLES if backward else done == FORWARD):
                raise ValueError(
                    f"stage {stage} does {done or 'nothing'} on microbatch {microbatch}"
                )
    for source, target, microbatch in sorted(unsent | posted | arrived):
        transfer = f"{source}>{target}.{microbatch}"
        raise ValueError(f"device {device} leaves the transfer {transfer} unfinished")


def _check_channels(actions: Sequence[Sequence[Action]], placement: Sequence[int]) -> None:
    """Raise unless two devices agree on the order of their messages, which have no tags."""
    channels: dict[tuple[str, int, int], list[Message]] = collections.defaultdict(list)
    for own in actions:
        for action in own:
            if action.kind in (SEND, RECEIVE):
                ends = placement[action.stage], placement[action.target]
                channels[action.kind, *ends].append(action.message)
    for _, source, target in list(channels):
        in_order = channels[SEND, source, target] == channels[RECEIVE, source, target]
        require(in_order, f"device {target} receives from {source} in another order than it sends")
