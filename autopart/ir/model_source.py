"""Where a model comes from, and the work that it is planned for."""

from typing import Literal

from autopart.ir.files import Record


class Lora(Record, frozen=True):
    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = ()  # the ends of the layers' paths, or else all linear layers


class Source(Record, frozen=True):
    """Enough to build the original model again, and to find its weights."""

    kind: Literal["hub", "folder", "function", "object"]
    location: str  # a hub id or a path as it was typed; for an object, its class
    function: str = ""
    revision: str = ""  # the hub commit
    weights: str = ""  # a checkpoint that replaces the model's own weights
    task: str = ""
    seq_len: int | None = None
    target_len: int | None = None
    microbatch_size: int | None = None
    num_labels: int | None = None
    dtype: str = ""
    remote_code: bool = False
    lora: Lora | None = None

    @property
    def label(self) -> str:
        """The model's name in headers and tables. A path's folders are left out."""
        if self.kind in ("hub", "object"):
            return self.location
        name = self.location.replace("\\", "/").rstrip("/").rpartition("/")[2]
        return f"{name}:{self.function}" if self.function else name
