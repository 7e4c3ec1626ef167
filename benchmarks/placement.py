"""Place a workload of msr-fiddle/dnn-partitioning with autopart's placement code.

    python benchmarks/placement.py WORKLOAD.json --devices K --out FILE

writes {"node id": device}. With `--optima optima.csv` instead, it runs every row of that table on
the workloads beside it.
"""

import argparse
import csv
import json
import statistics
import time
from pathlib import Path

import networkx as nx

from autopart.solve.partition.placement import Net, place_graph


def convert(workload):
    """Return the forward graph of colour classes, the nets between them, and each node's class."""
    unit_of = {
        node["id"]: ("class", node["colorClass"])
        if node.get("colorClass") is not None
        else ("node", node["id"])
        for node in workload["nodes"]
    }
    graph = nx.DiGraph()
    for node in workload["nodes"]:
        graph.add_node(unit := unit_of[node["id"]])
        totals = graph.nodes[unit]
        totals["seconds"] = totals.get("seconds", 0.0) + node["fpgaLatency"]
        totals["bytes"] = totals.get("bytes", 0.0) + node.get("size", 0.0)
    backward = {node["id"] for node in workload["nodes"] if node.get("isBackwardNode")}
    readers, cost = {}, {}
    for edge in workload["edges"]:
        source, target = edge["sourceId"], edge["destId"]
        readers.setdefault(source, []).append(unit_of[target])
        cost[source] = max(cost.get(source, 0.0), edge["cost"])
        if unit_of[source] != unit_of[target] and (source in backward) == (target in backward):
            ends = (unit_of[source], unit_of[target])
            graph.add_edge(*(ends[::-1] if source in backward else ends))
    nets = [Net((unit_of[source], *readers[source]), cost[source]) for source in readers]
    return graph, nets, unit_of


def place(workload, devices):
    graph, nets, unit_of = convert(workload)
    placement, load = place_graph(graph, nets, [workload["maxSizePerFPGA"]] * devices)
    return {str(node): placement[unit] for node, unit in unit_of.items()}, load


def run_table(optima):
    ratios = []
    print(
        f"{'workload':26} {'devices':>7} {'contiguous':>10} {'autopart':>10} {'ratio':>6} "
        f"{'seconds':>7}"
    )
    for row in csv.DictReader(optima.read_text().splitlines()):
        start = time.perf_counter()
        workload = json.loads(optima.with_name(row["workload"] + ".json").read_bytes())
        load, optimum = place(workload, int(row["devices"]))[1], float(row["contiguous_optimum"])
        ratios.append(load / optimum)
        seconds = time.perf_counter() - start
        print(
            f"{row['workload']:26} {row['devices']:>7} {optimum:10.3f} {load:10.3f} "
            f"{ratios[-1]:6.3f} {seconds:7.1f}",
            flush=True,
        )
    print(f"worst ratio {max(ratios):.4f}, geometric mean {statistics.geometric_mean(ratios):.4f}")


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
    placement, load = place(workload, arguments.devices or workload["maxFPGAs"])
    arguments.out.write_text(json.dumps(placement))
    print(f"largest load {load:.6f}")


if __name__ == "__main__":
    main()
