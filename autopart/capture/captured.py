"""What capture returns."""

import dataclasses

from torch import Tensor

from autopart.ir.graph import Graph


@dataclasses.dataclass(frozen=True)
class Captured:
    """A Graph, and the tensors that go with it."""

    graph: Graph
    constants: dict[str, Tensor]  # the tensors that no checkpoint holds, by name
    example: dict[str, Tensor]  # the example's tensors, by their names in the graph
    assumed: tuple[str, ...]  # the branches on data of which only one side is captured
