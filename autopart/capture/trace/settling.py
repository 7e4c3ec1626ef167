"""Telling whether two calls in one exported graph compute the same."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram

from autopart.capture.opaque import markers
from autopart.compat.internals import tree_leaves


def halves_agree(program: ExportedProgram) -> bool:
    """Say whether the first half of the outputs is made just as the second is."""
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    numbers: dict[str, int] = {}

    def outputs(module: fx.GraphModule, is_outermost: bool) -> list[Any]:
        known: dict[fx.Node, int] = {}
        for position, node in enumerate(module.graph.nodes):
            what: Any = node.target
            if node.op == "placeholder" and node.name in constants and is_outermost:
                tensor: Any = program.constants[constants[node.name]]
                what = tensor.tolist() if tensor.numel() < 4096 else node.name
            elif node.op == "placeholder" and not is_outermost:
                what = position
            elif node.op == "get_attr":
                what = outputs(getattr(module, str(node.target)), False)
            is_marker = str(node.target) in (markers.DECISION, markers.OPAQUE)
            operands = fx.node.map_arg(
                (node.args[1:] if is_marker else node.args, node.kwargs), lambda n: (known[n],)
            )
            known[node] = numbers.setdefault(repr((what, operands)), len(numbers))
        results = tree_leaves(module.graph.output_node().args)
        return [known[node] for node in results if isinstance(node, fx.Node)]

    found = outputs(program.graph_module, True)
    return found[: len(found) // 2] == found[len(found) // 2 :]
