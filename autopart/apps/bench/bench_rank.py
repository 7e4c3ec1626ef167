"""One rank of a benchmark."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch

from autopart.apps.bench.peak_memory import peak_bytes, reserved_bytes
from autopart.compat import internals
from autopart.frontend.checkpoints import Weights
from autopart.ir.measurement import LinkSurvey, RankMeasurement, TimedStep
from autopart.ir.profile import Origin
from autopart.profiling import machine
from autopart.profiling.links import survey
from autopart.runtime.comm.collectives import anywhere, gather
from autopart.runtime.comm.transport import Transport
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.loading.slices import local_of
from autopart.runtime.pipeline import Pipeline
from autopart.runtime.precision import optimizer_for

_WARM_UP = 2  # steps: the first makes the optimizer's state, and the second allocates around it


class _PacedTimeline(Timeline):
    """Also samples the CPU's speed between actions, seldom enough to add 0.5% to a step at most."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.paces: list[float] = []
        self._pace, self._due = machine.Pace(), 0.0 if device.type == "cpu" else math.inf
        self._read()

    def mark(self, name: str) -> None:
        self._read()
        super().mark(name)

    def _read(self) -> None:
        if (start := time.perf_counter()) > self._due:
            self.paces.append(self._pace.read())
            self._due = start + 200 * (time.perf_counter() - start)


def measure(
    folder: Path, weights: Weights | None, batch: dict[str, Any], steps: int, transport: Transport
) -> tuple[Origin, LinkSurvey, tuple[RankMeasurement, ...]]:
    """Time `steps` steps. Return the device, the links and the figures of every rank."""
    links = survey(transport)
    pipe = Pipeline(folder, weights, transport=transport)
    optimizer = None if pipe.plan.inference else _optimizer(pipe)
    step: Callable[[], object] = functools.partial(
        pipe.step if optimizer else pipe.run_forward, batch
    )
    if optimizer and pipe.bundle.interface.variants[0].needs_own_split:
        count = pipe.plan.schedule.microbatches * pipe.plan.replicas
        step = functools.partial(pipe.step, microbatches=[batch] * count)
    for_memory: Callable[[], object] = step
    if pipe.plan.generation:
        from autopart.apps.bench.generation import generating  # it imports Transformers

        # Counting every allocation is slow, and later tokens need little more than the first.
        step, for_memory = generating(pipe), generating(pipe, most_steps=3)
    timed = [_timed(pipe, step, optimizer) for _ in range(_WARM_UP + steps)][_WARM_UP:]
    reserved = reserved_bytes(pipe.device)
    own = RankMeasurement(tuple(timed), _peak_memory(pipe, for_memory, optimizer), reserved)
    ranks = gather(transport, msgspec.to_builtins(own))
    origin = machine.origin_of(pipe.device, torch.get_num_threads(), links.hosts[0])
    return origin, links, msgspec.convert(ranks, tuple[RankMeasurement, ...])


def _optimizer(pipe: Pipeline) -> torch.optim.Optimizer:
    """Return the one that was planned for. With no learning rate, every step does the same work."""
    group = {"params": [parameter for parameter in pipe.parameters() if parameter.requires_grad]}
    optimizer = optimizer_for(pipe, [group], lr=0.0)
    if pipe.plan.needs_loss_scale:
        pipe.loss_scale = 2.0  # so low that no overflow skips the update that is to be measured
    return optimizer


def _timed(
    pipe: Pipeline, step: Callable[[], object], optimizer: torch.optim.Optimizer | None
) -> TimedStep:
    pipe.zero_grad()
    pipe.timeline = timeline = _PacedTimeline(pipe.device)
    anywhere(pipe.transport, False)  # so that all start together
    start = time.perf_counter()
    step()
    spans = timeline.finish()
    stop = time.perf_counter()
    pipe.timeline = None
    if optimizer:
        optimizer.step()
    if pipe.device.type == "cuda":
        torch.cuda.synchronize(pipe.device)
    update = time.perf_counter() - stop if optimizer else 0.0
    return TimedStep(stop - start, update, tuple(spans), statistics.fmean(timeline.paces or [0.0]))


def _peak_memory(
    pipe: Pipeline, step: Callable[[], object], optimizer: torch.optim.Optimizer | None
) -> int:
    """Return the peak of a step and its update. As planned, it adds to earlier gradients."""
    states = list(optimizer.state.values()) if optimizer else []
    masters = list(pipe.precision.masters.values()) if pipe.precision else []
    pipe.zero_grad()

    def work() -> None:
        for parameter in pipe.parameters() if optimizer else ():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        step()
        if optimizer:
            optimizer.step()

    held = internals.tensors_in([pipe.tensors, pipe.weights.used, states, masters])
    return peak_bytes(work, map(local_of, held), pipe.device)
