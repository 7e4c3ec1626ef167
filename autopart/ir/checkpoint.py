"""What `Pipeline.save` records beside the tensors."""

import re
from typing import Any, ClassVar

from autopart.ir.files import Document, Record, require
from autopart.ir.interface import Constant

CHECKPOINT_FILE = "checkpoint.json"
STATE_FOLDER = re.compile(r"state-[0-9a-f]{12}")
# How the names of tensors end in other people's older checkpoints.
OLD_ENDINGS = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


class OptimizerState(Record, frozen=True):
    kind: str  # its class
    groups: tuple[dict[str, Any], ...]  # each distinct set of settings, such as the learning rate
    group_of: dict[str, int]  # by parameter
    # By parameter and key. None stands for a tensor, which is stored as `PARAMETER:KEY`.
    state: dict[str, dict[str, tuple[Constant] | None]]
    loss_scale: float | None = None
    clean_steps: int = 0
    # Only after an asynchronous step. The next one has this scale, and reads `PARAMETER:stale`.
    stale_loss_scale: float | None = None


class Saved(Document, frozen=True):
    FORMAT: ClassVar[str] = "checkpoint"
    REMEDY: ClassVar[str] = "`Pipeline.save` and `autopart train --save-every` write one."

    model: str
    folder: str  # of the tensors. Each save makes a new one, so a crash cannot damage the last.
    ranks: int
    optimizer: OptimizerState | None
    extra: Any

    def __post_init__(self) -> None:
        require(STATE_FOLDER.fullmatch(self.folder), "it names no folder of tensors")
        require(self.ranks >= 1, "the rank count is out of range")
        if self.optimizer:
            known = range(len(self.optimizer.groups))
            require(all(i in known for i in self.optimizer.group_of.values()), "a group is unknown")
