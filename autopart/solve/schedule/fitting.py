"""From cuts and a placement to a simulated schedule that stays within memory."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from autopart.ir import named_schedules
from autopart.ir.named_schedules import GPIPE, NAMED_SCHEDULES, stages_by_device
from autopart.ir.schedule import FORWARD, INPUT_GRADIENT, Action
from autopart.solve.cost.action_table import ActionTable
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import CostedPipeline, StageSpec
from autopart.solve.cost.memory import fixed_bytes
from autopart.solve.cost.replicas import Replicas
from autopart.solve.schedule.greedy import Greedy, OverlappingGreedy
from autopart.solve.schedule.list_scheduler import ListScheduler
from autopart.solve.schedule.orders import FixedOrder, ScheduleSettings, named_in_flight, named_work
from autopart.solve.schedule.overlapping import period_for
from autopart.solve.schedule.recomputation import choose_recomputation, first_blocks, recompute_all
from autopart.solve.schedule.tasks import Policy
from autopart.solve.simulate.player import Playback
from autopart.solve.simulate.simulator import Simulation, simulate

_ATTEMPTS = 4
_MARGINS = (0.0, 1.0, 4.0, 8.0)
# How long a microbatch waits at a stage for other work to end, as a share of the stage's time.
QUEUEING = 0.3
ENOUGH_SLACK = 2.0  # more is used where it is free, but is never worth recomputing for


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A possible plan, scheduled and simulated. It may not fit."""

    model: CostModel
    replicas: Replicas
    settings: ScheduleSettings
    specs: Sequence[StageSpec]
    pipeline: CostedPipeline
    table: ActionTable
    simulation: Simulation
    attempts: int = 1  # the simulations that it took to find

    @functools.cached_property
    def actions(self) -> list[list[Action]]:
        return self.table.actions()

    @property
    def shortfall(self) -> int:
        return self.simulation.shortfall

    @property
    def step_time(self) -> float:
        return math.inf if self.shortfall else self.simulation.step_time

    @property
    def splits_backward(self) -> bool:
        return self.table.has(INPUT_GRADIENT)

    @property
    def schedule_name(self) -> str:
        if not self.pipeline.training:
            return named_schedules.FORWARD_ONLY
        if not (named := self.settings.named):
            return (
                named_schedules.SEARCHED_SPLIT if self.splits_backward else named_schedules.SEARCHED
            )
        # One order can have two names, as 1F1B with virtual stages is called interleaved.
        as_run = named._replace(has_virtual_stages=len(self.specs) > self.pipeline.pp_size)
        return next((n for n, row in NAMED_SCHEDULES.items() if row == as_run), self.settings.order)


def score(candidate: Candidate) -> tuple[int, float]:
    """The key by which the best candidate is the least: first fit, then be fast."""
    return candidate.shortfall, candidate.simulation.step_time


def fit(
    model: CostModel,
    replicas: Replicas,
    specs: Sequence[StageSpec],
    settings: ScheduleSettings,
    recompute: str,
) -> Candidate:
    """Schedule the stages, recomputing more until the simulator agrees that they fit."""
    found = _fit_for_target(model, replicas, specs, settings, recompute)
    # A margin holds buffers longer, so giving it up can free as much as those take.
    buffers = max(kinds["transfers"] for kinds in found.simulation.memory)
    return _best_margin(found, [0.0], recompute) if 0 < found.shortfall <= buffers else found


def with_best_margin(
    candidate: Candidate, recompute: str, may_try: Callable[[], bool]
) -> Candidate:
    """Return the candidate with the best margin for a late device, where the ops' times vary.

    `may_try` says whether there is time for another.
    """
    margins = itertools.takewhile(lambda _: may_try(), _MARGINS)
    return candidate if candidate.shortfall else _best_margin(candidate, margins, recompute)


def _best_margin(given: Candidate, margins: Iterable[float], recompute: str) -> Candidate:
    if not given.pipeline.jitter:
        return given
    specs = [spec.without_recomputation() for spec in given.specs]
    untried = (given.settings._replace(margin=m) for m in margins if m != given.settings.margin)
    others = (_fit_for_target(given.model, given.replicas, specs, s, recompute) for s in untried)
    return min([given, *others], key=score)


