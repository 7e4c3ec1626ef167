"""A schedule as arrays: the form in which the solver makes, times and sizes thousands of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from autopart.ir import schedule
from autopart.ir.schedule import Action
from autopart.solve.cost.costed_pipeline import CostedPipeline

WORK_KINDS = (
    schedule.FORWARD,
    schedule.RECOMPUTE,
    schedule.BACKWARD,
    schedule.INPUT_GRADIENT,
    schedule.WEIGHT_GRADIENT,
)
KINDS = (*WORK_KINDS, *schedule.TRANSFERS)
CODES = {kind: code for code, kind in enumerate(KINDS)}
SEND, RECEIVE, WAIT = (CODES[kind] for kind in schedule.TRANSFERS)

Actions = Sequence[Sequence[Action]]  # each device's
Item = TypeVar("Item")


class ActionTable(NamedTuple):
    """A row for each action, device after device."""

    kind: np.ndarray  # an index into `KINDS`
    subject: np.ndarray  # the stage that works, or for a transfer an index into `edges`
    microbatch: np.ndarray
    bounds: list[int]  # each device's first row, and then the number of rows
    edges: list[tuple[int, int]]  # those of its pipeline, sorted
    # In a period, the rows before which each device does its closing actions. Those have none.
    closing: Sequence[Sequence[int]] = ()

    @classmethod
    def of(cls, pipeline: CostedPipeline, actions: "Actions | ActionTable") -> "ActionTable":
        if isinstance(actions, ActionTable):
            return actions
        edges = sorted(pipeline.edges)
        numbers = {ends: number for number, ends in enumerate(edges)}
        rows: list[Action] = []
        bounds, closing = [0], []
        for own in actions:
            marks = [at for at, action in enumerate(own) if action.kind in schedule.CLOSING]
            closing += [[len(rows) + at - n for n, at in enumerate(marks)]] if marks else []
            rows += (action for action in own if action.kind not in schedule.CLOSING)
            bounds.append(len(rows))
        return cls(
            np.array([CODES[row.kind] for row in rows], int),
            np.array([s if target < 0 else numbers[s, target] for _, s, _, target in rows], int),
            np.array([row.microbatch for row in rows], int),
            bounds,
            edges,
            closing,
        )

    @property
    def size(self) -> int:
        return self.bounds[-1]

    @property
    def is_work(self) -> np.ndarray:
        return self.kind < SEND

    @property
    def device(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    def by_device(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise(self.bounds))

    def has(self, kind: str) -> bool:
        return bool((self.kind == CODES[kind]).any())

    def per_stage(self, kind: str, stages: int) -> list[int]:
        """Return how many actions of a kind of work each stage has."""
        found: list[int] = np.bincount(
            self.subject[self.kind == CODES[kind]], minlength=stages
        ).tolist()
        return found

    def lines(self) -> tuple[str, ...]:
        """Return each device's actions as a plan spells them."""
        codes, head_of = np.unique(self.subject * len(KINDS) + self.kind, return_inverse=True)
        heads = []
        for subject, kind in (divmod(code, len(KINDS)) for code in codes.tolist()):
            stage, target = (subject, -1) if kind < SEND else self.edges[subject]
            heads.append(str(Action(KINDS[kind], stage, 0, target)).removesuffix("0"))
        numbers = np.array([str(number) for number in range(self.microbatch.max() + 1)], object)
        tokens = np.array(heads, object)[head_of] + numbers[self.microbatch]
        return tuple(map(" ".join, self._with_closing(tokens.tolist(), str)))

    def actions(self) -> list[list[Action]]:
        return self._with_closing(self.rows(), Action)

    def rows(self) -> list[Action]:
        stage, target, moves = self.subject.copy(), np.full(self.size, -1), ~self.is_work
        stage[moves], target[moves] = np.array(self.edges, int).reshape(-1, 2)[stage[moves]].T
        columns = np.array(KINDS, object)[self.kind], stage, self.microbatch, target
        return list(map(Action._make, zip(*(column.tolist() for column in columns), strict=True)))

    def _with_closing(self, rows: list[Item], made: Callable[[str], Item]) -> list[list[Item]]:
        found = [rows[own] for own in self.by_device()]
        for own, first, marks in zip(found, self.bounds, self.closing, strict=False):
            for before, (kind, row) in enumerate(zip(schedule.CLOSING, marks, strict=True)):
                own.insert(row - first + before, made(kind))
        return found
