"""Placing a graph whose nodes come in no given order."""

import itertools
import random
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import networkx as nx
import numpy as np

from autopart.errors import DoesNotFitError
from autopart.solve.partition.placement.contiguous import best_contiguous
from autopart.solve.partition.placement.local_search import improve
from autopart.solve.partition.placement.problem import Net, Problem, regrouped

_DP_CELLS = 300_000_000  # over all the orders that are tried


def place_graph(
    graph: nx.DiGraph, nets: Sequence[Net], memory: Sequence[float], effort: int = 1_100_000
) -> tuple[dict[Hashable, int], float]:
    """Return each node's device and the largest load.

    Nodes have `seconds` and `bytes`, and the nets' units are nodes. The DP runs on several
    topological orders, and local search goes on from the best.
    """
    devices, found = min(len(memory), len(graph)), []
    count = max(2, min(96, _DP_CELLS // (len(graph) ** 2 * (devices + 2))))
    for order, _ in zip(_orders(graph), range(count), strict=False):
        seconds, size = (
            np.tile([graph.nodes[n][key] for n in order], (devices, 1))
            for key in ("seconds", "bytes")
        )
        problem = Problem(
            seconds, size, regrouped(nets, {n: at for at, n in enumerate(order)}), memory[:devices]
        )
        # With slow links, it can pay to leave devices idle.
        placement = best_contiguous(problem, use_all=False)
        if placement is not None:
            found.append((problem.bottleneck(placement), order, problem, placement))
    if not found:
        raise DoesNotFitError("The graph does not fit on these devices.")
    _, order, problem, start = min(found, key=lambda item: item[0])
    runs = [
        improve(problem, start, effort // 4, seed, heat)
        for seed, heat in enumerate((0.03, 0.01, 0.003))
    ]
    best = improve(problem, min(runs, key=problem.bottleneck), effort // 4, heat=0.001)
    return dict(zip(order, best, strict=True)), float(problem.bottleneck(best))


def _orders(graph: nx.DiGraph) -> Iterator[list[Any]]:
    """Yield topological orders: some that keep branches together, and some that interleave them."""
    groups = nx.condensation(graph)  # a cycle cannot be ordered, so its nodes stay together
    position = {node: at for at, node in enumerate(graph)}
    members = {
        g: sorted(nodes, key=position.__getitem__) for g, nodes in groups.nodes(data="members")
    }
    backwards, draw = groups.reverse(copy=False), random.Random(0)
    for attempt in itertools.count():
        noise = 0 if attempt < 2 else draw.choice((1, 3, 30))
        order = _depth_first(backwards if attempt % 2 else groups, noise, draw)
        order = order[::-1] if attempt % 2 else order
        if attempt % 4 > 1:
            # Anywhere between as early and as late as can be, so that a cut can pass through two
            # branches.
            early, late = _depths(groups), _depths(backwards)
            length, lean = max(late.values()), draw.random()
            keys = {}
            for group in order:
                share = min(max(draw.gauss(lean, 0.3), 0), 1)
                keys[group] = (1 - share) * early[group] + share * (length - late[group])
            order = list(nx.lexicographical_topological_sort(groups, key=keys.__getitem__))
        yield [node for group in order for node in members[group]]


def _depths(graph: nx.DiGraph) -> dict[int, int]:
    generations = enumerate(nx.topological_generations(graph))
    return {node: depth for depth, nodes in generations for node in nodes}


def _depth_first(graph: nx.DiGraph, noise: float, draw: random.Random) -> list[int]:
    """Walk back from the ends, longest chain first, so that short ones come just when needed."""
    rank = {node: noise * draw.random() - depth for node, depth in _depths(graph).items()}
    walk = nx.DiGraph()
    ends = [node for node in graph if not graph.succ[node]]
    walk.add_edges_from((-1, node) for node in sorted(ends, key=rank.__getitem__))
    for node in graph:
        walk.add_edges_from(
            (node, before) for before in sorted(graph.pred[node], key=rank.__getitem__)
        )
    return list(nx.dfs_postorder_nodes(walk, -1))[:-1]
