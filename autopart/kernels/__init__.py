"""Faster or leaner forms of attention and of a language model's loss.

Takes a Graph and the ops at which its stages start, and gives the Graph that the stage files are
written from. Profiles and plans describe the graph as it was captured, so none depends on this.
Read `standalone.py` first: it has the code that ends up in the stage files.
"""

from collections.abc import Sequence

from autopart.ir.graph import Graph
from autopart.kernels.attention import drop_needless_masks
from autopart.kernels.heads import chunk_losses
from autopart.kernels.rewrite import Rewrite


def with_fast_kernels(
    graph: Graph, starts: Sequence[int], whole_logits: bool = False
) -> tuple[Graph, list[int]]:
    """Return the rewritten graph, and the op at which each stage starts in it."""
    rewrite = Rewrite(graph, starts)
    drop_needless_masks(rewrite)
    if not whole_logits:
        chunk_losses(rewrite)
    return rewrite.result()