def _fit_for_target(
    model: CostModel,
    replicas: Replicas,
    specs: Sequence[StageSpec],
    settings: ScheduleSettings,
    recompute: str,
) -> Candidate:
    """Where a target can only recompute the same number of blocks in each stage, find the least."""
    if model.target.recomputes == "anything" or not model.training:
        return fit_freely(model, replicas, specs, settings, recompute)

    @functools.cache
    def recomputing(count: int) -> Candidate:
        alike = [s._replace(recomputed_blocks=first_blocks(model, s, count)) for s in specs]
        return fit_freely(model, replicas, alike, settings, "never")

    most = max(len(first_blocks(model, spec, len(model.blocks))) for spec in specs)
    choices = {"first layers": range(most + 1), "all layers": (0, most), "nothing": (0,)}
    counts: Sequence[int] = choices[model.target.recomputes]
    counts = {"auto": counts, "never": counts[:1], "always": counts[-1:]}[recompute]
    least, last = recomputing(counts[0]), len(counts) - 1
    if not least.shortfall:
        return least
    enough = bisect.bisect(counts, False, hi=last, key=lambda n: not recomputing(n).shortfall)
    return min(least, recomputing(counts[enough]), key=score)


def fit_freely(
    model: CostModel,
    replicas: Replicas,
    specs: Sequence[StageSpec],
    settings: ScheduleSettings,
    recompute: str,
) -> Candidate:
    """As `fit`, whatever the target can say. A device that overflows gets less room next time."""
    if model.chain.gathered_from is not None and model.training:
        settings = settings._replace(order=GPIPE)  # no backward can start before the last forward
    devices, is_greedy = replicas.cluster.devices, not settings.named
    if recompute == "always" and model.training:
        specs = [recompute_all(model, spec, devices[spec.device]) for spec in specs]
    specs = model.with_gathered_stage(specs)
    plain = model.pipeline(specs, replicas)
    needed = _in_flight(plain, settings._replace(slack=min(settings.slack, ENOUGH_SLACK)))
    room = [float(device.usable_memory - fixed_bytes(plain, d)) for d, device in enumerate(devices)]
    if is_greedy:  # guess what the transfers will hold; the simulator has the last word
        for (source, target), edge in plain.edges.items():
            room[plain.placement[source]] -= 2 * edge.bytes
            room[plain.placement[target]] -= settings.deferrals * 2 * edge.bytes
    period = sum(stage.forward + stage.backward for stage in plain.stages) / plain.pp_size
    margin = settings.margin * plain.jitter * period

    def with_recomputation() -> list[StageSpec]:
        chosen: list[StageSpec] = []
        for device, own, free in zip(devices, stages_by_device(plain.placement), room, strict=True):
            stages, counts = tuple(specs[s] for s in own), [needed[s] for s in own]
            free -= sum(needed[stage] * plain.input_bytes(stage) for stage in own)
            free -= settings.deferrals * sum(plain.stages[s].memory.deferred for s in own)
            chosen += choose_recomputation(
                model, stages, device, counts, free, settings.whole_stages
            )
        return model.with_gathered_stage(sorted(chosen))

    found = None
    for attempt in range(1, _ATTEMPTS + 1):
        chosen = with_recomputation() if model.training and recompute == "auto" else specs
        if found and chosen == found.specs and not is_greedy:
            break
        pipeline = plain if chosen == specs else model.pipeline(chosen, replicas)
        table, played = _scheduled(pipeline, plain, settings, room, margin)
        simulation, before = simulate(pipeline, table, played), found
        found = Candidate(model, replicas, settings, chosen, pipeline, table, simulation, attempt)
        if not found.shortfall or (before and before.shortfall <= found.shortfall / 2):
            break
        for device, peak in enumerate(simulation.peaks):
            if (excess := peak - devices[device].usable_memory) > 0:
                room[device] -= attempt * max(excess, 0.03 * room[device] if is_greedy else 0)
    assert found is not None
    return found


