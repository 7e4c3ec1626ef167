"""A step's time, eager and compiled, against torch.distributed.pipelining.

    python -m benchmarks.speed [--models distilgpt2 ...] [--rounds 3] [--bundles FOLDER] [--more]

All contenders run in the same two processes, by turns, in training mode and without an optimizer.
So all have the allocator's settings that autopart makes, and both sides compile with its options
for inductor.

--more adds the peer's plainest split and one process. "Limit" is what two processes that exchange
nothing gain over one, which is under 2 where the cores slow each other down. Only autopart adds
weight gradients in place, so it can pass that.
"""

import collections
import copy
import functools
import itertools
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import autopart
from autopart.apps.bench.synthetic import whole_batch
from autopart.compat.compiler_internals import known_options
from autopart.frontend import sources
from autopart.ops.compiled_function import CPU_OPTIONS
from autopart.ops.fixed_draws import FixedDraws
from autopart.process.allocator import keeping_freed_memory
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from autopart.runtime.loading.bundle import Bundle
from benchmarks.torch_pipelining import Peer
from benchmarks.workloads import MICROBATCHES, parser, partition_arguments, print_row, spread

FINALISTS = 2
TOLERANCE = 1e-3
LOOSEST_TOLERANCE = 0.1  # for a model whose own rounding is beyond the first
# Each column is one contender's time over another's.
RATIOS = {
    "Eager against its best": ("peer", "eager"),
    "Compiled against eager": ("eager", "compiled"),
    "Compiled against its best, compiled": ("compiled peer", "compiled"),
}
MORE = {
    "Equal blocks, 1F1B": ("equal", "eager"),
    "One process": ("alone", "eager"),
    "Limit": ("alone", "shared"),
    "Generated": ("generated", "original"),
}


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


def gradients_of(step, holder):
    holder.zero_grad()
    with FixedDraws():
        step()
    found = {name: p.grad for name, p in holder.named_parameters() if p.grad is not None}
    holder.zero_grad()
    return found


class Oracle:
    """The unsplit model's gradients, which every contender must give."""

    def __init__(self, model, batch):
        self._model, self._batch = model, batch
        self._expected = gradients_of(lambda: passes(model, batch), model)

    def accepts(self, step, holder):
        errors = self._errors(gradients_of(step, holder))
        dist.all_reduce(errors, dist.ReduceOp.MAX)
        worst = errors.max().item() if errors.min() >= 0 else math.inf
        if worst <= TOLERANCE or worst > LOOSEST_TOLERANCE:
            return worst <= TOLERANCE
        log(f"a gradient is off by {worst:.1e}, and the original's own by {self._rounding:.1e}")
        return worst <= 2 * self._rounding  # either may be that far from the exact one

    @functools.cached_property
    def _rounding(self):
        """How far the original is from its float64 copy. BatchNorm can make that 2%."""
        wide = copy.deepcopy(self._model).double()
        batch = {n: t.double() if t.is_floating_point() else t for n, t in self._batch.items()}
        rounding = self._errors(gradients_of(lambda: passes(wide, batch), wide)).max()
        dist.all_reduce(rounding, dist.ReduceOp.MAX)
        return rounding.item()

    def _errors(self, found):
        """Return each gradient's relative error, or -1 where this rank does not hold it."""
        floor = statistics.median(gradient.norm().item() for gradient in self._expected.values())
        errors = [
            (found[name] - right).norm() / (right.norm() + floor) if name in found else -1
            for name, right in self._expected.items()
        ]
        return torch.tensor(errors, dtype=torch.float32).nan_to_num(1)


def finalists(peer, choices, oracle):
    """Time each choice once, and return the steps of the fastest that give the right gradients."""
    steps, seconds = {choice: peer.step_of(choice) for choice in choices}, {}
    for choice, step in steps.items():
        timed(step, peer.model)  # to warm up
        seconds[choice] = timed(step, peer.model)
        log(f"{choice}: {seconds[choice]:.2f} s")
    fastest = sorted(steps, key=seconds.__getitem__)
    right = (choice for choice in fastest if oracle.accepts(steps[choice], peer.model))
    found = {choice: steps[choice] for choice in itertools.islice(right, FINALISTS)}
    assert found, "none gives the right gradients"
    return found


