"""What one rank of a pipeline holds. Checkpoints and `MixedPrecision` need no more of it."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from torch import Tensor, nn

from autopart.compat import internals
from autopart.runtime.comm.transport import Transport
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import Slices
from autopart.runtime.weights.held import HeldWeights


@dataclasses.dataclass
class PrecisionState:
    """What a `MixedPrecision` optimizer keeps between steps."""

    masters: dict[Tensor, Tensor]  # each weight's float32 copy, or the weight if it needs none
    is_scaled: bool  # whether the loss scale adapts
    growth_interval: int
    clean_steps: int = 0  # since the last overflow


@dataclasses.dataclass
class StaleState:
    """What the next step of an asynchronous pipeline starts from, once that has been drained."""

    weights: dict[Tensor, Tensor]  # for each one, the older version or the prediction
    loss_scale: float  # from before the last update
    versions: dict[Tensor, int]  # autograd's count of each weight's changes

    @classmethod
    def of(cls, pipe: "RankState", weights: dict[Tensor, Tensor], loss_scale: float) -> Self:
        return cls(weights, loss_scale, {w: internals.version(w) for w in pipe.parameters()})

    def forget_edited(self) -> None:
        """A weight that the caller has changed since is to be read as it is."""
        for weight, version in self.versions.items():
            if internals.version(weight) != version:
                self.weights.pop(weight, None)


class RankState:
    """The base class of `Pipeline`: its tensors, without the stages that use them."""

    weights: HeldWeights
    tensors: dict[int, Tensor]  # parameters, buffers and constants, by value

    def __init__(self, bundle: Bundle, transport: Transport) -> None:
        self.bundle, self.plan, self.transport = bundle, bundle.plan, transport
        self.rank, self.device = transport.rank, transport.device
        self.slices = Slices(bundle)
        # The values for which this rank is the first of those that hold the same elements.
        self.owned: set[int] = set()
        self.loss_scale = 1.0  # by which `step` multiplies the gradients
        self.precision: PrecisionState | None = None
        self.stale: StaleState | None = None
        self.timeline: Timeline | None = None  # where actions are recorded, if anywhere

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield this rank's parameters. A tied one has the same name on each rank.

        Under sharding or tensor parallelism they are DTensors, and float32 if they are trained.
        """
        state = self.bundle.interface.state
        return ((state[v].name, t) for v, t in self.tensors.items() if isinstance(t, nn.Parameter))

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield this rank's parameters, as for its optimizer."""
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yield this rank's buffers, under their original names."""
        state, kinds = self.bundle.interface.state, ("buffer", "unsaved_buffer")
        return ((state[v].name, t) for v, t in self.tensors.items() if state[v].kind in kinds)

    def adapt_loss_scale(self, overflowed: bool, used: float) -> None:
        """Follow a step that `used` some scale. Two that overflow at the same one halve it once."""
        if (precision := self.precision) is None:
            return
        precision.clean_steps = 0 if overflowed else precision.clean_steps + 1
        if precision.is_scaled and overflowed:
            self.loss_scale = min(self.loss_scale, used / 2)
        elif precision.is_scaled and precision.clean_steps % precision.growth_interval == 0:
            self.loss_scale *= 2

    def zero_grad(self) -> None:
        """Set this rank's gradients to None."""
        for parameter in self.parameters():
            parameter.grad = None
