"""The solver's entry: choose the replicas, search, compare with the baselines, write the Plan."""

import contextlib
import dataclasses
import math
import time

from autopart.errors import AutopartError
from autopart.ir.cluster import Cluster
from autopart.ir.plan import Plan, check_size
from autopart.ir.profile import Profile
from autopart.ir.targets import TARGETS
from autopart.ir.units import format_seconds
from autopart.process.garbage_collection import without_collection
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.op_times import as_run
from autopart.solve.cost.replicas import Replicas
from autopart.solve.explain.baselines import baselines
from autopart.solve.explain.bounds import lower_bound
from autopart.solve.explain.shortfall import does_not_fit, larger_counts
from autopart.solve.explain.summary import to_plan
from autopart.solve.partition.cuts import CutPoints, find_cut_points
from autopart.solve.plan_options import PlanOptions
from autopart.solve.schedule.fitting import (
    Candidate,
    ScheduleSettings,
    fit,
    rank,
    with_safety_margin,
)
from autopart.solve.search import WORTH_IT, Search, plainest
from autopart.solve.targets import module_hooks
from autopart.solve.targets.layer_stack import check_stack
from autopart.solve.targets.limits import broken_limit, replica_limit

_EFFORT = 1_500_000
_SHALLOW, _DEEP = 16, 64  # the depths up to which planning is quick, and from which it is slow
_NOTICEABLE = 0.05  # of a device's time for a microbatch


@without_collection()
def plan(profile: Profile, cluster: Cluster, options: PlanOptions) -> Plan:
    """Return the fastest plan found that fits, or raise `DoesNotFitError`."""
    if profile.inference:
        options = dataclasses.replace(options, inference=True)
    check_request(cluster, options)
    profile = as_run(profile, options.compile, options.autocast, cluster.devices)
    planner = _Planner(profile, cluster, options)
    chosen = planner.best()
    found = planner.baselines(chosen.replicas)
    chosen = min(
        [*(candidate for _, candidate, is_allowed in found if is_allowed), chosen], key=rank
    )
    if chosen.shortfall:
        raise does_not_fit(chosen, options, planner.fitting_count(chosen))
    return to_plan(
        chosen, options, planner.bound(chosen.replicas), _times(found), planner.notes(chosen)
    )


@without_collection()
def described(chosen: Candidate, options: PlanOptions, notes: list[str]) -> Plan:
    """Return the plan of a candidate that no search found, whether or not it fits."""
    planner = _Planner(chosen.model.chain.profile, chosen.replicas.whole, options)
    times = _times(planner.baselines(chosen.replicas))
    return to_plan(chosen, options, planner.bound(chosen.replicas), times, notes)


