"""What the user asks of a plan."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Literal

from autopart.errors import AutopartError, suggestion
from autopart.ir.named_schedules import GPIPE, NAMED_SCHEDULES
from autopart.ir.plan import MAX_MICROBATCHES, Optimizer
from autopart.ir.targets import target_named


@dataclasses.dataclass(frozen=True)
class PlanOptions:
    """The solver's flags, as keywords. They are checked against each other and the target."""

    microbatches: int | None = None  # in a step, over all replicas; by default 4 for each device
    optimizer: Optimizer = "adamw"
    inference: bool = False
    replicas: int | Literal["auto"] = 1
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

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(PlanOptions).items()
        choices_of = {n: typing.get_args(h) for n, h in hints if typing.get_origin(h) is Literal}
        for name, choices in (choices_of | {"schedule": ("auto", *NAMED_SCHEDULES)}).items():
            if (given := getattr(self, name)) not in choices:
                raise AutopartError(
                    f"{name} must be one of {', '.join(choices)}, not {given!r}."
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
        if self.replicas != "auto" and not _is_count(self.replicas, MAX_MICROBATCHES):
            raise AutopartError(f"replicas must be 1 or more, or auto, not {self.replicas!r}.")
        self._suit_target()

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
        if self.schedule not in ("auto", GPIPE):
            raise AutopartError(
                "--coupled exact runs all forwards before any backward, as gpipe does. "
                f"Leave out --schedule {self.schedule}."
            )
        return dataclasses.replace(self, schedule=GPIPE, coupled="exact")

    def microbatches_for(self, devices: int) -> int:
        return self.microbatches or 4 * devices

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
    return isinstance(number, int) and 1 <= number <= most
