"""Choosing the size of the groups, and writing the plan for generation."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from msgspec.structs import replace

from autopart.errors import AutopartError, DoesNotFitError
from autopart.ir.cluster import Cluster
from autopart.ir.plan import Generation, Plan, Prediction, check_size
from autopart.ir.profile import Profile
from autopart.ir.units import counted, format_bytes
from autopart.solve.cost.op_times import as_run
from autopart.solve.explain.shortfall import check_weights_fit
from autopart.solve.generation.cutting import Cutter
from autopart.solve.generation.estimate import Estimate, Estimator, Sizes
from autopart.solve.plan_options import PlanOptions

_WORTHWHILE = 1.1  # the gain for which groups are doubled, since each token then takes longer
_PLAINER = 1.02  # the time that cuts between blocks may take, since their files read better


def plan_generation(profile: Profile, cluster: Cluster, options: PlanOptions) -> Plan:
    """Return the fastest plan found that fits, or raise `DoesNotFitError`."""
    options = dataclasses.replace(options, generate=True)
    _check_profile(profile, options)
    check_weights_fit(profile.weights, cluster, options)
    plans, refusals = [], []
    for replicas in _replica_counts(len(cluster.devices), options):
        try:
            plans.append(_plan_with(Estimator(profile, cluster, replicas), options))
        except AutopartError as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    return max(plans, key=lambda plan: plan.rows_per_second)


def _replica_counts(devices: int, options: PlanOptions) -> list[int]:
    """Return those that the options allow, the fewest first."""
    groups = options.microbatches
    if rows := options.global_batch:
        groups = groups or rows // (options.microbatch_size or 1)
    counts = [
        count for count in range(1, devices + 1) if not math.gcd(devices, groups or 0) % count
    ]
    if options.replicas == "auto":
        return counts
    if options.replicas not in counts:
        shared = f" and the {groups} groups" if options.microbatches else ""
        raise AutopartError(
            f"--replicas {options.replicas} must divide the {devices} devices{shared}."
        )
    return [options.replicas]


def _plan_with(estimator: Estimator, options: PlanOptions) -> Plan:
    cluster, cutter = estimator.cluster, Cutter(estimator, options)

    def best_at(groups: int, group_size: int) -> Estimate:
        rows = min(group_size, estimator.prefill.most_rows)
        while (found := cutter.best(Sizes(groups, group_size, rows))).shortfall and rows > 1:
            rows = max(rows // 4, 1)
        return found

    def pace(estimate: Estimate) -> float:
        return estimate.sizes.sequences / estimate.seconds

    first, *larger = _sizes(estimator, options)
    if (chosen := best_at(*first)).shortfall:
        raise _does_not_fit(chosen, cluster)
    for sizes in larger:
        if (other := best_at(*sizes)).shortfall:
            break
        if pace(other) >= _WORTHWHILE * pace(chosen):
            chosen = other
    with contextlib.suppress(AutopartError):  # there may be too few blocks
        plain = Cutter(estimator, dataclasses.replace(options, granularity="block")).best(
            chosen.sizes
        )
        if not plain.shortfall and plain.seconds <= _PLAINER * chosen.seconds:
            chosen = plain
    return _written(estimator, chosen)


def _check_profile(profile: Profile, options: PlanOptions) -> None:
    if not profile.generation:
        raise AutopartError(
            "That profile lacks the one-token pass. Profile the model again with --generate."
        )
    as_run(profile, False, options.autocast)
    if options.max_new_tokens not in (None, profiled := profile.generation.new_tokens):
        raise AutopartError(
            f"That profile is for {counted(profiled, 'new token')}. "
            f"Profile the model again with --max-new-tokens {options.max_new_tokens}."
        )


def _sizes(estimator: Estimator, options: PlanOptions) -> Iterator[tuple[int, int]]:
    """Yield each number of a replica's groups with its size, the fewest sequences first."""
    devices, most_profiled = len(estimator.cluster.devices), estimator.decode.most_rows
    size, rows = options.microbatch_size, (options.global_batch or 0) // estimator.replicas
    groups = (options.microbatches or 0) // estimator.replicas or (
        rows // size if rows and size else min(rows or devices, devices)
    )
    check_size(devices, groups)
    if size or rows:
        yield groups, size or -(-(rows or 1) // groups)
    else:
        yield from ((groups, 2**power) for power in range(most_profiled.bit_length()))


def _does_not_fit(nearest: Estimate, cluster: Cluster) -> DoesNotFitError:
    device = nearest.spare.index(min(nearest.spare))
    kinds, sizes = nearest.memory[device], nearest.sizes
    remedies = ["more devices, or more --memory", "a shorter --seq-len, or fewer --max-new-tokens"]
    if sizes.sequences > 1:
        remedies.append(
            "fewer sequences at once: give a smaller --microbatch-size or --microbatches"
        )
    return DoesNotFitError(
        f"No plan fits. With {counted(sizes.sequences, 'sequence')} in flight, device {device} "
        f"needs {format_bytes(sum(kinds.values()))} and has "
        f"{format_bytes(cluster.devices[device].usable_memory)}. Its weights take "
        f"{format_bytes(kinds['parameters'])}, and its cache {format_bytes(kinds['cache'])}.\n"
        "What would help:\n" + "\n".join(f"  {remedy}" for remedy in remedies)
    )


def _written(estimator: Estimator, chosen: Estimate) -> Plan:
    sizes, stages, copies = chosen.sizes, chosen.stages, (estimator.whole, estimator.replicas)
    prefill = estimator.prefill.plan(sizes.prefill_rows, stages.prefill, *copies, sizes.groups)
    decode = estimator.decode.plan(sizes.group_size, stages.decode, *copies)
    generation = Generation(
        new_tokens=estimator.new_tokens,
        group_size=sizes.group_size,
        decode_stages=decode.stages,
        decode_figures=decode.prediction.stages,
        token_time=chosen.token_time,
        first_token_time=estimator.time(estimator.prefill.at(1), stages.prefill).latency,
        single_token_time=estimator.time(estimator.decode.at(1), stages.decode).latency,
        sequences_that_fit=estimator.replicas * chosen.sequences_that_fit,
    )
    notes = []
    if sizes.group_size > (most := estimator.decode.most_rows):
        notes.append(f"Groups of up to {most} were profiled, and larger ones are taken as linear.")
    if not estimator.cache.ignores_padding:
        notes.append(
            "This model counts positions from the cache, so a group refills only when empty."
        )
    prediction = _prediction(prefill.prediction, chosen)
    return prefill.changed(
        prediction=prediction, generation=generation, notes=tuple(notes)
    ).sealed()


def _prediction(of_prefill: Prediction, chosen: Estimate) -> Prediction:
    devices = zip(of_prefill.devices, chosen.busy, chosen.memory, strict=True)
    mean, most = sum(chosen.busy) / len(chosen.busy), max(chosen.busy)
    shares = {"compute": mean, "imbalance": most - mean, "waiting": chosen.seconds - most}
    return replace(
        of_prefill,
        step_time=chosen.seconds,
        lower_bound=mean,
        balance=mean / most,
        utilization=mean / chosen.seconds,
        devices=tuple(replace(own, busy=busy, memory=memory) for own, busy, memory in devices),
        shares=shares,
        bottleneck=max(shares, key=shares.__getitem__),
        advice="",
        model_flops=0.0,
    )
