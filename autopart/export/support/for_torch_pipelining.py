"""The stages as PipelineStages of torch.distributed.pipelining, with their schedule."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, schedules

from autopart.export.support.builder_base import (
    MICROBATCHES,
    PP_SIZE,
    REPLICAS,
    SHARED,
    STAGES,
    TOTALS,
    CheckedBatch,
    ModelCall,
    Weights,
    WeightSource,
    as_bytes,
    run,
)

SCHEDULE: str = ""  # torch's class
# Each rank's work, if that class has no order of its own. 3F0 is stage 3's forward of microbatch 0.
ORDERS: list[str] = []

# Older versions send only floats across a cut, and fail unless a gradient comes back for each.
SENDS_ONLY_FLOATS = torch.__version__ < "2.13"


def on_wire(tensor: Tensor) -> Tensor:
    """Return a tensor in a form that torch will send. A float16 holds any byte exactly."""
    is_sendable = tensor.is_floating_point() or tensor.is_complex() or not SENDS_ONLY_FLOATS
    return tensor if is_sendable else as_bytes(tensor).half()


def off_wire(tensor: Tensor, example: Tensor) -> Tensor:
    if tensor.dtype != example.dtype:
        return tensor.to(torch.uint8).view(example.dtype).view(example.shape)
    return tensor if example.requires_grad else tensor.detach()


class NeighbourStage(PipelineStage):
    """Greets only other ranks at start-up. torch 2.11 would also send to its own, on a V turn."""

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != dist.get_rank()]


class Relay(nn.Module):
    """A stage file as a PipelineStage needs it: dense tensors, to and from its neighbours."""

    def __init__(
        self, module: nn.Module, index: int, call: ModelCall, sizes: dict[str, int]
    ) -> None:
        super().__init__()
        self.module, self.stage = module, STAGES[index]
        crossing = {
            name: torch.empty(shape, dtype=dtype, device="meta", requires_grad=needs_grad)
            for name, (dtype, shape, needs_grad) in call.crossing(**sizes).items()
        }

        def examples(names: list[str]) -> dict[str, Tensor]:
            found = {name: crossing[name] for name in names if name in crossing}
            return found or {"(nothing)": torch.empty(1, device="meta")}

        self.received = examples(STAGES[index - 1].hands_on if index else [])
        self.sent = examples(self.stage.hands_on if index < len(STAGES) - 1 else [call.loss])

    def forward(self, *received: Tensor, number: Tensor, inputs_of: Callable[..., Any]) -> Any:
        values = inputs_of(int(number), self.stage.takes)
        for (name, example), tensor in zip(self.received.items(), received, strict=False):
            values[name] = off_wire(tensor, example)
        values = run(self.module, self.stage, values)
        values["(nothing)"] = torch.zeros(1, device=values["device"])
        sent = []
        for name, example in self.sent.items():
            # A copy, since an input that is passed through must not be its own output.
            tensor = values[name].clone(memory_format=torch.contiguous_format)
            if (tensor.shape, tensor.dtype) != (example.shape, example.dtype):
                raise ValueError(f"{self.stage.file} must return {name} as {example}.")
            if tensor.requires_grad and not example.requires_grad:
                raise ValueError(
                    f"{name} comes from parameters that were frozen when it was planned."
                )
            if tensor.requires_grad:
                # Or a parameter's gradient could live in the buffer that the next step fills.
                tensor.register_hook(torch.clone)
            sent.append(on_wire(tensor))
        if SENDS_ONLY_FLOATS:
            # An empty sum adds nothing, and gives whatever was received a gradient.
            zero = sum(tensor.flatten()[:0].sum().real.to(sent[0].dtype) for tensor in received)
            sent[0] = sent[0] + zero
        return sent[0] if len(sent) == 1 else tuple(sent)


def schedule_of(stages: list[PipelineStage]) -> Any:
    kind = getattr(schedules, SCHEDULE)
    own = stages[0] if issubclass(kind, schedules.PipelineScheduleSingle) else stages
    # Each microbatch's loss is already its share of the batch's, so nothing is scaled.
    schedule = kind(own, MICROBATCHES, loss_fn=lambda loss, target: loss, scale_grads=False)
    if ORDERS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "schedule.csv")
            path.write_text("\n".join(order.replace(" ", ",") for order in ORDERS))
            schedule._load_csv(str(path))  # no public call takes an order of one's own
    return schedule


class TorchPipeline:
    """One rank's `stages` and their `schedule`, built anew for other sizes, and for `loss`."""

    def __init__(self, weights: WeightSource, device: torch.device | str | None = None) -> None:
        """By default the device is this rank's GPU if the process group has NCCL, else the CPU."""
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        self.device, self.training = torch.device(device or ("cuda" if on_gpu else "cpu")), True
        if self.device == torch.device("cuda"):
            index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            self.device = torch.device("cuda", index)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # or NCCL would use the first GPU on every rank
        self.replica, self.pp_rank = divmod(dist.get_rank(), PP_SIZE)
        self.place = self.pp_rank  # as earlier builders named it
        self._weights = source = Weights(weights, self.device)
        self.modules = {
            i: source.built(s) for i, s in enumerate(STAGES) if s.pp_rank == self.pp_rank
        }
        self._totals = TOTALS and source.built(TOTALS)
        source.close()
        self.stages: list[PipelineStage] = []
        self.schedule: Any = None
        self._built_for: object = None

        # Every rank makes every group, in the same order.
        firsts = range(0, PP_SIZE * REPLICAS, PP_SIZE)
        self._group = [dist.new_group(range(at, at + PP_SIZE)) for at in firsts][self.replica]
        self._sharing = []
        for holders in sorted({*SHARED.values(), *((pp_rank,) for pp_rank in range(PP_SIZE))}):
            if len(holders) * REPLICAS > 1:
                group = dist.new_group([first + rank for first in firsts for rank in holders])
                own = [p for n, p in sorted(self.named_parameters()) if self._holders(n) == holders]
                if own:
                    self._sharing.append((group, own))
                for parameter in own:  # only gradients are exchanged later
                    dist.broadcast(parameter.detach(), src=holders[0], group=group)

    def _holders(self, name: str) -> tuple[int, ...]:
        return SHARED.get(name, (self.pp_rank,))

    def _leads(self, name: str) -> bool:
        return dist.get_rank() == self._holders(name)[0]

    def build(self, call: ModelCall, sizes: dict[str, int]) -> None:
        """Make the stages and the schedule for microbatches of these sizes."""
        relays = {i: Relay(module, i, call, sizes) for i, module in self.modules.items()}
        self.stages = [
            NeighbourStage(
                relay,
                index,
                len(STAGES),
                self.device,
                # Without examples torch would run the stage on random values, to find them out.
                input_args=tuple(map(on_wire, relay.received.values())),
                output_args=tuple(map(on_wire, relay.sent.values())),
                group=self._group,
            )
            for index, relay in relays.items()
        ]
        self.schedule = schedule_of(self.stages)

    def step(self, batch: Any) -> Tensor:
        """Run forward and backward, add to the gradients, and return the batch's loss."""
        for name, parameter in self.named_parameters():
            if not self._leads(name):
                parameter.grad = None  # so that the sum has earlier steps' gradients once
        loss = self._run(batch, backward=True)
        for group, parameters in self._sharing:
            counts = torch.tensor([int(p.grad is not None) for p in parameters], device=self.device)
            dist.all_reduce(counts, group=group)
            for parameter, count in zip(parameters, counts.tolist(), strict=True):
                if count:
                    own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad = own.contiguous()
                    dist.all_reduce(parameter.grad, group=group)
        return loss

    @torch.no_grad()
    def loss(self, batch: Any) -> Tensor:
        """Return the batch's loss, without gradients."""
        return self._run(batch, backward=False)

    def _run(self, given: Any, backward: bool) -> Tensor:
        batch = CheckedBatch(given, self.training, self._totals, self.device)
        batch.check_same_on_all_ranks()
        count = MICROBATCHES * REPLICAS
        if batch.rows % count or not batch.rows:
            raise ValueError(
                f"The {count} microbatches must be equal, "
                f"and {batch.rows} rows do not divide into that."
            )
        sizes = {name: n // count if name == "batch" else n for name, n in batch.sizes.items()}
        if self._built_for != (batch.call, sizes, backward):
            self.build(batch.call, sizes)
            self._built_for = batch.call, sizes, backward
            if not backward and any(index + 1 in self.modules for index in self.modules):
                # torch's `eval` would try to hand gradients between two stages of one rank.
                self.schedule.register_custom_function(
                    schedules.FULL_BACKWARD, lambda action, context: None
                )

        numbers = torch.arange(MICROBATCHES) + self.replica * MICROBATCHES
        losses: list[Tensor] = []
        (self.schedule.step if backward else self.schedule.eval)(
            number=numbers,
            inputs_of=lambda number, names: batch.microbatch(number, count, names, self.device),
            target=numbers,
            losses=losses,
            return_outputs=False,
        )
        return self._summed(losses)

    def _summed(self, numbers: list[Tensor]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for number in numbers:
            total += number.detach()
        dist.all_reduce(total)
        return total.float()

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the whole model's gradient norm, and return it. A tied weight counts once."""
        led = [p.grad for name, p in self.named_parameters() if self._leads(name)]
        norm = self._summed([g.float().norm().double() ** 2 for g in led if g is not None]).sqrt()
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(n, t) for n, t in self._weights.tensors.items() if isinstance(t, nn.Parameter)]

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Tensor]:
        """Return this rank's tensors, under the original model's names."""
        return self._weights.state_dict(list(self.modules.values()))

    def train(self, mode: bool = True) -> "TorchPipeline":
        self.training = mode
        for module in self.modules.values():
            module.train(mode)
        return self

    def eval(self) -> "TorchPipeline":
        return self.train(False)


Pipeline = TorchPipeline
