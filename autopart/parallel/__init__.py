"""A Graph -> the graph of one rank, under tensor parallelism or with its vocabulary split.

Read `tensor_split.py` first: it finds what `tensor_rewrite.py` then carries out. `regions.py` finds
attention and feed-forward layers, by the rules for each op in `axes.py`. `vocabulary.py` is apart
from those. The functions that the stage files then call are in `kernels/collectives.py`.
"""

from autopart.parallel.divisions import conditional_weights, divisions_of, opaque_backward
from autopart.parallel.tensor_rewrite import with_heads_by_tokens, with_tensor_parallelism
from autopart.parallel.vocabulary import with_split_vocabulary

__all__ = [
    "conditional_weights",
    "divisions_of",
    "opaque_backward",
    "with_heads_by_tokens",
    "with_split_vocabulary",
    "with_tensor_parallelism",
]
