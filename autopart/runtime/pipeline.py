"""A bundle on several processes."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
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
from autopart.process.allocator import keep_freed_memory
from autopart.runtime.checkpoint import saving
from autopart.runtime.comm.agreement import alike_on_all
from autopart.runtime.comm.collectives import OwnDraws, each_anywhere, from_rank, on_all
from autopart.runtime.comm.sharing import (
    SharedGradients,
    SharedStatistics,
    check_copies_equal,
    communicators_of,
    holders,
)
from autopart.runtime.comm.transport import DistributedTransport, Transport
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.engine.calls import (
    MatchedCall,
    OutputBuilder,
    check_device,
    evenly,
    match,
    split_rows,
)
from autopart.runtime.engine.executor import Executor, Reduce
from autopart.runtime.engine.gradient_sums import GradientSums
from autopart.runtime.engine.ports import HostCopies, take_totals
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors, has_no_weights
from autopart.runtime.precision import MixedPrecision


class Pipeline:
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
        for another before it raises.
        """
        if from_scratch and weights is not None:
            raise InputError("Give either weights or from_scratch, not both.")
        self.bundle = bundle = Bundle(folder)
        self.plan, self._manifest = bundle.plan, bundle.manifest
        expected = len(self.plan.cluster.devices)
        self.transport = transport or DistributedTransport(expected, device, timeout)
        self.rank, self.device = self.transport.rank, self.transport.device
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
            from_scratch = True
            self._warn(f"{self.plan.model} holds no weights, so it starts from random values.")

        self._replica, place = divmod(self.rank, self.plan.pp_size)
        self._actions = self.plan.schedule.actions()[place]
        tensors = Tensors(bundle, weights, self.device, seed if from_scratch else None)
        on_all(self.transport, "reading its weights", lambda: self._load(tensors, place))
        self._connect()
        self.loss_scale = 1.0  # by which `step` multiplies the gradients
        self.precision: MixedPrecision | None = None
        self.timeline: Timeline | None = None  # where actions are recorded, if anywhere
        self._outputs = OutputBuilder()
        self._sums = GradientSums(self.parameters())
        self._has_warned = self._has_warned_of_scale = False
        self.train(not self.plan.inference)

    def _load(self, tensors: Tensors, place: int) -> None:
        state, ranks = self.bundle.interface.state, holders(self.bundle)
        self.tensors = {value: tensors.get(value) for value in state if self.rank in ranks[value]}
        self.led = {value for value in self.tensors if ranks[value][0] == self.rank}
        written = {self.tensors[value] for value in self._manifest.written if value in self.tensors}
        self._runners = {}
        for index, planned in enumerate(self.plan.stages):
            if planned.device == place:
                tensors.fill(module := self.bundle.stage(index))
                ports, flags = self._manifest.stages[index], self._manifest.flags
                self._runners[index] = StageRunner(
                    module, ports, planned, flags, written, self.device, self.plan.compiled
                )
                if strays := tensors.loaded.keys() - self.tensors.keys():
                    raise AutopartError(
                        f"Stage {index} now uses {state[min(strays)].name}, which is on "
                        "another device."
                    )
        self._totals = self.bundle.totals()
        if self._totals:
            tensors.fill(self._totals)
        self._totals_buffers = HostCopies(self._totals or nn.Module())
        tensors.release_checkpoint()

    def _connect(self) -> None:
        state, ranks = self.bundle.interface.state, holders(self.bundle)
        trained = {value: group for value, group in ranks.items() if state[value].trainable}
        own = {value: tensor for value, tensor in self.tensors.items() if value in trained}
        self._shared = SharedGradients(trained, own, self.transport)
        self._statistics = SharedStatistics(self.bundle, self.tensors, self.transport)
        self.transport.connect(*communicators_of(self.bundle))
        copies = {state[v].name: t for v, t in self.tensors.items() if len(ranks[v]) > 1}
        check_copies_equal(copies, self.transport)

    def step(self, batch: Batch) -> Tensor:
        """Run forward and backward on a whole batch, add to the gradients, and return its loss."""
        call = dataclasses.replace(self._match(batch, "step"), loss_only=True)
        loss = call.variant.loss
        assert loss is not None
        self._warn_if_unscaled()
        self._shared.before_step()
        with self._sums.adding(self.precision.masters if self.precision else ()):
            with torch.enable_grad():
                rows = split_rows(self.plan, call.rows)
                kept, present = self._execute(call, rows, self._actions, {loss: None})
            self.transport.all_reduce(total := self._sum(kept[loss]))
            self._shared.sum(present)
        self._statistics.copy_from_first()
        self._comparison.finish()
        return total.to(dtype_named(self._port_of(loss)[1].dtype))

    def predict(self, batch: Batch) -> Any:
        """Return the original's outputs for a whole batch, on every rank and without gradients."""
        call = self._match(batch, "predict")
        results = self._forward(call, dict.fromkeys(call.variant.output.values()))
        return self._outputs.build(call.variant.output, results.__getitem__)

    def loss(self, batch: Batch) -> Tensor:
        """Return a whole batch's loss, without gradients and without keeping its other outputs."""
        call = dataclasses.replace(self._match(batch, "loss"), loss_only=True)
        assert call.variant.loss is not None
        return self._forward(call, {call.variant.loss: None})[call.variant.loss]

    def select(self, batch: Batch, key: str | int, reduce: Reduce) -> Tensor:
        """Return `reduce(output[key], rows)` for each microbatch, joined along the first axis.

        It runs where the output is made, so that logits are neither kept nor sent.
        """
        call = self._match(batch, "select")
        output = call.variant.output
        items = dict(zip(output.keys or itertools.count(), output.items, strict=False))
        if key not in items or items[key].kind != "value" or items[key].value == call.variant.loss:
            raise InputError(f"The output has no tensor {key!r} to select. It has {list(items)}.")
        return self._forward(call, {items[key].value: reduce})[items[key].value]

    def run_forward(self, batch: Batch) -> None:
        """Do the work of `predict` without keeping or gathering its outputs, as for timing it."""
        self._forward(self._match(batch, "run_forward"), {})

    @torch.no_grad()
    def _forward(self, call: MatchedCall, keep: Mapping[int, Reduce | None]) -> dict[int, Tensor]:
        variant = call.variant
        can_split = all(v in variant.row_axes or v == variant.loss for v in keep)
        rows = [range(call.rows)]
        if can_split and not variant.coupled:
            rows = split_rows(self.plan, call.rows)
        kept, _ = self._execute(call, rows, [a for a in self._actions if a.is_forward], keep)
        results = {}
        for value, reduce in keep.items():
            stage, port = self._port_of(value)
            if value == variant.loss:
                self.transport.all_reduce(loss := self._sum(kept[value]))
                results[value] = loss.to(dtype_named(port.dtype))
                continue
            axis, parts = 0 if reduce else variant.row_axes.get(value, 0), []
            for replica in range(min(self.plan.replicas, len(rows))):
                source = replica * self.plan.pp_size + self.plan.placement[stage]
                own = _joined(kept.pop(value), axis) if source == self.rank else None
                parts.append(from_rank(self.transport, source, own))
            results[value] = _joined(parts, axis)
        self._comparison.finish()
        return results

    def _match(self, batch: Batch, method: str) -> MatchedCall:
        self.transport.note(f"checking the batch for `{method}`")
        with alike_on_all(
            self.transport,
            "The ranks were given different batches, or are in different modes or calls. "
            "All must have the same.",
        ) as compare:
            interface = self._manifest.interface
            call = match(interface, *as_call(batch), self.training, self._take_totals)
            if method == "step":
                self._check_trainable(call)
            if method in ("step", "loss") and call.variant.loss is None:
                raise InputError(
                    "This call has no loss. Pass labels, or partition with a `loss_fn`."
                )
            compare(repr((method, call.bit, call.sizes)).encode())
            compare.sample(call.inputs.values())
        self._comparison = compare
        for name, size in call.sizes.items():
            if name != BATCH and size > self.plan.sizes.get(name, size) and not self._has_warned:
                self._has_warned = True
                self._warn(
                    f"{name} is {size} and was planned as {self.plan.sizes[name]}, so memory may "
                    "run out."
                )
        return call

    def _check_trainable(self, call: MatchedCall) -> None:
        if self.plan.inference:
            raise InputError(
                "This bundle was planned for inference. "
                "Use predict, or partition without --inference."
            )
        for value, tensor in self.tensors.items():
            state = self._manifest.interface.state[value]
            if tensor.requires_grad and not state.trainable:
                raise InputError(
                    f"{state.name} was frozen when it was planned for. "
                    "Partition again with it unfrozen."
                )
        for name in (name for name, tensor in call.inputs.items() if tensor.requires_grad):
            raise InputError(
                f"{name} requires a gradient, which `step` gives only to parameters. Detach it."
            )

    def _warn_if_unscaled(self) -> None:
        is_unscaled = self.precision is None and self.loss_scale == 1
        if self.plan.needs_loss_scale and is_unscaled and not self._has_warned_of_scale:
            self._has_warned_of_scale = True
            self._warn(
                "This step runs in float16 without a loss scale, so small gradients vanish. Wrap "
                "the optimizer in autopart.MixedPrecision first, or set `loss_scale` yourself."
            )

    def _warn(self, message: str) -> None:
        if self.rank == 0:
            warnings.warn(message, AutopartWarning, stacklevel=4)

    def _take_totals(self, call: MatchedCall) -> dict[int, Any]:
        self._totals_buffers.refresh()
        return take_totals(self._totals, self._manifest, call, self.device)

    def _execute(
        self,
        call: MatchedCall,
        rows: list[range],
        actions: Sequence[schedule.Action],
        keep: Mapping[int, Reduce | None],
    ) -> tuple[dict[int, list[Tensor]], list[bool]]:
        """Return the values that were kept, and which shared gradients exist on some rank."""
        if self.device.type == "cpu":
            keep_freed_memory()
        totals = self._take_totals(call)
        if self.device.type == "cuda" and torch.cuda.is_available():
            call = self._pinned(call)
        own = [rows[index] for index in evenly(len(rows), self.plan.replicas)[self._replica]]
        ranks = [self._replica * self.plan.pp_size + device for device in self.plan.placement]
        executor = Executor(self._manifest, self._runners, ranks, self.transport, call, own, totals)
        resized = schedule.resized(actions, self.plan.schedule.microbatches, len(own))
        draws = OwnDraws(self.transport)
        # The stages set their own autocast. The caller's would reach their backward passes too.
        with draws.scope(), autocast.turned_off():
            executor.run(resized, keep, self.loss_scale, self.timeline)
        flags = [draws.has_drawn, *self._shared.present()]
        has_drawn, *present = each_anywhere(self.transport, flags)
        if has_drawn:
            draws.advance()
        return executor.kept, present

    def _pinned(self, call: MatchedCall) -> MatchedCall:
        """A copy from pageable memory may hold the host up until the GPU's queue has run dry."""
        read = {each for own in self._runners.values() for each in own.ports.arguments.values()}
        pinned = {
            n: t.contiguous().pin_memory() for n, t in call.inputs.items() if n in read and t.is_cpu
        }
        return dataclasses.replace(call, inputs=call.inputs | pinned)

    def _sum(self, losses: list[Tensor]) -> Tensor:
        return sum(
            (loss.double() for loss in losses),
            torch.zeros((), dtype=torch.float64, device=self.device),
        )

    def _port_of(self, value: int) -> tuple[int, Port]:
        stages = enumerate(self._manifest.stages)
        return next(
            (stage, port)
            for stage, ports in stages
            for port in ports.results
            if port.value == value
        )

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield this rank's parameters. A tied one has the same name on each rank."""
        state = self._manifest.interface.state
        return (
            (state[value].name, t)
            for value, t in self.tensors.items()
            if isinstance(t, nn.Parameter)
        )

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        state = self._manifest.interface.state
        return (
            (state[value].name, t)
            for value, t in self.tensors.items()
            if state[value].kind.endswith("buffer")
        )

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for module in (self._totals, *(runner.module for runner in self._runners.values())):
            if module:
                module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the whole model's gradient norm, and return it. A tied weight counts once."""
        gradients = [parameter.grad for parameter in self._shared.led if parameter.grad is not None]
        norms = [
            torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32))
            for g in gradients
        ]
        self.transport.all_reduce(squares := self._sum([norm.double() ** 2 for norm in norms]))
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


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
