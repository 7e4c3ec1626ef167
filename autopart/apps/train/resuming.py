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


class RunRecord(Record, frozen=True):
    step: int  # the last that is done
    settings: Settings
    data_options: dict[str, Any] = msgspec.field(name="reading")
    saving_options: dict[str, Any] = msgspec.field(name="keeping")
    lengths: tuple[int, int]  # that inputs and targets are cut to, which another plan may not share
    classes: list[str] | None
    generation: dict[str, Any] | None


def overlaid(options: Options, earlier: dict[str, Any]) -> Options:
    """Return the earlier run's options, except where one is given again."""
    given = {key: value for key, value in vars(options).items() if value not in (None, [])}
    return type(options)(**earlier | given)


def earlier_run(out: Path, resume: bool) -> Any:
    """Return the `RunRecord` in `out` as JSON data, if any. Raise if work there would be lost."""
    if out.is_file():
        raise FileError(f"{out} is a file. Give a folder for the result.")
    has_checkpoint = (out / CHECKPOINT_FOLDER / CHECKPOINT_FILE).exists()
    if has_checkpoint and resume:
        extra = files.read(Saved, out / CHECKPOINT_FOLDER / CHECKPOINT_FILE).extra
        try:
            msgspec.convert(extra, RunRecord)
        except msgspec.ValidationError as error:
            raise FileError(
                f"The checkpoint in {out} is not of `autopart train`: {error}. "
                "Start a new run with it as --weights."
            ) from error
        return extra
    if has_checkpoint:
        raise FileError(f"{out} holds an earlier run. Add --resume, or give another folder.")
    ours = {CHECKPOINT_FOLDER, LOG_FILE} if is_log(out / LOG_FILE) else {CHECKPOINT_FOLDER}
    if others := {path.name for path in out.glob("[!.]*")} - ours:
        remedy = "It has no checkpoint to resume from. " if resume else ""
        raise FileError(f"{out} already holds {min(others)}. {remedy}Give another folder.")
    if resume:
        message = f"{out} holds no checkpoint yet, so the run starts from its first step."
        warnings.warn(message, AutopartWarning, stacklevel=2)
    return None
