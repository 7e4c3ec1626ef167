"""What the user asks of a plan."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Literal

from autopart.errors import AutopartError, suggestion
from autopart.ir.cluster import MAX_DEVICES
from autopart.ir.mesh import SHARDS
from autopart.ir.named_schedules import GPIPE, NAMED_SCHEDULES, ONE_F_ONE_B
from autopart.ir.periods import TWO_VERSIONS, StaleRule
from autopart.ir.plan import MAX_MICROBATCHES, Optimizer
from autopart.ir.targets import target_named

MAX_ROWS = 2**30
MAX_NEW_TOKENS = 2**20


@dataclasses.dataclass(frozen=True)
class PlanOptions:
    """The solver's flags, as keywords. They are checked against each other and the target."""

    microbatches: int | None = None  # in a step, over all replicas; by default 4 for each device
    optimizer: Optimizer = "adamw"
    inference: bool = False
    replicas: int | Literal["auto"] | None = (
        None  # by default 1, or auto with `global_batch` or `shard`
    )
    granularity: Literal["op", "module", "block"] = "op"
    keep_whole: Sequence[str] = ()
    cut_before: Sequence[str] = ()
    schedule: str = "auto"  # or a key of `NAMED_SCHEDULES`
    recompute: Literal["auto", "always", "never"] = "auto"
    time_limit: float | None = None
    target: str = ""  # the flag --for
    autocast: str = ""
    compile: bool = False
    coupled: str = ""  # "accumulate" or "exact"; by default as the profile was made
    global_batch: int | None = None  # rows in a step
    microbatch_size: int | None = None  # by default the profile's, or searched with `global_batch`
    # By default these are off, or with `global_batch` searched.
    shard: Literal["none", "optimizer", "full", "auto"] | None = None
    tensor_parallel: int | Literal["auto"] | None = None
    split_vocabulary: bool | Literal["auto"] | None = None
    generate: bool = False  # a microbatch is then a group of sequences
    max_new_tokens: int | None = None
    staleness: int = 0
    stale_rule: StaleRule = ""  # by default two versions, if there is any staleness

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(PlanOptions).items()
        choices_of = {n: typing.get_args(h) for n, h in hints if typing.get_origin(h) is Literal}
        for name, choices in (choices_of | {"schedule": ("auto", *NAMED_SCHEDULES)}).items():
            if (given := getattr(self, name)) not in choices:
                raise AutopartError(
                    f"{name} must be one of {', '.join(filter(None, choices))}, not {given!r}."
                    + suggestion(str(given), choices)
                )
        check_coupled(self.coupled)
        for name in ("keep_whole", "cut_before"):
            given = getattr(self, name) or ()
            names = [given] if isinstance(given, str | type) else given
            object.__setattr__(self, name, tuple(getattr(item, "__name__", item) for item in names))
        if self.microbatches is not None and not _is_count(self.microbatches, MAX_MICROBATCHES):
            raise AutopartError(
                f"microbatches must be 1 to {MAX_MICROBATCHES}, not {self.microbatches!r}."
            )
        self._check_generation()
        self._settle_staleness()
        self._settle_layout()
        if self.replicas != "auto" and not _is_count(self.replicas, MAX_MICROBATCHES):
            raise AutopartError(f"replicas must be 1 or more, or auto, not {self.replicas!r}.")
        self._suit_target()
        self._check_rows()
        self._check_layout()

    def as_flags(self) -> list[str]:
        """Return the words of a command line that gives these options."""
        usual, words = PlanOptions(target=self.target, global_batch=self.global_batch), []
        if self.shard not in ("none", usual.shard):
            usual = dataclasses.replace(usual, replicas="auto")
        for name in (field.name for field in dataclasses.fields(self)):
            flag, value = f"--{name.replace('_', '-')}", getattr(self, name)
            if name in ("target", "global_batch"):
                words += [flag.replace("--target", "--for"), str(value)] if value else []
            elif name == "stale_rule":
                words += [flag, value] if value not in ("", TWO_VERSIONS) else []
            elif name == "split_vocabulary":
                if value != usual.split_vocabulary and value != "auto":
                    words.append(flag if value else "--no-split-vocabulary")
            elif isinstance(value, tuple):
                words += [word for item in value for word in (flag, item)]
            elif value != getattr(usual, name):
                words += [flag] if isinstance(getattr(usual, name), bool) else [flag, str(value)]
        return words

    @property
    def limits_schedule(self) -> bool:
        """Whether leaving `--schedule` out would give the solver more choice."""
        has_choice = len(target_named(self.target).schedules) > 1 and self.coupled != "exact"
        return self.schedule != "auto" and has_choice

    def for_gathering(self) -> "PlanOptions":
        """Return the options for a plan whose last stage runs once, after all other forwards."""
        if not (target := target_named(self.target)).gathers_rows:
            raise AutopartError(
                f"--coupled exact is beyond what {target.title} can do. Give --coupled accumulate."
            )
        if self.staleness:
            raise AutopartError(
                "--coupled exact needs all of a step's forwards at once, so steps cannot overlap. "
                "Leave out --staleness, or give --coupled accumulate."
            )
        if self.schedule not in ("auto", GPIPE):
            raise AutopartError(
                "--coupled exact runs all forwards before any backward, as gpipe does. "
                f"Leave out --schedule {self.schedule}."
            )
        return dataclasses.replace(self, schedule=GPIPE, coupled="exact")

    def microbatches_for(self, devices: int) -> int:
        return self.microbatches or 4 * devices

    def why_undivided(self, flag: str) -> str:
        """Say why the other options rule out a flag such as `--shard full`, if they do."""
        target, (name, _, value) = target_named(self.target), flag.partition(" ")
        is_offered = {
            "--shard": value in target.shards,
            "--tensor-parallel": target.splits_tensors,
            "--split-vocabulary": target.splits_vocabulary,
        }
        if not is_offered[name]:
            return f"it is beyond what {target.title} can do"
        if self.staleness:
            return "overlapping steps need whole weights on each device"
        if self.inference and flag in ("--shard optimizer", "--split-vocabulary"):
            return "--inference has no optimizer and no loss"
        if self.optimizer == "adafactor" and not self.inference:
            return "Adafactor's statistics need whole weights"
        if self.coupled == "exact" and flag != "--shard optimizer":
            return "--coupled exact runs its last stage on one rank"
        if name == "--shard" and self.replicas == 1:
            return "--replicas 1 leaves nothing to shard across"
        return ""

    def _check_generation(self) -> None:
        if self.max_new_tokens is not None and not _is_count(self.max_new_tokens, MAX_NEW_TOKENS):
            raise AutopartError(
                f"max_new_tokens must be 1 to {MAX_NEW_TOKENS:,}, not {self.max_new_tokens!r}."
            )
        if not self.generate:
            if self.max_new_tokens:
                raise AutopartError("--max-new-tokens is for --generate. Give both, or neither.")
            return
        # Each with the values that ask for nothing that generation lacks.
        allowed: dict[str, tuple[object, ...]] = {
            "target": ("",),
            "shard": (None, "none", "auto"),
            "tensor_parallel": (None, 1, "auto"),
            "split_vocabulary": (None, False, "auto"),
            "schedule": ("auto",),
            "recompute": ("auto", "never"),
            "compile": (False,),
            "coupled": ("",),
        }
        for name, values in allowed.items():
            if getattr(self, name) not in values:
                flag = "--for" if name == "target" else f"--{name.replace('_', '-')}"
                raise AutopartError(f"{flag} cannot be used with --generate. Leave it out.")
        plain = {"shard": "none", "tensor_parallel": 1, "split_vocabulary": False}
        for name, value in (plain | {"inference": True}).items():
            object.__setattr__(self, name, value)

    @property
    def why_synchronous(self) -> str:
        """Name the option that rules out `--staleness`, if one does."""
        conflicts = {
            "--generate": self.generate,
            "--inference": self.inference,
            f"--for {self.target}": bool(self.target),
            f"--schedule {self.schedule}": self.schedule not in ("auto", ONE_F_ONE_B),
        }
        return next((flag for flag, applies in conflicts.items() if applies), "")

    def _settle_staleness(self) -> None:
        if type(self.staleness) is not int or self.staleness not in (0, 1):
            raise AutopartError(f"staleness must be 0 or 1, not {self.staleness!r}.")
        if not self.staleness:
            if self.stale_rule:
                raise AutopartError("--stale-rule is for --staleness 1. Give both, or neither.")
            return
        if flag := self.why_synchronous:
            raise AutopartError(f"--staleness cannot be used with {flag}. Leave one out.")
        object.__setattr__(self, "stale_rule", self.stale_rule or TWO_VERSIONS)

    def synchronous(self) -> "PlanOptions":
        return dataclasses.replace(self, staleness=0, stale_rule="")

    def _settle_layout(self) -> None:
        if self.replicas is None:
            is_open = self.global_batch or self.shard not in (None, "none")
            object.__setattr__(self, "replicas", "auto" if is_open else 1)
        for name, off in {"shard": "none", "tensor_parallel": 1, "split_vocabulary": False}.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, "auto" if self.global_batch else off)
        if self.shard not in (choices := (*SHARDS, "auto")):
            raise AutopartError(
                f"shard must be one of {', '.join(choices)}, not {self.shard!r}."
                + suggestion(str(self.shard), choices)
            )
        if self.tensor_parallel != "auto" and not _is_count(self.tensor_parallel, MAX_DEVICES):
            raise AutopartError(
                f"tensor_parallel must be 1 or more, or auto, not {self.tensor_parallel!r}."
            )
        if type(self.split_vocabulary) is not bool and self.split_vocabulary != "auto":
            raise AutopartError(
                f"split_vocabulary must be True or False, not {self.split_vocabulary!r}."
            )

    def _check_layout(self) -> None:
        flags = {
            f"--shard {self.shard}": self.shard not in ("none", "auto"),
            f"--tensor-parallel {self.tensor_parallel}": self.tensor_parallel not in (1, "auto"),
            "--split-vocabulary": self.split_vocabulary is True,
        }
        for flag in (flag for flag, is_given in flags.items() if is_given):
            if reason := self.why_undivided(flag):
                raise AutopartError(f"{flag} cannot be used: {reason}. Leave it out.")

    def _check_rows(self) -> None:
        for name in ("global_batch", "microbatch_size"):
            if (given := getattr(self, name)) is not None and not _is_count(given, MAX_ROWS):
                raise AutopartError(f"{name} must be 1 to {MAX_ROWS:,}, not {given!r}.")
        if (rows := self.global_batch) is None:
            return
        size, count = self.microbatch_size, self.microbatches
        replicas = self.replicas if isinstance(self.replicas, int) else 1
        given = {"--microbatch-size": size, "--microbatches": count}
        given["--replicas"] = replicas if replicas > 1 else None
        if count:
            agree = not rows % count and size in (None, rows // count) and not count % replicas
        else:
            agree = not rows % ((size or 1) * replicas)
        if not agree:
            flags = " and ".join(f"{flag} {value}" for flag, value in given.items() if value)
            raise AutopartError(
                f"--global-batch {rows} cannot be met with {flags}. The rows are the microbatches "
                "times their size, and the replicas share the microbatches equally. "
                "What you leave out is searched."
            )

    def _suit_target(self) -> None:
        target = target_named(self.target)
        conflicts = {
            "--inference": self.inference and not target.runs_inference,
            f"--schedule {self.schedule}": self.schedule not in ("auto", *target.schedules),
            "--microbatches": not target.schedules and self.microbatches not in (None, 1),
            "--replicas": target.replicas == "none" and self.replicas not in (1, "auto"),
            "--recompute always": target.recomputes == "nothing" and self.recompute == "always",
        }
        for flag in (flag for flag, applies in conflicts.items() if applies):
            raise AutopartError(f"{flag} is beyond what {target.title} can do. Leave it out.")
        object.__setattr__(self, "target", target.name)
        if not target.schedules:
            object.__setattr__(self, "microbatches", 1)
        elif len(target.schedules) == 1:
            object.__setattr__(self, "schedule", target.schedules[0])


def check_coupled(coupled: str) -> None:
    if coupled not in ("", "accumulate", "exact"):
        raise AutopartError(f"coupled must be accumulate or exact, not {coupled!r}.")


def _is_count(number: object, most: int) -> bool:
    return type(number) is int and 1 <= number <= most
