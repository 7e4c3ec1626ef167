"""A chosen candidate -> Plan."""

import collections
import math
from collections.abc import Iterable

from autopart.ir.plan import (
    DeviceFigures,
    Plan,
    PlanDraft,
    Prediction,
    Stage,
    StageFigures,
    Transfer,
    describe_costs,
)
from autopart.ir.schedule import WEIGHT_HALF, Schedule
from autopart.ir.targets import OWN_RUNTIME
from autopart.solve.cost.blocks import describe, outer_modules
from autopart.solve.cost.cost_model import StageSpec
from autopart.solve.explain import diagnosis
from autopart.solve.explain.resimulation import under
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import Candidate
from autopart.solve.schedule.orders import held_bytes, stages_by_device
from autopart.solve.simulate.simulator import durations


def to_plan(
    chosen: Candidate,
    options: PlanOptions,
    lower_bound: float,
    baselines: dict[str, float | None],
    notes: list[str],
) -> Plan:
    # The stored actions are always ones that autopart's runtime can run, as `verify` does.
    runnable = under(OWN_RUNTIME, chosen)
    chain, pipeline = chosen.model.chain, runnable.pipeline
    profile, cluster = chain.profile, chosen.replicas.whole
    stages = [
        Stage(
            chain.anchor(spec.start),
            spec.device,
            spec.recompute,
            tuple(profile.calls[block].path for block in sorted(spec.recomputed_blocks)),
        )
        for spec in chosen.specs
    ]
    draft = PlanDraft(
        model=profile.model,
        graph=profile.graph,
        origin=describe_costs(profile.origin, cluster),
        dtype=profile.dtype,
        sizes=profile.sizes,
        optimizer=options.optimizer,
        inference=options.inference,
        replicas=chosen.replicas.count,
        repeat_small_layers=chain.repeat_small_layers,
        coupled=profile.coupled,
        notes=tuple(notes),
        stages=tuple(stages),
        transfers=_transfers(runnable),
        prediction=_prediction(chosen, options, lower_bound, baselines),
        cluster=cluster,
        schedule=Schedule.of(chosen.schedule_name, pipeline.microbatches, runnable.actions),
        target=chosen.model.target.name,
        autocast=profile.autocast,
        inner_autocast=profile.inner_autocast,
        compiled=profile.compiled,
    )
    return draft.sealed()


def _transfers(candidate: Candidate) -> tuple[Transfer, ...]:
    activations = candidate.model.chain.profile.activations
    return tuple(
        Transfer(*ends, tuple(activations[value].name for value in edge.values), edge.bytes)
        for ends, edge in candidate.pipeline.edges.items()
    )


def _prediction(
    chosen: Candidate, options: PlanOptions, lower_bound: float, baselines: dict[str, float | None]
) -> Prediction:
    model, pipeline, simulation = chosen.model, chosen.pipeline, chosen.simulation

    def parameters(values: Iterable[int]) -> int:
        weights = (model.chain.profile.weights[value] for value in set(values))
        return sum(math.prod(weight.shape) for weight in weights if weight.is_parameter)

    owners = outer_modules(model.chain, model.blocks)

    def parts(spec: StageSpec) -> dict[str, float]:
        span = slice(spec.start, spec.stop)
        found: dict[str, float] = collections.defaultdict(float)
        seconds = model.seconds(pipeline.cluster.devices[spec.device])[model.chain.indices[span]]
        for owner, each in zip(owners[span], seconds.sum(axis=1).tolist(), strict=True):
            found[owner] += each
        return {owner: float(f"{total:.4g}") for owner, total in found.items()}

    splits = collections.Counter(
        action.stage for own in chosen.actions for action in own if action.kind == WEIGHT_HALF
    )
    stages = [
        StageFigures(
            modules=describe(model.chain, model.blocks, spec.start, spec.stop),
            parameters=parameters(cost.weights),
            forward=cost.forward,
            backward=max(cost.useful - cost.forward, 0.0)
            + cost.split_overhead * splits[index] / pipeline.microbatches,
            recomputation=cost.recomputation,
            saved_bytes=held_bytes(pipeline, index) * pipeline.training,
            working_bytes=cost.working_bytes,
            seconds=durations(cost),
            parts=parts(spec),
        )
        for index, (spec, cost) in enumerate(zip(chosen.specs, pipeline.stages, strict=True))
    ]
    devices = [
        DeviceFigures(
            parameters(v for stage in own for v in pipeline.stages[stage].weights), busy, memory
        )
        for own, busy, memory in zip(
            stages_by_device(pipeline), simulation.busy, simulation.memory, strict=True
        )
    ]
    # An op that several stages repeat is useful only once.
    needed: set[int] = set()
    useful = 0.0
    for spec in chosen.specs:
        span = slice(spec.start, spec.stop)
        fresh = {*model.chain.indices[span]}.union(*model.chain.local_needs[span]) - needed
        needed |= fresh
        useful += float(model.seconds(pipeline.cluster.devices[spec.device])[sorted(fresh)].sum())
    shares = diagnosis.shares(chosen, useful * pipeline.microbatches / pipeline.pp_size)
    bottleneck, advice = diagnosis.advice(chosen, options, shares)
    return Prediction(
        step_time=simulation.step_time,
        lower_bound=lower_bound,
        balance=sum(simulation.busy) / pipeline.pp_size / max(simulation.busy),
        utilization=useful * pipeline.microbatches / pipeline.pp_size / simulation.step_time,
        stages=tuple(stages),
        devices=tuple(devices),
        baselines=baselines,
        shares=shares,
        bottleneck=bottleneck,
        advice=advice,
        relayed=_transfers(chosen) if model.target.relays else (),
    )
