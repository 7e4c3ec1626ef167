"""Writing the chosen candidate up as a Plan, with its prediction."""

import collections
import dataclasses
import math
from collections.abc import Iterable

from autopart.ir.named_schedules import stages_by_device
from autopart.ir.plan import (
    DeviceFigures,
    Plan,
    Prediction,
    Stage,
    StageFigures,
    Transfer,
    UncheckedPlan,
    describe_costs,
)
from autopart.ir.profile import Profile
from autopart.ir.schedule import WEIGHT_GRADIENT, Schedule
from autopart.ir.targets import OWN_RUNTIME
from autopart.solve.cost.blocks import describe, outer_modules
from autopart.solve.cost.costed_pipeline import StageSpec
from autopart.solve.cost.memory import held_bytes, peak_memory, working_bytes
from autopart.solve.explain import diagnosis, throughput
from autopart.solve.explain.resimulation import under
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import Candidate


def to_plan(
    chosen: Candidate,
    options: PlanOptions,
    lower_bound: float,
    baselines: dict[str, float | None],
    notes: list[str],
) -> Plan:
    captured = chosen.model.chain.with_chunked_loss(False).profile
    return unsealed_plan(chosen, options, lower_bound, baselines, notes, captured).sealed()


def unsealed_plan(
    chosen: Candidate,
    options: PlanOptions,
    lower_bound: float,
    baselines: dict[str, float | None],
    notes: list[str],
    captured: Profile,
) -> UncheckedPlan:
    """Return a plan that can still be added to. Sealing checks its schedule, which takes time.

    `captured` is the profile of the whole model, at the candidate's microbatch size.
    """
    # The stored actions are always ones that autopart's runtime can run, as `verify` does.
    runnable = under(OWN_RUNTIME, chosen)
    chain, pipeline = chosen.model.chain, runnable.pipeline
    profile, cluster = chain.profile, chosen.replicas.whole
    stages = []
    for spec in chosen.specs:
        blocks = tuple(profile.calls[block].path for block in sorted(spec.recomputed_blocks))
        ops = tuple(chain.anchors[at] for at in sorted(spec.recomputed_ops))
        units = fsdp.blocks_in(spec) if (fsdp := chosen.model.fsdp) else []
        sharded = tuple(profile.calls[block].path for block in units)
        start = chain.anchors[spec.start]
        stages.append(Stage(start, spec.device, spec.recompute, blocks, ops, sharded))
    return UncheckedPlan(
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
        prediction=_prediction(chosen, captured, lower_bound, baselines),
        cluster=cluster,
        schedule=Schedule(chosen.schedule_name, pipeline.microbatches, runnable.table.lines()),
        target=chosen.model.target.name,
        autocast=profile.autocast,
        inner_autocast=profile.inner_autocast,
        compiled=profile.compiled,
        gathers=chain.gathered_from is not None,
        profiled_rows=profile.profiled_rows,
        shard=chosen.model.sharding.kind,
        tensor_parallel=profile.tp_size,
        split_vocabulary=bool(profile.vocabulary_slices),
        whole_logits=profile.whole_logits,
        stale_rule=chosen.model.stale_rule,
    )


def _transfers(candidate: Candidate) -> tuple[Transfer, ...]:
    activations, edges = candidate.model.chain.profile.activations, candidate.pipeline.edges
    return tuple(
        Transfer(*ends, tuple(activations[value].name for value in values), edges[ends].bytes)
        for ends, values in candidate.model.carried(candidate.specs).items()
    )


def _prediction(
    chosen: Candidate, captured: Profile, lower_bound: float, baselines: dict[str, float | None]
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

    deferrals = chosen.table.per_stage(WEIGHT_GRADIENT, len(chosen.specs))

    def backward(stage: int) -> float:
        """Return the mean time without recomputation, and with what splitting it has cost."""
        cost, splits = pipeline.stages[stage], deferrals[stage]
        useful = cost.forward + cost.backward - (0 if cost.recompute else cost.recomputation)
        return (
            max(useful - cost.forward, 0.0) + cost.split_overhead * splits / pipeline.microbatches
        )

    stages = [
        StageFigures(
            modules=describe(model.chain, model.blocks, spec.start, spec.stop),
            parameters=parameters(cost.weights),
            forward=cost.forward,
            backward=backward(index),
            recomputation=cost.recomputation,
            saved_bytes=held_bytes(pipeline, index) if pipeline.training else 0,
            working_bytes=working_bytes(cost),
            seconds=cost.durations(),
            parts=parts(spec),
        )
        for index, (spec, cost) in enumerate(zip(chosen.specs, pipeline.stages, strict=True))
    ]
    devices, fused = [], simulation.memory
    if model.optimizer == "adamw":
        fused = peak_memory(dataclasses.replace(pipeline, update_temporary=()), chosen.table)
    for device, own in enumerate(stages_by_device(pipeline.placement)):
        count = parameters(value for stage in own for value in pipeline.stages[stage].weights)
        memory, spare = (
            simulation.memory[device],
            simulation.peaks[device] - sum(fused[device].values()),
        )
        devices.append(DeviceFigures(count, simulation.busy[device], memory, spare))
    shares, flops = diagnosis.shares(chosen), throughput.model_flops(captured, model.training)
    return Prediction(
        step_time=simulation.step_time,
        lower_bound=lower_bound,
        balance=sum(simulation.busy) / pipeline.pp_size / max(simulation.busy),
        utilization=shares.get("compute", 0.0) / simulation.step_time,
        stages=tuple(stages),
        devices=tuple(devices),
        baselines=baselines,
        shares=shares,
        bottleneck=diagnosis.bottleneck(chosen, shares),
        advice="Make it fit first: undo the edit, or solve again." if chosen.shortfall else "",
        relayed=_transfers(chosen) if model.target.relays else (),
        update_time=throughput.update_time(chosen),
        model_flops=float(flops * pipeline.microbatches * chosen.replicas.count),
        peak_flops=throughput.peak_flops(captured, chosen.replicas.whole.devices),
        period=pipeline.period,
    )