def check_request(cluster: Cluster, options: PlanOptions) -> None:
    """Raise for what no model could make right."""
    devices, asked = len(cluster.devices), options.replicas
    microbatches = options.microbatches or 4 * devices
    if asked == "auto":
        check_size(1, math.ceil(microbatches / devices))
        return
    if devices % asked or asked > microbatches:
        raise AutopartError(
            f"--replicas {asked} must divide the {devices} devices, "
            f"and be at most the {microbatches} microbatches."
        )
    check_size(devices // asked, math.ceil(microbatches / asked))
    target = TARGETS[options.target]
    if asked > 1 and (limit := replica_limit(target, cluster)):
        raise AutopartError(f"{target.title} {limit}. Leave out --replicas.")


def _times(found: list[tuple[str, Candidate, bool]]) -> dict[str, float | None]:
    return {
        name: min(
            (c.step_time for other, c, _ in found if other == name and not c.shortfall),
            default=None,
        )
        for name, _, _ in found
    }


class _Planner:
    def __init__(self, profile: Profile, cluster: Cluster, options: PlanOptions) -> None:
        self._cluster, self._options = cluster, options
        self._target = TARGETS[options.target]
        self._microbatches = options.microbatches or 4 * len(cluster.devices)
        self._deadline = time.monotonic() + (options.time_limit or math.inf)
        # The search uses the last of these. The baselines get whichever suits them.
        self._ways = [self._prepare(Chain(profile))]
        if self._target.cuts == "anywhere" and self._sending_is_costly(self._ways[0][0]):
            self._ways.append(self._prepare(Chain(profile, repeat_small_layers=True)))
        self._model, self._cuts = self._ways[-1]

    def _prepare(self, chain: Chain) -> tuple[CostModel, CutPoints]:
        blocks = find_blocks(chain)
        if self._target.cuts == "between layers":
            check_stack(self._target, chain, blocks)
        optimizer = None if self._options.inference else self._options.optimizer
        model = CostModel(chain, blocks, optimizer, self._target)
        return model, find_cut_points(chain, blocks, self._options)

    def _sending_is_costly(self, model: CostModel) -> bool:
        """Say whether a value made from a small parameter is better made again than sent around."""
        chain, profile, count = model.chain, model.chain.profile, len(self._cluster.devices)
        if not any(node.scope == "placed" for node in chain.nodes):
            return False
        widely_read = [
            profile.activations[value].bytes * min(len(readers), 2 * count)
            for value, readers in chain.readers.items()
            if chain.nodes[chain.producer[value]].scope == "repeatable"
            and sum(chain.nodes[reader].scope == "placed" for reader in readers) > 2
        ]
        bandwidth = self._cluster.link(0, count - 1).bandwidth
        period = model.total_seconds(self._cluster.devices[0]) / count
        return count > 2 and sum(widely_read) / bandwidth > _NOTICEABLE * period

    def _replicas(self, cluster: Cluster, count: int, microbatches: int = 0) -> Replicas:
        microbatches = microbatches or self._microbatches
        return Replicas(cluster, count, microbatches, self._model.total_seconds)

    def bound(self, replicas: Replicas) -> float:
        microbatches = replicas.microbatches * replicas.count
        return lower_bound(self._model, self._cluster, microbatches, replicas.count)

    def _search(self, replicas: Replicas, effort: int) -> Candidate:
        check_size(replicas.pp_size, replicas.microbatches)
        if self._target.cuts == "between modules":
            level = self._options.granularity
            specs = module_hooks.spread(self._model, replicas.cluster, self._cuts, level)
            return fit(self._model, replicas, specs, ScheduleSettings("gpipe"), "never")

        def best_with(options: PlanOptions) -> Candidate:
            search = Search(self._model, replicas, self._cuts, options, effort, self._deadline)
            return plainest(search.run())

        found = best_with(self._options)
        nearly_fits = 0 < found.shortfall < 0.25 * max(found.simulation.peaks)
        if nearly_fits and self._options.recompute == "auto" and self._model.training:
            always = best_with(dataclasses.replace(self._options, recompute="always"))
            return min(found, always, key=rank)
        return found

    def best(self) -> Candidate:
        devices, asked = len(self._cluster.devices), self._options.replicas
        if asked == "auto" and replica_limit(self._target, self._cluster):
            asked = 1
        if asked != "auto":
            return self._search(self._replicas(self._cluster, asked), _EFFORT)

        # From shallow pipelines to deep ones, briefly, until going deeper has stopped paying.
        counts = [r for r in range(min(devices, self._microbatches), 0, -1) if devices % r == 0]
        resident = sum(map(sum, self._model.weight_bytes.values()))
        stages = len(self._cuts.allowed[self._options.granularity]) + 1
        tried: list[Candidate] = []
        for count in counts:
            replicas = self._replicas(self._cluster, count)
            usable = sum(device.usable_memory for device in replicas.cluster.devices)
            if replicas.pp_size > stages and tried:
                break
            if usable >= resident or count == counts[-1]:
                try:
                    tried.append(self._search(replicas, _EFFORT // 8))
                except AutopartError:  # the options rule this depth out
                    if count == counts[-1] and not tried:
                        raise
                    continue
                # Depths that suit the hosts can win again after ones that do not.
                fastest = min(candidate.step_time for candidate in tried)
                last = tried[-1:] if replicas.pp_size >= _DEEP else tried[-2:]
                is_losing = all(candidate.step_time > fastest for candidate in last)
                if is_losing and replicas.pp_size >= _SHALLOW:
                    break
        leader = plainest(tried)
        return min(leader, self._search(leader.replicas, _EFFORT), key=rank)

    def baselines(self, replicas: Replicas) -> list[tuple[str, Candidate, bool]]:
        """Return each with its name, and whether the user's limits let it be the plan."""
        found, options = [], self._options
        for model, cuts in self._ways:
            allowed = set(cuts.allowed[options.granularity])
            for name, baseline in baselines(
                model, replicas, cuts.between_blocks, options.recompute
            ).items():
                if baseline:
                    baseline = with_safety_margin(baseline, options.recompute)
                    within_limits = (
                        set(cuts.forced) <= {p.start for p in baseline.specs[1:]} <= allowed
                    )
                    within_limits &= options.schedule in ("auto", "1f1b")
                    # For a device map all cuts are as fast, and the even ones leave most room.
                    within_limits &= bool(self._target.schedules)
                    within_limits &= not broken_limit(self._target, baseline)
                    found.append((name, baseline, within_limits))
        return found

    def _resized(self, count: int) -> Cluster:
        devices = self._cluster.devices[:count]
        return Cluster(devices + devices[-1:] * (count - len(devices)), self._cluster.network)

    def fitting_count(self, nearest: Candidate) -> int | None:
        copies, options = nearest.replicas.count, self._options
        for pp_size in larger_counts(self._model, nearest):
            cluster = self._resized(pp_size * copies)
            replicas = self._replicas(cluster, copies, options.microbatches or 4 * pp_size * copies)
            with contextlib.suppress(AutopartError):  # too few places to cut, or too large a job
                check_size(replicas.pp_size, replicas.microbatches)
                if self._fits(replicas):
                    return pp_size * copies
        return None

    def _fits(self, replicas: Replicas) -> bool:
        if self._target.cuts == "between modules":
            return not self._search(replicas, 0).shortfall
        search = Search(self._model, replicas, self._cuts, self._options, 0, self._deadline)
        return bool((lean := search.frugal(screened=True)) and not lean.shortfall)

    def notes(self, chosen: Candidate) -> list[str]:
        notes = []
        if time.monotonic() > self._deadline:
            notes.append("The time limit ended the search, so another run may find another plan.")
        if self._options.schedule not in ("auto", chosen.schedule_name) and self._model.training:
            notes.append(
                f"These cuts and microbatches rule out --schedule {self._options.schedule}."
            )
        devices = self._cluster.devices
        counts = {1, len(devices) // 2, len(devices) - 1} - {0, len(devices)}
        faster = []
        short_of_memory = any(stage.recomputation for stage in chosen.pipeline.stages)
        is_worth_it = chosen.replicas.count == 1 and not (
            short_of_memory or chosen.replicas.is_large
        )
        for count in sorted(counts) if is_worth_it else ():
            fewer = self._resized(count)
            # Only where the plan is far from its bound is there any point in looking.
            if lower_bound(self._model, fewer, self._microbatches, 1) < 0.75 * chosen.step_time:
                with contextlib.suppress(AutopartError):  # the options rule that count out
                    found = self._search(self._replicas(fewer, 1), 0)
                    if found.step_time < WORTH_IT * chosen.step_time:
                        faster.append((found.step_time, count))
        if faster:
            seconds, count = min(faster)
            notes.append(
                f"Fewer devices would be faster: {format_seconds(seconds)} a step with -n "
                f"{count} --microbatches {self._microbatches}."
            )
        return notes
