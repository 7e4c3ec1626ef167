"""`autopart.Pipeline`: a bundle on several processes."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from autopart.errors import AutopartError, AutopartWarning, InputError
from autopart.frontend.batches import Batch
from autopart.frontend.checkpoints import Weights
from autopart.ir import schedule
from autopart.ir.files import StrPath
from autopart.ir.interface import Join
from autopart.ops import autocast
from autopart.ops.sparse_gradients import elements_of
from autopart.process.allocator import keeping_freed_memory
from autopart.runtime.checkpoint import saving
from autopart.runtime.comm.agreement import alike_on_all
from autopart.runtime.comm.collectives import RankRandomness, each_anywhere, on_all
from autopart.runtime.comm.sharing import SharedTensors, holders_of
from autopart.runtime.comm.transport import DistributedTransport, Transport
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.engine.calls import MatchedCall, check_device
from autopart.runtime.engine.executor import Executor
from autopart.runtime.engine.gathering import Gathering
from autopart.runtime.engine.gradient_sums import GradientSums
from autopart.runtime.engine.intake import Intake
from autopart.runtime.engine.microbatches import (
    Microbatches,
    evenly,
    join_of,
    obstacle,
)
from autopart.runtime.engine.output_builder import OutputBuilder
from autopart.runtime.engine.results import Choose, Collector, Kept, Results, loss_of, outputs_of
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors, has_no_weights
from autopart.runtime.rank_state import RankState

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
        self._manifest = bundle.manifest
        self._warned_of: set[str] = set()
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

        self._replica, self._pp_rank = divmod(self.rank, self.plan.pp_size)
        self._actions = self.plan.schedule.actions()[self._pp_rank]
        self._forwards = [action for action in self._actions if action.is_forward]
        drawn_from = seed if from_scratch or is_bare else None
        on_all(self.transport, "reading its weights", lambda: self._load(weights, drawn_from))
        self._shared = SharedTensors(bundle, self.tensors, self.transport)
        self._shared.check_copies_equal()
        self.timeline: Timeline | None = None  # where actions are recorded, if anywhere
        self._intake = Intake(
            bundle, self._totals, self.transport, self._check_trainable, self._warn_once
        )
        self._results = Collector(self.plan, self._manifest, self.transport)
        self._outputs = OutputBuilder()
        self._sums = GradientSums(self.parameters())
        self._malloc_scope: contextlib.ExitStack | None = None
        self.train(not self.plan.inference)

    def _load(self, weights: Weights | None, seed: int | None) -> None:
        tensors, holders = Tensors(self.bundle, weights, self.device, seed), holders_of(self.bundle)
        self.tensors = {v: tensors.get(v) for v, ranks in holders.items() if self.rank in ranks}
        self.owned = {value for value in self.tensors if holders[value][0] == self.rank}
        written = {self.tensors[value] for value in self._manifest.written if value in self.tensors}
        self._runners = {}
        for index, planned in enumerate(self.plan.stages):
            if planned.device == self._pp_rank:
                tensors.fill(module := self.bundle.stage(index))
                ports, flags = self._manifest.stages[index], self._manifest.flags
                self._runners[index] = StageRunner(
                    module, ports, planned, flags, written, self.device, self.plan.compiled
                )
                if strays := tensors.loaded.keys() - self.tensors.keys():
                    name = self.bundle.interface.state[min(strays)].name
                    raise AutopartError(
                        f"Stage {index} now uses {name}, which is on another device."
                    )
        self._totals = self.bundle.totals()
        if self._totals:
            tensors.fill(self._totals)

    def step(
        self, batch: Batch | None = None, *, microbatches: Iterable[Batch] | None = None
    ) -> Tensor:
        """Run forward and backward on a whole batch, add to the gradients, and return its loss.

        Give the batch in one piece, or as `microbatches` of your own, of any sizes.
        """
        divided, comparison = self._intake.divided("step", batch, microbatches)
        if self.plan.needs_loss_scale and self.precision is None and self.loss_scale == 1:
            self._warn_once(
                "loss scale",
                "This step runs in float16 without a loss scale, so small gradients vanish. Wrap "
                "the optimizer in autopart.MixedPrecision first, or set `loss_scale` yourself.",
            )
        self._shared.before_step()
        with self._sums.adding(self.precision.masters if self.precision else ()):
            with torch.enable_grad():
                kept, present = self._execute(divided, self._actions, loss_of)
            loss = self._results.loss(divided, kept)
            self._shared.sum_gradients(present)
        self._shared.copy_statistics()
        comparison.finish()
        return loss

    @torch.no_grad()
    def predict(
        self, batch: Batch | None = None, *, microbatches: Iterable[Batch] | None = None
    ) -> Any:
        """Return the original's outputs for a whole batch, on every rank and without gradients.

        With `microbatches` it returns a list: what the original returns for each of them.
        """
        divided, comparison = self._intake.divided("predict", batch, microbatches)
        are_apart = microbatches is not None
        kept, _ = self._execute(divided, self._forwards, outputs_of, are_apart)
        everything = range(len(divided.calls))
        outputs = []
        for some in [[index] for index in everything] if are_apart else [everything]:
            value_of = functools.partial(self._results.value, divided, kept, some)
            output = divided.calls[some[0]].variant.output
            outputs.append(self._outputs.build(output, functools.cache(value_of)))
        comparison.finish()
        return outputs if are_apart else outputs[0]

    @torch.no_grad()
    def loss(
        self, batch: Batch | None = None, *, microbatches: Iterable[Batch] | None = None
    ) -> Tensor:
        """Return a whole batch's loss, without gradients and without keeping its other outputs."""
        divided, comparison = self._intake.divided("loss", batch, microbatches)
        loss = self._results.loss(divided, self._execute(divided, self._forwards, loss_of)[0])
        comparison.finish()
        return loss

    @torch.no_grad()
    def select(self, batch: Batch, key: str | int, reduce: Reduce) -> Tensor:
        """Return `reduce(output[key], rows)` for each microbatch, joined along the first axis.

        It runs where the output is made, so that logits are neither kept nor sent.
        """
        call, comparison = self._intake.call("select", batch)
        output = call.variant.output
        items = dict(zip(output.keys or itertools.count(), output.items, strict=False))
        if key not in items or items[key].kind != "value" or items[key].value == call.variant.loss:
            raise InputError(f"The output has no tensor {key!r} to select. It has {list(items)}.")
        value = items[key].value
        # `rows` can only name the rows of an output that has each once, in the batch's order.
        is_by_row = join_of(self.plan, call, value) == Join(
            "rows", call.variant.row_axes.get(value, -1)
        )
        divided = self._intake.split(call, is_by_row and not obstacle(self.plan, call, [value]))
        ranges = evenly(call.rows, len(divided.calls))

        def reduced(index: int, _: MatchedCall, results: Results) -> Results:
            return {value: reduce(results[value], ranges[index])} if value in results else {}

        kept, _ = self._execute(divided, self._forwards, reduced)
        selected = self._results.value(divided, kept, range(len(ranges)), value, Join("rows"))
        comparison.finish()
        return selected

    @torch.no_grad()
    def run_forward(self, batch: Batch) -> None:
        """Do the work of `predict` without keeping or gathering its outputs, as for timing it."""
        divided, comparison = self._intake.divided("run_forward", batch, None)
        self._execute(divided, self._forwards, lambda *_: {})
        comparison.finish()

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
        for name in (name for name, tensor in call.inputs.items() if tensor.requires_grad):
            raise InputError(
                f"{name} requires a gradient, which `step` gives only to parameters. Detach it."
            )

    def _warn_once(self, topic: str, message: str, stacklevel: int = 3) -> None:
        if self.rank == 0 and topic not in self._warned_of:
            self._warned_of.add(topic)
            warnings.warn(message, AutopartWarning, stacklevel=stacklevel)

    def _execute(
        self,
        divided: Microbatches,
        actions: Sequence[schedule.Action],
        choose: Choose,
        are_apart: bool = False,
    ) -> tuple[Kept, list[bool]]:
        """Return what `choose` keeps of this rank's results, and which shared gradients exist."""
        self._intake.warn_of_sizes(divided.calls)
        if self.device.type == "cpu" and self._malloc_scope is None:
            # For as long as the pipeline lives, or each step would fault its pages in again.
            self._malloc_scope = contextlib.ExitStack()
            self._malloc_scope.enter_context(keeping_freed_memory())
            weakref.finalize(self, self._malloc_scope.close)
        shares, planned = (
            evenly(len(divided.calls), self.plan.replicas),
            self.plan.schedule.microbatches,
        )
        own = shares[self._replica]
        calls = [divided.calls[index] for index in own]
        if self.device.type == "cuda" and torch.cuda.is_available():
            calls = [self._pinned(call) for call in calls]
        ranks = [self._replica * self.plan.pp_size + pp_rank for pp_rank in self.plan.placement]
        gathering = (
            self._gathering(divided, shares) if self.plan.gathers and not are_apart else None
        )
        executor = Executor(
            self._manifest,
            self._runners,
            ranks,
            self.transport,
            calls,
            divided.totals[own.start : own.stop],
            gathering,
            # A gathered step holds all its microbatches at once, and not a schedule's worth.
            unplanned=range(planned, len(own)) if gathering else (),
        )
        kept: Kept = {index: {} for index in own}

        def keep(microbatch: int, results: Results) -> None:
            index = own[microbatch]
            kept[index] |= choose(index, divided.calls[index], results)

        resized = schedule.resized(actions, planned, len(own))
        randomness = RankRandomness(self.transport)
        # The stages set their own autocast. The caller's would reach their backward passes too.
        with randomness.scope(), autocast.turned_off():
            executor.run(resized, keep, self.loss_scale, self.timeline)
        flags = [randomness.has_drawn, *self._shared.gradients_present()]
        has_drawn, *present = each_anywhere(self.transport, flags)
        if has_drawn:
            randomness.advance()
        return kept, present

    def _gathering(self, divided: Microbatches, shares: list[range]) -> Gathering:
        plan, last = self.plan, len(self.plan.stages) - 1
        holders = [
            replica * plan.pp_size + plan.placement[last] for replica in range(plan.replicas)
        ]
        made = (port for stage in self._manifest.stages for port in stage.results)
        ports = [
            port for port in made if last in port.readers and port.variants & divided.whole.bit
        ]
        return Gathering(divided, shares, holders, ports, self.transport)

    def _pinned(self, call: MatchedCall) -> MatchedCall:
        """Pin the inputs. A copy from pageable memory may wait for all that the GPU has queued."""
        read = {each for own in self._runners.values() for each in own.ports.arguments.values()}
        pinned = {
            n: t.contiguous().pin_memory() for n, t in call.inputs.items() if n in read and t.is_cpu
        }
        return dataclasses.replace(call, inputs=call.inputs | pinned)

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, or with False to evaluation mode."""
        self.training = self._intake.training = mode
        for module in (self._totals, *(runner.module for runner in self._runners.values())):
            if module:
                module.train(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode."""
        return self.train(False)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the whole model's gradient norm, and return it. A tied weight counts once."""
        gradients = (tensor.grad for value, tensor in self.tensors.items() if value in self.owned)
        norms = [
            torch.linalg.vector_norm(
                elements_of(g), dtype=torch.promote_types(g.dtype, torch.float32)
            )
            for g in gradients
            if g is not None
        ]
        squares = self._results.sum_over_ranks(norm.double() ** 2 for norm in norms)
        norm = (squares.sqrt() / self.loss_scale).float()
        nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, norm)
        return norm

    def save(
        self, path: StrPath, optimizer: torch.optim.Optimizer | None = None, extra: Any = None
    ) -> None:
        """Write the weights, the optimizer, the random state and rank 0's plain data `extra`.

        An earlier checkpoint there stays usable until this one is whole.
        """
        saving.save(self, Path(path), optimizer, extra)

    def restore(self, path: StrPath, optimizer: torch.optim.Optimizer | None = None) -> Any:
        """Read what `save` wrote, under any split of the same model, and return its `extra`."""
        return saving.restore(self, Path(path), optimizer)

    def save_pretrained(self, path: StrPath) -> None:
        """Write a checkpoint that `from_pretrained` opens. Each rank writes its own tensors."""
        saving.save_pretrained(self, Path(path))
