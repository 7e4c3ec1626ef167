"""The numbering of a step's forwards and backwards, which the list scheduler and policies share."""

import math
from typing import Any, NamedTuple, Protocol

from autopart.ir.schedule import BACKWARD, FORWARD
from autopart.solve.cost.action_table import CODES, WORK_KINDS
from autopart.solve.cost.costed_pipeline import CostedPipeline

NO_TASK = -1


class Policy(Protocol):
    to_wake: list[int]  # the devices that its last choice may have given work, other than by a send

    def choose(self, device: int, now: float, ready: list[float]) -> int:
        """Return the task that an idle device starts now, or `NO_TASK` to let it wait.

        `ready` has the time at which each forward and unsplit backward has all its inputs. That is
        infinity while some have not been sent.
        """


class Progress(NamedTuple):
    """How many microbatches each stage has taken in each direction."""

    forwards: tuple[int, ...]
    backwards: tuple[int, ...]

    @classmethod
    def even(cls, pipeline: CostedPipeline, forwards: int, backwards: int) -> "Progress":
        return cls((forwards,) * len(pipeline.stages), (backwards,) * len(pipeline.stages))

    def after(self, microbatches: int) -> "Progress":
        return Progress(*(tuple(count + microbatches for count in own) for own in self))


class Lead(NamedTuple):
    """What a period does of the later step, and so need not do of the earlier."""

    progress: Progress
    deferred: tuple[int, ...] = ()  # the earlier step's weight gradients that are left, as tasks


class Tasks:
    """A task is one kind of work of one stage on one microbatch, as a number that indexes lists.

    The next microbatch has the next number. That of the one after the last is never ready.
    """

    def __init__(self, pipeline: CostedPipeline) -> None:
        self._pipeline, self.stride = pipeline, pipeline.microbatch_numbers + 1
        self.count = len(pipeline.stages) * len(WORK_KINDS) * self.stride

    def number(self, stage: Any, kind: Any, microbatch: Any) -> Any:
        """Return the task for integers, or the tasks for arrays."""
        return (stage * len(WORK_KINDS) + kind) * self.stride + microbatch

    def first(self, stage: int, kind: str) -> int:
        return int(self.number(stage, CODES[kind], 0))

    def parts(self, tasks: Any) -> tuple[Any, Any, Any]:
        """The inverse of `number`."""
        rest, microbatch = divmod(tasks, self.stride)
        stage, kind = divmod(rest, len(WORK_KINDS))
        return stage, kind, microbatch

    def inputs(self, start: Progress, stop: Progress) -> tuple[list[int], list[float]]:
        """Return how many messages each task waits for, and `ready` at the start.

        A task from `stop` on waits for more than will ever come.
        """
        missing, ready = [self.count] * self.count, [math.inf] * self.count
        for kind, starts, stops in zip((FORWARD, BACKWARD), start, stop, strict=True):
            for stage, sources in enumerate(self._pipeline.sources[kind]):
                first, own = self.first(stage, kind), range(starts[stage], stops[stage])
                missing[first + own.start : first + own.stop] = [len(sources)] * len(own)
                for source in sources:
                    for sent in range(own.start, starts[source]):
                        missing[first + sent] -= 1
                arrived = min((starts[source] for source in sources), default=own.stop)
                ready[first : first + arrived] = [0.0] * arrived
        return missing, ready

    def readers(self, edges: list[tuple[int, int]]) -> list[list[tuple[int, int, int]]]:
        """Return under `task // stride` each reader's offset from the task, device and edge."""
        pipeline, numbers = self._pipeline, {ends: number for number, ends in enumerate(edges)}
        return [
            [
                (
                    self.first(target, FORWARD if kind == FORWARD else BACKWARD)
                    - self.first(stage, kind),
                    pipeline.placement[target],
                    numbers[stage, target],
                )
                for target in pipeline.targets[kind][stage]
            ]
            for stage in range(len(pipeline.stages))
            for kind in WORK_KINDS
        ]
