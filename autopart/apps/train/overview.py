"""What a run shows before its first step."""

import statistics
import sys
import warnings
from collections.abc import Sequence

from autopart.apps.data.rows import Rows
from autopart.apps.tasks.task import Task
from autopart.apps.train.objectives import encoded
from autopart.apps.train.settings import Settings
from autopart.errors import AutopartWarning
from autopart.ir.units import counted
from autopart.runtime.comm.collectives import gather
from autopart.runtime.loading.slices import local_of
from autopart.runtime.pipeline import Pipeline

_SAMPLED, _SAMPLED_MEDIA = 200, 8


class Sample:
    """Some rows from all over a data set, as they will be learned."""

    def __init__(self, task: Task, rows: Rows) -> None:
        self._task, self._rows = task, rows
        count = min(len(rows), _SAMPLED_MEDIA if task.model.processor else _SAMPLED)
        chosen = rows.read(at * len(rows) // count for at in range(count))
        self._each = [encoded(task, [row], rows.shape.is_preference, 0) for row in chosen]
        self._first = chosen[0]

    @property
    def mean_length(self) -> float:
        return statistics.fmean(each.length for own in self._each for each in own.examples)

    def described(self) -> list[str]:
        task, first, lines = self._task, self._each[0].examples, list(self._rows.described())
        if cut := sum(bool(own.cut_places) for own in self._each):
            lengths = task.longest, task.longest_target
            limit = " and ".join(map(str, lengths[: 2 if task.model.task == "seq2seq-lm" else 1]))
            limit = str(task.longest_target) if task.model.processor else limit
            lines.append(
                f"  Cut to {limit} tokens: {cut} of {len(self._each)} rows tried. "
                "To keep more, partition with a larger --seq-len or --target-len."
            )
        lines.append(f"  {self._first.place}, with what is learned in [[ ]]:")
        names = ["chosen: ", "rejected: "] if self._rows.shape.is_preference else [""]
        return lines + [
            f"    {name}{task.shown(own)}" for name, own in zip(names, first, strict=False)
        ]


def print_data(task: Task, sample: Sample, rows: Rows, held_out: Rows | None) -> None:
    _print([*sample.described(), *(held_out.described() if held_out else ())])
    doubts = [*rows.warnings, *(held_out.warnings if held_out else ())]
    doubts += [task.labels.warning] if task.labels else []
    for message in filter(None, dict.fromkeys(doubts)):
        warnings.warn(message, AutopartWarning, stacklevel=2)


def _print(lines: Sequence[str]) -> None:
    """A file's control characters are shown as escapes, and do not reach the terminal."""
    text = "\n".join(
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines
    )
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def print_steps(task: Task, rows: Rows, settings: Settings, done: int) -> None:
    how = ", packed" if settings.pack else ""
    how += f", DPO with beta {settings.beta:g}" if rows.shape.is_preference else ""
    how += f", resumed after step {done}" if done else ""
    _print(
        [
            f"{task.model.task} on {settings.rows:,} rows of {', '.join(rows.shape.used)}: "
            f"{counted(settings.steps, 'step')} of {min(settings.batch_size, settings.rows)} rows, "
            f"{task.model.bundle.plan.optimizer} at {settings.lr:g}{how}"
        ]
    )


def print_ranks(pipe: Pipeline) -> None:
    """Every rank calls this."""
    sizes = [(local_of(p).numel(), p.requires_grad) for p in pipe.parameters()]
    own = sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)
    for rank, (held, trained) in enumerate(gather(pipe.transport, own)):
        if pipe.rank == 0:
            share = f", {trained:,} trained" if trained < held else ""
            print(f"Rank {rank}: {held:,} parameters{share}", flush=True)
