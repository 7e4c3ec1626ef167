"""A run's output folder: it has one writer, and loses no earlier work."""

import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import filelock
import msgspec

from autopart.apps.train.log import LOG_FILE, TENSORBOARD_FOLDER, is_log
from autopart.apps.train.resuming import RunRecord
from autopart.errors import AutopartWarning, FileError
from autopart.ir import files
from autopart.ir.checkpoint import CHECKPOINT_FILE, STATE_FOLDER, Saved

CHECKPOINT_FOLDER, BEST_FOLDER, ADAPTER_FOLDER = "checkpoint", "best", "adapter"
_LOCK_FILE = ".lock"
# The names under which autopart and safetensors write a file until it is whole.
_UNFINISHED = re.compile(r"\.(.+\.partial|tmp\w{6}|.+[.-][0-9a-f]{32}|adapter-shards)")
_SHARD = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors")


class OutputFolder:
    """Only rank 0 uses it. The system frees the lock however that process ends."""

    def __init__(self, path: Path, resume: bool) -> None:
        self._path, self._resume = path, resume
        self._found: Any = None
        self._lock = filelock.FileLock(path / _LOCK_FILE, blocking=False)

    def earlier_run(self) -> Any:
        """Return its `RunRecord` as JSON data, if any. Raise if work there would be lost."""
        if self._path.is_file():
            raise FileError(f"{self._path} is a file. Give a folder for the result.")
        if (self._path / _LOCK_FILE).exists():
            self._acquire()
        self._found = self._record()
        if self._resume and self._found is None:
            message = (
                f"{self._path} holds no checkpoint yet, so the run starts from its first step."
            )
            warnings.warn(message, AutopartWarning, stacklevel=2)
        return self._found

    def claim(self) -> None:
        """Become its writer, and remove what a killed run has left half written."""
        self._acquire()
        if self._record() != self._found:
            raise FileError(f"Another run has written to {self._path} just now. Start again.")
        checkpoint = self._path / CHECKPOINT_FOLDER
        in_use = files.read(Saved, checkpoint / CHECKPOINT_FILE).folder if self._found else ""
        stale = [
            at
            for at in checkpoint.glob("*")
            if STATE_FOLDER.fullmatch(at.name) and at.name != in_use
        ]
        for folder in ("", CHECKPOINT_FOLDER, BEST_FOLDER, ADAPTER_FOLDER):
            stale += (
                at for at in (self._path / folder).glob(".*") if _UNFINISHED.fullmatch(at.name)
            )
        for path in stale:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def close(self) -> None:
        if self._lock.is_locked:
            (self._path / _LOCK_FILE).unlink(missing_ok=True)
            self._lock.release(force=True)

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FileError(
                f"Another run is writing to {self._path}. Wait for it, or give another folder."
            ) from None

    def _record(self) -> Any:
        out, stored = self._path, self._path / CHECKPOINT_FOLDER / CHECKPOINT_FILE
        if stored.exists() and not self._resume:
            raise FileError(f"{out} holds an earlier run. Add --resume, or give another folder.")
        if stored.exists():
            extra = files.read(Saved, stored).extra
            try:
                msgspec.convert(extra, RunRecord)
            except msgspec.ValidationError as error:
                raise FileError(
                    f"The checkpoint in {out} is not of `autopart train`: {error}. "
                    "Start a new run with it as --weights."
                ) from error
            return extra
        others = {path.name for path in out.glob("[!.]*")} - {CHECKPOINT_FOLDER}
        if is_log(out / LOG_FILE):
            # Without their index, shards are of a write that was cut off.
            others = {name for name in others if not _SHARD.fullmatch(name)}
            others -= {LOG_FILE, TENSORBOARD_FOLDER, *([BEST_FOLDER] if self._resume else [])}
        if others:
            remedy = "It has no checkpoint to resume from. " if self._resume else ""
            raise FileError(f"{out} already holds {min(others)}. {remedy}Give another folder.")
        return None
