"""What a training run shows and records."""

import contextlib
import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from autopart.errors import AutopartWarning, FileError
from autopart.ir import files

LOG_FILE, TENSORBOARD_FOLDER = "log.jsonl", "tensorboard"
_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def open_log(
    out: Path, done: int, steps: int, to_tensorboard: bool
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that logs and shows a step's record. Old records past `done` are dropped."""
    _keep_until(path := out / LOG_FILE, done)
    board = None
    if to_tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        board = SummaryWriter(out / TENSORBOARD_FOLDER, purge_step=done + 1, flush_secs=10)
    console = Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
    columns = (
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        *columns, console=console, disable=not console.is_terminal, redirect_stdout=False
    )
    task, last_shown, skipped = bar.add_task("", total=steps, completed=done), -math.inf, 0

    def add(record: dict[str, Any]) -> None:
        nonlocal last_shown, skipped
        finite = {key: value if math.isfinite(value) else None for key, value in record.items()}
        try:
            with path.open("a", encoding="utf-8") as file:
                print(json.dumps(finite), file=file)
        except OSError as error:
            raise FileError(f"Cannot write {path}: {error.strerror}.") from error
        if board:
            for key in record.keys() - {"step"}:
                tag = key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}"
                board.add_scalar(tag, record[key], record["step"])
        text = f"loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"
        skipped += record.get("skipped", 0)
        text += f"  {skipped} skipped" if skipped else ""
        bar.update(task, completed=record["step"], description=text)
        scores = [f"  {key} {record[key]:.4f}" for key in record if key.startswith("eval_")]
        is_due = time.monotonic() - last_shown > _SECONDS_BETWEEN_LINES or record["step"] == steps
        if scores or (is_due and not console.is_terminal):
            last_shown = time.monotonic()
            console.print(f"step {record['step']}/{steps}  {text}{''.join(scores)}")

    with (
        bar if console.is_terminal else contextlib.nullcontext(),
        board or contextlib.nullcontext(),
    ):
        yield add
    if skipped:
        message = (
            f"{skipped:,} of {steps - done:,} steps overflowed float16 and changed no weight. "
            "The first few usually do, until the loss scale has fallen."
        )
        warnings.warn(message, AutopartWarning, stacklevel=2)


def is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'{"step": 1, "loss": '.startswith(file.read(20))


def _keep_until(path: Path, done: int) -> None:
    with files.replacing(path) as new, contextlib.suppress(FileNotFoundError), path.open() as old:
        for line in old:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # cut off by a kill
                if json.loads(line)["step"] <= done:
                    print(line.rstrip(), file=new)
