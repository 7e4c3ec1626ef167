"""The solver's entry: choose the degrees, search, compare with the baselines, write the Plan."""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from autopart.errors import AutopartError
from autopart.ir.cluster import Cluster
from autopart.ir.named_schedules import ONE_F_ONE_B
from autopart.ir.periods import PREDICTION, TWO_VERSIONS
from autopart.ir.plan import SYNCHRONOUS, Plan, Prediction, UncheckedPlan
from autopart.ir.profile import Profile
from autopart.ir.resizing import why_not_resizable
from autopart.ir.sizes import BATCH
from autopart.process.garbage_collection import without_collection
from autopart.solve.advice import LEAST_GAIN, Adviser
from autopart.solve.cost.gathered_stage import gathering
from autopart.solve.cost.tensor_parallel import undivided_share
from autopart.solve.cost.update import is_extrapolated, is_timed
from autopart.solve.data_parallel import DataParallel, data_parallel
from autopart.solve.deadline import Deadline
from autopart.solve.degree_search import DegreeSearch, Tried, alternatives
from autopart.solve.degrees import Degrees, check_request, largest_size, possible_degrees
from autopart.solve.explain import adapters, shortfall
from autopart.solve.explain.summary import unsealed_plan
from autopart.solve.explain.throughput import iteration_time, update_time
from autopart.solve.generation.planner import plan_generation
from autopart.solve.pipeline_planner import Baseline, is_hopeless
from autopart.solve.plan_options import PlanOptions
from autopart.solve.planners import Planners
from autopart.solve.schedule.fitting import Candidate, score

_QUICK_TO_TRY = 48  # devices in a pipeline, up to which a quick refusal tries more devices
_MUCH_UNDIVIDED = 0.1


@without_collection()
def plan(
    profile: Profile,
    cluster: Cluster,
    options: PlanOptions,
    device_flags: Sequence[str] | None = None,
) -> Plan:
    """Return the fastest plan found that fits, or raise `DoesNotFitError`.

    Advice is a command, so it needs the `device_flags` that, with `-n`, gave the cluster.
    """
    if profile.generation or options.generate:
        return plan_generation(profile, cluster, options)
    deadline = Deadline(options.time_limit)
    if profile.inference:
        options = dataclasses.replace(options, inference=True)
    check_request(cluster, options)
    profile = replace(profile, gathers=gathering(profile, options.coupled))
    if profile.gathers:
        options = options.for_gathering()
    possible = possible_degrees(profile, cluster, options)
    planners = Planners(profile, cluster, options, deadline)
    if shortfall.weights_rule_out(profile.weights, cluster, options):
        others = _simulated(planners, min(possible), _QUICK_TO_TRY)
        raise shortfall.too_many_weights(profile.weights, cluster, options, profile.task, others)

    search = DegreeSearch(planners)
    degrees, chosen = search.best(possible)
    synchronous = planners.under(options.synchronous())
    without_pipeline = list(_data_parallel(synchronous, degrees))
    found = []
    if options.staleness:  # then no baseline computes what was asked for
        found = [] if chosen.shortfall else _baselines(synchronous, degrees)
    else:
        degrees, chosen, found = _or_a_baseline(
            planners, possible, degrees, chosen, without_pipeline
        )
    if chosen.shortfall:
        raise shortfall.does_not_fit(chosen, options, _simulated(planners, degrees))
    written = _written(planners, degrees, chosen, found, without_pipeline)
    written = written.changed(notes=(*_notes(profile, chosen, options), *written.notes))
    if options.staleness:
        written = _beside_synchronous(written, synchronous)
    prediction = written.prediction
    if len({each.layout for each in possible}) > 1:
        rivals = {
            d: Tried(c, iteration_time(c)) for _, d, c in without_pipeline if c and d in possible
        }
        tried = rivals | search.tried | {degrees: Tried(chosen, iteration_time(chosen))}
        prediction = replace(prediction, alternatives=alternatives(tried, degrees, cluster))
    if device_flags is not None:
        adviser = Adviser(planners, degrees, chosen, prediction.shares, without_pipeline)
        prediction = _with_advice(prediction, adviser, device_flags, deadline)
    written = written.changed(prediction=prediction)
    if deadline.was_reached:
        ended = "The time limit ended the search, so another run may find another plan."
        written = written.changed(notes=(ended, *written.notes))
    return written.sealed()


