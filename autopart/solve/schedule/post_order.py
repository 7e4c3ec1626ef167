"""Giving one global order of posts to actions that lack it, by moving their receives alone."""

import collections
from collections.abc import Mapping, Sequence

from autopart.ir.schedule import RECEIVE, SEND, WAIT, Action, Message
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.simulate.simulator import play


def in_global_order(
    pipeline: CostedPipeline, actions: Sequence[Sequence[Action]]
) -> list[list[Action]]:
    """Order all posts by the simulated time of their sends. The actions must not deadlock."""
    sends = play(pipeline, actions, record=True).posts
    turns = {send.message: turn for turn, send in enumerate(sends)}
    return [_with_receives_in_turn(own, turns) for own in actions]


def _with_receives_in_turn(actions: Sequence[Action], turns: Mapping[Message, int]) -> list[Action]:
    """A receive stays as near to where it was as its turn allows."""
    posts = (action for action in actions if action.kind in (SEND, RECEIVE))
    unposted = collections.deque(sorted(posts, key=lambda post: turns[post.message]))
    passed: set[Action] = set()  # the receives whose old position has been reached
    result: list[Action] = []
    for action in actions:
        if action.kind in (SEND, WAIT):
            while unposted and turns[unposted[0].message] <= turns[action.message]:
                result.append(unposted.popleft())
        if action.kind == RECEIVE:
            passed.add(action)
        elif action.kind != SEND:
            result.append(action)
        while unposted and unposted[0] in passed:
            result.append(unposted.popleft())
    return result
