"""A model on two ranks under torch.distributed.pipelining, with tied gradients summed."""

import bisect
import itertools
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from autopart.process.quiet import quietly
from benchmarks.by_hand import rewritten
from benchmarks.workloads import MICROBATCHES

# Each schedule with the rank of each of its stages.
SCHEDULES = [
    ("1F1B", (0, 1)),
    ("GPipe", (0, 1)),
    ("InterleavedZeroBubble", (0, 1)),
    ("Interleaved1F1B", (0, 1, 0, 1)),
    ("InterleavedZeroBubble", (0, 1, 0, 1)),
    ("ZBVZeroBubble", (0, 1, 1, 0)),
    ("DualPipeV", (0, 1, 1, 0)),
]


class Choice(NamedTuple):
    schedule: str
    ranks: tuple[int, ...]
    cuts: tuple[int, ...]  # before which layers

    def __str__(self):
        return f"{self.schedule}, cut at {', '.join(map(str, self.cuts))}"


class Stage(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *received, **inputs):
        flowing = received
        for layer in self.layers:
            flowing = layer(*flowing, **inputs)
        # It sends only dense tensors, and needs an op between an input and an output.
        sent = [t.clone() if any(t is r for r in received) else t for t in flowing]
        sent = [tensor.contiguous() for tensor in sent]
        return sent[0] if len(sent) == 1 else tuple(sent)


class Peer:
    def __init__(self, model, batch, compile_options=None):
        """With inductor's options, each layer and the loss are compiled, as torchtitan does it."""
        self.model = model
        self._layers, self._first, self._inputs, self._targets, self._loss = rewritten(model, batch)
        if compile_options is not None:
            torch.compiler.config.recompile_limit = 64  # all layers share one `forward`
            torch.compiler.config.fail_on_recompile_limit_hit = True
            torch._functorch.config.donated_buffer = False  # which its split backward cannot take
            self._loss = torch.compile(self._loss, dynamic=False, options=compile_options)
            for layer in self._layers:
                layer.compile(dynamic=False, options=compile_options)
        self._examples, self._seconds = self._rehearse()
        self._alone, _ = dist.new_subgroups(1)

    def _rehearse(self, repeats=3):
        """Return each layer's example inputs, and its forward and backward time on both ranks."""
        rows = len(self._first) // MICROBATCHES
        inputs = {name: tensor[:rows] for name, tensor in self._inputs.items()}
        examples, seconds = [(self._first[:rows],)], torch.zeros(repeats, len(self._layers))
        for repeat, (index, layer) in itertools.product(range(repeats), enumerate(self._layers)):
            start = time.perf_counter()
            results = ends = layer(*examples[index], **inputs)
            if layer is self._layers[-1]:
                ends = [self._loss(results[0], self._targets[:rows])]
            torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])
            seconds[repeat, index] = time.perf_counter() - start
            if not repeat:
                examples.append(tuple(t.detach().contiguous().requires_grad_() for t in results))
        self.model.zero_grad()
        dist.all_reduce(seconds)
        return examples, seconds[1:].mean(0).tolist()

    def equal_blocks(self):
        blocks = [index for index, layer in enumerate(self._layers) if layer.is_block]
        return Choice("1F1B", (0, 1), (blocks[len(blocks) // 2],))

    def choices(self, names=None):
        """Return what an expert would try: for each schedule, the cuts that share time best."""
        found = []
        for schedule, ranks in (each for each in SCHEDULES if names is None or each[0] in names):

            def unevenness(cuts, ranks=ranks):
                bounds = itertools.pairwise((0, *cuts, len(self._layers)))
                stages = [sum(self._seconds[start:stop]) for start, stop in bounds]
                loads = (
                    sum(s for s, r in zip(stages, ranks, strict=True) if r == rank)
                    for rank in (0, 1)
                )
                return MICROBATCHES * max(loads) + max(stages)

            every = itertools.combinations(range(1, len(self._layers)), len(ranks) - 1)
            tried = 2 if schedule in ("1F1B", "ZBVZeroBubble") else 1
            likely = [Choice(schedule, ranks, cuts) for cuts in sorted(every, key=unevenness)[:8]]
            found += itertools.islice(filter(self.can_run, likely), tried)
        return found

    def can_run(self, choice):
        """Its split backward raises on some stages of T5, so each rank first tries that alone."""
        if "ZeroBubble" not in choice.schedule and choice.schedule != "DualPipeV":
            return True
        stages = self._stages(choice, range(len(choice.ranks)), self._alone)
        rows = len(self._first) // MICROBATCHES
        inputs = {name: tensor[:rows] for name, tensor in self._inputs.items()}
        schedule = pipelining.ScheduleInterleavedZeroBubble(stages, 1, loss_fn=self._loss)
        try:
            with quietly():
                schedule.step(self._first[:rows], target=self._targets[:rows], **inputs)
        except RuntimeError:
            return False
        return True

    def _stages(self, choice, indices, group=None):
        bounds = (0, *choice.cuts, len(self._layers))
        return [
            pipelining.PipelineStage(
                Stage(self._layers[bounds[index] : bounds[index + 1]]),
                index,
                len(choice.ranks),
                torch.device("cpu"),
                input_args=self._examples[bounds[index]],
                output_args=self._examples[bounds[index + 1]],
                group=group,
            )
            for index in indices
        ]

    def step_of(self, choice):
        rank = dist.get_rank()
        stages = self._stages(choice, [i for i, home in enumerate(choice.ranks) if home == rank])
        schedule = getattr(pipelining, f"Schedule{choice.schedule}")(
            stages[0] if choice.schedule in ("1F1B", "GPipe") else stages,
            MICROBATCHES,
            loss_fn=lambda *pair: self._loss(*pair) / MICROBATCHES,
            scale_grads=False,
        )
        held = set(), set()
        for index, layer in enumerate(self._layers):
            held[choice.ranks[bisect.bisect(choice.cuts, index)]].update(layer.parameters())
        tied = [p for p in self.model.parameters() if p in held[0] and p in held[1]]

        def step():
            target = self._targets if rank == choice.ranks[-1] else None
            first = [self._first] * (rank == 0)
            schedule.step(*first, target=target, return_outputs=False, **self._inputs)
            for parameter in tied:
                dist.all_reduce(parameter.grad)

        return step