def _scheduled(
    pipeline: CostedPipeline,
    plain: CostedPipeline,
    settings: ScheduleSettings,
    room: list[float],
    margin: float,
) -> tuple[ActionTable, Playback | None]:
    """Return the actions, and their rough times where those will do."""
    if pipeline.period:
        free = [math.inf] * len(room) if settings.named else room
        caps = _caps(plain, settings)
        policy = functools.partial(OverlappingGreedy, pipeline, settings, caps, free)
        return period_for(pipeline, policy, margin, settings.rough), None
    scheduler = ListScheduler(pipeline, policy_for(pipeline, plain, settings, room), margin)
    return scheduler.table(), scheduler.playback() if settings.rough and not margin else None


def policy_for(
    pipeline: CostedPipeline, plain: CostedPipeline, settings: ScheduleSettings, room: list[float]
) -> Policy:
    """`plain` is the pipeline before recomputation was chosen, which the caps go by."""
    if pipeline.training and settings.named:
        return FixedOrder(
            pipeline, named_work(settings.named, tuple(pipeline.placement), pipeline.microbatches)
        )
    if pipeline.training and settings.exact_warm_up:
        return Greedy(pipeline, settings, _warm_ups(pipeline), room)
    return Greedy(pipeline, settings, _caps(plain, settings), room)


def _caps(plain: CostedPipeline, settings: ScheduleSettings) -> list[int]:
    caps = [math.ceil(held) for held in _in_flight(plain, settings)]
    if plain.training and not settings.named:
        # The first cap sets the pace. The others only keep a stage from crowding.
        caps[1:] = [cap + 1 for cap in caps[1:]]
    return caps


def _warm_ups(pipeline: CostedPipeline) -> list[int]:
    """Return how many forwards each stage can do without delaying the first input gradient.

    It takes each stage to have a device to itself.
    """
    seconds = [stage.durations() for stage in pipeline.stages]
    paces = list(itertools.accumulate((own[FORWARD] for own in seconds), max))
    counts, beyond = [1], 0.0
    for stage in reversed(range(len(seconds) - 1)):
        beyond += seconds[stage + 1][FORWARD] + seconds[stage + 1][INPUT_GRADIENT]
        hops = (stage, stage + 1), (stage + 1, stage)
        beyond += sum(pipeline.transfer_seconds(*hop) for hop in hops if hop in pipeline.edges)
        counts.append(max(counts[-1], 1 + int(beyond / (paces[stage] or 1.0))))
    return counts[::-1]


def _in_flight(pipeline: CostedPipeline, settings: ScheduleSettings) -> list[float]:
    """Return how many microbatches each stage holds when its device is fullest."""
    count, stages = pipeline.microbatch_numbers, range(len(pipeline.stages))
    readers, placement = pipeline.targets[FORWARD], pipeline.placement
    if not pipeline.training:
        reach = [max(readers[stage], default=stage) - stage + 1 for stage in stages]
        return [max(1, math.ceil(settings.slack * each)) for each in reach]
    if settings.named:
        return list(named_in_flight(settings.named, tuple(placement), count))

    # By Little's law: the time that a microbatch spends beyond a stage, over the time between two.
    loads = [0.0] * pipeline.pp_size
    for cost, device in zip(pipeline.stages, placement, strict=True):
        loads[device] += cost.forward + cost.backward + 2 * cost.overhead
    held, beyond, period = [], 0.0, max(loads)
    wait = period * QUEUEING * pipeline.pp_size / len(stages)
    for stage in reversed(stages):
        cost = pipeline.stages[stage]
        deferred = cost.weight_gradient if settings.split else 0.0
        beyond += cost.forward + cost.backward - deferred + wait
        if readers[stage] and placement[readers[stage][0]] != placement[stage]:
            beyond += 2 * pipeline.transfer_seconds(stage, readers[stage][0])
        held.append(max(1.0, min(count, settings.slack * (beyond / period + 0.5))))
    return held[::-1]
