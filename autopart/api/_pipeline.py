"""`autopart.Pipeline`: the runtime's own, which can also capture a call that its bundle lacks."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from autopart.api.widening import Widening
from autopart.errors import InputError, UncapturedCall
from autopart.frontend.batches import Batch, as_call
from autopart.ir.manifest import Manifest
from autopart.runtime import pipeline
from autopart.runtime.engine.intake import Intake
from autopart.runtime.engine.results import Collector
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors, slots_of


class _Program(NamedTuple):
    """All of a rank that depends on which calls were captured. Its tensors do not."""

    manifest: Manifest
    runners: dict[int, StageRunner]
    totals: nn.Module | None
    intake: Intake
    results: Collector


class Pipeline(pipeline.Pipeline):
    """One rank's part of a pipeline. Every rank builds one, and makes the same calls on it."""

    def step(
        self, batch: Batch | None = None, *, microbatches: Iterable[Batch] | None = None
    ) -> Tensor:
        """Run forward and backward on a whole batch, add to the gradients, and return its loss.

        Give the batch in one piece, or as `microbatches` of your own, of any sizes.
        """
        with self._able_to_take(batch, microbatches) as listed:
            return super().step(batch, microbatches=listed)

    def predict(
        self, batch: Batch | None = None, *, microbatches: Iterable[Batch] | None = None
    ) -> Any:
        """Return the original's outputs for a whole batch, on every rank and without gradients.

        With `microbatches` it returns a list: what the original returns for each of them.
        """
        with self._able_to_take(batch, microbatches) as listed:
            return super().predict(batch, microbatches=listed)

    def loss(
        self, batch: Batch | None = None, *, microbatches: Iterable[Batch] | None = None
    ) -> Tensor:
        """Return a whole batch's loss, without gradients and without keeping its other outputs."""
        with self._able_to_take(batch, microbatches) as listed:
            return super().loss(batch, microbatches=listed)

    def select(self, batch: Batch, key: str | int, reduce: pipeline.Reduce) -> Tensor:
        """Return `reduce(output[key], rows)` for each microbatch, joined along the first axis.

        It runs where the output is made, so that logits are neither kept nor sent.
        """
        with self._able_to_take(batch, None):
            return super().select(batch, key, reduce)

    @functools.cached_property
    def _widening(self) -> Widening:
        return Widening(self.bundle)

    @functools.cached_property
    def _programs(self) -> dict[Bundle, _Program]:
        return {}

    @contextlib.contextmanager
    def _able_to_take(
        self, batch: Batch | None, microbatches: Iterable[Batch] | None
    ) -> Iterator[Iterable[Batch] | None]:
        """Use stages that have the batch's call, and yield microbatches that can be read again."""
        batches = [] if batch is None else [batch]
        if microbatches is not None and not isinstance(microbatches, Mapping | Tensor):
            batches = microbatches = list(microbatches)
        bundle, refusal = self.bundle, None
        # No rank may raise alone. The bundle's own stages refuse such a batch on all of them.
        with contextlib.suppress(InputError):
            try:
                found = (self._bundle_for(each) for each in batches)
                bundle = next((each for each in found if each is not self.bundle), bundle)
            except UncapturedCall as error:
                refusal = error
        own = _Program(self._manifest, self._runners, self._totals, self._intake, self._results)
        if bundle is not self.bundle:
            if bundle not in self._programs:
                self._programs[bundle] = self._program_of(bundle)
            self._use(self._programs[bundle])
        try:
            yield microbatches
        except UncapturedCall as error:
            raise refusal or error from None
        finally:
            if bundle is not self.bundle:
                self._use(own)

    def _bundle_for(self, batch: Batch) -> Bundle:
        def warn(message: str) -> None:
            self._warn_once(message, message)

        return self._widening.bundle_for(*as_call(batch), self.training, warn)

    def _use(self, program: _Program) -> None:
        self._manifest, self._runners, self._totals, self._intake, self._results = program
        self.train(self.training)

    def _program_of(self, bundle: Bundle) -> _Program:
        state, manifest = self.bundle.interface.state, bundle.manifest
        held = {slot.name: slot.tensor for slot in slots_of(self._totals or nn.Module())}
        held |= {state[value].name: tensor for value, tensor in self.tensors.items()}
        tensors = Tensors(bundle, {}, self.device)
        for value, own in bundle.interface.state.items():
            if own.kind != "constant" and own.name in held:
                tensors.loaded[value] = held[own.name]
        written = {tensors.loaded[value] for value in manifest.written if value in tensors.loaded}
        runners = {}
        for index in self._runners:
            tensors.fill(stage := bundle.stage(index))
            ports, planned = manifest.stages[index], bundle.plan.stages[index]
            runners[index] = StageRunner(
                stage, ports, planned, manifest.flags, written, self.device, self.plan.compiled
            )
        if totals := bundle.totals():
            tensors.fill(totals)
        intake = Intake(bundle, totals, self.transport, self._check_trainable, self._warn_once)
        results = Collector(bundle.plan, manifest, self.transport)
        return _Program(manifest, runners, totals, intake, results)
