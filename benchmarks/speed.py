"""A step's time against torch.distributed.pipelining and against one process.

    python -m benchmarks.speed [--models distilgpt2 ...] [--rounds 5] [--bundles FOLDER]

All contenders run in the same two processes, by turns, in training mode and without an optimizer.
So all have the allocator's settings that autopart makes. "Limit" is what two processes that
exchange nothing gain over one, which is under 2 where the cores slow each other down. Only autopart
adds weight gradients in place, so it can pass that.
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import autopart
from autopart.benchmarking.stand_ins import whole_batch
from autopart.common.allocator import keep_freed_memory
from autopart.common.fixed_draws import FixedDraws
from autopart.launch.job import Job
from autopart.launch.local import run_locally
from autopart.models import sources
from benchmarks.torch_pipelining import Peer
from benchmarks.workloads import MICROBATCHES, parser, partition_arguments, print_row, spread

FINALISTS = 2
TOLERANCE = 1e-3


def timed(step, holder):
    """Return the seconds until the slower rank is done."""
    holder.zero_grad()
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
    holder.zero_grad()
    return seconds.item()


def passes(module, batch, rows=range(MICROBATCHES)):
    for row in rows:
        own = {name: tensor[row : row + 1] for name, tensor in batch.items()}
        (module(**own).loss / MICROBATCHES).backward()


def side_by_side(modules, batch, flip):
    """Return each module's seconds for a step, in one process beside another that does the same.

    The modules take turns microbatch by microbatch, and each process runs half of them.
    """
    seconds = torch.zeros(len(modules))
    dist.barrier()
    for row in range(MICROBATCHES // 2):
        for index, module in list(enumerate(modules))[:: -1 if (row + flip) % 2 else 1]:
            start = time.perf_counter()
            passes(module, batch, [row])
            seconds[index] += time.perf_counter() - start
    for module in modules:
        module.zero_grad()
    dist.all_reduce(seconds)
    return seconds.tolist()


def expected_gradients(model, batch):
    with FixedDraws():
        passes(model, batch)
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return found


def is_right(step, holder, expected):
    """Say whether a contender gives every gradient of the unsplit model."""
    holder.zero_grad()
    with FixedDraws():
        step()
    own = {name: p.grad for name, p in holder.named_parameters() if p.grad is not None}
    floor = 1e-3 * statistics.median(gradient.norm().item() for gradient in expected.values())
    errors = [
        (own[name] - right).norm() / (right.norm() + floor / TOLERANCE) if name in own else -1
        for name, right in expected.items()
    ]
    dist.all_reduce(errors := torch.tensor(errors).nan_to_num(1), dist.ReduceOp.MAX)
    holder.zero_grad()
    return bool(((errors >= 0) & (errors <= TOLERANCE)).all())


def race(folder, rounds, transport):
    keep_freed_memory()
    pipe = autopart.Pipeline(folder, transport=transport)
    batch = whole_batch(pipe.bundle)
    model = sources.build(pipe.bundle.source, weights=True).model.train()
    model.config.use_cache = False
    peer, ours = Peer(model, batch), functools.partial(pipe.step, batch)
    expected, tried = expected_gradients(model, batch), {}
    assert is_right(ours, pipe, expected)
    for choice in dict.fromkeys([peer.equal_blocks(), *peer.choices()]):
        step = peer.step_of(choice)
        is_valid = is_right(step, model, expected)  # which also warms it up
        tried[choice] = step, timed(step, model), is_valid
        if transport.rank == 0:
            print(
                f"  {choice}: {tried[choice][1]:.2f} s{', wrong gradients' * (not is_valid)}",
                file=sys.stderr,
            )
    del expected
    assert tried[peer.equal_blocks()][2]
    finalists = sorted((c for c in tried if tried[c][2]), key=lambda c: tried[c][1])[:FINALISTS]
    contenders = {"autopart": (ours, pipe), "equal": (tried[peer.equal_blocks()][0], model)}
    contenders |= {str(choice): (tried[choice][0], model) for choice in finalists}
    contenders["alone"] = (lambda: transport.rank or passes(model, batch)), model
    singles = [model, autopart.load(folder).train()]
    times = {name: [] for name in [*contenders, "original", "generated"]}
    for number in range(1 + rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(timed(*contenders[name]))
        original, generated = side_by_side(singles, batch, number)
        times["original"].append(original)
        times["generated"].append(generated)
    times = {name: each[1:] for name, each in times.items()}  # the first round warms up
    return times, min(map(str, finalists), key=lambda name: statistics.median(times[name]))


def main():
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("--bundles", type=Path, help="keep them here, and use those that exist")
    options, medians = options.parse_args(), []
    columns = (
        "Step",
        "Equal blocks, 1F1B",
        "Its best",
        "Which is",
        "One process",
        "Limit",
        "Generated",
    )
    print_row("Model", *columns)
    print_row(*["---"] * (1 + len(columns)))
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(options.bundles or temporary, name).resolve()
            if not folder.exists():
                command = [sys.executable, "-m", "autopart", *partition_arguments(name, folder)]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            work = functools.partial(race, folder, options.rounds)
            times, best = run_locally(Job(work, 2, "cpu", 600, threads=1))
        pairs = [(other, "autopart") for other in ("equal", best, "alone")]
        times["shared"] = [seconds / 2 for seconds in times["original"]]
        ratios = [
            [a / b for a, b in zip(times[over], times[under], strict=True)]
            for over, under in [*pairs, ("alone", "shared"), ("generated", "original")]
        ]
        medians.append([statistics.median(each) for each in ratios])
        equal, rival, *others = (spread(each, ".2f") for each in ratios)
        step = f"{statistics.median(times['autopart']):.2f} s"
        print_row(name, step, equal, rival, best, *others)
    means = [f"{statistics.geometric_mean(each):.2f}" for each in zip(*medians, strict=True)]
    print_row("Geometric mean", "", *means[:2], "", *means[2:])


if __name__ == "__main__":
    from benchmarks import speed  # under this name the ranks can find `race`

    speed.main()
