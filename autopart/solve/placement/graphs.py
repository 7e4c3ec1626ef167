"""Placing a graph whose nodes come in no given order."""

import random
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import networkx as nx
import numpy as np

from autopart.errors import DoesNotFitError
from autopart.solve.placement.contiguous import best_contiguous
from autopart.solve.placement.local_search import improve
from autopart.solve.placement.problem import Net, Problem, regrouped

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
    """Yield topological orders that keep a node near those that it feeds, or that feed it."""
    condensed = nx.condensation(graph)
    position = {node: at for at, node in enumerate(graph)}
    members = {
        group: sorted(nodes, key=position.__getitem__)
        for group, nodes in condensed.nodes(data="members")
    }
    draw = random.Random(0)
    depth: dict[bool, dict[int, int]] = {}
    for flipped in (False, True):
        generations = nx.topological_generations(
            condensed.reverse(copy=False) if flipped else condensed
        )
        depth[flipped] = {
            group: level for level, groups in enumerate(generations) for group in groups
        }
    for attempt in range(10**6):
        flipped = bool(attempt % 2)
        view = condensed.reverse(copy=False) if flipped else condensed
        # Depth first from the ends. Taking the longest chain first leaves short ones until they are
        # needed.
        noise = (0, 0, 3, 30)[min(attempt // 2, 2 + attempt // 2 % 2)]
        key = {
            g: (
                -depth[flipped][g] + noise * draw.random(),
                (-1) ** (attempt // 2) * position[members[g][0]],
            )
            for g in view
        }
        walk = nx.DiGraph()
        walk.add_edges_from(
            ("end", g) for g in sorted((g for g in view if not view.succ[g]), key=key.__getitem__)
        )
        walk.add_edges_from(
            (g, before) for g in view for before in sorted(view.pred[g], key=key.__getitem__)
        )
        groups = list(nx.dfs_postorder_nodes(walk, "end"))[:-1]
        yield [node for group in (groups[::-1] if flipped else groups) for node in members[group]]
