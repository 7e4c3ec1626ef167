"""One stage's forward and backward passes, for the microbatches that it has in flight."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from autopart.compat import internals
from autopart.ir.manifest import StagePorts
from autopart.ir.plan import Stage
from autopart.ops.weight_gradients import WeightGradients
from autopart.runtime.engine.calls import MatchedCall
from autopart.runtime.engine.ports import call_module
from autopart.runtime.engine.replay import Snapshot, recompute_in_backward
from autopart.runtime.loading.slices import local_of


@dataclasses.dataclass
class _InFlight:
    call: MatchedCall
    inputs: dict[int, Any]
    gradients: WeightGradients
    snapshot: Snapshot | None = None
    # Edges and not the results themselves, whose memory is free once they have been sent.
    edges: dict[int, GradientEdge] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class StageRunner:
    """Runs one stage's passes in any order that a schedule asks for. Each microbatch has a key."""

    module: nn.Module
    ports: StagePorts
    planned: Stage
    flags: Mapping[str, int]
    written: Collection[Tensor]  # the buffers that forward updates
    device: torch.device
    compiled: bool = False

    def __post_init__(self) -> None:
        # Without those that FSDP has sharded, whose gradients are its own affair.
        self.parameters = [each for each in self.module.parameters() if local_of(each) is each]
        self._in_flight: dict[Hashable, _InFlight] = {}
        self._scope = WeightGradients(defer=False)
        modules = dict(self.module.named_modules())
        for path in modules.keys() & self.ports.opaque_modules:
            modules[path].forward = functools.partial(self._run_opaque, modules[path].forward)
        for path in modules.keys() & self.planned.recomputed_blocks:
            recompute_in_backward(modules[path], self._snapshot, lambda: self._scope)

    def _run_opaque(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._scope.suspended():
            return forward(*args, **kwargs)

    def _snapshot(self, module: nn.Module) -> Snapshot:
        return Snapshot(module, self.written, self.device)

    def has_gradient_hooks(self) -> bool:
        return any(map(internals.has_gradient_hooks, self.parameters))

    def reset(self) -> None:
        self._in_flight.clear()

    def forward(
        self,
        microbatch: Hashable,
        call: MatchedCall,
        inputs: dict[int, Any],
        split: bool,
        recompute: bool = False,
    ) -> dict[int, Any]:
        """Return the results by value. `split` leaves the weights' gradients out of `backward`.

        With `recompute` it keeps only its inputs, whatever the plan says.
        """
        state = _InFlight(call, inputs, WeightGradients(defer=split))
        if not torch.is_grad_enabled():
            return self._run(state)
        self._in_flight[microbatch] = state
        if not self.planned.recompute and not recompute:
            return self._run(state)
        state.snapshot = self._snapshot(self.module)
        # Not under no_grad, where an op may choose another kernel and draw other random numbers.
        with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            results = self._run(state)
        state.edges.clear()
        return results

    def recompute(self, microbatch: Hashable) -> None:
        state = self._in_flight[microbatch]
        assert state.snapshot is not None
        with state.snapshot.restored():
            self._run(state)
        state.snapshot = None

    def _run(self, state: _InFlight) -> dict[int, Any]:
        self._scope = state.gradients
        ports = self.ports.results
        roots = {p.value for p in ports if p.readers or p.value == state.call.variant.loss}
        if self.compiled:
            unused = [position for position, port in enumerate(ports) if port.value not in roots]
            vars(self.module)["unused_results"] = unused
        with self._scope if torch.is_grad_enabled() else contextlib.nullcontext():
            results = call_module(
                self.module, self.ports, self.flags, state.call, state.inputs, self.device
            )
        for value, result in results.items():
            if isinstance(result, Tensor) and result.requires_grad:
                # Without gradients, a view of a weight still says that it needs one.
                if value in roots and torch.is_grad_enabled():
                    state.edges[value] = get_gradient_edge(result)
                results[value] = result.detach()
        return results

    def backward(self, microbatch: Hashable, gradients: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Take the gradients of the results, and return those of the inputs that need one."""
        state = self._in_flight[microbatch]
        if state.snapshot:
            self.recompute(microbatch)
        roots = [value for value in state.edges if value in gradients]
        self._scope = state.gradients  # for the blocks that are recomputed
        lacking = [parameter for parameter in self.parameters if parameter.grad is None]
        if roots:
            with state.gradients.collecting():
                edges = [state.edges[value] for value in roots]
                torch.autograd.backward(edges, [gradients[value] for value in roots])
        # Autograd may keep a view of a gradient that is still to be sent or used. The next
        # microbatch would then add to both.
        for parameter in lacking:
            own = parameter.grad
            if own is not None and own.layout == torch.strided and internals.shares_storage(own):
                parameter.grad = own.clone()
        leaves = {
            v: t for v, t in state.inputs.items() if isinstance(t, Tensor) and t.requires_grad
        }
        found = {v: torch.zeros_like(t) if t.grad is None else t.grad for v, t in leaves.items()}
        state.inputs, state.edges = {}, {}
        if not state.gradients.defer:
            del self._in_flight[microbatch]
        return found

    def weight_gradients(
        self, microbatch: Hashable, done: Callable[[Tensor], None] | None = None
    ) -> None:
        """Add the gradients that a split `backward` has left out. `done` hears of each weight."""
        gradients = self._in_flight.pop(microbatch).gradients
        if done:
            waiting = {weight for _, weight, *_ in gradients.pending}
            for weight in (each for each in self.parameters if each not in waiting):
                done(weight)
        gradients.finish(done)
