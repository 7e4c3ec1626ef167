"""Where a model can be divided other than between its ops: by tensors, and by its vocabulary.

The graph is searched for these once, and its profile records them for any number of devices.
"""

import math
import typing
from typing import Literal

from autopart.ir.files import Record

ExchangeKind = Literal[
    "gather_sequence",  # each rank's tokens -> all of them
    "scatter_sequence",  # each rank's term of a sum -> its tokens of that sum
    "sum_over_ranks",  # each rank's term of a sum -> the sum
    "from_first_rank",  # a value on which the ranks could differ -> the first one's
    "own_tokens",  # these last three need no other rank
    "own_features",
    "share_of_bias",
]
EXCHANGES = frozenset(typing.get_args(ExchangeKind))
EMBEDDING_SLICE, SUM_OF_SLICES, LOSS_TERMS = SLICE_OPS = (
    "embedding_slice",
    "sum_of_slices",
    "loss_terms",
)
# Of a product [rows, inner] by [inner, columns]: which size shrinks. "batch" is for any other op.
Shrinking = Literal["batch", "columns", "inner"]


class Division(Record, frozen=True):
    """How ranks share a tensor. Its axis consists of `sections`, and each rank has a part of each.

    A fused projection has one for its queries, one for its keys and one for its values.
    """

    axis: int
    sections: tuple[int, ...]
    is_vocabulary: bool = False  # it is over a pipeline's devices, and not a stage's

    def ranges(self, index: int, count: int) -> list[range]:
        """Return the positions along the axis that the rank at `index`, of `count`, has."""
        found, start = [], 0
        for size in self.sections:
            found.append(range(start + size * index // count, start + size * (index + 1) // count))
            start += size
        return found

    def local_shape(self, shape: tuple[int, ...], index: int, count: int) -> tuple[int, ...]:
        size = sum(map(len, self.ranges(index, count)))
        return (*shape[: self.axis], size, *shape[self.axis + 1 :])


class Part(Record, frozen=True):
    """A weight of a rank's graph that stands for some of a weight of the model."""

    whole: int
    division: Division
    words: tuple[int, int] | None = None  # from and up to, in a slice of the vocabulary


class Exchange(Record, frozen=True, array_like=True):
    """An op that tensor parallelism adds, to give some ops a value in the form that they need."""

    kind: ExchangeKind
    before: int  # the index of the op that it goes in front of
    call: int
    source: int
    output: int
    readers: tuple[int, ...]  # the ops that read `output` in place of `origin`
    origin: int  # the model's own value, which `source` is or was made from
    scope: Literal["placed", "local", "repeatable"] = "placed"


class TensorSplit(Record, frozen=True):
    """Megatron's tensor parallelism, for any degree that divides all the `sizes`."""

    sizes: dict[int, str]  # each with a module in which it occurs
    weights: dict[int, Division]
    values: tuple[int, ...]  # the activations of which a rank has only its part
    ops: dict[int, Shrinking]  # by index, those of which a rank does only its part
    exchanges: tuple[Exchange, ...]  # in the order in which they run

    @property
    def largest_degree(self) -> int:
        return math.gcd(*self.sizes)


class VocabularySplit(Record, frozen=True):
    """A head with its loss, and the embeddings of the same words. It names ops by their results."""

    words: int
    head_weight: int
    head: tuple[int, ...]  # from the product to the cross-entropy
    lookups: dict[int, int]  # each with its table, which may be the head's weight

    @property
    def weights(self) -> list[int]:
        return sorted({self.head_weight, *self.lookups.values()})

    @property
    def division(self) -> Division:
        return Division(0, (self.words,), is_vocabulary=True)


class Divisions(Record, frozen=True):
    """Each is what was found, or else the reason why nothing was."""

    tensors: TensorSplit | str
    vocabulary: VocabularySplit | str
    # The trained weights that a batch's data may leave without a gradient. Replicas could then
    # disagree on what to exchange, so `--shard full` keeps these whole on each.
    conditional: tuple[int, ...] = ()
    opaque_backward: str = ""  # a module in which opaque code takes part in backward


def doubt_about(opaque_backward: str) -> str:
    return (
        f"That is wrong if the opaque code in {opaque_backward} makes gradients of its own, as an "
        "autograd.Function that adds an auxiliary loss does."
    )


def embedding_slice_path(index: int) -> str:
    """Name the stage that holds a slice of the embedding, as a plan's `Anchor` does."""
    return f"embedding slice {index}"


def head_slice_path(index: int) -> str:
    return f"head slice {index}"


def is_slice_path(path: str) -> bool:
    return path.startswith(("embedding slice ", "head slice "))
