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
from msgspec.structs import replace
from torch import Tensor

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

    @property
    def mean_pace(self) -> float:
        return statistics.fmean(self.paces or [0.0])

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
    given: dict[str, Any] = {"batch": batch}
    if optimizer and pipe.bundle.interface.variants[0].needs_own_split:
        given = {"microbatches": [batch] * pipe.plan.schedule.microbatches * pipe.plan.replicas}
    step: Callable[[], object] = functools.partial(
        pipe.step if optimizer else pipe.run_forward, **given
    )
    for_memory: Callable[[], object] = step
    if pipe.plan.generation:
        from autopart.apps.bench.generation import generating  # it imports Transformers

        # Counting every allocation is slow, and later tokens need little more than the first.
        step, for_memory = generating(pipe), generating(pipe, most_steps=3)
    if optimizer and pipe.plan.staleness:
        step = functools.partial(pipe.train_step, optimizer, **given)
        timed, reserved = _timed_periods(pipe, step, steps), reserved_bytes(pipe.device)
        peak = _peak_of_periods(pipe, step, optimizer)
    else:
        timed = [_timed(pipe, step, optimizer) for _ in range(_WARM_UP + steps)][_WARM_UP:]
        reserved, peak = reserved_bytes(pipe.device), _peak_memory(pipe, for_memory, optimizer)
    own = RankMeasurement(tuple(timed), peak, reserved)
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
    return TimedStep(stop - start, update, tuple(spans), timeline.mean_pace)


def _timed_periods(pipe: Pipeline, step: Callable[[], object], count: int) -> list[TimedStep]:
    """Time each from where this rank ended the last, since no barrier may come between them."""
    for _ in range(1 + _WARM_UP):  # the first only fills the pipeline
        step()
    found = []
    for _ in range(count):
        start = time.perf_counter()
        pipe.timeline = timeline = _PacedTimeline(pipe.device)
        step()
        spans, pace = timeline.finish(), timeline.mean_pace
        found.append(TimedStep(time.perf_counter() - start, 0.0, tuple(spans), pace, start))
    pipe.timeline = None
    pipe.drain()
    anywhere(pipe.transport, False)  # all ranks leave this together, which aligns their clocks
    now = time.perf_counter()
    return [replace(each, start=each.start - now) for each in found]


def _held(pipe: Pipeline, optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    states = list(optimizer.state.values()) if optimizer else []
    masters = list(pipe.precision.masters.values()) if pipe.precision else []
    found = internals.tensors_in([pipe.tensors, pipe.weights.used, states, masters])
    return list(map(local_of, found))


def _peak_of_periods(
    pipe: Pipeline, step: Callable[[], object], optimizer: torch.optim.Optimizer
) -> int:
    """Return the peak from an empty pipeline to its second whole period."""
    pipe.stale = None

    # An update frees a weight's memory. On a CPU, that is only seen of memory made in `work`.
    older = {each: each.data for each in pipe.parameters() if each.is_cpu}

    def work() -> None:
        for parameter, data in older.items():
            parameter.data = data.clone()
        for _ in range(3):
            step()
        pipe.drain()

    held = [each for each in _held(pipe, optimizer) if each not in older]
    return peak_bytes(work, held, pipe.device)


def _peak_memory(
    pipe: Pipeline, step: Callable[[], object], optimizer: torch.optim.Optimizer | None
) -> int:
    """Return the peak of a step and its update. As planned, it adds to earlier gradients."""
    pipe.zero_grad()

    def work() -> None:
        for parameter in pipe.parameters() if optimizer else ():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        step()
        if optimizer:
            optimizer.step()

    return peak_bytes(work, _held(pipe, optimizer), pipe.device)
