"""A bundle on several processes."""

import itertools
import math
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from autopart.common.batches import Batch, as_call
from autopart.common.names import dtype_named
from autopart.errors import AutopartError, AutopartWarning, InputError
from autopart.models.checkpoints import Weights
from autopart.runtime.bundle import Bundle, Tensors
from autopart.runtime.calls import Call, OutputBuilder, match
from autopart.runtime.executor import Executor
from autopart.runtime.sharing import SharedGradients, holders
from autopart.runtime.stage import StageRunner, take_totals
from autopart.runtime.transport import DistributedTransport, Transport, as_bytes
from autopart.schema import files, schedule
from autopart.schema.files import StrPath
from autopart.schema.plan import Plan
from autopart.schema.sizes import BATCH

_SAMPLED = 2**16  # elements of each input, to tell whether the ranks were given the same batch


def split_rows(plan: Plan, rows: int) -> list[range]:
    """Divide rows into the planned number of microbatches, or more if they would be too large."""
    planned = plan.schedule.microbatches * plan.replicas
    count = min(rows, max(planned, math.ceil(rows / plan.sizes.get(BATCH, 1))))
    return _evenly(rows, count)


def _evenly(total: int, parts: int) -> list[range]:
    size, extra = divmod(total, parts)
    bounds = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(*pair) for pair in itertools.pairwise(bounds)]


