"""The schedule of an asynchronous pipeline, and the proof that it holds across steps.

It is one *period*, which every device repeats. A period finishes the *earlier* step and starts the
*later* one. With M microbatches in a step, those of the later are numbered from M.

Three actions close the earlier step. `sum` posts the sums of its shared gradients, `norm` waits for
those and posts the sum of the squares, and `update` waits for that. A device works on between them.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal

from autopart.ir import schedule
from autopart.ir.files import Record, require
from autopart.ir.schedule import CLOSING, FORWARD, NORM, SUM, TRANSFERS, UPDATE, Action

StaleRule = Literal["", "two-versions", "prediction"]  # none is synchronous
TWO_VERSIONS: StaleRule = "two-versions"
PREDICTION: StaleRule = "prediction"
STALE_RULES = (TWO_VERSIONS, PREDICTION)


class PeriodTimes(Record, frozen=True):
    """The seconds of what a period has beside the stages' passes and transfers."""

    closing: tuple[tuple[float, float, float], ...]  # of each device's three closing actions
    sharing: tuple[int, ...]  # the devices that have gradients to sum
    sum_latency: float  # from the last post to the result, as is the next
    norm_latency: float
    prediction: tuple[float, ...]  # that each stage adds to a forward of the later step


def one_step(actions: Sequence[Action], microbatches: int) -> list[Action]:
    """Return a device's actions for a step that overlaps no other."""
    later = (each for each in actions if each.microbatch >= microbatches)
    return [
        *(each._replace(microbatch=each.microbatch - microbatches) for each in later),
        *(each for each in actions if 0 <= each.microbatch < microbatches),
    ]


def early_forwards(actions: Iterable[Iterable[Action]], microbatches: int) -> list[int]:
    """Return how many forwards each stage runs before the update of the step before."""
    forwards = [each for own in actions for each in own if each.kind == FORWARD]
    counts = [0] * (max(each.stage for each in forwards) + 1)
    for each in forwards:
        counts[each.stage] += each.microbatch >= microbatches
    return counts


def check(
    actions: Sequence[Sequence[Action]],
    placement: Sequence[int],
    edges: Iterable[tuple[int, int]],
    microbatches: int,
    rule: StaleRule,
) -> None:
    """Raise `ValueError` unless any number of periods do all the work, and always finish.

    Each period must end even if every post blocks until all its peers'. The periods' global orders
    then join into one. Filling and draining only leave actions out, which keeps that order.
    """
    for device, own in enumerate(actions):
        _check_device(device, own, microbatches, rule)
    steps = [one_step(own, microbatches) for own in actions]
    try:
        schedule.check(steps, placement, edges, microbatches)
    except schedule.PostOrderError as error:  # moving receives would not mend a period
        raise ValueError(str(error)) from None
    for stretches in zip(*map(_stretches, actions), strict=True):
        blocked = schedule.stuck(stretches, blocking=(schedule.SEND, schedule.RECEIVE))
        require(not blocked, f"a period's posts follow no one global order, with {blocked}")


def _stretches(actions: Sequence[Action]) -> list[Sequence[Action]]:
    """Return what comes before each closing action. All devices meet at the first two."""
    bounds = [0, *(actions.index(Action(kind)) for kind in CLOSING)]
    return [actions[start:stop] for start, stop in itertools.pairwise(bounds)]


def _check_device(device: int, actions: Sequence[Action], count: int, rule: StaleRule) -> None:
    closing = tuple(each.kind for each in actions if each.kind in CLOSING)
    require(
        closing == CLOSING and actions[-1].kind == UPDATE,
        f"device {device} must do {SUM} and {NORM} once each, and end with {UPDATE}",
    )
    begun: set[tuple[int, bool]] = set()  # each stage's directions in the later step
    is_summed = False
    for action in (each for each in actions if each.kind not in (*TRANSFERS, NORM, UPDATE)):
        direction = action.stage, action.is_forward
        if action.kind == SUM:
            is_summed = True
        elif action.microbatch < count:
            require(not is_summed, f"device {device} must do {action} before {SUM}")
            # Or a stage would need room for two steps' gradients beside two versions.
            require(direction not in begun, f"{action} must come before the later step's")
        else:
            is_allowed = action.is_forward or rule == TWO_VERSIONS
            require(is_allowed, f"with one version of the weights, {action} must wait for {UPDATE}")
            begun.add(direction)
