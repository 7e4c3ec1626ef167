"""Place a workload of msr-fiddle/dnn-partitioning with what the planner uses.

    python benchmarks/placement.py WORKLOAD.json --devices K --out FILE

writes {"node id": device}. With `--optima optima.csv` instead, it runs every row of that table on
the workloads beside it.

A workload becomes a row of units in one order, as a captured model is. It is then placed twice: by
the planner's DP alone, and by the whole planner. Both are scored by the workload's own measure, the
largest device load, and `--out` gets the better.
"""

import argparse
import csv
import dataclasses
import json
import statistics
import time
from pathlib import Path

import networkx as nx
import numpy as np

from autopart import solve
from autopart.ir.cluster import Cluster, Device
from autopart.ir.hardware import Link
from autopart.ir.profile import Activation, Cost, ModuleCall, Node, Origin, Profile, Weight
from autopart.solve.partition.placement import Net, Problem, best_contiguous

BANDWIDTH = 1e6  # turns a transfer's cost into bytes, few enough to leave memory to the nodes


def in_order(graph):
    """Return the nodes depth first from the ends, so that each comes just before it is needed."""
    groups = nx.condensation(graph)  # a cycle cannot be ordered, so its nodes stay together
    depth = {g: n for n, level in enumerate(nx.topological_generations(groups)) for g in level}
    walk = nx.DiGraph()
    ends = [group for group in groups if not groups.succ[group]]
    for group, before in [(-1, ends), *groups.pred.items()]:
        walk.add_edges_from((group, each) for each in sorted(before, key=lambda g: -depth[g]))
    order = list(nx.dfs_postorder_nodes(walk, -1))[:-1]
    return [node for group in order for node in sorted(groups.nodes[group]["members"])]


def convert(workload, devices):
    """Return the placement problem, and each node's unit in it. A colour class is one unit."""
    nodes = workload["nodes"]
    group_of = {
        node["id"]: ("node", node["id"])
        if node.get("colorClass") is None
        else ("class", node["colorClass"])
        for node in nodes
    }
    graph = nx.DiGraph()
    graph.add_nodes_from(group_of.values())
    backward = {node["id"] for node in nodes if node.get("isBackwardNode")}
    readers, cost = {}, {}
    for edge in workload["edges"]:
        source, target = edge["sourceId"], edge["destId"]
        readers.setdefault(source, []).append(target)
        cost[source] = max(cost.get(source, 0.0), edge["cost"])
        if group_of[source] != group_of[target] and (source in backward) == (target in backward):
            ends = (group_of[source], group_of[target])
            graph.add_edge(*(ends[::-1] if source in backward else ends))
    numbers = {group: number for number, group in enumerate(in_order(graph))}
    unit_of = {node: numbers[group] for node, group in group_of.items()}
    units = [unit_of[node["id"]] for node in nodes]
    seconds, size = (
        np.tile(np.bincount(units, [node.get(key, 0.0) for node in nodes]), (devices, 1))
        for key in ("fpgaLatency", "size")
    )
    nets = [Net(tuple(sorted({unit_of[n] for n in (s, *readers[s])})), cost[s]) for s in readers]
    return Problem(seconds, size, nets, [workload["maxSizePerFPGA"]] * devices), unit_of


def by_dp(problem):
    """It uses every device that it is given, and the optimum need not, so each count is tried."""
    counts = range(min(problem.devices, problem.units), 0, -1)
    fewer = (dataclasses.replace(problem, memory=problem.memory[:count]) for count in counts)
    return min(filter(None, map(best_contiguous, fewer)), key=problem.bottleneck)


def as_profile(problem):
    """Return a model for inference with a module for each unit, and a value for each net."""
    count, nets = problem.units, [net for net in problem.nets if len(net.units) > 1]
    inputs, outputs = [[unit] for unit in range(count)], [[] for _ in range(count)]
    for value, net in enumerate(nets, start=count):
        outputs[net.units[0]].append(value)
        for reader in net.units[1:]:
            inputs[reader].append(value)
    sizes = (int(net.seconds * BANDWIDTH) for net in nets)
    return Profile(
        model="workload",
        graph="",
        origin=Origin("measured", "the workload's", False, 2**40, ""),
        dtype="float32",
        sizes={},
        inference=True,
        coupled=(),
        calls=(
            ModuleCall("", "Model", None),
            *(ModuleCall(str(unit), f"Unit{unit}", 0) for unit in range(count)),
        ),
        weights={u: Weight(str(u), (1,), int(size)) for u, size in enumerate(problem.bytes[0])},
        activations={v: Activation(str(v), size) for v, size in enumerate(sizes, start=count)},
        costs=tuple(Cost((float(seconds), 0.0, 0.0)) for seconds in problem.seconds[0]),
        nodes=tuple(Node("op", u + 1, u, (*inputs[u],), (*outputs[u],)) for u in range(count)),
    )


def by_planner(problem, devices):
    """The links take both ends from their work, as the workloads assume."""
    device = Device(int(problem.memory[0]), Link(BANDWIDTH, 0.0, load=1.0))
    plan = solve.plan(as_profile(problem), Cluster((device,) * devices), solve.PlanOptions())
    starts = [int(stage.start.module) for stage in plan.stages]
    return np.repeat(plan.placement, np.diff([*starts, problem.units])).tolist()


def run_table(optima):
    ratios = {"DP": [], "planner": [], "better": []}
    print(f"{'workload':26} devices contiguous      DP planner  better seconds")
    for row in csv.DictReader(optima.read_text().splitlines()):
        start = time.perf_counter()
        workload = json.loads(optima.with_name(row["workload"] + ".json").read_bytes())
        problem, _ = convert(workload, int(row["devices"]))
        loads = [problem.bottleneck(placement) for placement in placements(problem)]
        optimum = float(row["contiguous_optimum"])
        for column, load in zip(ratios.values(), [*loads, min(loads)], strict=True):
            column.append(load / optimum)
        print(
            f"{row['workload']:26} {row['devices']:>7} {optimum:10.3f}",
            *(f"{column[-1]:7.3f}" for column in ratios.values()),
            f"{time.perf_counter() - start:7.1f}",
            flush=True,
        )
    for name, column in ratios.items():
        mean = statistics.geometric_mean(column)
        print(f"{name}: worst ratio {max(column):.4f}, geometric mean {mean:.4f}")


def placements(problem):
    """The planner uses all its devices too, so it gets as many as the DP found best."""
    contiguous = by_dp(problem)
    return contiguous, by_planner(problem, len(set(contiguous)))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", type=Path, nargs="?")
    parser.add_argument("--devices", type=int, help="by default the workload's own count")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--optima", type=Path)
    arguments = parser.parse_args()
    if arguments.optima:
        run_table(arguments.optima)
        return
    if not arguments.workload or not arguments.out:
        parser.error("give a workload and --out, or --optima")
    workload = json.loads(arguments.workload.read_bytes())
    problem, unit_of = convert(workload, arguments.devices or workload["maxFPGAs"])
    placement = min(placements(problem), key=problem.bottleneck)
    arguments.out.write_text(json.dumps({node: placement[unit] for node, unit in unit_of.items()}))
    print(f"largest load {problem.bottleneck(placement):.6f}")


if __name__ == "__main__":
    main()