class Pipeline:
    """One rank's part of a pipeline. Every rank builds one, and makes the same calls on it."""

    def __init__(
        self,
        folder: StrPath,
        weights: Weights | None = None,
        *,
        device: torch.device | str | None = None,
        timeout: float = 600.0,
        transport: Transport | None = None,
    ) -> None:
        """Join the process group, or use the one that exists, and read this rank's weights.

        `timeout` is the seconds that a rank waits for another before it raises.
        """
        bundle = Bundle(folder)
        self.plan, self._manifest = bundle.plan, bundle.manifest
        expected = len(self.plan.cluster.devices)
        self._transport = transport or DistributedTransport(expected, device, timeout)
        self.rank, self.device = self._transport.rank, self._transport.device
        if self._transport.size != expected:
            raise AutopartError(
                f"This bundle is for {expected} processes, and {self._transport.size} were started."
            )
        code = [
            (bundle.folder / name).read_bytes().split()
            for name in self._manifest.files
            if (bundle.folder / name).exists()
        ]
        self._agree(
            files.digest([self.plan, self._manifest.interface, code]).encode(),
            "hold different bundles",
        )

        self._replica, place = divmod(self.rank, self.plan.depth)
        self._actions = self.plan.schedule.actions()[place]
        self._load(bundle, Tensors(bundle, weights, self.device), place)
        pairs = {
            (self.plan.placement[source], self.plan.placement[target])
            for source, target in self.plan.edges
        }
        firsts = range(0, expected, self.plan.depth)
        channels = [(first + a, first + b) for first in firsts for a, b in sorted(pairs) if a != b]
        self._transport.connect(channels, self._shared.groups)
        self._outputs = OutputBuilder()
        self._has_warned = False
        self.train(not self.plan.inference)

    def _load(self, bundle: Bundle, tensors: Tensors, place: int) -> None:
        state, ranks = bundle.interface.state, holders(bundle)
        self._own = {value: tensors.get(value) for value in state if self.rank in ranks[value]}
        written = {self._own[value] for value in self._manifest.written if value in self._own}
        self._runners = {}
        for index, planned in enumerate(self.plan.stages):
            if planned.device == place:
                tensors.fill(module := bundle.stage(index))
                ports, flags = self._manifest.stages[index], self._manifest.flags
                self._runners[index] = StageRunner(
                    module, ports, planned, flags, written, self.device
                )
                if strays := tensors.loaded.keys() - self._own.keys():
                    raise AutopartError(
                        f"Stage {index} now uses {state[min(strays)].name}, which is on "
                        "another device."
                    )
        self._totals = bundle.totals()
        if self._totals:
            tensors.fill(self._totals)
        parameters = {
            value: group for value, group in ranks.items() if state[value].kind == "parameter"
        }
        own = {value: tensor for value, tensor in self._own.items() if value in parameters}
        self._shared = SharedGradients(parameters, own, self._transport)

    def step(self, batch: Batch) -> Tensor:
        """Run forward and backward on a whole batch, add to the gradients, and return its loss."""
        if self.plan.inference:
            raise InputError(
                "This bundle was planned for inference. "
                "Use predict, or partition without --inference."
            )
        call = self._match(batch)
        if call.variant.loss is None:
            raise InputError("This call has no loss. Pass labels, or partition with a `loss_fn`.")
        for value, tensor in self._own.items():
            if (
                tensor.requires_grad
                and not (state := self._manifest.interface.state[value]).trainable
            ):
                raise InputError(
                    f"{state.name} was frozen when it was planned for. "
                    "Partition again with it unfrozen."
                )
        for name in (name for name, tensor in call.inputs.items() if tensor.requires_grad):
            raise InputError(
                f"{name} requires a gradient, which `step` gives only to parameters. Detach it."
            )
        self._shared.before_step()
        with torch.enable_grad():
            kept = self._execute(
                call, split_rows(self.plan, call.rows), self._actions, [call.variant.loss]
            )
        return self._shared.sum_with(self._sum(kept[call.variant.loss])).to(
            self._dtype_of(call.variant.loss)
        )

    def predict(self, batch: Batch) -> Any:
        """Return the original's outputs for a whole batch, on every rank and without gradients."""
        call = self._match(batch)
        variant, values = call.variant, list(dict.fromkeys(call.variant.output.values()))
        can_split = not variant.coupled and all(
            v in variant.row_axes or v == variant.loss for v in values
        )
        rows = split_rows(self.plan, call.rows) if can_split else [range(call.rows)]
        with torch.no_grad():
            kept = self._execute(
                call, rows, [action for action in self._actions if action.is_forward], values
            )
            results = {}
            for value in values:
                if value == variant.loss:
                    self._transport.all_reduce(loss := self._sum(kept[value]))
                    results[value] = loss.to(self._dtype_of(value))
                else:
                    replicas = range(min(self.plan.replicas, len(rows)))
                    results[value] = self._gather(
                        value, kept.pop(value, []), variant.row_axes.get(value, 0), replicas
                    )
        return self._outputs.build(variant.output, results.__getitem__)

    def _match(self, batch: Batch) -> Call:
        call = match(self._manifest.interface, *as_call(batch), self.training, self._take_totals)
        samples = [
            t.detach().flatten()[:: math.ceil(t.numel() / _SAMPLED)] for t in call.inputs.values()
        ]
        data = b"".join(as_bytes(sample).cpu().numpy().tobytes() for sample in samples)
        self._agree(
            repr((call.bit, call.sizes)).encode() + data,
            "were given different batches, or are in different modes",
        )
        longer = [
            n
            for n, size in call.sizes.items()
            if n != BATCH and size > self.plan.sizes.get(n, size)
        ]
        if longer and not self._has_warned and self.rank == 0:
            self._has_warned, name = True, longer[0]
            message = (
                f"{name} is {call.sizes[name]} and was planned as {self.plan.sizes[name]}, so "
                "memory may run out."
            )
            warnings.warn(message, AutopartWarning, stacklevel=3)
        return call

    def _agree(self, data: bytes, problem: str) -> None:
        checksum = zlib.crc32(data)
        extremes = torch.tensor([checksum, -checksum], device=self.device)
        self._transport.all_reduce(extremes, largest=True)
        if extremes.sum():
            raise InputError(f"The ranks {problem}. All must have the same.")

    def _take_totals(self, call: Call) -> dict[int, Any]:
        return take_totals(self._totals, self._manifest, call, self.device)

    def _execute(
        self, call: Call, rows: list[range], actions: Sequence[schedule.Action], keep: list[int]
    ) -> dict[int, list[Tensor]]:
        totals = self._take_totals(call)
        own = [rows[index] for index in _evenly(len(rows), self.plan.replicas)[self._replica]]
        ranks = [self._replica * self.plan.depth + device for device in self.plan.placement]
        executor = Executor(
            self._manifest, self._runners, ranks, self._transport, call, own, totals
        )
        executor.run(schedule.resized(actions, self.plan.schedule.microbatches, len(own)), keep)
        return executor.kept

    def _sum(self, losses: list[Tensor]) -> Tensor:
        return sum(
            (loss.double() for loss in losses),
            torch.zeros((), dtype=torch.float64, device=self.device),
        )

    def _port_of(self, value: int) -> tuple[int, Any]:
        stages = enumerate(self._manifest.stages)
        return next(
            (stage, port)
            for stage, ports in stages
            for port in ports.results
            if port.value == value
        )

    def _dtype_of(self, value: int) -> torch.dtype:
        return dtype_named(self._port_of(value)[1].dtype)

    def _gather(self, value: int, own: list[Tensor], axis: int, replicas: range) -> Tensor:
        stage, port = self._port_of(value)
        parts = []
        for source in (
            replica * self.plan.depth + self.plan.placement[stage] for replica in replicas
        ):
            part = _joined(own, axis).contiguous() if source == self.rank else None
            shape = torch.tensor(
                [0, *(part.shape if part is not None else [0] * len(port.shape))],
                device=self.device,
            )
            self._transport.broadcast(shape, source)
            if part is None:
                part = torch.empty(
                    shape[1:].tolist(), dtype=dtype_named(port.dtype), device=self.device
                )
            self._transport.broadcast(as_bytes(part), source)
            parts.append(part)
        return _joined(parts, axis)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield this rank's parameters. A tied one has the same name on each rank."""
        state = self._manifest.interface.state
        return (
            (state[value].name, t) for value, t in self._own.items() if isinstance(t, nn.Parameter)
        )

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        state = self._manifest.interface.state
        return (
            (state[value].name, t)
            for value, t in self._own.items()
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
        self._transport.all_reduce(squares := self._sum([norm.double() ** 2 for norm in norms]))
        norm = squares.sqrt().float()
        nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, norm)
        return norm


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