def log(text):
    if dist.get_rank() == 0:
        print(f"  {time.strftime('%X')} {text}", file=sys.stderr, flush=True)


def checked_pipeline(folder, transport, batch, oracle):
    pipe = autopart.Pipeline(folder, transport=transport)
    step = functools.partial(pipe.step, batch)
    assert oracle.accepts(step, pipe), f"{folder.name} gives wrong gradients"
    log(f"{folder.name} is right")
    return step, pipe


@keeping_freed_memory()
def race(folders, rounds, more, transport):
    """Return each contender's times, and which choices of the peer's were the best."""
    bundle = Bundle(folders[0])
    batch, model = whole_batch(bundle), sources.build(bundle.source, weights=True).model.train()
    model.config.use_cache = False
    oracle = Oracle(model, batch)
    ours = functools.partial(checked_pipeline, transport=transport, batch=batch, oracle=oracle)
    contenders = {"eager": ours(folders[0]), "compiled": ours(folders[1])}

    peer = Peer(model, batch)
    choices = dict.fromkeys([peer.equal_blocks(), *peer.choices()])
    rivals = {"peer": finalists(peer, choices, oracle)}
    # A compiled backward cannot be split: each half would compute all of it. So of the schedules
    # that split it, only the best eager choice is tried.
    compiled = Peer(model, batch, known_options(CPU_OPTIONS))
    choices = [*compiled.choices(["1F1B", "Interleaved1F1B"]), next(iter(rivals["peer"]))]
    choices = filter(compiled.can_run, dict.fromkeys(choices))
    rivals["compiled peer"] = finalists(compiled, choices, oracle)
    for kind, steps in rivals.items():
        contenders |= {f"{kind}: {choice}": (step, model) for choice, step in steps.items()}
    if more:
        contenders["equal"] = peer.step_of(peer.equal_blocks()), model
        assert oracle.accepts(*contenders["equal"])
        contenders["alone"] = (lambda: transport.rank or passes(model, batch)), model
        singles = [model, autopart.load(folders[0]).train()]
        side_by_side(singles, batch, 0)  # to warm up, as the check did for the others
    del oracle, ours  # and with them a copy of every gradient

    times = collections.defaultdict(list)
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(timed(*contenders[name]))
        if more:
            original, generated = side_by_side(singles, batch, number)
            times["original"].append(original)
            times["shared"].append(original / 2)
            times["generated"].append(generated)
    best = {}
    for kind, steps in rivals.items():
        medians = {choice: statistics.median(times[f"{kind}: {choice}"]) for choice in steps}
        best[kind] = min(medians, key=medians.__getitem__)
        times[kind] = times[f"{kind}: {best[kind]}"]
    return dict(times), best


def bundles_of(name, parent):
    """Return the folders of a model's eager and compiled bundles, which are made if need be."""
    folders = [parent.resolve() / name, parent.resolve() / f"{name}-compiled"]
    for folder, flags in zip(folders, ([], ["--compile"]), strict=True):
        if not folder.exists():
            command = [sys.executable, "-m", "autopart", *partition_arguments(name, folder), *flags]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folders


def main():
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--bundles", type=Path, help="keep them here, and use those that exist")
    options.add_argument("--more", action="store_true")
    options, medians = options.parse_args(), []
    ratios = RATIOS | (MORE if options.more else {})
    columns = ["Model", "Eager step", "Compiled step", *ratios, "Its best", "Its best, compiled"]
    print_row(*columns)
    print_row(*["---"] * len(columns))
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            folders = bundles_of(name, options.bundles or Path(temporary))
            work = functools.partial(race, folders, options.rounds, options.more)
            times, best = run_locally(Job(work, 2, "cpu", 600, threads=1))
        found = [
            [a / b for a, b in zip(times[over], times[under], strict=True)]
            for over, under in ratios.values()
        ]
        medians.append([statistics.median(each) for each in found])
        steps = (f"{statistics.median(times[kind]):.2f} s" for kind in ("eager", "compiled"))
        print_row(name, *steps, *(spread(each, ".2f") for each in found), *best.values())
    means = [f"{statistics.geometric_mean(each):.2f}" for each in zip(*medians, strict=True)]
    print_row("Geometric mean", "", "", *means, "", "")


if __name__ == "__main__":
    from benchmarks import speed  # under this name the ranks can find `race`

    speed.main()
