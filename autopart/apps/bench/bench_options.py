"""The options of `bench`."""

import dataclasses
from typing import Any

from autopart.errors import check_counts


@dataclasses.dataclass(frozen=True)
class BenchOptions:
    steps: int = 5
    weights: Any = None
    device: str | None = None
    threads: int | None = None
    timeout: float = 600.0

    def __post_init__(self) -> None:
        check_counts(self, "steps", "threads")
