"""One batch in flight, with all that it must not share with the one before or after it."""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from torch import Tensor

from autopart.ir.schedule import FORWARD, TRANSFERS, Action
from autopart.runtime.comm.collectives import StepRandomness
from autopart.runtime.engine.executor import completed_by
from autopart.runtime.engine.microbatches import Microbatches
from autopart.runtime.engine.program import Program
from autopart.runtime.engine.results import loss_of
from autopart.runtime.rank_state import RankState

Predict = Callable[[Tensor, Tensor], object]  # takes a weight, and where its prediction goes


@dataclasses.dataclass(eq=False)
class Step:
    """Its `weights` and `gradients` are put into a stage's parameters for each of its passes."""

    pipe: RankState
    program: Program
    divided: Microbatches
    number: int
    weights: dict[Tensor, Tensor]  # of the parameters with two versions, the one that it reads
    loss_scale: float
    checksum: Tensor

    def __post_init__(self) -> None:
        self.gradients: dict[Tensor, Tensor] = {}
        self.trained = {each for each in self.pipe.parameters() if each.requires_grad}
        self._randomness = StepRandomness(self.pipe.transport)
        divided = self.divided = _with_own_inputs(self.divided)
        self.executor, self._kept = self.program.executor_for(
            divided, loss_of, self.loss_scale, step=self.number
        )
        actions = self.program.actions_for(divided)
        self.executor.expect(actions)
        self._completing = completed_by(actions, self.program.runners)
        self.microbatches = self.program.longest_share(divided)

    def terms_of_loss(self) -> list[Tensor]:
        return self.program.results.terms_of_loss(self.divided, self._kept)

    def carry_out(self, action: Action, predict: Predict | None) -> None:
        """With `predict`, a forward reads predictions of the weights that have one version."""
        with self.executor.reporting():
            if action.kind in TRANSFERS or action.microbatch >= len(self.executor.calls):
                self.executor.carry_out([action])
            else:
                self._work(action, predict if action.kind == FORWARD else None)
        for weight in self._completing.get(action, ()):
            self.weights.pop(weight, None)  # which leaves room for the next step's gradient

    def _work(self, action: Action, predict: Predict | None) -> None:
        parameters = self.program.runners[action.stage].parameters
        trained = [each for each in parameters if each in self.trained]
        single = [each for each in trained if each not in self.weights] if predict else []
        with (
            self._randomness.scope(),
            training_only(self.trained, parameters),
            self._in_place_of(parameters, trained),
            _predicted(single, predict),
        ):
            self.executor.carry_out([action])
            if single:
                self.executor.copy_views_of(single)

    @contextlib.contextmanager
    def _in_place_of(
        self, parameters: Sequence[Tensor], trained: Sequence[Tensor]
    ) -> Iterator[None]:
        newest = {each: each.data for each in parameters if each in self.weights}
        for parameter in newest:
            parameter.data = self.weights[parameter]
        for parameter in trained:
            parameter.grad = self.gradients.pop(parameter, None)
        try:
            yield
        finally:
            for parameter, data in newest.items():
                parameter.data = data
            for parameter in trained:
                if parameter.grad is not None:
                    self.gradients[parameter], parameter.grad = parameter.grad, None


@contextlib.contextmanager
def training_only(trained: Container[Tensor], parameters: Iterable[Tensor]) -> Iterator[None]:
    """The caller may freeze or unfreeze a weight while a step is in flight."""
    changed = [each for each in parameters if each.requires_grad != (each in trained)]
    for parameter in changed:
        parameter.requires_grad_(not parameter.requires_grad)
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad_(not parameter.requires_grad)


@contextlib.contextmanager
def _predicted(parameters: Sequence[Tensor], predict: Predict | None) -> Iterator[None]:
    """They change in place, so that whatever autograd saves of them shows the true ones later."""
    true = {each: each.data.clone() for each in parameters}
    try:
        for parameter in parameters:
            assert predict is not None
            predict(parameter, parameter.data)
        yield
    finally:
        for parameter, data in true.items():
            parameter.data.copy_(data)


def _with_own_inputs(divided: Microbatches) -> Microbatches:
    """The caller may fill its tensors with the next batch while this one is in flight."""
    calls = [
        dataclasses.replace(call, inputs={name: t.clone() for name, t in call.inputs.items()})
        for call in divided.calls
    ]
    return divided._replace(calls=calls)
