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
from autopart.apps.data.text_model import TextModel
from autopart.apps.generate.predictor import Predictor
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
    model = TextModel(bundle, weights, data_options)
    predictor = Predictor(model, decoding, is_single=isinstance(data, Prompt))
    batches, count = _checked_rows(data, model, predictor, is_first)
    with step("Loading the weights", is_first):
        pipe = pipeline(folder, weights, transport=transport).eval()
    if isinstance(data, Prompt) and out is None:
        predictor.print_answer(pipe, Row(1, [data.text]), is_first)
        return
    # A bar would mix with predictions on the same terminal.
    has_bar = is_first and (out is not None or not sys.stdout.isatty())
    with _output(out, is_first) as file, step(f"Predicting {count:,} rows", has_bar) as advance:

        def show(before: int, finished: int) -> None:
            advance(before + finished, count)

        done = 0
        for batch in batches:
            found = predictor.predict(pipe, batch, functools.partial(show, done))
            records = [{"line": row.line, **own} for row, own in zip(batch, found, strict=True)]
            if anywhere(transport, file is not None and not _written(records, file)):
                return
            advance(done := done + len(batch), count)
    if out is not None and is_first:
        print(f"Wrote {count:,} predictions to {out}.")


def _checked_rows(
    data: Path | Prompt, model: TextModel, predictor: Predictor, is_first: bool
) -> tuple[Iterable[list[Row]], int]:
    """Return the batches and the number of rows, once every row is seen to suit the model."""
    options, notes = model.options, []
    if isinstance(data, Prompt):
        try:
            predictor.check(row := Row(1, [data.text]))
        except BadRowError as error:
            raise InputError(f"--prompt: {error}") from None
        batches: Iterable[list[Row]] = [[row]]
        count = 1
    else:
        with step(f"Reading {data}", is_first):
            rows = Rows(data, predictor.columns(), options.encoding, predictor.check)
        batches, count = rows.in_batches(options.batch_size or predictor.rows_at_once), len(rows)
        if rows.ignores_messages:
            notes.append(f"{rows.columns[0]!r} is read, and not 'messages'. For those, add --chat.")
    if cut := predictor.cut_lines:
        notes.append(f"Rows cut to --max-length: {len(cut):,}, from line {min(cut)}.")
    for note in notes if is_first else ():
        warnings.warn(note, AutopartWarning, stacklevel=3)
    return batches, count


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
