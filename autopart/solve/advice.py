"""Changes to the options that would make a plan faster, each simulated before it is suggested.

A change is simulated with the plan's own cuts where those still serve, and else with a brief
search. The suggested command searches in full, so it often gains a little more.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from autopart.errors import AutopartError
from autopart.ir.periods import PREDICTION, STALE_RULES
from autopart.ir.plan import Suggestion, check_size
from autopart.ir.resizing import why_not_resizable
from autopart.ir.sizes import BATCH
from autopart.ir.targets import OWN_RUNTIME
from autopart.ir.units import counted
from autopart.solve.cost.replicas import Replicas
from autopart.solve.data_parallel import DataParallel
from autopart.solve.degrees import Degrees, largest_size, replica_counts
from autopart.solve.explain.throughput import iteration_time, update_time
from autopart.solve.outlook import Outlooks
from autopart.solve.pipeline_planner import EFFORT
from autopart.solve.plan_options import PlanOptions
from autopart.solve.planners import Planners
from autopart.solve.schedule.fitting import Candidate, fit
from autopart.solve.targets.limits import broken_limit

LEAST_GAIN = 1.03
_LEAST_STALE_GAIN = 1.1
_NEAR_MISS = 0.85  # of that gain
_SMALL, _MOST_OVERLAPPED = 128, 4096  # devices times microbatches
_MOST_SUGGESTIONS = 3
_BUDGET = 8_000  # of `_Change.cost`; the most promising change is simulated whatever it costs
_SEARCH, _FOR_AN_OP = 6, 0.2  # what a brief search takes in simulations, and an op's costing
_NEARLY_FULL = 0.9


class _Change(NamedTuple):
    words: str
    potential: float  # roughly the share of the time that it could save
    options: PlanOptions
    replicas: Replicas
    needs_search: bool = False
    rows: int = 0  # in a microbatch, if that changes
    kind: str = ""  # of several with the same, only the best is suggested

    def cost(self, ops: int) -> float:
        """About the work of simulating it, which unlike a time is the same on any machine."""
        simulation = self.replicas.pp_size * self.replicas.microbatches
        return simulation * (_SEARCH if self.needs_search else 1) + _FOR_AN_OP * ops


class Adviser:
    def __init__(
        self,
        planners: Planners,
        degrees: Degrees,
        chosen: Candidate,
        shares: dict[str, float],
        without_pipeline: Sequence[DataParallel],
    ) -> None:
        """`shares` are the step's seconds by cause."""
        self._planners, self._degrees, self._chosen = planners, degrees, chosen
        self._profile, self._planner = planners.profile, planners.prepared(degrees)[0]
        self._options, self._seconds = planners.options, iteration_time(chosen)
        self._without_pipeline = without_pipeline
        self._shares = {"update": update_time(chosen)} | shares
        self._rows = chosen.model.chain.profile.sizes.get(BATCH, 1)
        self._count = chosen.replicas.count * chosen.replicas.microbatches

    def suggestions(self, device_flags: Sequence[str]) -> tuple[Suggestion, ...]:
        """Return the best changes, best first. `device_flags` gave the cluster, with `-n`."""
        kinds = self._of_limits(), self._of_rows(), self._of_devices(), self._of_costs()
        changes = [each for kind in kinds for each in kind if each.potential > 1 - 1 / LEAST_GAIN]
        found, spent, ops = [], 0.0, len(self._profile.nodes)
        for change in sorted(changes, key=lambda each: -each.potential / each.cost(ops)):
            if spent and spent + change.cost(ops) > _BUDGET:
                continue
            if self._planner.deadline.has_passed:
                break
            spent += change.cost(ops)
            with contextlib.suppress(AutopartError):  # the other options rule it out
                if (gain := self._gain(change)) >= LEAST_GAIN:
                    count = str(len(change.replicas.whole.devices))
                    flags = ("-n", count, *device_flags, *change.options.as_flags())
                    found.append(
                        (change.kind or change.words, Suggestion(change.words, flags, gain))
                    )
        found += self._of_data_parallelism(device_flags)
        best = dict(sorted(found, key=lambda pair: pair[1].gain)).values()
        kept = sorted(best, key=lambda each: -each.gain)[:_MOST_SUGGESTIONS]
        return tuple(sorted(kept + self._of_staleness(device_flags), key=lambda each: -each.gain))

    def _of_staleness(self, device_flags: Sequence[str]) -> list[Suggestion]:
        """This changes the result, so it must gain more than the others to be shown."""
        options, replicas = self._options, self._chosen.replicas
        is_ruled_out = options.staleness or options.why_synchronous or self._profile.gathers
        working = self._share("compute", "recomputation", "overhead", "update")
        is_too_large = replicas.pp_size * replicas.microbatches > _MOST_OVERLAPPED
        if is_ruled_out or self._is_divided or is_too_large or _LEAST_STALE_GAIN * working >= 1:
            return []
        for rule in STALE_RULES:
            stale, gain = self._with(staleness=1, stale_rule=rule), 0.0
            with contextlib.suppress(AutopartError):  # the other options rule it out
                gain = self._stale_gain(stale)
            if gain > _LEAST_STALE_GAIN:
                flags = ("-n", str(len(replicas.whole.devices)), *device_flags, *stale.as_flags())
                words = "Overlap steps with --staleness 1, which trains differently"
                return [Suggestion(words, flags, gain)]
            if gain:  # it fits, and the other rule only saves memory
                break
        return []

    def _stale_gain(self, options: PlanOptions) -> float:
        """Search briefly, on a step that is long enough to be steady. A near miss gets more."""
        planner, replicas = self._planners.under(options).prepared(self._degrees)
        count = replicas.microbatches

        def gain_with(microbatches: int, effort: int) -> float:
            if planner.deadline.has_passed:
                return 0.0
            found = planner.search(replicas.with_microbatches(microbatches), effort)
            return self._seconds * microbatches / count / iteration_time(found)

        gain = gain_with(min(count, 2 * replicas.pp_size), 0)
        is_near = _NEAR_MISS < gain / _LEAST_STALE_GAIN <= 1
        return gain_with(count, EFFORT) if is_near and replicas.pp_size * count <= _SMALL else gain

    def _of_data_parallelism(self, device_flags: Sequence[str]) -> list[tuple[str, Suggestion]]:
        """Say so if a baseline without a pipeline, which the options ruled out, is faster."""
        found, devices = [], len(self._planner.cluster.devices)
        for name, degrees, rival in self._without_pipeline:
            size, rows = degrees.microbatch_size, degrees.rows
            seconds = iteration_time(rival) if rival else math.inf
            if (gain := rows / (self._rows * self._count) * self._seconds / seconds) < LEAST_GAIN:
                continue
            with contextlib.suppress(AutopartError):  # the optimizer rules it out
                options = PlanOptions(
                    microbatches=degrees.microbatches,
                    optimizer=self._options.optimizer,
                    replicas=devices,
                    autocast=self._options.autocast,
                    compile=self._options.compile,
                    microbatch_size=size if size != self._profile.sizes.get(BATCH, 1) else None,
                    shard=degrees.shard,
                )
                flags = ("-n", str(devices), *device_flags, *options.as_flags())
                words = f"Use no pipeline, but {name.upper()}"
                if rows != self._rows * self._count:
                    words += f", for steps of {rows:,} rows"
                kind = "synchronous" if self._options.staleness else "replicas"
                found.append((kind, Suggestion(words, flags, gain)))
        return found

    def _gain(self, change: _Change) -> float:
        """Return the rows a second with a change over those without, or 0 if it has no plan."""
        chosen, options, replicas = self._chosen, change.options, change.replicas
        check_size(replicas.pp_size, replicas.microbatches)
        rows, planner = change.rows or self._rows, self._planner
        degrees = self._degrees._replace(replicas=replicas.count, microbatch_size=rows)
        if _without_counts(options) != _without_counts(self._options):
            planner, _ = self._planners.under(options).prepared(degrees)
        elif degrees != self._degrees:
            planner, _ = self._planners.prepared(degrees)
        model = chosen.model if planner is self._planner else planner.model
        named = chosen.settings.named
        keeps_cuts = (
            model.chain.repeat_small_layers == chosen.model.chain.repeat_small_layers
            and {spec.start for spec in chosen.specs[1:]} <= model.chain.possible_cuts
            and (not named or named.suits(chosen.pipeline.placement, replicas.microbatches))
        )
        if change.needs_search or not keeps_cuts:
            found = planner.search(replicas, 0)
        else:
            specs = [spec.without_recomputation() for spec in chosen.specs]
            found = fit(model, replicas, specs, chosen.settings, options.recompute)
        if broken_limit(model.target, found):
            return 0.0
        more_rows = rows * replicas.count * replicas.microbatches / (self._rows * self._count)
        return more_rows * self._seconds / iteration_time(found)

    def _share(self, *causes: str) -> float:
        return sum(self._shares.get(cause, 0.0) for cause in causes) / self._seconds

    def _with(self, rows: int = 0, count: int = 0, **changed: Any) -> PlanOptions:
        """Return the options with some changed. A step may get `count` microbatches of `rows`."""
        options, size = self._options, rows or self._rows
        if count and options.global_batch:
            changed["global_batch"] = size * count
        if count and (options.microbatches or not options.global_batch):
            changed["microbatches"] = count
        if rows:
            changed["microbatch_size"] = rows
        return dataclasses.replace(options, **changed)

    def _of_limits(self) -> Iterator[_Change]:
        options, same = self._options, self._chosen.replicas
        pauses = self._share("imbalance", "waiting", "transfers", "jitter")
        if options.recompute == "always":
            lifted = self._with(recompute="auto")
            yield _Change("Leave out --recompute", self._share("recomputation"), lifted, same)
        if options.limits_schedule and self._chosen.pipeline.training:
            potential = pauses + self._share("recomputation")
            yield _Change(
                "Leave out --schedule", potential, self._with(schedule="auto"), same, True
            )
        limits: dict[str, Any] = {"cut_before": (), "keep_whole": (), "granularity": "op"}
        if given := [name for name, free in limits.items() if getattr(options, name) != free]:
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in given)
            yield _Change(f"Leave out {flags}", pauses, self._with(**limits), same, True)
        if options.target and same.pp_size > 1:
            own = self._with(target="", schedule="auto")
            if not self._chosen.model.target.schedules:  # it had one microbatch
                own = dataclasses.replace(own, microbatches=None)
            count = own.microbatches_for(len(same.whole.devices))
            count = self._count if own.global_batch else count
            replicas = self._planner.replicas(same.count, count)
            yield _Change("Use autopart's own runtime", pauses, own, replicas, True)

    def _of_rows(self) -> Iterator[_Change]:
        rows, count, chosen = self._rows, self._count, self._chosen
        if not chosen.model.target.schedules or BATCH not in self._profile.sizes:
            return
        with_count = functools.partial(self._planner.replicas, chosen.replicas.count)
        filling = self._share("waiting", "transfers") / 2
        potential = filling + self._share("gradient sums", "update") / 2
        with contextlib.suppress(AutopartError):  # too many
            words = f"Double the microbatches, for steps of {2 * rows * count:,} rows"
            yield _Change(words, potential, self._with(count=2 * count), with_count(2 * count))
        if self._options.global_batch or why_not_resizable(self._profile):
            return  # other sizes have been searched, or cannot be
        if rows % 2 == 0:
            potential = filling + self._share("recomputation")
            with contextlib.suppress(AutopartError):
                options = self._with(rows // 2, 2 * count)
                words = "Halve the microbatch size"
                yield _Change(words, potential, options, with_count(2 * count), rows=rows // 2)
        is_possible = 2 * rows <= largest_size(self._profile, self._planner.cluster)
        if is_possible and chosen.replicas.microbatches % 2 == 0 and not self._is_short_of_memory():
            options = self._with(2 * rows, count // 2)
            potential = self._share("compute", "overhead") / 4 - filling
            words = "Double the microbatch size"
            yield _Change(words, potential, options, with_count(count // 2), rows=2 * rows)

    def _of_devices(self) -> Iterator[_Change]:
        planner, own, count = self._planner, self._chosen.replicas, self._count
        devices, computing = len(planner.cluster.devices), self._share("compute")
        if self._is_divided:
            return
        outlooks = Outlooks(self._planners)

        def potential(replicas: Replicas) -> float:
            more_rows = replicas.count * replicas.microbatches / count
            return 1 - outlooks.guess(self._degrees, replicas) / more_rows / self._seconds

        def promising(choices: list[Replicas]) -> Iterable[Replicas]:
            """The one with the best guess, and the shallowest, since guesses flatter deep ones."""
            shallowest = sorted(choices, key=lambda each: each.pp_size)[:1]
            return dict.fromkeys([*sorted(choices, key=potential)[-1:], *shallowest])

        if self._options.replicas != "auto" and computing < 1 / LEAST_GAIN:
            counts = replica_counts(planner.cluster, self._with(replicas="auto"), count)
            if self._options.global_batch:
                counts = [each for each in counts if count % each == 0]
            others = (each for each in counts if each != own.count and self._has_room(each))
            for each in promising([planner.replicas(each, count) for each in others]):
                words = f"Use {counted(each.count, 'replica')} of {counted(each.pp_size, 'device')}"
                options = self._with(replicas=each.count)
                yield _Change(words, potential(each), options, each, True, kind="replicas")
        if own.count == 1 and not self._chosen.pipeline.recomputes and computing < 0.75:
            fewer = sorted({1, devices // 2, devices - 1} - {0, devices})
            for each in promising([planner.replicas(1, count, each) for each in fewer]):
                words = f"Use only {counted(each.pp_size, 'device')}"
                options = self._with(count=count, replicas=1)
                yield _Change(words, potential(each), options, each, True, kind="devices")

    def _of_costs(self) -> Iterator[_Change]:
        chosen, origin, devices = self._chosen, self._profile.origin, self._planner.cluster.devices
        is_estimated = origin.kind == "estimated" or all(device.hardware for device in devices)
        is_eager = not chosen.model.chain.profile.compiled
        if is_estimated and is_eager and chosen.model.target == OWN_RUNTIME:
            options = self._with(compile=True)
            yield _Change(
                "Compile the stages", self._share("compute") / 4, options, chosen.replicas
            )
        if (
            chosen.model.optimizer == "adamw"
            and self._is_short_of_memory()
            and not self._is_divided
        ):
            potential = self._share("recomputation", "imbalance", "waiting")
            words = "Free memory with Adafactor, which trains differently"
            options = self._with(optimizer="adafactor")
            yield _Change(words, potential, options, chosen.replicas)
        if rule := self._options.stale_rule:
            (other,) = (each for each in STALE_RULES if each != rule)
            potential = self._share("prediction", "recomputation", "waiting")
            if rule == PREDICTION or self._is_short_of_memory():
                words = f"Use --stale-rule {other}, which trains differently"
                yield _Change(words, potential, self._with(stale_rule=other), chosen.replicas, True)

    @property
    def _is_divided(self) -> bool:
        return self._degrees.layout != Degrees(self._degrees.replicas, 0, 0)

    def _has_room(self, count: int) -> bool:
        """Guess whether the devices could hold so many replicas, with a third left to work in."""
        must_recompute = self._options.recompute == "auto" and self._chosen.pipeline.recomputes
        if must_recompute and count > self._chosen.replicas.count and self._share("compute") > 0.5:
            return False  # more weights on each device would cost more than the pauses do
        usable = sum(device.usable_memory for device in self._planner.cluster.devices)
        return count == 1 or 1.5 * count * self._chosen.model.weights.total < usable

    def _is_short_of_memory(self) -> bool:
        chosen = self._chosen
        pairs = zip(chosen.simulation.peaks, chosen.pipeline.cluster.devices, strict=True)
        is_full = any(peak > _NEARLY_FULL * device.usable_memory for peak, device in pairs)
        return is_full or (self._options.recompute == "auto" and chosen.pipeline.recomputes)


def _without_counts(options: PlanOptions) -> PlanOptions:
    """Return what a `PipelinePlanner` depends on, apart from its profile."""
    counts: dict[str, Any] = dict.fromkeys(("microbatches", "microbatch_size", "global_batch"))
    return dataclasses.replace(options, **counts, replicas="auto")
