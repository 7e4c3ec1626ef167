"""Backward on fake CUDA tensors. torch's own engine asks the driver for its streams."""

import collections

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge


def backward(roots, gradients):
    """A Python function's tensors must come before its other arguments, as autopart's do."""
    _propagate(roots, gradients)


def grad(root, leaf, gradient):
    wanted = get_gradient_edge(leaf).node
    return (_propagate([root], [gradient], wanted),)


@torch.no_grad()
def _propagate(roots, gradients, until=None):
    edges = [root if isinstance(root, GradientEdge) else get_gradient_edge(root) for root in roots]
    nodes = list(dict.fromkeys(edge.node for edge in edges))
    waiting = collections.Counter()
    for node in nodes:
        for following in filter(None, dict(node.next_functions)):
            nodes += [] if following in waiting or following in nodes else [following]
            waiting[following] += 1
    arrived = collections.defaultdict(dict)
    for edge, gradient in zip(edges, gradients, strict=True):
        _add(arrived, edge.node, edge.output_nr, gradient)

    ready = [node for node in nodes if not waiting[node]]
    while ready:
        node = ready.pop()
        given = [arrived[node].get(position) for position in range(len(node._input_metadata))]
        if node is until:
            return given[0]
        results = ()
        if any(each is not None for each in given):
            results = node.apply(*given) if hasattr(node, "apply") else node(*given)
            results = results if isinstance(results, tuple) else (results,)
        for (following, position), gradient in zip(node.next_functions, results, strict=False):
            if following and gradient is not None:
                _add(arrived, following, position, gradient)
        for following in filter(None, dict(node.next_functions)):
            waiting[following] -= 1
            ready += [] if waiting[following] else [following]
    return None


def _add(arrived, node, position, gradient):
    expected = node._input_metadata[position]
    gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
    earlier = arrived[node].get(position)
    arrived[node][position] = gradient if earlier is None else earlier + gradient
