"""`autopart.Pipeline`: a bundle on several processes."""

import contextlib
import functools
import itertools
import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from autopart.compat import foreach, internals
from autopart.errors import AutopartError, AutopartWarning, CaptureError, InputError
from autopart.frontend.batches import Batch
from autopart.frontend.checkpoints import Weights
from autopart.ir.files import StrPath
from autopart.ir.interface import Join
from autopart.process.allocator import keeping_freed_memory
from autopart.runtime.checkpoint import saving
from autopart.runtime.checkpoint.gathering import Held, on_every_rank
from autopart.runtime.comm.agreement import Comparison, alike_on_all
from autopart.runtime.comm.buckets import Buckets
from autopart.runtime.comm.collectives import RankRandomness, each_anywhere, on_all, sum_over_ranks
from autopart.runtime.comm.gradients import GradientExchange
from autopart.runtime.comm.sharing import SharedTensors, connect
from autopart.runtime.comm.transport import DistributedTransport, Transport
from autopart.runtime.engine.calls import MatchedCall, check_device
from autopart.runtime.engine.intake import checking, listed
from autopart.runtime.engine.microbatches import Microbatches, evenly, join_of, obstacle
from autopart.runtime.engine.output_builder import OutputBuilder
from autopart.runtime.engine.program import Program
from autopart.runtime.engine.results import Choose, Kept, Results, loss_of, outputs_of
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import local_of
from autopart.runtime.loading.tensors import Tensors, has_no_weights, slots_of
from autopart.runtime.precision import update_at_once
from autopart.runtime.rank_state import RankState
from autopart.runtime.staleness.delayed_update import DelayedUpdate
from autopart.runtime.staleness.periods import Periods
from autopart.runtime.updates import StepResult, gradient_norms
from autopart.runtime.weights.held import HeldWeights

if TYPE_CHECKING:
    from autopart.runtime.generation.generator import Generator
    from autopart.runtime.generation.stages import PassBundles

Reduce = Callable[[Tensor, range], Tensor]  # takes an output for some rows of the batch


