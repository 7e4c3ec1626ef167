"""A training run's settings, and what follows from them for each step."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np
import torch

from autopart.apps.data.rows import Rows
from autopart.errors import AutopartError
from autopart.ir.plan import Plan
from autopart.runtime.pipeline import Pipeline
from autopart.runtime.precision import optimizer_for

_RATES = {"adamw": 1e-4, "adafactor": 1e-2, "sgd": 1e-2}
# With another of these, the steps that are done would not be the start of this run.
_FIXED = ("batch_size", "seed", "shuffle")


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run's weights. Steps count from 0 here."""

    rows: int
    checksum: int  # of the rows
    batch_size: int
    steps: int
    lr: float
    lr_schedule: str = "linear"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    clip: float = 1.0
    seed: int = 0
    shuffle: bool = True
    dropout: bool = True
    pack: bool = False
    beta: float = 0.1

    @classmethod
    def of(cls, plan: Plan, rows: Rows, asked: dict[str, Any], earlier: dict[str, Any]) -> Self:
        """Take the options that are not None, then a resumed run's settings, then the defaults."""
        given = {name: value for name, value in asked.items() if value is not None}
        if earlier.get("checksum", rows.checksum) != rows.checksum:
            raise AutopartError(
                f"The run was started on other rows than those of {rows.path}. "
                "To go on with new data, start a new run with the checkpoint as --weights."
            )
        for name in _FIXED:
            if name in given and name in earlier and given[name] != earlier[name]:
                flag = f"--{name.replace('_', '-')} {earlier[name]}"
                if name == "shuffle":
                    flag = "shuffling" if earlier[name] else "--no-shuffle"
                raise AutopartError(f"The run was started with {flag}. Keep that.")
        epochs = given.pop("epochs", None)
        chosen: Any = {"batch_size": plan.rows, "lr": _RATES[plan.optimizer], **earlier, **given}
        if epochs or "steps" not in chosen:
            chosen["steps"] = (epochs or 1) * math.ceil(len(rows) / chosen["batch_size"])
        return cls(**chosen | {"rows": len(rows), "checksum": rows.checksum})

    @property
    def steps_in_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def indices(self, step: int) -> list[int]:
        """Return the rows of a step. An epoch's last batch may be smaller."""
        epoch, index = divmod(step, self.steps_in_epoch)
        start = index * self.batch_size
        if not self.shuffle:
            return list(range(start, min(start + self.batch_size, self.rows)))
        return _order(self.rows, self.seed, epoch)[start : start + self.batch_size].tolist()

    def rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * shares[self.lr_schedule]

    def optimizer(self, pipe: Pipeline) -> torch.optim.Optimizer:
        """Build the planned optimizer, with one group for the matrices and one for the rest."""
        trained = [parameter for parameter in pipe.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if (p.dim() > 1) == is_matrix]}
            for is_matrix in (True, False)
        ]
        return optimizer_for(pipe, groups, self.lr)

    def prepare_update(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        for group, decay in zip(optimizer.param_groups, (self.weight_decay, 0.0), strict=True):
            group["lr"], group["weight_decay"] = self.rate(step), decay


@functools.lru_cache(maxsize=1)
def _order(rows: int, seed: int, epoch: int) -> Any:
    # This generator's numbers are frozen, so a run resumes alike under any NumPy.
    np.random.RandomState([seed, epoch]).shuffle(order := np.arange(rows, dtype=np.uint32))
    return order
