"""When each action and transfer of a stored plan happens. It needs no profile."""

from collections.abc import Iterable

from autopart.ir.plan import COMMUNICATORS, Plan, StageFigures, Transfer, UncheckedPlan
from autopart.ir.schedule import (
    BACKWARD,
    FORWARD,
    INPUT_GRADIENT,
    RECOMPUTE,
    WEIGHT_GRADIENT,
    Event,
)
from autopart.ir.targets import TARGETS, Target
from autopart.solve.cost.costed_pipeline import CostedPipeline, Edge, StageCost
from autopart.solve.cost.replicas import Replicas
from autopart.solve.schedule.overlapping import with_transfers
from autopart.solve.simulate.simulator import play


def timeline(plan: Plan) -> list[Event]:
    """Return one replica's step, or two steady periods, with every action taking its mean time."""
    pipeline = stored_pipeline(plan, plan.simulated_transfers, TARGETS[plan.target])
    actions = plan.schedule.actions()
    if plan.target:
        actions = with_transfers(pipeline, actions)
    return play(pipeline, actions, record=True).events


def stored_pipeline(
    plan: UncheckedPlan, transfers: Iterable[Transfer], target: Target
) -> CostedPipeline:
    """Return a pipeline with the times that a plan records, and without its memory."""
    stages = zip(plan.prediction.stages, plan.stages, strict=True)
    return CostedPipeline(
        stages=[_cost(figures, stage.recompute) for figures, stage in stages],
        placement=plan.placement,
        edges={(t.source, t.target): Edge(t.bytes, len(t.values)) for t in transfers},
        cluster=Replicas(
            plan.cluster, plan.replicas, 1, lambda _: 0.0, plan.tensor_parallel
        ).cluster,
        microbatches=plan.schedule.microbatches,
        training=not plan.inference,
        is_gpu=COMMUNICATORS in plan.prediction.devices[0].memory,
        target=target,
        stale_rule=plan.stale_rule,
        period=plan.prediction.period,
    )


def _cost(figures: StageFigures, recompute: bool) -> StageCost:
    """Return a cost under which the actions take the stored times."""
    seconds = figures.seconds
    weight_gradient = seconds[BACKWARD] - seconds[INPUT_GRADIENT]
    return StageCost(
        forward=seconds[RECOMPUTE],
        backward=seconds[BACKWARD],
        weight_gradient=weight_gradient,
        split_overhead=seconds[WEIGHT_GRADIENT] - weight_gradient,
        recompute=recompute,
        forward_copying=seconds[FORWARD] - seconds[RECOMPUTE],
    )
