"""What a profile records of the ops in which rows affect each other."""

from msgspec.structs import replace

from autopart.ir.graph import Graph
from autopart.ir.profile import Gathered, Profile
from autopart.ir.sizes import BATCH, UNKNOWN, names_in


def with_coupled_ops(profile: Profile, graph: Graph) -> Profile:
    """Add where rows are coupled in any step, and how the gathered ops grow with the rows."""
    profile = replace(profile, coupled=graph.interface.coupled)
    if graph.gathered_from is None:
        return profile
    ops = graph.ops[graph.gathered_from :]
    shapes = {v: graph.values[v].shape or () for op in ops for v in (*op.inputs(), *op.outputs)}
    row_axes = {
        value: sum(size == UNKNOWN or BATCH in names_in(size) for size in shape)
        for value, shape in shapes.items()
    }
    return replace(profile, gathered=Gathered(graph.gathered_from, row_axes))