@without_collection()
def plan_of(chosen: Candidate, profile: Profile, options: PlanOptions, notes: list[str]) -> Plan:
    """Return the plan of a candidate that no search found, whether or not it fits."""
    own, replicas = chosen.model.chain.profile, chosen.replicas
    degrees = Degrees(
        replicas.count,
        own.sizes.get(BATCH, 1),
        replicas.count * replicas.microbatches,
        replicas.tp_size,
        chosen.model.sharding.kind,
        own.vocabulary_slices > 0,
    )
    if own.whole_logits:  # so that the bound and the baselines have them too
        options = dataclasses.replace(options, global_batch=degrees.rows)
    planners = Planners(replace(profile, gathers=own.gathers), replicas.whole, options, Deadline())
    synchronous = planners.under(options.synchronous())
    others = _baselines(synchronous, degrees), list(_data_parallel(synchronous, degrees))
    return _written(planners, degrees, chosen, *others).changed(notes=tuple(notes)).sealed()


def _or_a_baseline(
    planners: Planners,
    possible: Sequence[Degrees],
    degrees: Degrees,
    chosen: Candidate,
    without_pipeline: Sequence[DataParallel],
) -> tuple[Degrees, Candidate, list[Baseline]]:
    """Return the faster of what the search found and the baselines, and the splits by blocks."""
    options = planners.options
    for _, other, rival in without_pipeline:
        if rival and other in possible and _may_replace(rival, chosen, options):
            degrees, chosen = other, rival
    found = [] if is_hopeless(chosen) else _baselines(planners, degrees)
    if not degrees.split_vocabulary or options.split_vocabulary == "auto":
        chosen = min([*(each.candidate for each in found if each.may_be_chosen), chosen], key=score)
        degrees = degrees._replace(
            split_vocabulary=chosen.model.chain.profile.vocabulary_slices > 0
        )
    return degrees, chosen, found


def _beside_synchronous(written: UncheckedPlan, planners: Planners) -> UncheckedPlan:
    """Add the plan without `--staleness` as a baseline, and say if any is about as fast."""
    if planners.deadline.has_passed:
        return written
    possible = possible_degrees(planners.profile, planners.cluster, planners.options)
    degrees, best = DegreeSearch(planners).best(possible)
    seconds = iteration_time(best) * written.rows / _rows(degrees, best)
    baselines = {SYNCHRONOUS: seconds if seconds < math.inf else None}
    prediction = replace(written.prediction, baselines=baselines | written.prediction.baselines)
    notes = written.notes
    fastest = min(filter(None, prediction.baselines.values()), default=math.inf)
    if fastest < LEAST_GAIN * prediction.step_time:
        notes = ("A synchronous plan is about as fast or faster. Leave out --staleness.", *notes)
    return written.changed(prediction=prediction, notes=notes)


def _data_parallel(planners: Planners, degrees: Degrees) -> Iterable[DataParallel]:
    options = planners.options
    is_usual = not (options.inference or options.target or planners.profile.gathers)
    return data_parallel(planners, degrees) if is_usual and planners.cluster.devices[1:] else ()


def _may_replace(rival: Candidate, chosen: Candidate, options: PlanOptions) -> bool:
    """Say whether a baseline without a pipeline is faster, and keeps to the options."""
    recomputes = rival.pipeline.recomputes
    is_allowed = options.recompute == "auto" or (options.recompute == "never" and not recomputes)
    is_allowed &= options.schedule in ("auto", ONE_F_ONE_B) and not options.cut_before
    return is_allowed and iteration_time(rival) < iteration_time(chosen)


def _baselines(planners: Planners, degrees: Degrees) -> list[Baseline]:
    """Return the splits by blocks, which keep the vocabulary whole."""
    planner, replicas = planners.prepared(degrees._replace(split_vocabulary=False))
    return planner.baselines(replicas)


def _written(
    planners: Planners,
    degrees: Degrees,
    chosen: Candidate,
    found: list[Baseline],
    without_pipeline: list[DataParallel],
) -> UncheckedPlan:
    # A period has its update in it, so beside one the baselines get theirs.
    time_of = iteration_time if chosen.pipeline.period else operator.attrgetter("step_time")
    times = _least_times(found, time_of)
    # Where the devices cannot share this step's rows equally, those two only serve as advice.
    rows = _rows(degrees, chosen)
    without_pipeline = [each for each in without_pipeline if each.degrees.rows == rows]
    times |= {name: time_of(rival) if rival else None for name, _, rival in without_pipeline}
    updates = {name: update_time(rival) for name, _, rival in without_pipeline if rival}
    updates = {} if chosen.pipeline.period else updates
    bound = planners.prepared(degrees)[0].bound(chosen.replicas)
    captured = planners.sized(degrees.microbatch_size)
    written = unsealed_plan(chosen, planners.options, bound, times, [], captured)
    return written.changed(prediction=replace(written.prediction, baseline_updates=updates))


