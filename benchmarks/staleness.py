"""What `--staleness 1` gains in speed, and what it costs in steps.

    python -m benchmarks.staleness [plans] [speed] [dates] [quarters] [--bundles FOLDER]

`plans` is simulated. In `speed`, all plans come from one profile and take turns in the same two
processes. `dates` is the walk-through, and `quarters` classifies the same dates by their quarter.
"""

import argparse
import csv
import functools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

import autopart
from autopart.api import read_plan
from autopart.apps.bench.synthetic import whole_batch
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from autopart.runtime.precision import optimizer_for
from benchmarks.training import AUTOPART, DATA, EXAMPLES, MODEL, WORKLOAD, quietly, rows
from benchmarks.workloads import print_row, spread

T5_3B = Path(__file__).parents[1] / "profiles" / "t5-3b.rtx-2080-ti.json"
RULES = {
    "synchronous": "",
    "two-versions": "--staleness 1",
    "prediction": "--staleness 1 --stale-rule prediction",
}
ROUNDS, STEPS, SEEDS = 7, 5, (0, 1, 2)


def plans(_):
    print_row("Devices", "Memory", "Microbatches", "Rule", "Step", "Utilization", "Gain")
    for devices, memory in ((16, "80GiB"), (8, "11GiB")):
        solve = functools.partial(
            autopart.plan, T5_3B, devices, memory=memory, microbatches=devices
        )
        first = solve()
        for rule in RULES:
            plan = solve(staleness=1, stale_rule=rule) if RULES[rule] else first
            seconds, useful = plan.iteration_time, plan.prediction.shares["compute"]
            cells = (
                f"{seconds:.2f} s",
                f"{useful / seconds:.3f}",
                f"{first.iteration_time / seconds:.3f}",
            )
            print_row(devices, memory, devices, rule, *cells)


def bundles(parent, model, workload, variants):
    """Return a folder for each variant. The cache gives them all one profile."""
    for name, flags in variants.items():
        if not (folder := parent / name).exists():
            quietly(*AUTOPART, "partition", model, *f"{workload} {flags}".split(), "-o", folder)
    return {name: parent / name for name in variants}


def race(folders, transport):
    """Return each plan's seconds for a step and its update, in each round. None clips."""
    contenders = {}
    for name, folder in folders.items():
        pipe = autopart.Pipeline(folder, transport=transport)
        optimizer = optimizer_for(pipe, [{"params": list(pipe.parameters())}], 1e-6)
        contenders[name] = pipe, optimizer, whole_batch(pipe.bundle, None)
    times = {name: [] for name in folders}
    for _ in range(1 + ROUNDS):
        for name, (pipe, optimizer, batch) in contenders.items():
            for step in range(2 + STEPS):
                if step == 2:  # the pipeline is full
                    start = time.perf_counter()
                if pipe.plan.staleness:
                    pipe.train_step(optimizer, batch)
                else:
                    pipe.zero_grad()
                    pipe.step(batch)
                    optimizer.step()
            own, everyones = (time.perf_counter() - start) / STEPS, [0.0, 0.0]
            pipe.drain()
            dist.all_gather_object(everyones, own)
            times[name].append(max(everyones))
    return {name: own[1:] for name, own in times.items()}


def speed(parent):
    workload = "-n 2 --seq-len 256 --target-len 16 --microbatches 2 --threads 1"
    folders = bundles(parent / "speed", MODEL, workload, RULES | {"replicas": "--replicas 2"})
    times = run_locally(Job(functools.partial(race, folders), 2, "cpu", 600, threads=1))
    best = min(("synchronous", "replicas"), key=lambda name: statistics.median(times[name]))
    print_row("Plan", "Step", "Simulated", f"Gain over the faster synchronous plan ({best})")
    for name, own in times.items():
        gains = [other / each for other, each in zip(times[best], own, strict=True)]
        simulated = read_plan(folders[name]).iteration_time
        print_row(
            name, f"{statistics.median(own):.3f} s", f"{simulated:.3f} s", spread(gains, ".2f")
        )


def convergence(folders, options, score):
    """Each run's goal is the last score of the synchronous run with its seed."""
    print_row("Rule", "Steps to the goal", "Seconds to it", f"Last {score}", "Last loss", "Seconds")
    goals = {}
    for rule, folder in folders.items():
        cells = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as out:
                quietly(*AUTOPART, "train", folder, *options, "--seed", seed, "-o", out)
                log = [*map(json.loads, Path(out, "log.jsonl").read_text().splitlines())]
            goal = goals.setdefault(seed, last := log[-1][f"eval_{score}"])
            steps = next((r["step"] for r in log if r.get(f"eval_{score}", -1) >= goal), 0)
            seconds = [record["tokens"] / record["tokens_per_second"] for record in log]
            reached = (steps, f"{sum(seconds[:steps]):.0f}") if steps else ("never", "never")
            cells.append(
                (*reached, f"{last:g}", f"{log[-1]['eval_loss']:.3f}", f"{sum(seconds):.0f}")
            )
        print_row(rule, *(", ".join(map(str, column)) for column in zip(*cells, strict=True)))


def dates(parent):
    options = ["--epochs", "4", "--lr", "1e-3", "--eval-every", "10"]
    held_out = ["--eval-data", EXAMPLES / "dates_test.csv"]
    folders = bundles(parent / "dates", MODEL, WORKLOAD, RULES)
    convergence(folders, [*DATA, *held_out, *options], "exact_match")


def quarters(parent):
    for name in ("dates.csv", "dates_test.csv"):
        with (parent / name).open("w", newline="") as file:
            labelled = [(text, f"Q{(int(iso[5:7]) + 2) // 3}") for text, iso in rows(name)]
            csv.writer(file).writerows([("text", "label"), *labelled])
    workload = "-n 2 --task classification --num-labels 4 --seq-len 16"
    workload += " --microbatch-size 8 --microbatches 2"
    folders = bundles(
        parent / "quarters", "sentence-transformers/all-MiniLM-L6-v2", workload, RULES
    )
    data = ["--data", parent / "dates.csv", "--eval-data", parent / "dates_test.csv"]
    convergence(
        folders, [*data, *["--epochs", "4", "--lr", "1e-4", "--eval-every", "5"]], "accuracy"
    )


def main():
    parts = {part.__name__: part for part in (plans, speed, dates, quarters)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--bundles", type=Path, help="Keep the bundles here, and use them again.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (parent := given.bundles or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in given.parts or parts:
            parts[name](parent)


if __name__ == "__main__":
    from benchmarks import staleness  # under this name, the ranks can find `race`

    staleness.main()
