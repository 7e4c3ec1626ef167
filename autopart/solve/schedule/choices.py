"""Which orders are worth trying, given how much memory there is for activations."""

import math

from autopart.ir.named_schedules import ONE_F_ONE_B, V_HALF, V_MIN, ZB_H1, ZB_V
from autopart.solve.schedule.orders import GREEDY, ScheduleSettings

UNLIMITED_SLACK = 1e6
_V_ORDERS = ((ZB_V, 0.6, math.inf), (V_HALF, 0.3, 1.0), (V_MIN, -math.inf, 0.4))
_ROOMY = 2.0  # the slack from which a greedy order is not held back by memory


def greedy_orders(
    held: float, pp_size: int, microbatches: int, split: bool
) -> list[ScheduleSettings]:
    """Return settings for any placement, likeliest first. `held` whole microbatches would fit."""
    if held > microbatches:
        ample = ScheduleSettings(GREEDY, split, UNLIMITED_SLACK)
        return [ample._replace(feeds=True), ample]
    if (slack := _affordable_slack(held, pp_size)) > _ROOMY:
        roomy = ScheduleSettings(GREEDY, split, slack)
        return [roomy._replace(feeds=True), roomy._replace(eager=True), roomy]
    tight = ScheduleSettings(
        GREEDY, split, 1.4, eager=True, run_ahead=0.6, feeds=True, deferrals=1.5 if split else 0.0
    )
    return [tight, tight._replace(slack=1.55, deferrals=0.4 * tight.deferrals)]


def overlapping_orders(held: float, pp_size: int, microbatches: int) -> list[ScheduleSettings]:
    """As `greedy_orders`, for a period. That holds two steps, and has priorities of its own."""
    first = greedy_orders(held, pp_size, 2 * microbatches, True)[0]
    others = [first._replace(feeds=False), first._replace(split=False, deferrals=0.0)]
    if first.deferrals:
        others += [first._replace(slack=slack, deferrals=0.6) for slack in (1.1, 1.4)]
    return [first, *others]


def orders_in_a_line(greedy: ScheduleSettings) -> list[ScheduleSettings]:
    """Return the orders for one stage on each device, plainest first."""
    if not greedy.split:  # then none gains on 1F1B
        return [ScheduleSettings(ONE_F_ONE_B)]
    exact = greedy._replace(eager=True, feeds=False, exact_warm_up=True)
    named = map(ScheduleSettings, (ONE_F_ONE_B, ZB_H1))
    return [*named, greedy, exact, exact._replace(clears_way=True)]


def orders_in_a_v(held: float, pp_size: int) -> list[ScheduleSettings]:
    """Return the zero-bubble orders for two stages on each device that about suit the memory."""
    share = held / pp_size  # of what 1F1B's first device holds. Recomputation can double it.
    names = [name for name, least, most in _V_ORDERS if least <= share < most]
    return [ScheduleSettings(name) for name in names]


def _affordable_slack(held: float, pp_size: int) -> float:
    """At a slack of 1, the average stage holds half as many microbatches as there are devices."""
    return 0.8 * held / (pp_size / 2 + 1)
