"""When each action and transfer of a stored plan happens. It needs no profile."""

from collections.abc import Iterable

from autopart.ir.cluster import Cluster
from autopart.ir.plan import COMMUNICATORS, Plan, PlanDraft, StageFigures, Transfer
from autopart.ir.schedule import BACKWARD, FORWARD, INPUT_HALF, RECOMPUTE, WEIGHT_HALF, Event
from autopart.ir.targets import TARGETS, Target
from autopart.solve.cost.cost_model import CostedPipeline, Edge, StageCost
from autopart.solve.cost.replicas import Replicas
from autopart.solve.schedule import orders
from autopart.solve.schedule.list_scheduler import ListScheduler
from autopart.solve.simulate.simulator import events_of


def timeline(plan: Plan) -> list[Event]:
    """Return one replica's step, with every action taking its mean time."""
    pipeline = stored_pipeline(plan, plan.simulated_transfers, TARGETS[plan.target])
    actions = plan.schedule.actions()
    if plan.target:
        actions = ListScheduler(pipeline, orders.FixedOrder(orders.work_in(actions))).actions()
    return events_of(pipeline, actions)


def stored_pipeline(
    plan: PlanDraft, transfers: Iterable[Transfer], target: Target
) -> CostedPipeline:
    """Return a pipeline with the times that a plan records, and without its memory."""
    return CostedPipeline(
        stages=[
            _cost(figures, stage.recompute)
            for figures, stage in zip(plan.prediction.stages, plan.stages, strict=True)
        ],
        placement=plan.placement,
        edges={
            (each.source, each.target): Edge(each.bytes, tuple(range(len(each.values))))
            for each in transfers
        },
        cluster=_one_replica(plan),
        microbatches=plan.schedule.microbatches,
        training=not plan.inference,
        is_gpu=COMMUNICATORS in plan.prediction.devices[0].memory,
        target=target,
    )


def _one_replica(plan: PlanDraft) -> Cluster:
    return Replicas(plan.cluster, plan.replicas, 1, lambda device: 0.0).cluster


def _cost(figures: StageFigures, recompute: bool) -> StageCost:
    """Return a cost under which the actions take the stored times."""
    seconds = figures.seconds
    weight_half = seconds[BACKWARD] - seconds[INPUT_HALF]
    return StageCost(
        forward=seconds[RECOMPUTE],
        backward=seconds[BACKWARD],
        weight_half=weight_half,
        split_overhead=seconds[WEIGHT_HALF] - weight_half,
        recompute=recompute,
        copying=(seconds[FORWARD] - seconds[RECOMPUTE], 0.0),
    )
