"""The DP, the ILP and the local search, against each other and against brute force."""

import dataclasses
import itertools
import math
import random

import networkx as nx
import numpy as np
import pytest

from autopart.solve.partition.placement import (
    Net,
    Problem,
    best_contiguous,
    improve,
    place_graph,
    solve_ilp,
)


def random_problem(seed):
    draw = random.Random(seed)
    units, devices = draw.randint(3, 7), draw.randint(2, 3)
    graph = nx.gnp_random_graph(units, 0.4, seed=seed, directed=True)
    readers = {unit: sorted(other for other in graph.succ[unit] if other > unit) for unit in graph}
    nets = [Net((unit, *later), draw.uniform(0, 2)) for unit, later in readers.items() if later]
    nets.append(Net((0, units - 1), bytes=draw.uniform(0, 3)))
    seconds = np.outer(
        [draw.choice([1, 2]) for _ in range(devices)], [draw.uniform(0.1, 5) for _ in range(units)]
    )
    size = np.outer(
        [draw.uniform(1, 1.5) for _ in range(devices)], [draw.uniform(0, 3) for _ in range(units)]
    )
    memory = [size.sum() / devices**2 * draw.uniform(0.8, 2) + 2 for _ in range(devices)]
    return Problem(seconds, size, nets, memory, draw.sample(range(1, units), seed % 2))


def brute_force(problem, contiguous):
    options = itertools.product(range(problem.devices), repeat=problem.units)
    options = [
        p
        for p in options
        if len(set(p)) == problem.devices and (not contiguous or list(p) == sorted(p))
    ]
    return min(options, key=problem.bottleneck), options


def value(problem, placement):
    return math.inf if placement is None else problem.bottleneck(placement)


def test_loads_by_hand():
    nets = [Net((0, 1, 2), seconds=0.5), Net((0, 2), bytes=10)]
    problem = Problem(np.array([[1.0, 2, 4], [2, 4, 8]]), np.ones((2, 3)), nets, [11, 12])
    assert problem.loads([0, 1, 1]) == ([1.5, 12.5], [11, 12])
    assert problem.loads([0, 0, 0]) == ([7, 0], [13, 0])
    assert problem.bottleneck([0, 0, 1]) == math.inf


@pytest.mark.parametrize("seed", range(60))
def test_dp_and_ilp_find_the_contiguous_optimum(seed):
    problem = random_problem(seed)
    optimum = pytest.approx(problem.bottleneck(brute_force(problem, contiguous=True)[0]))
    assert value(problem, best_contiguous(problem)) == optimum
    assert value(problem, solve_ilp(problem, contiguous=True)) == optimum


@pytest.mark.parametrize("seed", range(30))
def test_ilp_finds_the_free_optimum_and_local_search_never_loses(seed):
    problem = random_problem(seed)
    best, options = brute_force(problem, contiguous=False)
    assert value(problem, solve_ilp(problem, contiguous=False)) == pytest.approx(
        problem.bottleneck(best)
    )
    for start in [option for option in options if math.isfinite(problem.bottleneck(option))][:1]:
        improved = improve(problem, start, effort=2000)
        assert problem.bottleneck(best) <= problem.bottleneck(improved) <= problem.bottleneck(start)


def test_the_random_problems_include_ones_that_memory_decides():
    problems = [random_problem(seed) for seed in range(60)]
    bound = [value(p, best_contiguous(p)) for p in problems]
    roomy = [dataclasses.replace(p, memory=[math.inf] * p.devices) for p in problems]
    free = [value(p, best_contiguous(p)) for p in roomy]
    assert math.inf in bound
    assert any(unbound < limited < math.inf for unbound, limited in zip(free, bound, strict=True))


def test_an_ilp_stopped_at_its_node_limit_still_gives_a_placement():
    seconds = np.tile([random.Random(unit).uniform(1, 9) for unit in range(16)], (4, 1))
    problem = Problem(seconds, 0 * seconds, [Net((u, u + 1), 0.3) for u in range(15)], [1] * 4)
    assert set(solve_ilp(problem, contiguous=False, max_nodes=2)) == {0, 1, 2, 3}


def test_two_runs_on_a_device_beat_any_contiguous_split():
    graph = nx.path_graph("abc", nx.DiGraph)
    nx.set_node_attributes(
        graph, {n: {"seconds": s, "bytes": 0} for n, s in zip("abc", (1, 2, 1), strict=True)}
    )
    placement, load = place_graph(
        graph, [Net(("a", "b"), 0.1), Net(("b", "c"), 0.1)], [1, 1], effort=4000
    )
    assert placement["a"] == placement["c"] != placement["b"]
    assert load == pytest.approx(2.2)
