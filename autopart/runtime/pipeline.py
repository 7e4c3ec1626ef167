"""`autopart.Pipeline`: a bundle on several processes."""

import contextlib
import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from autopart.errors import AutopartError, AutopartWarning, InputError
from autopart.frontend.batches import Batch, as_call
from autopart.frontend.checkpoints import Weights
from autopart.ir import schedule
from autopart.ir.files import StrPath
from autopart.ir.manifest import Port
from autopart.ir.sizes import BATCH
from autopart.ops import autocast
from autopart.ops.dtypes import dtype_named
from autopart.process.allocator import keeping_freed_memory
from autopart.runtime.checkpoint import saving
from autopart.runtime.comm.agreement import Comparison, alike_on_all
from autopart.runtime.comm.collectives import RankRandomness, each_anywhere, from_rank, on_all
from autopart.runtime.comm.sharing import SharedTensors, holders_of
from autopart.runtime.comm.transport import DistributedTransport, Transport
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.engine.calls import MatchedCall, check_device, evenly, match, split_rows
from autopart.runtime.engine.executor import Executor, Reduce
from autopart.runtime.engine.gradient_sums import GradientSums
from autopart.runtime.engine.output_builder import OutputBuilder, joined
from autopart.runtime.engine.ports import HostCopies, take_totals
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors, has_no_weights
from autopart.runtime.rank_state import RankState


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
        drawn_from = seed if from_scratch or is_bare else None
        on_all(self.transport, "reading its weights", lambda: self._load(weights, drawn_from))
        self._shared = SharedTensors(bundle, self.tensors, self.transport)
        self._shared.check_copies_equal()
        self.timeline: Timeline | None = None  # where actions are recorded, if anywhere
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
        self._totals_buffers = HostCopies(self._totals or nn.Module())

    def step(self, batch: Batch) -> Tensor:
        """Run forward and backward on a whole batch, add to the gradients, and return its loss."""
        call, comparison = self._match(batch, "step")
        loss = call.variant.loss
        assert loss is not None
        if self.plan.needs_loss_scale and self.precision is None and self.loss_scale == 1:
            self._warn_once(
                "loss scale",
                "This step runs in float16 without a loss scale, so small gradients vanish. Wrap "
                "the optimizer in autopart.MixedPrecision first, or set `loss_scale` yourself.",
            )
        self._shared.before_step()
        with self._sums.adding(self.precision.masters if self.precision else ()):
            with torch.enable_grad():
                rows = split_rows(self.plan, call.rows)
                parts, present = self._execute(call, rows, self._actions, {loss: None})
            total = self._sum_over_ranks(parts[loss])
            self._shared.sum_gradients(present)
        self._shared.copy_statistics()
        comparison.finish()
        return total.to(dtype_named(self._maker_of(loss)[1].dtype))

    def predict(self, batch: Batch) -> Any:
        """Return the original's outputs for a whole batch, on every rank and without gradients."""
        call, comparison = self._match(batch, "predict")
        results = self._forward(call, comparison, dict.fromkeys(call.variant.output.values()))
        return self._outputs.build(call.variant.output, results.__getitem__)

    def loss(self, batch: Batch) -> Tensor:
        """Return a whole batch's loss, without gradients and without keeping its other outputs."""
        call, comparison = self._match(batch, "loss")
        assert call.variant.loss is not None
        return self._forward(call, comparison, {call.variant.loss: None})[call.variant.loss]

    def select(self, batch: Batch, key: str | int, reduce: Reduce) -> Tensor:
        """Return `reduce(output[key], rows)` for each microbatch, joined along the first axis.

        It runs where the output is made, so that logits are neither kept nor sent.
        """
        call, comparison = self._match(batch, "select")
        output = call.variant.output
        items = dict(zip(output.keys or itertools.count(), output.items, strict=False))
        if key not in items or items[key].kind != "value" or items[key].value == call.variant.loss:
            raise InputError(f"The output has no tensor {key!r} to select. It has {list(items)}.")
        return self._forward(call, comparison, {items[key].value: reduce})[items[key].value]

    def run_forward(self, batch: Batch) -> None:
        """Do the work of `predict` without keeping or gathering its outputs, as for timing it."""
        self._forward(*self._match(batch, "run_forward"), {})

    @torch.no_grad()
    def _forward(
        self, call: MatchedCall, comparison: Comparison, wanted: Mapping[int, Reduce | None]
    ) -> dict[int, Tensor]:
        """Run the schedule's forward passes, and return the wanted values on every rank."""
        rows = split_rows(self.plan, call.rows) if call.can_split(wanted) else [range(call.rows)]
        parts, _ = self._execute(call, rows, [a for a in self._actions if a.is_forward], wanted)
        results = {}
        for value, reduce in wanted.items():
            stage, port = self._maker_of(value)
            if value == call.variant.loss:
                results[value] = self._sum_over_ranks(parts[value]).to(dtype_named(port.dtype))
                continue
            axis, by_replica = 0 if reduce else call.variant.row_axes.get(value, 0), []
            for replica in range(min(self.plan.replicas, len(rows))):
                source = replica * self.plan.pp_size + self.plan.placement[stage]
                own = joined(parts.pop(value), axis) if source == self.rank else None
                by_replica.append(from_rank(self.transport, source, own))
            results[value] = joined(by_replica, axis)
        comparison.finish()
        return results

    def _maker_of(self, value: int) -> tuple[int, Port]:
        """Return the stage that returns a value, and the port through which it does."""
        stages = enumerate(self._manifest.stages)
        return next((i, port) for i, own in stages for port in own.results if port.value == value)

    def _sum_over_ranks(self, numbers: Iterable[Tensor]) -> Tensor:
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        self.transport.all_reduce(total := sum((number.double() for number in numbers), zero))
        return total

    def _match(self, batch: Batch, method: str) -> tuple[MatchedCall, Comparison]:
        """Check a batch on all ranks at once. The caller finishes the comparison after its work."""
        self.transport.note(f"checking the batch for `{method}`")
        loss_only = method in ("step", "loss")
        with alike_on_all(
            self.transport,
            "The ranks were given different batches, or are in different modes or calls. "
            "All must have the same.",
        ) as compare:
            call = match(self.bundle.interface, *as_call(batch), self.training, self._take_totals)
            if method == "step":
                self._check_trainable(call)
            if loss_only and call.variant.loss is None:
                raise InputError(
                    "This call has no loss. Pass labels, or partition with a `loss_fn`."
                )
            compare(repr((method, call.bit, call.sizes)).encode())
            compare.sample(call.inputs.values())
        for name, size in call.sizes.items():
            if name != BATCH and size > (planned := self.plan.sizes.get(name, size)):
                message = f"{name} is {size} and was planned as {planned}, so memory may run out."
                self._warn_once("sizes", message, stacklevel=4)
        return dataclasses.replace(call, loss_only=loss_only), compare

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

    def _take_totals(self, call: MatchedCall) -> dict[int, Any]:
        self._totals_buffers.refresh()
        return take_totals(self._totals, self._manifest, call, self.device)

    def _execute(
        self,
        call: MatchedCall,
        rows: list[range],
        actions: Sequence[schedule.Action],
        wanted: Mapping[int, Reduce | None],
    ) -> tuple[dict[int, list[Tensor]], list[bool]]:
        """Return this rank's parts of the wanted values, and which shared gradients exist."""
        if self.device.type == "cpu" and self._malloc_scope is None:
            # For as long as the pipeline lives, or each step would fault its pages in again.
            self._malloc_scope = contextlib.ExitStack()
            self._malloc_scope.enter_context(keeping_freed_memory())
            weakref.finalize(self, self._malloc_scope.close)
        totals = self._take_totals(call)
        if self.device.type == "cuda" and torch.cuda.is_available():
            call = self._pinned(call)
        own = [rows[index] for index in evenly(len(rows), self.plan.replicas)[self._replica]]
        ranks = [self._replica * self.plan.pp_size + pp_rank for pp_rank in self.plan.placement]
        executor = Executor(self._manifest, self._runners, ranks, self.transport, call, own, totals)
        resized = schedule.resized(actions, self.plan.schedule.microbatches, len(own))
        randomness = RankRandomness(self.transport)
        # The stages set their own autocast. The caller's would reach their backward passes too.
        with randomness.scope(), autocast.turned_off():
            parts = executor.run(resized, wanted, self.loss_scale, self.timeline)
        flags = [randomness.has_drawn, *self._shared.gradients_present()]
        has_drawn, *present = each_anywhere(self.transport, flags)
        if has_drawn:
            randomness.advance()
        return parts, present

    def _pinned(self, call: MatchedCall) -> MatchedCall:
        """Pin the inputs. A copy from pageable memory may wait for all that the GPU has queued."""
        read = {each for own in self._runners.values() for each in own.ports.arguments.values()}
        pinned = {
            n: t.contiguous().pin_memory() for n, t in call.inputs.items() if n in read and t.is_cpu
        }
        return dataclasses.replace(call, inputs=call.inputs | pinned)

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, or with False to evaluation mode."""
        self.training = mode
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
            torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32))
            for g in gradients
            if g is not None
        ]
        squares = self._sum_over_ranks(norm.double() ** 2 for norm in norms)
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
