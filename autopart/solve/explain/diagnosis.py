"""Where a plan's step goes."""

import dataclasses
import statistics

from msgspec.structs import replace

from autopart.ir.cluster import Cluster
from autopart.ir.divisions import EXCHANGES
from autopart.ir.hardware import Link
from autopart.ir.periods import early_forwards
from autopart.solve.cost.costed_pipeline import CostedPipeline
from autopart.solve.explain.throughput import update_time
from autopart.solve.schedule.fitting import Candidate
from autopart.solve.simulate.simulator import play

_INSTANT = Link(1e30, 0.0)
_NEGLIGIBLE = 0.1  # of a step, for all the losses together


def shares(candidate: Candidate) -> dict[str, float]:
    """Divide the mean device's step by cause, in seconds."""
    pipeline, simulation = candidate.pipeline, candidate.simulation
    each = pipeline.microbatches / pipeline.pp_size
    useful, collectives = (each * seconds for seconds in _work(candidate))
    steady = play(pipeline, candidate.table).end
    unhindered, busy, *_ = play(_with_instant_links(pipeline), candidate.table)
    recomputation = each * sum(stage.recomputation for stage in pipeline.stages)
    summing, updating, predicting = _closing(candidate)
    accounted = useful, recomputation, collectives, summing, updating, predicting
    found = {
        "compute": useful,
        "recomputation": recomputation,
        "tensor parallelism": collectives,
        "overhead": statistics.fmean(busy) - sum(accounted),
        "imbalance": max(busy) - statistics.fmean(busy),
        "waiting": unhindered - max(busy),
        "transfers": steady - unhindered,
        "jitter": simulation.step_time - pipeline.exchange_seconds - steady,
        "gradient sums": pipeline.exchange_seconds + summing,
        "update": updating,
        "prediction": predicting,
    }
    return {cause: seconds for cause, seconds in found.items() if seconds > 1e-9 * steady}


def _closing(candidate: Candidate) -> tuple[float, float, float]:
    """Return the mean device's seconds in a period's sums, its update and its predictions."""
    if (times := (pipeline := candidate.pipeline).period) is None:
        return 0.0, 0.0, 0.0
    summing, norm, update = map(statistics.fmean, zip(*times.closing, strict=True))
    early = early_forwards(candidate.actions, pipeline.microbatches)
    predicting = sum(n * seconds for n, seconds in zip(early, times.prediction, strict=True))
    return summing, norm + update, predicting / pipeline.pp_size


def _work(candidate: Candidate) -> tuple[float, float]:
    """Return a microbatch's seconds in the model's own ops, and in exchanges among ranks.

    An op that several stages repeat is useful only once.
    """
    model, devices = candidate.model, candidate.pipeline.cluster.devices
    needed: set[int] = set()
    useful = exchanging = 0.0
    for spec in candidate.specs:
        fresh = sorted(model.chain.nodes_run_by(spec.start, spec.stop) - needed)
        needed.update(fresh)
        seconds = model.seconds(devices[spec.device])[fresh]
        is_exchange = [model.chain.profile.nodes[index].op in EXCHANGES for index in fresh]
        exchanging += float(seconds[is_exchange].sum())
        useful += float(seconds.sum())
    return useful - exchanging, exchanging


def _with_instant_links(pipeline: CostedPipeline) -> CostedPipeline:
    devices = tuple(replace(device, link=_INSTANT) for device in pipeline.cluster.devices)
    stages = [
        dataclasses.replace(s, forward_copying=0, backward_copying=0) for s in pipeline.stages
    ]
    return dataclasses.replace(pipeline, cluster=Cluster(devices, _INSTANT), stages=stages)


def bottleneck(candidate: Candidate, found: dict[str, float]) -> str:
    """Return the cause that costs most beside compute, unless all of those together are small."""
    losses = {cause: seconds for cause, seconds in found.items() if cause != "compute"}
    is_small = sum(losses.values()) <= _NEGLIGIBLE * candidate.simulation.step_time
    return "compute" if is_small else max(losses, key=losses.__getitem__)


def largest_loss(candidate: Candidate, microbatches: int) -> tuple[str, float]:
    """Return the cause that costs most beside compute, and its share of a step with its update.

    The candidate may be for fewer than the step's `microbatches`. Its pauses do not grow with them.
    """
    longer, once = microbatches / candidate.pipeline.microbatches, ("waiting", "gradient sums")
    found = {c: each * (1 if c in once else longer) for c, each in shares(candidate).items()}
    found["update"] = update_time(candidate) + found.get("update", 0.0) / longer
    cause = max(found.keys() - {"compute"}, key=lambda each: (found[each], each))
    return cause, found[cause] / sum(found.values())
