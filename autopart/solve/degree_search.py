"""Choosing among `Degrees`: guesses rule most out, brief searches rank the rest, and one wins."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autopart.errors import AutopartError
from autopart.ir.cluster import Cluster
from autopart.ir.mesh import SHARDS
from autopart.ir.named_schedules import ONE_F_ONE_B
from autopart.ir.plan import Alternative
from autopart.ir.sizes import BATCH
from autopart.solve.degrees import Degrees
from autopart.solve.explain import diagnosis
from autopart.solve.explain.throughput import iteration_time
from autopart.solve.outlook import Outlooks
from autopart.solve.planners import Planners
from autopart.solve.schedule.fitting import Candidate, fit
from autopart.solve.search import WORTH_IT

_MOST_SCREENED = 10  # brief searches, once one has found a plan that fits
_MOST_SIZES = 10  # each takes a cost model of its own
_RUNNER_UP = 1.08  # times the best brief result. Deep pipelines gain most from a whole search.
_LONG_SHOT = 1.25
_STEADY = 4  # microbatches for each device, from which more only repeat the pattern
_LARGER_GAINS = 0.997  # of some layout's guess, for a still larger microbatch to be worth costing


class Tried(NamedTuple):
    candidate: Candidate  # after a brief search, perhaps for fewer microbatches
    seconds: float  # of a whole step and its update, or infinite if it does not fit


class DegreeSearch:
    def __init__(self, planners: Planners) -> None:
        self._planners, self._deadline = planners, planners.deadline
        self.tried: dict[Degrees, Tried] = {}

    def best(self, possible: Sequence[Degrees]) -> tuple[Degrees, Candidate]:
        """Return the fastest candidate that is found, or else the nearest to fitting."""
        finalists = self._finalists(_with_fewer_sizes(possible)) if possible[1:] else possible
        found: list[tuple[Degrees, Candidate]] = []
        for degrees in finalists:
            planner, replicas = self._planners.prepared(degrees)
            if found and (
                self._deadline.has_passed
                or planner.bound(replicas) > WORTH_IT * iteration_time(found[0][1])
            ):
                break
            found.append((degrees, whole := self._in_a_hurry(degrees) or planner.search(replicas)))
            self.tried[degrees] = Tried(whole, iteration_time(whole))
        if found[1:] and iteration_time(found[1][1]) < WORTH_IT * iteration_time(found[0][1]):
            return found[1]
        return found[0]

    def _in_a_hurry(self, degrees: Degrees) -> Candidate | None:
        """Past the time limit, a whole search would only repeat the brief one."""
        if degrees not in self.tried or not self._deadline.has_passed:
            return None
        (planner, replicas), brief = self._planners.prepared(degrees), self.tried[degrees].candidate
        if brief.replicas.microbatches == replicas.microbatches:
            return brief
        specs = [spec.without_recomputation() for spec in brief.specs]
        whole = fit(brief.model, replicas, specs, brief.settings, planner.options.recompute)
        return None if whole.shortfall and not brief.shortfall else whole

    def _finalists(self, possible: Sequence[Degrees]) -> list[Degrees]:
        """Return the one or two that deserve a whole search."""
        self._screen_promising(possible)
        seconds = {degrees: each.seconds for degrees, each in self.tried.items()}
        if (fastest := min(seconds.values())) == math.inf:
            return [min(seconds, key=lambda degrees: self.tried[degrees].candidate.shortfall)]
        own, cluster = self._planners.profile.sizes.get(BATCH, 1), self._planners.cluster

        def plainness(each: Degrees) -> tuple[object, ...]:
            divided = each.tp_size, each.split_vocabulary, each.pp_size(cluster)
            return *divided, SHARDS.index(each.shard), each.microbatch_size != own, seconds[each]

        leader = min((d for d in seconds if WORTH_IT * seconds[d] <= fastest), key=plainness)
        # Without a pipeline there is nothing to search, which leaves time for a longer shot.
        slowest = fastest * (_RUNNER_UP if leader.pp_size(cluster) > 1 else _LONG_SHOT)
        others = (
            each
            for each in seconds
            if each.pp_size(cluster) > leader.pp_size(cluster) and seconds[each] <= slowest
        )
        return [leader, *sorted(others, key=lambda d: (seconds[d], d))[:1]]

    def _guesses(self, possible: Sequence[Degrees]) -> dict[Degrees, float]:
        """Go from small microbatches to large ones, for as long as some layout gains by that."""
        outlooks, guesses = Outlooks(self._planners), dict[Degrees, float]()
        groups = collections.defaultdict(list)
        for degrees in possible:
            groups[degrees.microbatch_size, degrees.tp_size].append(degrees)
        best: dict[Degrees, float] = {}
        exhausted: set[int] = set()
        for (_, tp_size), alike in sorted(groups.items()):
            if self._deadline.has_passed and min(guesses.values(), default=math.inf) < math.inf:
                break
            if tp_size in exhausted:
                continue
            is_first = not any(each.tp_size == tp_size for each in guesses)
            guesses |= {each: outlooks.guess(each) for each in alike}
            least = _RUNNER_UP**2 * min(guesses.values())
            gains = [d for d in alike if guesses[d] < _LARGER_GAINS * best.get(d.layout, math.inf)]
            if not any(is_first or guesses[each] < least for each in gains):
                exhausted.add(tp_size)
            best |= {each.layout: guesses[each] for each in gains}
        return guesses

    def _screen_promising(self, possible: Sequence[Degrees]) -> None:
        """Search briefly, always where the guess is best, and correct the guesses by the result."""
        first_guesses = self._guesses(possible)
        guesses, leanest = dict(first_guesses), min(first_guesses, key=_memory_order)
        errors, fastest, tries = [], math.inf, 0
        while guesses and tries < _MOST_SCREENED:
            degrees = min(guesses, key=lambda each: (guesses[each], each != leanest, each))
            guess = guesses.pop(degrees)
            if self.tried and (guess >= fastest or (tries and self._deadline.has_passed)):
                break
            try:
                self.tried[degrees] = result = self._screen(degrees)
            except AutopartError as error:  # the options rule this `pp_size` out
                errors.append(error)
                continue
            fastest = min(fastest, result.seconds)
            tries += fastest < math.inf
            if fastest == math.inf and leanest in guesses:
                guesses[leanest] = 0.0  # if that does not fit either, little will
            # What the guess missed, mostly for lack of memory, grows with the microbatch.
            missed = WORTH_IT * result.seconds / first_guesses[degrees]
            for other in (each for each in guesses if _needs_as_much(each, degrees)):
                if result.candidate.shortfall:
                    guesses[other] = math.inf
                elif other.replicas == degrees.replicas and other.tp_size == degrees.tp_size:
                    guesses[other] = max(guesses[other], missed * first_guesses[other])
        if not self.tried:
            raise errors[0]

    def _screen(self, degrees: Degrees) -> Tried:
        """Search briefly, with no more microbatches than it takes to reach a steady state."""
        planner, replicas = self._planners.prepared(degrees)
        pp_size, count = replicas.pp_size, replicas.microbatches
        target, schedule = planner.model.target, planner.options.schedule
        if schedule in ("auto", ONE_F_ONE_B) and not target.keeps_buffers:  # else memory would grow
            count = min(count, _STEADY * pp_size * (2 if degrees.split_vocabulary else 1))
        found = planner.search(replicas.with_microbatches(count), 0)
        # Each further microbatch takes the busiest device's time, and its share of the pauses.
        busiest, pipeline = max(found.simulation.busy), found.pipeline
        pauses = found.simulation.step_time - pipeline.exchange_seconds - busiest
        each = (busiest + max(pauses - (pp_size - 1) * busiest / count, 0)) / count
        return Tried(found, iteration_time(found) + (replicas.microbatches - count) * each)


def alternatives(
    tried: Mapping[Degrees, Tried], chosen: Degrees, cluster: Cluster
) -> tuple[Alternative, ...]:
    """Return each layout that was tried with its best microbatch size, fastest first."""
    best: dict[Degrees, Degrees] = {chosen.layout: chosen}
    for degrees in sorted(tried, key=lambda each: (tried[each].seconds, each)):
        best.setdefault(degrees.layout, degrees)
    found = []
    for degrees in sorted(best.values(), key=lambda each: (tried[each].seconds, each)):
        (candidate, seconds), each = tried[degrees], -(-degrees.microbatches // degrees.replicas)
        cause, share = diagnosis.largest_loss(candidate, each) if seconds < math.inf else ("", 0)
        found.append(
            Alternative(
                replicas=degrees.replicas,
                pp_size=degrees.pp_size(cluster),
                tensor_parallel=degrees.tp_size,
                shard=degrees.shard,
                split_vocabulary=degrees.split_vocabulary,
                microbatch_size=degrees.microbatch_size,
                seconds=seconds if seconds < math.inf else None,
                bottleneck=cause,
                loss=share,
                is_chosen=degrees == chosen,
            )
        )
    return tuple(found)


def _memory_order(degrees: Degrees) -> tuple[object, ...]:
    """The least needs about the least memory."""
    copies = 1 if degrees.shard == "full" else degrees.replicas
    sharded = -SHARDS.index(degrees.shard)
    return degrees.microbatch_size, copies, -degrees.tp_size, degrees.replicas, sharded


def _needs_as_much(other: Degrees, tried: Degrees) -> bool:
    """Say whether `other` surely needs as much memory on some device as the one that was tried."""
    is_alike = (other.tp_size, other.split_vocabulary) == (tried.tp_size, tried.split_vocabulary)
    if not is_alike or other.microbatch_size < tried.microbatch_size:
        return False
    if "full" in (other.shard, tried.shard):
        return other.layout == tried.layout
    return other.replicas >= tried.replicas and (other.shard == "none" or tried.shard != "none")


def _with_fewer_sizes(possible: Sequence[Degrees]) -> list[Degrees]:
    """Of very many sizes, drop those that have close neighbours and suit the fewest replicas."""
    suited = {each.microbatch_size: 0 for each in sorted(possible, key=lambda d: d.microbatch_size)}
    for each in possible:
        suited[each.microbatch_size] += 1
    sizes = list(suited)
    while len(sizes) > _MOST_SIZES:
        # Size matters less the larger it is, so the gaps between large ones count for less.
        gaps = zip(sizes, sizes[1:], [*sizes[2:], 2 * sizes[-1]], strict=False)
        sizes.remove(min((suited[size] * (1 / a - 1 / b), size) for a, size, b in gaps)[1])
    return [each for each in possible if each.microbatch_size in sizes]
