"""Running a plan's period again and again, on two steps at a time. See `ir/periods.py`."""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from autopart.compat import internals
from autopart.errors import InputError
from autopart.ir.periods import TWO_VERSIONS
from autopart.ir.schedule import CLOSING, FORWARD, NORM, SUM, Action
from autopart.ops import autocast
from autopart.runtime.comm.agreement import Comparison
from autopart.runtime.comm.sharing import SharedTensors
from autopart.runtime.engine.intake import DIFFERENT_BATCHES
from autopart.runtime.engine.microbatches import Microbatches
from autopart.runtime.engine.program import Program
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.rank_state import RankState, StaleState
from autopart.runtime.staleness.closing import Closing
from autopart.runtime.staleness.delayed_update import DelayedUpdate
from autopart.runtime.staleness.step import Predict, Step, training_only
from autopart.runtime.updates import StepResult


class _Round(NamedTuple):
    """As many of a step's microbatches as were planned. A larger batch takes several."""

    step: Step
    update: DelayedUpdate
    first: int
    is_last: bool


def versioned_weights(bundle: Bundle) -> set[int]:
    """Return those with two versions. Under prediction, they are those that several stages read."""
    state, stages = bundle.interface.state, bundle.manifest.stages
    uses = collections.Counter(value for ports in stages for value in set(ports.state.values()))
    trained = (value for value in state if state[value].trainable)
    return {value for value in trained if bundle.plan.stale_rule == TWO_VERSIONS or uses[value] > 1}


class Periods:
    """Between calls, the parameters hold the newest weights and no gradients."""

    def __init__(self, pipe: RankState, shared: SharedTensors) -> None:
        manifest, state = pipe.bundle.manifest, pipe.bundle.interface.state
        needed = {*manifest.totals.state.values(), *(v for v in state if state[v].trainable)}
        for value in needed.intersection(manifest.written):
            raise InputError(
                f"A step depends on what the one before writes to {state[value].name}, so the two "
                "cannot overlap. Partition without --staleness."
            )
        self._pipe, self._shared, self._closing = pipe, shared, Closing(pipe)
        self._planned = pipe.plan.schedule.microbatches
        versioned = versioned_weights(pipe.bundle)
        self._versioned = {tensor for value, tensor in pipe.tensors.items() if value in versioned}
        self._earlier: _Round | None = None
        self._started = 0
        self._finished: list[StepResult] = []

    @property
    def is_empty(self) -> bool:
        return self._earlier is None

    def take_finished(self) -> list[StepResult]:
        found, self._finished = self._finished, []
        return found

    def start(
        self, program: Program, divided: Microbatches, comparison: Comparison, update: DelayedUpdate
    ) -> None:
        """Start a step, and finish the one before."""
        if self._earlier and self._earlier.step.program is not program:
            self.drain()
        pipe, self._started = self._pipe, self._started + 1
        stale, pipe.stale = pipe.stale or StaleState({}, pipe.loss_scale, {}), None
        stale.forget_edited()
        weights = {each: stale.weights.pop(each, each.data) for each in self._versioned}
        with torch.enable_grad():
            checksum = comparison.checksum()
            step = Step(pipe, program, divided, self._started, weights, stale.loss_scale, checksum)

        predict: Predict | None = None
        if self._earlier:
            predict = self._earlier.update.predict
        elif predicted := stale.weights:
            predict = lambda weight, out: out.copy_(predicted.get(weight, out))  # noqa: E731
        for first in range(0, step.microbatches, self._planned):
            is_last = first + self._planned >= step.microbatches
            self._period(_Round(step, update, first, is_last), predict)
            predict = None
            stale.weights.clear()

    def drain(self) -> None:
        """Finish the step in flight, and keep what the next would have read beside it."""
        if self._earlier:
            self._period(None, None)
            self._shared.copy_statistics()

    def _period(self, later: _Round | None, predict: Predict | None) -> None:
        pipe, earlier, self._earlier = self._pipe, self._earlier, None
        either = earlier or later
        assert either is not None
        program, closing = either.step.program, earlier if earlier and earlier.is_last else None
        masters = pipe.precision.masters if pipe.precision else ()
        trained = {each for own in (earlier, later) if own for each in own.step.trained}
        try:
            with (
                training_only(trained, pipe.parameters()),
                pipe.weights.adding(masters, lambda _: True),
                torch.enable_grad(),
                autocast.turned_off(),
            ):
                for action in program.period[:-1]:
                    is_later = action.microbatch >= self._planned
                    if action.kind in CLOSING:
                        if closing:
                            self._post(action, closing.step)
                    elif own := later if is_later else earlier:
                        self._carry_out(action, own, predict if is_later else None)
            has_one_batch = not closing or self._update(program.period[-1], closing, not later)
        except BaseException:
            for runner in program.runners.values():
                runner.reset()
            raise
        finally:
            pipe.transport.note("between steps")
        self._earlier = later
        if not has_one_batch:
            raise InputError(f"{DIFFERENT_BATCHES} That step has changed no weight.")

    def _carry_out(self, planned: Action, own: _Round, predict: Predict | None) -> None:
        step, microbatch = own.step, own.first + planned.microbatch % self._planned
        if microbatch >= step.microbatches:
            return
        if timeline := self._pipe.timeline:
            timeline.mark(str(planned))
        if planned.kind == FORWARD and microbatch == 0:
            self._copy_statistics(self._pipe.bundle.manifest.stages[planned.stage].state.values())
        step.carry_out(planned._replace(microbatch=microbatch), predict)

    def _copy_statistics(self, values: Iterable[int]) -> None:
        """Backward may have saved these, but the forward that follows changes them anyway."""
        own = self._pipe.tensors.keys() & set(values) & set(self._pipe.bundle.manifest.written)
        if own:
            with internals.keeping_versions(self._pipe.tensors[value] for value in own):
                self._shared.copy_statistics(own)

    @contextlib.contextmanager
    def _closing_action(self, action: Action, step: Step) -> Iterator[None]:
        if timeline := self._pipe.timeline:
            timeline.mark(str(action))
        self._pipe.transport.note(doing := f"at {action} ({action.words})")
        with step.executor.reporting(doing):
            yield

    def _post(self, action: Action, step: Step) -> None:
        with self._closing_action(action, step):
            {SUM: self._closing.post_sums, NORM: self._closing.post_norm}[action.kind](step)

    def _update(self, action: Action, own: _Round, is_draining: bool) -> bool:
        """Say whether all ranks had the same batch."""
        pipe, (step, update, *_) = self._pipe, own
        with self._closing_action(action, step):
            loss, norm, had_one_batch = self._closing.finish(step)
            is_sound = had_one_batch and math.isfinite(norm)
            if not is_sound:
                step.gradients.clear()
            older: dict[Tensor, Tensor] = {}

            def keep_older(weight: Tensor) -> None:
                is_versioned = weight in self._versioned
                older[weight] = (
                    weight.data if is_versioned else update.predict(weight, weight.data.clone())
                )

            if is_draining:
                pipe.stale = StaleState.of(pipe, older, pipe.loss_scale)
                for weight in pipe.parameters():
                    if weight.requires_grad and weight not in step.gradients:
                        keep_older(weight)
            before = keep_older if is_draining else lambda _: None
            update.apply(step.gradients, norm, step.loss_scale, self._versioned, before)
        pipe.adapt_loss_scale(not math.isfinite(norm), step.loss_scale)
        self._finished.append(StepResult(loss, norm, is_sound, step.loss_scale))
        return had_one_batch
