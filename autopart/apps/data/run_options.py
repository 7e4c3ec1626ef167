"""The options of `train` and `run`."""

import codecs
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from autopart.errors import AutopartError
from autopart.ir.files import StrPath

SCHEDULES = ("linear", "cosine", "constant")


def _check(options: object, kind: Any, least: float, *names: str, most: float = math.inf) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not (isinstance(value, kind | int) and least <= value < most):
            noun = "a whole number" if kind is int else "a number"
            limit = f" and below {most}" if most < math.inf else ""
            raise AutopartError(f"{name} must be {noun}, {least} or more{limit}, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """How a file becomes batches."""

    input_columns: Sequence[str] = ()
    target_column: str | None = None
    prefix: str | None = None
    max_length: int | None = None
    encoding: str | None = None
    tokenizer: StrPath | None = None
    batch_size: int | None = None
    rejected_column: str | None = None
    no_target: bool | None = None
    chat: bool | None = None  # whether texts go through the chat template; by default, some do
    subset: str | None = None
    split: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    skip_bad_rows: bool | None = None
    stride: int | None = None  # the tokens that the windows of a long context share
    language: str | None = None  # of speech

    def __post_init__(self) -> None:
        if self.no_target and (self.target_column or self.rejected_column):
            raise AutopartError("Give either a target column or --no-target, not both.")
        _check(self, int, 0, "stride")
        _check(self, int, 1, "batch_size")
        _check(self, int, 4, "max_length")
        names = [self.input_columns] if isinstance(self.input_columns, str) else self.input_columns
        object.__setattr__(self, "input_columns", list(names))
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise AutopartError(f"There is no encoding {self.encoding!r}.") from None


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Where the ranks run, and with which weights."""

    weights: StrPath | None = None
    device: str | None = None
    threads: int | None = None
    timeout: float = 600.0

    def __post_init__(self) -> None:
        _check(self, float, 1, "timeout")
        _check(self, int, 1, "threads")


@dataclasses.dataclass(frozen=True)
class TrainingOptions:
    """What decides the weights. None stands for the default, or a resumed run's own setting."""

    steps: int | None = None
    epochs: int | None = None
    lr: float | None = None
    lr_schedule: str | None = None
    warmup_steps: int | None = None
    weight_decay: float | None = None
    clip: float | None = None
    seed: int | None = None
    shuffle: bool | None = None
    dropout: bool | None = None
    pack: bool | None = None
    beta: float | None = None  # of DPO

    def __post_init__(self) -> None:
        _check(self, int, 1, "steps", "epochs")
        _check(self, int, 0, "warmup_steps", "seed", most=2**32)
        _check(self, float, 0, "lr", "weight_decay", "clip", "beta")
        if self.beta == 0:
            raise AutopartError("beta must be above 0.")
        if self.steps and self.epochs:
            raise AutopartError("Give either --steps or --epochs, not both.")
        if self.lr_schedule not in (None, *SCHEDULES):
            raise AutopartError(f"lr_schedule must be one of {', '.join(SCHEDULES)}.")


@dataclasses.dataclass(frozen=True)
class SavingOptions:
    """Where a run starts, and what it records on its way."""

    from_scratch: bool = False
    resume: bool = False
    save_every: int | None = None
    eval_data: StrPath | None = None
    eval_every: int | None = None
    eval_split: str | None = None
    eval_loss_only: bool | None = None
    keep_best: bool | None = None
    best_by: str | None = None
    merge: bool | None = None
    tensorboard: bool | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        _check(self, int, 1, "save_every", "eval_every")
        for name in ("eval_every", "eval_loss_only", "keep_best", "best_by"):
            if getattr(self, name) and not (self.eval_data or self.eval_split or self.resume):
                raise AutopartError(f"--{name.replace('_', '-')} needs --eval-data.")


@dataclasses.dataclass(frozen=True)
class DecodingOptions:
    """How `run` generates. It is greedy unless one of the three settings for sampling is given."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    beams: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        _check(self, int, 1, "max_new_tokens")
        _check(self, int, 1, "beams", most=2**10)
        _check(self, int, 0, "top_k")
        _check(self, int, 0, "seed", most=2**32)
        _check(self, float, 0, "temperature", "top_p")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise AutopartError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and (self.temperature, self.top_p, self.top_k) != (None,) * 3

    def as_arguments(self) -> dict[str, Any]:
        """Return those of Transformers' `generate`, but for the length."""
        found: dict[str, Any] = {"num_beams": self.beams, "do_sample": self.samples}
        if self.samples:
            temperature = self.temperature and float(self.temperature)
            given = {"temperature": temperature, "top_p": self.top_p, "top_k": self.top_k}
            found |= {name: each for name, each in given.items() if each is not None}
        return found | {"num_return_sequences": 1, "return_dict_in_generate": False}


@dataclasses.dataclass(frozen=True)
class Prompt:
    """One text in place of a data file."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise AutopartError("The prompt is empty. Give some text.")
        if re.search("[\ud800-\udfff]", self.text):
            raise AutopartError("The prompt is not valid text. Check the terminal's encoding.")
