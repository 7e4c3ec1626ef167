"""A rank's stages of one bundle, and one run of microbatches through them."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import nn

from autopart.ir import periods, schedule
from autopart.ir.divisions import doubt_about
from autopart.ops import autocast
from autopart.runtime.comm.buckets import Buckets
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
        self,
        bundle: Bundle,
        tensors: Tensors,
        transport: Transport,
        warn_once: Callable[..., None],
        fill: Callable[[nn.Module, int, Tensors], None] | None = None,
    ) -> None:
        """`fill` gives a stage its tensors, if those are not simply the ones in `tensors`."""
        self._plan, self._manifest, self._transport = bundle.plan, bundle.manifest, transport
        self._warn_once = warn_once
        self._replica, pp_rank, self._tp_rank = bundle.plan.mesh.coordinates(transport.rank)
        self.period = bundle.plan.schedule.actions()[pp_rank]
        self._actions = self.period  # of one step by itself
        if bundle.plan.staleness:
            self._actions = periods.one_step(self.period, bundle.plan.schedule.microbatches)
        written = {tensors.loaded[v] for v in bundle.manifest.written if v in tensors.loaded}
        self.runners: dict[int, StageRunner] = {}
        for index, planned in enumerate(bundle.plan.stages):
            if planned.device == pp_rank:
                module = bundle.stage(index)
                if fill:
                    fill(module, index, tensors)
                else:
                    tensors.fill(module)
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
        buckets: Buckets | None = None,
    ) -> Kept:
        """Return what `choose` keeps of this rank's results. Without gradients, only go forward."""
        executor, kept = self.executor_for(divided, choose, loss_scale, buckets)
        # The stages set their own autocast. The caller's would reach their backward passes too.
        with autocast.turned_off():
            executor.run(self.actions_for(divided), timeline)
        return kept

    def longest_share(self, divided: Microbatches) -> int:
        """Return the most microbatches that a replica gets."""
        return -(-len(divided.calls) // self._plan.replicas)

    def actions_for(self, divided: Microbatches) -> list[schedule.Action]:
        actions = [each for each in self._actions if each.is_forward or torch.is_grad_enabled()]
        planned = self._plan.schedule.microbatches
        return schedule.resized(actions, planned, self.longest_share(divided))

    def executor_for(
        self,
        divided: Microbatches,
        choose: Choose,
        loss_scale: float,
        buckets: Buckets | None = None,
        step: int = 0,
    ) -> tuple[Executor, Kept]:
        """Also return where it will leave what `choose` keeps."""
        plan, planned = self._plan, self._plan.schedule.microbatches
        shares = evenly(len(divided.calls), plan.replicas)
        own = shares[self._replica]
        gathering = self._gathering(divided, shares) if plan.gathers and divided.whole else None
        # FSDP needs every replica in each pass. One that lacks a microbatch runs the first again.
        run = [*own, *[0] * (len(shares[0]) - len(own) if plan.shard == "full" else 0)]
        is_uneven = len(shares[-1]) < len(shares[0]) and plan.shard == "full"
        if is_uneven and self._manifest.opaque_backward and torch.is_grad_enabled():
            self._warn_once(
                "repeated microbatch",
                "Under --shard full, a replica that lacks a microbatch runs one with a gradient of "
                f"zero. {doubt_about(self._manifest.opaque_backward)} Give each replica as many.",
            )
        kept: Kept = {index: {} for index in own}

        def keep(microbatch: int, results: Results) -> None:
            if microbatch < len(own):
                index = own[microbatch]
                kept[index] |= choose(index, divided.calls[index], results)

        # Tensor-parallel ranks each start backward from their share of the loss.
        scale, weights = loss_scale / plan.tensor_parallel, divided.loss_weights
        executor = Executor(
            self._manifest,
            self.runners,
            [plan.mesh.rank(self._replica, pp_rank, self._tp_rank) for pp_rank in plan.placement],
            self._transport,
            [self._pinned(divided.calls[index]) for index in run],
            [divided.totals[index] for index in run],
            [scale * weights[at] for at in run] if weights else [scale] * len(shares[0]),
            keep,
            gathering,
            # A gathered step holds all its microbatches at once, and not a schedule's worth.
            unplanned=range(planned, len(own)) if gathering else (),
            repeated=range(len(own), len(run)),
            buckets=buckets,
            can_defer=plan.shard != "full",
            can_make_logits=not plan.split_vocabulary,
            has_collectives=plan.has_dtensors,
            step=step,
        )
        return executor, kept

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
