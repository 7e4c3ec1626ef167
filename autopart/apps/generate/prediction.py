"""One rank of `autopart run`."""

import contextlib
import functools
import json
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from autopart.apps.data.columns import BadRowError
from autopart.apps.data.rows import Row, Rows
from autopart.apps.data.run_options import DataOptions, DecodingOptions, Prompt, RunOptions
from autopart.apps.data.sources import DataName
from autopart.apps.tasks.choice import task_for
from autopart.apps.tasks.language import Writing
from autopart.apps.tasks.model import TaskModel
from autopart.apps.tasks.task import Task
from autopart.errors import AutopartError, AutopartWarning, FileError, InputError
from autopart.ir import files
from autopart.report.progress import step
from autopart.runtime.comm.collectives import anywhere, on_first
from autopart.runtime.comm.transport import Transport
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import has_no_weights
from autopart.runtime.pipeline import Pipeline


def run(
    folder: Path,
    data: Path | Prompt,
    out: Path | None,
    data_options: DataOptions,
    run_options: RunOptions,
    decoding: DecodingOptions,
    transport: Transport,
    pipeline: type[Pipeline] = Pipeline,
) -> None:
    """Predict each row of `data`. Rank 0 writes the results to `out`, or else to stdout."""
    bundle, is_first, weights = Bundle(folder), transport.rank == 0, run_options.weights
    if weights is None and has_no_weights(bundle):
        raise AutopartError(f"{bundle.plan.model} holds no weights. Give some with --weights.")
    if out is not None:
        on_first(transport, f"checking {out}", lambda: _check_replaceable(out))
    transport.note("reading the prompts")
    task = task_for(TaskModel(bundle, weights, data_options), decoding)
    rows: Rows | None = None
    if isinstance(data, Prompt):
        batches: Iterable[list[Row]] = [[single := _as_row(data, task, is_first)]]
    else:
        with step(f"Reading {data}", is_first):
            rows = task.read(DataName(data, data_options.subset, data_options.split))
        batches = rows.in_batches(data_options.batch_size or task.rows_at_once)
    if is_first:
        _report(rows, task)
    with step("Loading the weights", is_first):
        pipe = pipeline(folder, weights, transport=transport).eval()
    if rows is None and out is None:
        _print_answer(pipe, task, single, is_first)
        return
    # A bar would mix with predictions on the same terminal.
    count, has_bar = (
        len(rows) if rows else 1,
        is_first and (out is not None or not sys.stdout.isatty()),
    )
    with _output(out, is_first) as file, step(f"Predicting {count:,} rows", has_bar) as advance:

        def show(before: int, finished: int) -> None:
            advance(before + finished, count)

        done, root = 0, rows.table.files.root if rows else None
        for batch in batches:
            found = task.predict(pipe, batch, functools.partial(show, done))
            records = [
                {"line": row.line, **own} | ({"file": _file_of(row, task, root)} if root else {})
                for row, own in zip(batch, found, strict=True)
            ]
            if anywhere(transport, file is not None and not _written(records, file)):
                return
            advance(done := done + len(batch), count)
    if out is not None and is_first:
        print(f"Wrote {count:,} predictions to {out}.")


def _file_of(row: Row, task: Task, root: Path) -> str:
    """Name a row's image or sound, if that is a file, and else the file that has the row."""
    is_named = task.model.processor and isinstance(row.cells[0], str)
    return os.path.relpath(row.file.parent / row.cells[0] if is_named else row.file, root)


def _as_row(prompt: Prompt, task: Task, is_first: bool) -> Row:
    """A chat model takes a typed prompt as a user's message. For other media it names a file."""
    if task.model.task == "question-answering":
        raise AutopartError("A question needs its context. Give both in a file, with --data.")
    row, chat = Row(1, [prompt.text], "--prompt"), task.options.chat
    if isinstance(task, Writing) and (
        chat or (chat is None and task.model.tokenizer.chat_template)
    ):
        row = row._replace(cells=[task.as_chat(prompt.text)])
        if is_first and chat is None:
            print("The prompt is a user's message. For plain text, add --no-chat.", file=sys.stderr)
    try:
        task.check(row)
    except BadRowError as error:
        raise InputError(f"--prompt: {error}") from None
    return row


def _report(rows: Rows | None, task: Task) -> None:
    notes = rows.warnings if rows else []
    for line in rows.described() if rows else ():
        print(line, file=sys.stderr)
    if cut := task.cut_places:
        notes.append(f"Rows cut to --max-length: {len(cut):,}, from {next(iter(cut))}.")
    for note in notes:
        warnings.warn(note, AutopartWarning, stacklevel=3)


def _print_answer(pipe: Pipeline, task: Task, row: Row, is_first: bool) -> None:
    """Print it word by word. Beams have no best one before their end."""
    if isinstance(task, Writing) and task.decoding.beams == 1:
        task.stream(pipe, row, is_first)
    elif (found := task.predict(pipe, [row], lambda _: None)[0]) and is_first:
        print(json.dumps(found) if found.keys() != {"prediction"} else found["prediction"])


def _written(records: Sequence[dict[str, Any]], file: TextIO) -> bool:
    """Write the records. Return False if the reader has gone, as after `| head`."""
    lines = (json.dumps(r, ensure_ascii=file.encoding.lower() != "utf-8") for r in records)
    try:
        print(*lines, sep="\n", file=file, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())  # closing it would raise again
        return False
    return True


def _check_replaceable(out: Path) -> None:
    if out.is_dir():
        raise FileError(f"{out} is a folder. Give a file name for the predictions.")
    if out.is_file():
        with out.open("rb") as file:
            start = file.readline(2**20)
        if start and not (start.startswith(b'{"line": ') and b', "prediction": ' in start):
            raise FileError(f"{out} exists and holds no predictions. Give another name.")


def _output(out: Path | None, is_first: bool) -> contextlib.AbstractContextManager[TextIO | None]:
    if is_first and out is not None:
        return files.replacing(out)
    return contextlib.nullcontext(sys.stdout if is_first else None)
