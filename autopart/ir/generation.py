"""Generation's two passes, and the key-value cache between them.

*Prefill* reads whole prompts, and returns their keys and values. *Decode* reads one token of each
sequence, and writes its keys and values into the last column of the cache that it is given. Each is
a graph of its own, and returns the logits of the last position.
"""

import re
from collections.abc import Mapping

from msgspec import field

from autopart.ir.files import Record, require
from autopart.ir.sizes import SEQ

DECODE_FOLDER = "decode"  # in a bundle, whose own stage files are those of prefill
LOGITS = "logits"
TOTAL = "total"  # the size of a decoder's cache: all its tokens so far, with the new one
CACHE_NAME = re.compile(r"((?:cross_)?(?:keys|values))_\d+")  # its kind, and then its layer
DEFAULT_NEW_TOKENS = 64
DECODER_PROMPT = 8  # tokens that an encoder-decoder's cache has room for beside the new ones


class CacheTensor(Record, frozen=True):
    """One layer's keys or values, as [batch, heads, length, features]."""

    name: str  # of prefill's result, and of decode's input
    length: str  # `TOTAL`, a key of `windows`, or `SEQ` for what is made of the encoder's output
    column_bytes: int  # of one position of one sequence
    columns: int = 0  # if the model fixes them, as for the frames of speech

    @property
    def grows(self) -> bool:
        return self.length != SEQ

    @property
    def weight_name(self) -> str:
        """What it is called among a profile's weights."""
        return f"(cache) {self.name}"

    def row_bytes(self, lengths: Mapping[str, int]) -> int:
        return self.column_bytes * (self.columns or lengths[self.length])


class CacheLayout(Record, frozen=True):
    """What the runtime must know to feed the two passes."""

    tensors: tuple[CacheTensor, ...]
    windows: dict[str, int] = field(default_factory=dict)  # the most that each such size can be
    source: str = ""  # the input of an encoder
    # Whether masked columns on the left change nothing, so that sequences of any age can be joined.
    ignores_padding: bool = False

    def __post_init__(self) -> None:
        lengths = {TOTAL, SEQ, *self.windows}
        sizes = (n for each in self.tensors for n in (each.column_bytes - 1, each.columns))
        require(self.tensors and all(0 <= n < 2**40 for n in sizes), "a cache has a bad size")
        require(all(each.length in lengths for each in self.tensors), "a cache has no length")
        require(all(window > 1 for window in self.windows.values()), "a window is out of range")

    @property
    def prefix(self) -> str:
        """Of the names of the inputs that the decoder reads."""
        return "decoder_" if self.source else ""

    def prompt_length(self, seq: int) -> int:
        """Return the tokens that a decoder's cache has room for before the new ones."""
        return DECODER_PROMPT if self.source else seq

    def lengths(self, total: int, source: int) -> dict[str, int]:
        """Return decode's sizes for sequences of `total` tokens."""
        return {TOTAL: total, SEQ: source} | {n: min(w, total) for n, w in self.windows.items()}

    def capacities(self, total: int, source: int) -> dict[str, int]:
        """As `lengths`, with room to spare in a window, so that it seldom has to be moved."""
        roomy = {
            name: min(window + window // 8 + 1, total) for name, window in self.windows.items()
        }
        return self.lengths(total, source) | roomy
