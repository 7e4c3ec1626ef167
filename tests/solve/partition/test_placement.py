"""The DP, the ILP and the local search, against each other and against brute force."""

import dataclasses
import itertools
import json
import math
import random

import networkx as nx
import numpy as np
import pytest

from autopart.solve.partition.placement import Net, Problem, best_contiguous, improve, solve_ilp
from benchmarks import placement as benchmark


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
def test_the_dp_finds_the_contiguous_optimum_and_the_ilp_the_free_one(seed):
    problem = random_problem(seed)
    for solver, contiguous in ((best_contiguous, True), (solve_ilp, False)):
        optimum = problem.bottleneck(brute_force(problem, contiguous)[0])
        assert value(problem, solver(problem)) == pytest.approx(optimum)


def test_local_search_gets_from_the_worst_placement_to_the_optimum():
    """It moves only between placements that are allowed, and misses on two of the problems."""
    reached = {}
    for seed in range(30):
        best, options = brute_force(problem := random_problem(seed), contiguous=False)
        fitting = [option for option in options if math.isfinite(problem.bottleneck(option))]
        if len(fitting) > 1:
            start = max(fitting, key=problem.bottleneck)
            found = problem.bottleneck(improve(problem, start, effort=2000))
            assert problem.bottleneck(best) <= found <= problem.bottleneck(start)
            reached[seed] = found == pytest.approx(problem.bottleneck(best))
    assert len(reached) > 15
    assert [seed for seed in reached if not reached[seed]] == [9, 14]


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
    assert set(solve_ilp(problem, max_nodes=2)) == {0, 1, 2, 3}


def test_the_benchmark_writes_the_planners_placement_where_it_beats_the_dp(tmp_path, monkeypatch):
    nodes = [{"id": n, "fpgaLatency": time} for n, time in ((7, 2.0), (9, 1.0), (5, 1.0))]
    edges = [{"sourceId": a, "destId": b, "cost": 0.1} for a, b in ((5, 7), (7, 9))]
    workload = {"nodes": nodes, "edges": edges, "maxFPGAs": 2, "maxSizePerFPGA": 2**30}
    (path := tmp_path / "workload.json").write_text(json.dumps(workload))
    monkeypatch.setattr("sys.argv", ["placement.py", str(path), "--out", str(tmp_path / "out")])
    benchmark.main()
    found = json.loads((tmp_path / "out").read_text())
    assert found["5"] == found["9"] != found["7"]


def test_two_runs_on_a_device_beat_any_contiguous_split():
    seconds = np.array([[1.0, 2, 1]] * 2)
    problem = Problem(seconds, 0 * seconds, [Net((0, 1), 0.1), Net((1, 2), 0.1)], [1, 1])
    placement = improve(problem, best_contiguous(problem), effort=1000)
    assert placement[0] == placement[2] != placement[1]
    assert problem.bottleneck(placement) == pytest.approx(2.2)