class Pipeline(RankState):
    """One rank's part of a pipeline. Every rank builds one, and makes the same calls on it."""

    def __init__(
        self,
        folder: StrPath,
        weights: Weights | None = None,
        *,
        from_scratch: bool = False,
        seed: int = 0,
        device: torch.device | str | None = None,
        timeout: float = 600.0,
        transport: Transport | None = None,
    ) -> None:
        """Join the process group, or use the one that exists, and read this rank's weights.

        `from_scratch` draws them from `seed` instead. `timeout` is the seconds that a rank waits
        for another before it raises. A `transport` takes the place of torch.distributed.
        """
        if from_scratch and weights is not None:
            raise InputError("Give either weights or from_scratch, not both.")
        bundle = Bundle(folder)
        expected = len(bundle.plan.cluster.devices)
        super().__init__(bundle, transport or DistributedTransport(expected, device, timeout))
        self._warned_of: set[str] = set()
        self._checkpoint = (
            weights if isinstance(weights, str | os.PathLike) else bundle.source.weights
        )
        check_device(bundle.interface, self.device)
        is_bare = weights is None and not from_scratch and has_no_weights(bundle)
        with alike_on_all(
            self.transport,
            "The ranks hold different bundles, or start from different weights or seeds. "
            "Copy the same files to every host.",
        ) as compare:
            compare(bundle.fingerprint() + repr((from_scratch, is_bare, seed)).encode())
        if self.transport.size != expected:
            raise AutopartError(
                f"This bundle is for {expected} processes, and {self.transport.size} were started."
            )
        if is_bare:
            message = f"{self.plan.model} holds no weights, so it starts from random values."
            self._warn_once("weights", message)

        groups = connect(bundle, self.slices, self.transport)
        drawn_from = seed if from_scratch or is_bare else None
        on_all(self.transport, "reading its weights", lambda: self._load(weights, drawn_from))
        self._shared = SharedTensors(bundle, self.slices, self.tensors, self.transport, groups)
        self._shared.check_copies_equal()
        self._outputs = OutputBuilder()
        self._malloc_scope: contextlib.ExitStack | None = None
        self._periods: Periods | None = None
        self.training = not self.plan.inference
        self.train(self.training)

    def _load(self, weights: Weights | None, seed: int | None) -> None:
        bundle, slices, tensors = (
            self.bundle,
            self.slices,
            Tensors(self.bundle, weights, self.device, seed),
        )
        if self.plan.has_dtensors:
            from autopart.runtime.weights.on_mesh import MeshWeights  # DTensor is slow to import

            self.weights = MeshWeights(bundle, slices, tensors, self.transport)
        else:
            self.weights = HeldWeights(bundle, slices, tensors, self.rank)
        self.tensors = self.weights.shown
        self.owned = {v for v in self.tensors if slices.copies(v, self.rank)[0] == self.rank}
        program = Program(bundle, tensors, self.transport, self._warn_once, self.weights.fill)
        for index, runner in program.runners.items():
            for slot in slots_of(runner.module):
                if tensors.value_named[slot.name] not in self.tensors:
                    raise AutopartError(
                        f"Stage {index} now uses {slot.name}, which is on another device."
                    )
        self._programs = {bundle: program}
        layers = (layer for runner in program.runners.values() for layer in runner.module.modules())
        sparse = {each.weight for each in layers if isinstance(each, nn.Embedding) and each.sparse}
        self._gradients = GradientExchange(
            bundle, slices, self.transport, self.weights.used, sparse
        )

    def step(
        self,
        batch: Batch | None = None,
        *,
        microbatches: Iterable[Batch] | None = None,
        loss_weights: Iterable[float] | None = None,
    ) -> Tensor:
        """Run forward and backward on a whole batch, add to the gradients, and return its loss.

        Give the batch in one piece, or as `microbatches` of your own, of any sizes. With
        `loss_weights` each of those is a call of its own, and the loss is their weighted sum.
        """
        if self.plan.staleness:
            self._warn_once(
                "no overlap",
                "`step` gives the unsplit model's gradients, and so it overlaps no other step. "
                "For what --staleness gains, call `train_step`.",
            )
        program, divided, comparison = self._for_step(batch, microbatches, loss_weights)
        self.stale = None
        weights, gradients = self.weights, self._gradients
        with weights.adding(
            self.precision.masters if self.precision else (), gradients.is_first_copy
        ):
            buckets = gradients.begin(weights.scatter)

            def flags() -> list[bool]:
                return gradients.flags(buckets, weights.take_scattered())

            with torch.enable_grad():
                kept, anywhere = self._run(program, divided, loss_of, buckets, flags)
            loss = program.results.loss(divided, kept)
            gradients.finish(buckets, anywhere, weights.shards)
        self._shared.copy_statistics()
        comparison.finish()
        return loss

    def train_step(
        self,
        optimizer: torch.optim.Optimizer,
        batch: Batch | None = None,
        *,
        microbatches: Iterable[Batch] | None = None,
        loss_weights: Iterable[float] | None = None,
        clip: float | None = None,
    ) -> list[StepResult]:
        """Run `step` on fresh gradients, clip their norm, and update unless it is not finite.

        Return the results of the steps that have finished since the last call. Under
        `--staleness 1` that is the one before, and this stays in flight until the next or `drain`.
        """
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError("`train_step` takes the optimizer, and then the batch.")
        if clip is not None and not clip > 0:
            raise InputError(f"`clip` must be above 0, or None, not {clip!r}.")
        if self.precision and getattr(optimizer, "masters", None) is not self.precision.masters:
            raise InputError("Give `train_step` the MixedPrecision, and not the optimizer in it.")
        self.zero_grad()
        if not self.plan.staleness:
            loss = self.step(batch, microbatches=microbatches, loss_weights=loss_weights)
            return [update_at_once(self, optimizer, loss, self.clip_grad_norm_(clip or math.inf))]
        periods = self._periods = self._periods or Periods(self, self._shared)
        prepared = self._for_step(batch, microbatches, loss_weights, overlaps=not periods.is_empty)
        prepared[0].intake.warn_of_sizes(prepared[1].calls)
        self._keep_freed_memory()
        periods.start(*prepared, DelayedUpdate(optimizer, clip))
        return periods.take_finished()

    def drain(self) -> list[StepResult]:
        """Finish and apply any step in flight. Return the results that `train_step` has not."""
        self._finish_steps()
        return self._periods.take_finished() if self._periods else []

    def _finish_steps(self) -> None:
        if self._periods:
            self._periods.drain()

    def _for_step(
        self,
        batch: Batch | None,
        microbatches: Iterable[Batch] | None,
        loss_weights: Iterable[float] | None,
        overlaps: bool = False,
    ) -> tuple[Program, Microbatches, Comparison]:
        factors = None if loss_weights is None else list(map(float, loss_weights))
        found = self._divided("step", batch, microbatches, factors, overlaps)
        if self.plan.needs_loss_scale and self.precision is None and self.loss_scale == 1:
            self._warn_once(
                "loss scale",
                "This step runs in float16 without a loss scale, so small gradients vanish. Wrap "
                "the optimizer in autopart.MixedPrecision first, or set `loss_scale` yourself.",
                stacklevel=4,
            )
        return found

    @torch.no_grad()
    def predict(
        self, batch: Batch | None = None, *, microbatches: Iterable[Batch] | None = None
    ) -> Any:
        """Return the original's outputs for a whole batch, on every rank and without gradients.

        With `microbatches` it returns a list: what the original returns for each of them.
        """
        program, divided, comparison = self._divided("predict", batch, microbatches)
        are_apart = microbatches is not None
        kept, _ = self._run(program, divided, outputs_of)
        everything = range(len(divided.calls))
        outputs = []
        for some in [[index] for index in everything] if are_apart else [everything]:
            value_of = functools.partial(program.results.value, divided, kept, some)
            output = divided.calls[some[0]].variant.output
            outputs.append(self._outputs.build(output, functools.cache(value_of)))
        comparison.finish()
        return outputs if are_apart else outputs[0]

    @torch.no_grad()
    def loss(
        self, batch: Batch | None = None, *, microbatches: Iterable[Batch] | None = None
    ) -> Tensor:
        """Return a whole batch's loss, without gradients and without keeping its other outputs."""
        program, divided, comparison = self._divided("loss", batch, microbatches)
        loss = program.results.loss(divided, self._run(program, divided, loss_of)[0])
        comparison.finish()
        return loss

    @torch.no_grad()
    def losses(self, microbatches: Iterable[Batch]) -> Tensor:
        """Return the loss that the original gives for each microbatch by itself."""
        program, divided, comparison = self._divided("losses", None, microbatches)
        losses = program.results.losses(divided, self._run(program, divided, loss_of)[0])
        comparison.finish()
        return losses

    @torch.no_grad()
    def select(self, batch: Batch, key: str | int, reduce: Reduce) -> Tensor:
        """Return `reduce(output[key], rows)` for each microbatch, joined along the first axis.

        It runs where the output is made, so that logits are neither kept nor sent.
        """
        self._finish_steps()
        with checking(self.transport, "select") as comparison:
            program = self._program_for([batch])
            (call,) = program.intake.matched("select", [batch], comparison)
        output = call.variant.output
        items = dict(zip(output.keys or itertools.count(), output.items, strict=False))
        if key not in items or items[key].kind != "value" or items[key].value == call.variant.loss:
            raise InputError(f"The output has no tensor {key!r} to select. It has {list(items)}.")
        value = items[key].value
        # `rows` can only name the rows of an output that has each once, in the batch's order.
        by_row = Join("rows", call.variant.row_axes.get(value, -1))
        may_split = join_of(self.plan, call, value) == by_row and not obstacle(self.plan, call, [])
        divided = program.intake.split(call, may_split)
        ranges = evenly(call.rows, len(divided.calls))

        def reduced(index: int, _: MatchedCall, results: Results) -> Results:
            return {value: reduce(results[value], ranges[index])} if value in results else {}

        kept, _ = self._run(program, divided, reduced)
        selected = program.results.value(divided, kept, range(len(ranges)), value, Join("rows"))
        comparison.finish()
        return selected

    @torch.no_grad()
    def run_forward(self, batch: Batch) -> None:
        """Do the work of `predict` without keeping or gathering its outputs, as for timing it."""
        program, divided, comparison = self._divided("run_forward", batch, None)
        self._run(program, divided, lambda *_: {})
        comparison.finish()

    def generate(self, *args: Any, **arguments: Any) -> Any:
        """Return on every rank what the original's `generate` would, in evaluation mode.

        It takes the same arguments. Any rank may pass a `streamer`, and is then the one to get it.
        """
        self._finish_steps()
        return self.generator.generate(args, arguments)

    @property
    def generation_config(self) -> Any:
        """The defaults of `generate`, which may be changed."""
        return self.generator.config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self.generator.config = config

    @functools.cached_property
    def generator(self) -> "Generator":
        from autopart.runtime.generation.generator import Generator  # it imports Transformers

        def select(*args: Any) -> Tensor:
            mode = self.training
            try:
                return self.eval().select(*args)
            finally:
                self.train(mode)

        self._keep_freed_memory()
        warn = functools.partial(self._warn_once, "no cache", stacklevel=7)
        return Generator(self, self._checkpoint, select, self._passes, warn)

    def _passes(self) -> "PassBundles":
        """Return prefill and decode. Capturing them now is for `autopart.Pipeline`."""
        from autopart.runtime.generation.stages import PassBundles

        if not self.plan.generation:
            raise CaptureError("Partition it with --generate.")
        return PassBundles.stored_in(self.bundle)

    def _divided(
        self,
        method: str,
        batch: Batch | None,
        microbatches: Iterable[Batch] | None,
        loss_weights: Sequence[float] | None = None,
        overlaps: bool = False,
    ) -> tuple[Program, Microbatches, Comparison]:
        """Check a batch on all ranks at once. The caller finishes the comparison after its work.

        If that `overlaps` the step in flight, each rank checks by itself.
        """
        if not overlaps:
            self._finish_steps()
        with checking(self.transport, method, at_once=not overlaps) as comparison:
            batches = listed(method, batch, microbatches)
            program = self._program_for(batches)
            calls = program.intake.matched(method, batches, comparison)
            for call in calls if method == "step" else ():
                self._check_trainable(call)
            comparison(repr((microbatches is None, loss_weights)).encode())
            if loss_weights is not None and (
                microbatches is None or len(loss_weights) != len(calls)
            ):
                raise InputError("Give `microbatches`, and one of `loss_weights` for each.")
            are_apart = method in ("predict", "losses") or loss_weights is not None
            if are_apart and method != "predict" and self.plan.gathers:
                raise InputError("Under --coupled exact, only the whole batch has a loss.")
            if self.plan.shard == "full" and len({call.bit for call in calls}) > 1:
                raise InputError(
                    "Under --shard full, the replicas must run the same code. "
                    "Give microbatches that have the same arguments and take the same branches."
                )
            if microbatches is not None:
                divided = program.intake.own_split(batches[0], calls, are_apart)
                return program, divided._replace(loss_weights=loss_weights or ()), comparison
        (call,) = calls
        wanted = call.variant.output.values() if method == "predict" else []
        # Where rows are coupled, a step accumulates gradients. All else stays exact.
        may_split = method == "step" or not obstacle(self.plan, call, wanted)
        return program, program.intake.split(call, may_split), comparison

    def _bundle_for(self, batches: Sequence[Batch]) -> Bundle:
        """Return stages that have the batches' calls. Capturing more is for `autopart.Pipeline`."""
        return self.bundle

    def _program_for(self, batches: Sequence[Batch]) -> Program:
        self.bundle.check_runs_forward()
        bundle = self._bundle_for(batches)
        if bundle not in self._programs:
            state, totals = self.bundle.interface.state, self._programs[self.bundle].totals
            held = {slot.name: slot.tensor for slot in slots_of(totals or nn.Module())}
            held |= {state[value].name: tensor for value, tensor in self.tensors.items()}
            tensors = Tensors(bundle, {}, self.device)
            for value, own in bundle.interface.state.items():
                if own.kind != "constant" and own.name in held:
                    tensors.loaded[value] = held[own.name]
            self._programs[bundle] = Program(bundle, tensors, self.transport, self._warn_once)
            self._programs[bundle].train(self.training)
        return self._programs[bundle]

    def _check_trainable(self, call: MatchedCall) -> None:
        if self.plan.inference:
            raise InputError(
                "This bundle was planned for inference. "
                "Use predict, or partition without --inference."
            )
        for value, tensor in self.tensors.items():
            state = self.bundle.interface.state[value]
            if tensor.requires_grad and not state.trainable:
                raise InputError(
                    f"{state.name} was frozen when it was planned for. "
                    "Partition again with it unfrozen."
                )
            is_apart = self.plan.has_dtensors or value in self.bundle.manifest.divided
            if is_apart and tensor.requires_grad and internals.has_gradient_hooks(tensor):
                raise InputError(
                    f"{state.name} has a gradient hook, which would not be called under "
                    f"{self.plan.layout_flags[0]}. Change its `.grad` after the step instead."
                )
        for name in (name for name, tensor in call.inputs.items() if tensor.requires_grad):
            raise InputError(
                f"{name} requires a gradient, which `step` gives only to parameters. Detach it."
            )

    def _warn_once(self, topic: str, message: str, stacklevel: int = 3) -> None:
        if self.rank == 0 and topic not in self._warned_of:
            self._warned_of.add(topic)
            warnings.warn(message, AutopartWarning, stacklevel=stacklevel)

    def _run(
        self,
        program: Program,
        divided: Microbatches,
        choose: Choose,
        buckets: Buckets | None = None,
        flags: Callable[[], list[bool]] = list,
    ) -> tuple[Kept, list[bool]]:
        """Return what `choose` keeps of this rank's results, and which `flags` any rank has set."""
        program.intake.warn_of_sizes(divided.calls)
        self._keep_freed_memory()
        self.weights.refresh()
        randomness = RankRandomness(self.transport)
        with randomness.scope():
            kept = program.run(divided, choose, self.loss_scale, self.timeline, buckets)
        has_drawn, *present = each_anywhere(self.transport, [randomness.has_drawn, *flags()])
        if has_drawn:
            randomness.advance()
        return kept, present

    def _keep_freed_memory(self) -> None:
        if self.device.type == "cpu" and self._malloc_scope is None:
            # For as long as the pipeline lives, or each step would fault its pages in again.
            self._malloc_scope = contextlib.ExitStack()
            self._malloc_scope.enter_context(keeping_freed_memory())
            weakref.finalize(self, self._malloc_scope.close)

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, or with False to evaluation mode."""
        if mode != self.training:
            self._finish_steps()
        self.training = mode
        for program in self._programs.values():
            program.train(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode."""
        return self.train(False)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the whole model's gradient norm, and return it. A tied weight counts once."""
        gradients = {v: local_of(t.grad) for v, t in self.tensors.items() if t.grad is not None}
        norms = gradient_norms(each for value, each in gradients.items() if value in self.owned)
        squares = sum_over_ranks(self.transport, [norm**2 for norm in norms])
        norm = (squares.sqrt() / self.loss_scale).float()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        foreach.multiply_(list(gradients.values()), factor)
        return norm

    def full_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield a whole copy of each of the model's parameters in turn, on every rank."""
        return self._whole(lambda parameter: parameter)

    def full_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """As `full_parameters`, for the gradients that exist."""
        return self._whole(lambda parameter: parameter.grad)

    def _whole(self, of: Callable[[Tensor], Tensor | None]) -> Iterator[tuple[str, Tensor]]:
        self._finish_steps()
        state = self.bundle.interface.state
        own = ((v, of(t)) for v, t in self.tensors.items() if isinstance(t, nn.Parameter))
        return on_every_rank(self, {state[v].name: Held(v, t) for v, t in own if t is not None})

    def save(
        self, path: StrPath, optimizer: torch.optim.Optimizer | None = None, extra: Any = None
    ) -> None:
        """Write the weights, the optimizer, the random state and rank 0's plain data `extra`.

        An earlier checkpoint there stays usable until this one is whole.
        """
        self._finish_steps()
        saving.save(self, Path(path), optimizer, extra)

    def restore(self, path: StrPath, optimizer: torch.optim.Optimizer | None = None) -> Any:
        """Read what `save` wrote, under any split of the same model, and return its `extra`."""
        self.drain()
        return saving.restore(self, Path(path), optimizer)

    def save_pretrained(self, path: StrPath) -> None:
        """Write a checkpoint that `from_pretrained` opens. Each rank writes its own tensors."""
        self._finish_steps()
        saving.save_pretrained(self, Path(path))