def _rows(degrees: Degrees, candidate: Candidate) -> int:
    return degrees.microbatch_size * candidate.replicas.count * candidate.replicas.microbatches


def _with_advice(
    prediction: Prediction, adviser: Adviser, flags: Sequence[str], deadline: Deadline
) -> Prediction:
    if suggestions := adviser.suggestions(flags):
        advice = suggestions[0].sentence("PROFILE")
    elif deadline.was_reached:
        advice = "The time limit left no time to simulate changes."
    else:
        advice = f"No change that was simulated gains {LEAST_GAIN - 1:.0%}."
    return replace(prediction, advice=advice, suggestions=suggestions)


def _least_times(
    found: list[Baseline], time_of: Callable[[Candidate], float]
) -> dict[str, float | None]:
    """Return the least time under each name, or None where none fits."""
    least = {a.name: min(time_of(b.candidate) for b in found if b.name == a.name) for a in found}
    return {name: seconds if seconds < math.inf else None for name, seconds in least.items()}


def _simulated(planners: Planners, degrees: Degrees, most: float = math.inf) -> shortfall.Simulated:
    """Try quickly whether a plan fits on up to `most` devices, with adapters, or in one version."""
    degrees = degrees._replace(split_vocabulary=False)
    planner, replicas = planners.prepared(degrees)
    pp_sizes = shortfall.larger_counts(planner.model, replicas.cluster.devices)
    count = planner.fitting_count(degrees.replicas, [each for each in pp_sizes if each <= most])
    profile, options, fits_adapted = planners.profile, planners.options, None
    may_try = not options.inference and planners.deadline.allows()
    if may_try and adapters.may_take_adapters(profile.weights, profile.task):
        adapted = Planners(
            adapters.adapted_profile(profile), planners.cluster, options, planners.deadline
        )
        with contextlib.suppress(AutopartError):  # there may be too few places to cut
            planner, replicas = adapted.prepared(degrees)
            fits_adapted = planner.fits(replicas)
    fits_predicting = None
    if options.stale_rule == TWO_VERSIONS and planners.deadline.allows():
        predicting = planners.under(dataclasses.replace(options, stale_rule=PREDICTION))
        planner, replicas = predicting.prepared(degrees)
        fits_predicting = planner.fits(replicas)
    return shortfall.Simulated(count, fits_adapted, fits_predicting)


def _notes(profile: Profile, chosen: Candidate, options: PlanOptions) -> list[str]:
    notes, cluster = [], chosen.replicas.whole
    rows = chosen.model.chain.profile.sizes.get(BATCH, 1)
    if options.schedule not in ("auto", chosen.schedule_name) and chosen.model.training:
        is_sliced = chosen.model.chain.profile.vocabulary_slices
        cause = "The vocabulary's slices" if is_sliced else "These cuts and microbatches"
        notes.append(f"{cause} rule out --schedule {options.schedule}.")
    is_open = options.global_batch and not (options.microbatch_size or options.microbatches)
    if is_open and (reason := why_not_resizable(profile)):
        remedy = "To try another, profile the model at that size."
        notes.append(f"Only the microbatch size {rows} was tried, since {reason}. {remedy}")
    largest = largest_size(profile, cluster)
    if largest < math.inf and profile.other_size and rows != profile.sizes[BATCH]:
        low, high = sorted([profile.sizes[BATCH], profile.other_size.rows])
        how = "" if rows in (low, high) else f", and taken as linear in the rows for {rows}"
        notes.append(f"The ops were timed on microbatches of {low} and {high} rows{how}.")
    if options.split_vocabulary is True and chosen.replicas.pp_size == 1:
        notes.append("The pipeline has one device, so there is none to split the vocabulary over.")
    if chosen.replicas.tp_size > 1 and (whole := undivided_share(profile)) > _MUCH_UNDIVIDED:
        notes.append(
            f"Tensor parallelism leaves {whole:.0%} of the FLOPs whole, and each rank repeats them."
        )
    if chosen.replicas.tp_size > 1 and is_timed(profile, cluster.devices):
        notes.append("Each rank's part of an op is taken to need its share of the op's time.")
    if chosen.model.training and is_extrapolated(profile, cluster.devices):
        notes.append("This profile timed no update, so that goes by its elementwise ops' speed.")
    return notes
