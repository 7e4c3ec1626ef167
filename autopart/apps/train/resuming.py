"""What a checkpoint records of a training run, so that a resumed one goes on as it was."""

import warnings
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from autopart.apps.data.run_options import DataOptions, SavingOptions
from autopart.apps.train.log import LOG_FILE, is_log
from autopart.apps.train.settings import Settings
from autopart.errors import AutopartWarning, FileError
from autopart.ir import files
from autopart.ir.checkpoint import CHECKPOINT_FILE, Saved
from autopart.ir.files import Record

CHECKPOINT_FOLDER = "checkpoint"

Options = TypeVar("Options", DataOptions, SavingOptions)


class Progress(Record, frozen=True):
    step: int
    settings: Settings
    reading: dict[str, Any]
    keeping: dict[str, Any]
    lengths: tuple[int, int]  # that inputs and targets are cut to, which another plan may not share
    classes: list[str] | None
    generation: dict[str, Any] | None


def overlaid(options: Options, earlier: dict[str, Any]) -> Options:
    given = {key: value for key, value in vars(options).items() if value not in (None, [])}
    return type(options)(**earlier | given)


def earlier_run(out: Path, resume: bool) -> Any:
    """Return the `Progress` in `out` as JSON data, if any. Raise if a run there would lose work."""
    if out.is_file():
        raise FileError(f"{out} is a file. Give a folder for the result.")
    present = {path.name for path in out.glob("*") if not path.name.startswith(".")}
    has_checkpoint = (out / CHECKPOINT_FOLDER / CHECKPOINT_FILE).exists()
    if has_checkpoint and resume:
        extra = files.read(Saved, out / CHECKPOINT_FOLDER / CHECKPOINT_FILE).extra
        try:
            msgspec.convert(extra, Progress)
        except msgspec.ValidationError as error:
            raise FileError(
                f"The checkpoint in {out} is not of `autopart train`: {error}. "
                "Start a new run with it as --weights."
            ) from error
        return extra
    if has_checkpoint:
        raise FileError(f"{out} holds an earlier run. Add --resume, or give another folder.")
    if others := present - {CHECKPOINT_FOLDER, LOG_FILE * is_log(out / LOG_FILE)}:
        remedy = "It has no checkpoint to resume from. " * resume
        raise FileError(f"{out} already holds {min(others)}. {remedy}Give another folder.")
    if resume:
        message = f"{out} holds no checkpoint yet, so the run starts from its first step."
        warnings.warn(message, AutopartWarning, stacklevel=2)
    return None
