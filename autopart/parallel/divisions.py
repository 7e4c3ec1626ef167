"""All that a profile records of how its graph can be divided."""

from autopart.ir.divisions import Divisions
from autopart.ir.graph import Graph
from autopart.parallel.tensor_split import find_tensor_split
from autopart.parallel.vocabulary import find_vocabulary


def divisions_of(graph: Graph) -> Divisions:
    tensors = find_tensor_split(graph)
    return Divisions(
        tensors if isinstance(tensors, str) else tensors.recorded(),
        find_vocabulary(graph),
        conditional_weights(graph),
        opaque_backward(graph),
    )


def opaque_backward(graph: Graph) -> str:
    """Name a module with opaque code whose results carry a gradient, if there is one."""
    for op in graph.ops:
        if op.opaque and any(graph.values[value].needs_grad for value in op.outputs):
            return graph.calls[op.call].path or "the model"
    return ""


def conditional_weights(graph: Graph) -> tuple[int, ...]:
    """Return the trained weights that reach the loss only through a branch or opaque code."""
    state = graph.interface.state
    reaching = {variant.loss for variant in graph.interface.variants}
    doubtful: set[int] = set()
    for op in reversed(graph.ops):
        if op.when or op.opaque:
            doubtful.update(state.keys() & op.inputs())
        if not op.when and reaching.intersection(op.outputs):
            reaching.update(value for value in op.inputs() if graph.values[value].needs_grad)
    read = {value for op in graph.ops for value in op.inputs()}
    trained = (value for value, tensor in state.items() if tensor.trainable and value in read)
    return tuple(value for value in trained if value in doubtful or value not in reaching)
