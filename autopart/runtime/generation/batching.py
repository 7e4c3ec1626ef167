"""Continuous batching: prompts wait, join a group when it has room, and leave when done."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.errors import InputError
from autopart.ir.generation import CacheLayout
from autopart.ops.dtypes import dtype_name
from autopart.runtime.generation.cache import Work
from autopart.runtime.generation.driver import Driver
from autopart.runtime.generation.limits import Limits
from autopart.runtime.generation.progress import Progress, advance

_SHORTEST = 2  # of a prompt in a pass, since a trace does not hold for an axis of one
_REFILL = 0.25  # of a group. Each prefill holds up its other sequences, so prompts join in batches.


@dataclasses.dataclass
class _Group:
    number: int
    members: list[Progress] = dataclasses.field(default_factory=list)
    owners: dict[int, Progress] = dataclasses.field(default_factory=dict)  # of the cache's rows
    in_pass: list[Progress] = dataclasses.field(default_factory=list)
    first_row: int = 0  # of that pass
    is_filling: bool = True


class Batcher:
    """Completes some prompts. All their searches have the same `width`."""

    def __init__(self, driver: Driver, limits: Limits, prompts: Sequence[Progress]) -> None:
        self._driver, self._limits = driver, limits
        self._layout: CacheLayout = driver.passes.layout
        taken = {given.name for given in driver.passes.prefill.variant.inputs}
        names = (self._layout.prefix + n for n in ("input_ids", "attention_mask", "position_ids"))
        self._names = [name for name in names if name in taken]  # the positions may be lacking
        self._width = prompts[0].search.width
        self._in_lockstep = prompts[0].search.in_lockstep
        # An encoder-decoder reads its prompts token by token, and lockstep needs them to end alike.
        if self._layout.ignores_padding and not (self._in_lockstep and self._layout.source):
            for each in prompts:
                each.prompt = each.prompt.without_left_padding()
        self._waiting = collections.deque(sorted(prompts, key=_prefill_length, reverse=True))
        if isinstance(features := prompts[0].prompt.source, Tensor):
            self._check_features(features)
        self._capacities = self._capacities_for(prompts)
        count, self._most_members = self._arrangement(prompts)
        self._groups = [_Group(number) for number in range(count)]

    def _check_features(self, features: Tensor) -> None:
        inputs = self._driver.passes.prefill.variant.inputs
        (given,) = (each for each in inputs if each.name == self._layout.source)
        dtype, shape = dtype_name(features.dtype), list(features.shape)
        if (dtype, shape) != (given.dtype, planned := list(given.shape[1:])):
            raise InputError(
                f"Each row of {given.name} must be {given.dtype} {planned}, and is {dtype} {shape}."
            )

    def _capacities_for(self, prompts: Sequence[Progress]) -> dict[str, int]:
        limits, source = self._limits, max(each.source_length for each in prompts)
        longest = max(prompts, key=lambda each: len(each.prompt.tokens) + each.search.most_steps)
        length, steps = len(longest.prompt.tokens), longest.search.most_steps
        if problem := limits.why_too_long(length, steps, source):
            raise InputError(f"A prompt {problem}")
        return self._layout.capacities(max(length + steps - 1, _SHORTEST), max(source, _SHORTEST))

    def _arrangement(self, prompts: Sequence[Progress]) -> tuple[int, int]:
        """Return the number of groups, and the prompts in each."""
        limits, search, count = self._limits, prompts[0].search, len(prompts)
        sizes = self._driver.passes.row_bytes(self._capacities).items()
        rows = max(int(min(limits.room[at] / size for at, size in sizes if size)), 1)
        fitting = rows // self._width
        if fitting < (needed := count if self._in_lockstep else 1):
            why = " With these processors or scores all must be in flight." if needed > 1 else ""
            raise InputError(
                f"The cache has room for {rows} sequences, and this call needs "
                f"{needed * self._width}.{why} Give fewer prompts or beams at once."
            )
        size = max(limits.group_size // self._width, 1)
        at_once = min(count, fitting, limits.groups * size)
        if (self._in_lockstep or search.reads_whole_batch) and count <= fitting:
            at_once = count
        groups = min(max(limits.groups, math.ceil(at_once / size)), at_once)
        return groups, math.ceil(at_once / groups) if at_once == count else at_once // groups

    def run(self, on_finished: Callable[[int], None]) -> None:
        for group in self._groups:
            self._go_on(group)
        while self._driver.is_busy:
            ended = [self._took(self._groups[g], logits) for g, logits in self._driver.results()]
            if self._in_lockstep:
                for group in ended:
                    self._go_on(group)
                ended = [] if self._driver.is_busy else self._groups
            advance([each for group in ended for each in group.members])
            for group in ended:
                before = len(group.members)
                group.members = [each for each in group.members if not each.is_finished]
                on_finished(before - len(group.members))
                self._go_on(group)

    def _took(self, group: _Group, logits: Tensor) -> _Group:
        for each in group.in_pass:
            each.take(logits, [row - group.first_row for row in each.rows])
        return group

    def _go_on(self, group: _Group) -> None:
        """Submit a group's next pass, unless it is empty or waits for the others' logits."""
        joining = self._joining(group)
        if not joining and all(each.logits is not None for each in group.members):
            return
        moves = _packed(group)
        group.first_row = rows = len(group.owners)
        if joining:
            for row, each in enumerate(joining, start=rows):
                each.rows, group.owners[row] = [row], each
            group.members += joining
            inputs, lengths = self._prefill(joining)
        else:
            group.first_row = 0
            inputs, lengths = self._decode(group)
        group.in_pass = joining or list(group.members)
        most_rows, own = self._most_members * self._width, range(group.first_row, len(group.owners))
        self._driver.submit(
            Work(
                group.number,
                most_rows,
                self._capacities,
                moves,
                bool(joining),
                own,
                lengths,
                inputs,
            )
        )

    def _joining(self, group: _Group) -> list[Progress]:
        """Take the waiting prompts for the group's next prefill, if it is to have one."""
        waiting, free = self._waiting, self._most_members - len(group.members)
        group.is_filling |= free >= min(_REFILL * self._most_members, len(waiting))
        joining: list[Progress] = []
        while group.is_filling and waiting and len(joining) < free:
            if (
                joining
                and (len(joining) + 1) * _prefill_length(joining[0]) > self._limits.prefill_tokens
            ):
                break
            # Where padding would change the result, all rows of a group have the same length.
            others = {
                each.length or self._first_length(each) for each in (*group.members, *joining)
            }
            if not self._layout.ignores_padding and others - {self._first_length(waiting[0])}:
                break
            joining.append(waiting.popleft())
        group.is_filling = bool(joining) and len(joining) < free
        return joining

    def _first_length(self, each: Progress) -> int:
        return 1 if self._layout.source else len(each.prompt.tokens)

    def _prefill(self, joining: Sequence[Progress]) -> tuple[dict[str, Any], dict[str, int]]:
        layout, prompts = self._layout, [each.prompt for each in joining]
        for each in joining:
            each.length = self._first_length(each)
        total = max(each.length for each in joining)
        if layout.ignores_padding and not layout.source:
            total = max(total, _SHORTEST)
        own = zip(
            self._names,
            zip(*((p.tokens, p.mask, p.positions) for p in prompts), strict=True),
            strict=False,
        )
        inputs: dict[str, Any] = {
            name: [[0] * (total - len(row)) + row[:total] for row in rows] for name, rows in own
        }
        source = max(_SHORTEST, *(each.source_length for each in joining))
        sources: list[Any] = [each.source for each in prompts]
        if layout.source == "input_ids":
            masks: list[Any] = [each.source_mask for each in prompts]
            for name, rows in (("input_ids", sources), ("attention_mask", masks)):
                inputs[name] = [row + [0] * (source - len(row)) for row in rows]
        elif layout.source:
            inputs[layout.source] = torch.stack(sources)
        return inputs, layout.lengths(total, source)

    def _decode(self, group: _Group) -> tuple[dict[str, Any], dict[str, int]]:
        fed = {row: token for each in group.members for row, token in each.next_tokens().items()}
        columns = zip(
            self._names, zip(*(fed[row] for row in range(len(fed))), strict=True), strict=False
        )
        inputs = {name: [[item] for item in column] for name, column in columns}
        total = max(each.length for each in group.members)
        source = max(_SHORTEST, *(each.source_length for each in group.members))
        return inputs, self._layout.lengths(total, source)


def _prefill_length(each: Progress) -> int:
    source = each.prompt.source
    return source.shape[-1] if isinstance(source, Tensor) else len(source or each.prompt.tokens)


def _packed(group: _Group) -> list[tuple[int, int, bool]]:
    """Give the members the first rows of the cache, and return the copies that this takes.

    A row that is continued stays where it is if it can. So no row is both copied and replaced.
    """
    wanted = [(each, at, row) for each in group.members for at, row in enumerate(each.rows)]
    owners: dict[int, Progress] = {}
    displaced = []
    for each, at, row in wanted:
        if row < len(wanted) and row not in owners:
            owners[row] = each
        else:
            displaced.append((each, at, row))
    moves = []
    free = sorted(set(range(len(wanted))) - owners.keys())
    for (each, at, row), target in zip(displaced, free, strict=True):
        moves.append((target, row, group.owners.get(target) is not each))
        each.rows[at], owners[target] = target, each
    group.owners = owners
    return moves
