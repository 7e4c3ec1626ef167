"""Telling whether two exported graphs compute the same."""

from torch import fx
from torch.export import ExportedProgram


def same_ops(first: ExportedProgram, second: ExportedProgram) -> bool:
    """Say whether two traces hold the same ops, with the same numbers for arguments."""

    def ops(program: ExportedProgram) -> list[str]:
        graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule))
        calls = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
        places = {node: place for place, node in enumerate(calls)}
        return [
            repr((node.target, fx.node.map_arg((node.args, node.kwargs), places.get)))
            for node in calls
        ]

    return ops(first) == ops(second)
