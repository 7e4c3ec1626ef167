"""A rank's stages of one bundle, and one run of microbatches through them."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from autopart.ir import schedule
from autopart.ops import autocast
from autopart.runtime.comm.transport import Transport
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.engine.calls import MatchedCall
from autopart.runtime.engine.executor import Executor
from autopart.runtime.engine.gathering import Gathering
from autopart.runtime.engine.intake import Intake
from autopart.runtime.engine.microbatches import Microbatches, evenly
from autopart.runtime.engine.results import Choose, Collector, Kept, Results
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors


class Program:
    """All of a rank that depends on which calls were captured. Its tensors do not."""

    def __init__(
        self, bundle: Bundle, tensors: Tensors, transport: Transport, warn_once: Callable[..., None]
    ) -> None:
        self._plan, self._manifest, self._transport = bundle.plan, bundle.manifest, transport
        self._replica, pp_rank = divmod(transport.rank, bundle.plan.pp_size)
        self._actions = bundle.plan.schedule.actions()[pp_rank]
        written = {tensors.loaded[v] for v in bundle.manifest.written if v in tensors.loaded}
        self.runners: dict[int, StageRunner] = {}
        for index, planned in enumerate(bundle.plan.stages):
            if planned.device == pp_rank:
                tensors.fill(module := bundle.stage(index))
                ports, flags = bundle.manifest.stages[index], bundle.manifest.flags
                self.runners[index] = StageRunner(
                    module, ports, planned, flags, written, transport.device, bundle.plan.compiled
                )
        self.totals = bundle.totals()
        if self.totals:
            tensors.fill(self.totals)
        self.intake = Intake(bundle, self.totals, transport, warn_once)
        self.results = Collector(bundle.plan, bundle.manifest, transport)

    def train(self, mode: bool) -> None:
        self.intake.training = mode
        for module in (self.totals, *(runner.module for runner in self.runners.values())):
            if module:
                module.train(mode)

    def run(
        self,
        divided: Microbatches,
        choose: Choose,
        loss_scale: float,
        timeline: Timeline | None,
    ) -> Kept:
        """Return what `choose` keeps of this rank's results. Without gradients, only go forward."""
        plan, planned = self._plan, self._plan.schedule.microbatches
        shares = evenly(len(divided.calls), plan.replicas)
        own = shares[self._replica]
        gathering = self._gathering(divided, shares) if plan.gathers and divided.whole else None
        executor = Executor(
            self._manifest,
            self.runners,
            [self._replica * plan.pp_size + pp_rank for pp_rank in plan.placement],
            self._transport,
            [self._pinned(divided.calls[index]) for index in own],
            divided.totals[own.start : own.stop],
            gathering,
            # A gathered step holds all its microbatches at once, and not a schedule's worth.
            unplanned=range(planned, len(own)) if gathering else (),
        )
        kept: Kept = {index: {} for index in own}

        def keep(microbatch: int, results: Results) -> None:
            index = own[microbatch]
            kept[index] |= choose(index, divided.calls[index], results)

        actions = [each for each in self._actions if each.is_forward or torch.is_grad_enabled()]
        # The stages set their own autocast. The caller's would reach their backward passes too.
        with autocast.turned_off():
            executor.run(schedule.resized(actions, planned, len(own)), keep, loss_scale, timeline)
        return kept

    def _gathering(self, divided: Microbatches, shares: Sequence[range]) -> Gathering:
        assert divided.whole is not None
        plan, last, variant = self._plan, len(self._plan.stages) - 1, divided.whole.bit
        holders = range(plan.placement[last], len(plan.cluster.devices), plan.pp_size)
        made = (port for stage in self._manifest.stages for port in stage.results)
        ports = [port for port in made if last in port.readers and port.variants & variant]
        return Gathering(
            divided.whole, divided.calls, divided.totals[0], shares, holders, ports, self._transport
        )

    def _pinned(self, call: MatchedCall) -> MatchedCall:
        """Pin the inputs. A copy from pageable memory may wait for all that the GPU has queued."""
        if self._transport.device.type != "cuda" or not torch.cuda.is_available():
            return call
        read = {each for own in self.runners.values() for each in own.ports.arguments.values()}
        pinned = {
            n: t.contiguous().pin_memory() for n, t in call.inputs.items() if n in read and t.is_cpu
        }
        return dataclasses.replace(call, inputs=call.inputs | pinned)
