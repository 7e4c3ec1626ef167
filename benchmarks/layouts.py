"""The searched layout against DDP and FSDP2, and each layout's memory against its prediction.

    python -m benchmarks.layouts speed|memory [--models distilgpt2 ...] [--bundles FOLDER]

In `speed`, all contenders run in the same two processes, by turns. Each step has the same rows and
ends with an update by fused AdamW. DDP and FSDP2 get their best microbatch size, exchange gradients
once a step, and FSDP2 gathers its weights only once. Every contender's gradients are checked.
"""

import collections
import contextlib
import copy
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import autopart
from autopart.apps.bench.synthetic import whole_batch
from autopart.frontend import sources
from autopart.ops.fixed_draws import FixedDraws
from autopart.process.allocator import keeping_freed_memory
from autopart.report.layouts import degrees_of
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.precision import optimizer_for
from benchmarks.speed import TOLERANCE, log, passes, timed
from benchmarks.workloads import MICROBATCHES as ROWS
from benchmarks.workloads import parser, partition_arguments, print_row, spread

LAYOUTS = (
    "--replicas 2",
    "--shard optimizer",
    "--shard full",
    "--tensor-parallel 2",
    "--split-vocabulary",
)


def as_ddp(model):
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return wrapped, lambda is_last: contextlib.nullcontext() if is_last else wrapped.no_sync()


def as_fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    stacks = [each for each in lists if len(each) > 3]  # and not the parts of one of T5's blocks
    blocks = [block for stack in stacks for block in stack]
    for unit in (*reversed(blocks), model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=False)

    def exchanging(is_last):
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
        return contextlib.nullcontext()

    return model, exchanging


class Rival:
    def __init__(self, wrap, model, batch):
        self.model, self._batch, self.rows = copy.deepcopy(model), batch, 1
        self._wrapped, self._exchanging = wrap(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)

    def backward(self):
        starts = range(dist.get_rank() * self.rows, ROWS, 2 * self.rows)
        for start in starts:
            own = {name: each[start : start + self.rows] for name, each in self._batch.items()}
            with self._exchanging(start == starts[-1]):
                (self._wrapped(**own).loss / len(starts)).backward()

    def gradients(self):
        found = {name: each.grad for name, each in self.model.named_parameters()}
        return {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in found.items()}


class Ours:
    def __init__(self, folder, transport, batch):
        self.model = pipe = autopart.Pipeline(folder, transport=transport)
        self.optimizer = optimizer_for(pipe, [{"params": list(pipe.parameters())}], lr=0.0)
        self.backward = functools.partial(pipe.step, batch)

    def gradients(self):
        return dict(self.model.full_gradients())


def seconds_of(contender):
    def step():
        contender.backward()
        contender.optimizer.step()

    return timed(step, contender.model)


def check(contender, expected):
    with FixedDraws():
        contender.backward()
    found, floor = contender.gradients(), statistics.median(g.norm() for g in expected.values())
    worst = max((found[n] - right).norm() / (right.norm() + floor) for n, right in expected.items())
    assert worst <= TOLERANCE, f"a gradient is off by {worst:.1e}"
    contender.model.zero_grad()


@keeping_freed_memory()
def race(folder, rounds, transport):
    """Return each contender's times, and the rivals' microbatch sizes."""
    bundle = Bundle(folder)
    batch, model = whole_batch(bundle), sources.build(bundle.source, weights=True).model.train()
    model.config.use_cache = False
    with FixedDraws():
        passes(model, batch)
    expected = {name: each.grad for name, each in model.named_parameters()}
    model.zero_grad()
    rivals = {"DDP": Rival(as_ddp, model, batch), "FSDP2": Rival(as_fsdp, model, batch)}
    for name, rival in rivals.items():
        seconds_of(rival)  # to warm up
        tried = {}
        # With BatchNorm, another size would give other gradients.
        for rival.rows in (1,) if bundle.plan.coupled else (1, 2, 4):
            tried[rival.rows] = min(seconds_of(rival) for _ in range(2))
        rival.rows = min(tried, key=tried.__getitem__)
        log(f"{name}: {tried}")
    contenders = {"autopart": Ours(folder, transport, batch), **rivals}
    for contender in contenders.values():
        check(contender, expected)
    for contender in [*contenders.values()] * 2:  # until the heap has stopped growing
        seconds_of(contender)
    times = collections.defaultdict(list)
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(seconds_of(contenders[name]))
    return dict(times), {name: rival.rows for name, rival in rivals.items()}


def command(*arguments):
    words = [sys.executable, "-m", "autopart", *arguments]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def speed(models, parent, rounds):
    print_row("Model", "Its layout", "Step", "Against DDP", "Against FSDP2", "Microbatch sizes")
    print_row(*["---"] * 6)
    gains = []
    for name in models:
        if not (folder := parent / name).exists():
            given = [a for a in partition_arguments(name, folder) if "--microbatches" not in a]
            command(*given, f"--global-batch={ROWS}").check_returncode()
        work, plan = functools.partial(race, folder, rounds), Bundle(folder).plan
        times, rows = run_locally(Job(work, 2, "cpu", 600, threads=1))
        ours = times.pop("autopart")
        ratios = [[a / b for a, b in zip(each, ours, strict=True)] for each in times.values()]
        gains.append(min(map(statistics.median, ratios)))
        layout = degrees_of(plan)
        cells = f"{statistics.median(ours):.2f} s", *(spread(each, ".2f") for each in ratios)
        print_row(name, layout, *cells, ", ".join(map(str, [plan.sizes["batch"], *rows.values()])))
    mean = statistics.geometric_mean(gains)
    print(f"\nAgainst the faster of the two: geometric mean {mean:.2f}, least {min(gains):.2f}")


def memory(models, parent):
    print_row("Model", *(f"`{flags}`" for flags in LAYOUTS))
    print_row(*["---"] * (1 + len(LAYOUTS)))
    for name in models:
        cells = []
        for flags in LAYOUTS:
            folder = parent / "-".join([name, *flags.split()])
            arguments = *partition_arguments(name, folder), "--microbatches=4", *flags.split()
            if "does not suit" in (made := command(*arguments)).stderr:
                cells.append("")
                continue
            made.check_returncode()
            ranks = json.loads(command("bench", folder, "--json", "--steps=1").stdout)["devices"]
            errors = [r["predicted_peak_memory"] / r["measured_peak_memory"] - 1 for r in ranks]
            peak = max(rank["measured_peak_memory"] for rank in ranks) / 2**20
            cells.append(f"{peak:,.0f} MiB, {max(errors, key=abs):+.1%}")
        print_row(name, *cells)


def main():
    options = parser(__doc__)
    options.add_argument("part", choices=("speed", "memory"))
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("--bundles", type=Path, help="keep them here")
    options = options.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        parent = (options.bundles or Path(temporary)).resolve()
        if options.part == "speed":
            speed(options.models, parent, options.rounds)
        else:
            memory(options.models, parent)


if __name__ == "__main__":
    from benchmarks import layouts  # under this name the ranks can find `race`

    layouts.main()
