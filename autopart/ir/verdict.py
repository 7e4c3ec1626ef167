"""The result of comparing a bundle with the original model."""

from autopart.ir.files import Record


class Check(Record, frozen=True):
    label: str
    compared: int
    wrong: int
    worst: str
    error: float  # the norm of the difference, over that of the original's tensor
    tolerance: float
    rounded: int = 0  # beyond the tolerance, and no further from float32 than the original is
    rounding: float = 0.0  # the original's own largest error among those, against float32


class Verdict(Record, frozen=True):
    setting: str
    checks: tuple[Check, ...]
    failure: str = ""  # why a rank did not finish

    @property
    def passed(self) -> bool:
        return bool(self.checks) and not self.failure and not any(c.wrong for c in self.checks)

    def __bool__(self) -> bool:
        return self.passed
