"""What a checkpoint records of a training run, so that a resumed one goes on as it was."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from autopart.apps.data.run_options import DataOptions, SavingOptions
from autopart.apps.tasks.model import MAY_ABSTAIN
from autopart.apps.train.settings import Settings
from autopart.ir.files import Record, StrPath

Options = TypeVar("Options", DataOptions, SavingOptions)


class RunRecord(Record, frozen=True):
    step: int  # the last that is done
    settings: Settings
    data_options: dict[str, Any] = msgspec.field(name="reading")
    saving_options: dict[str, Any] = msgspec.field(name="keeping")
    lengths: tuple[int, int]  # that inputs and targets are cut to, which another plan may not share
    classes: list[str] | None
    generation: dict[str, Any] | None
    start: str = ""  # the weights that it began with, unless the bundle's own
    base: str = ""  # likewise, those that its adapter is for
    adapts: bool = False  # whether it has one
    may_abstain: bool = msgspec.field(default=False, name=MAY_ABSTAIN)


def overlaid(options: Options, earlier: dict[str, Any]) -> Options:
    """Return the earlier run's options, except where one is given again."""
    given = {key: value for key, value in vars(options).items() if value not in (None, [])}
    return type(options)(**earlier | given)


def located(name: StrPath | None) -> str:
    """Return a path in full, so that it holds in any working folder, and a hub's name as it is."""
    return str(Path(name).resolve() if Path(name).exists() else name) if name else ""
