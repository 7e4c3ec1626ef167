"""Which `torch.autocast` each part of a method runs under."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from autopart.codegen.frames import Item, ops_of
from autopart.codegen.statements import Statement
from autopart.pysource.module_lines import indented

State = str | None  # autocast's dtype, "" where it is off, or None where any will do


def state_for(item: Item, outer: str) -> State:
    """Return the state to run an item under. A method of several is called under the outer one."""
    states = {op.autocast for op in ops_of(item) if op.heeds_autocast}
    return outer if len(states) > 1 else next(iter(states), None)


def first_state(states: Iterable[State]) -> State:
    return next((state for state in states if state is not None), None)


def runs(statements: Sequence[Statement], usual: str) -> Iterator[tuple[str, list[Statement]]]:
    """Group statements by their state. One that has none joins a region only from inside it."""
    states = [statement.autocast for statement in statements]

    def settled(at: int) -> str:
        before, after = first_state(reversed(states[: at + 1])), first_state(states[at:])
        return before if before is not None and before == after else usual

    for state, positions in itertools.groupby(range(len(statements)), key=settled):
        yield state, [statements[at] for at in positions]


def region(state: str, device: str, body: list[str]) -> list[str]:
    # A cached cast would outlive an update of its weight, or a forward pass without gradients.
    settings = f"torch.{state}, cache_enabled=False" if state else "enabled=False"
    return [f"with torch.autocast({device}.type, {settings}):", *indented(body)]
