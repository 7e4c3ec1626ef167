"""From cuts and a placement to a schedule that stays within memory."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from autopart.ir.schedule import FORWARD, INPUT_HALF, Action
from autopart.solve.cost.cost_model import CostedPipeline, CostModel, StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.schedule import orders
from autopart.solve.schedule.list_scheduler import ListScheduler
from autopart.solve.schedule.recomputation import choose_recomputation, first_blocks, recompute_all
from autopart.solve.simulate.simulator import Simulation, simulate

_ATTEMPTS = 4
_MARGINS = (0.0, 1.0, 4.0, 8.0)
# How long a microbatch waits at a stage for other work to end, as a share of the stage's time.
QUEUEING = 0.3
ENOUGH_SLACK = 2.0  # more is used where it is free, but is never worth recomputing for


@dataclasses.dataclass(frozen=True)
class ScheduleSettings:
    """A way to schedule."""

    order: str  # "1f1b" (interleaved, with several stages on a device), "gpipe" or "greedy"
    split: bool = False
    slack: float = 1.0  # microbatches in flight, over the fewest that could keep all devices busy
    eager: bool = False
    run_ahead: float = 0.0
    whole_stages: bool = False
    margin: float = 2.0  # for a late device, in standard deviations of its time for a microbatch


@dataclasses.dataclass(frozen=True)
class Candidate:
    model: CostModel
    replicas: Replicas
    style: ScheduleSettings
    specs: Sequence[StageSpec]
    pipeline: CostedPipeline
    actions: list[list[Action]]
    simulation: Simulation
    playouts: int = 1  # that it took to find

    @property
    def shortfall(self) -> int:
        """The bytes that the fullest device lacks."""
        pairs = zip(self.simulation.peaks, self.pipeline.cluster.devices, strict=True)
        return max(0, *(peak - device.usable_memory for peak, device in pairs))

    @property
    def step_time(self) -> float:
        return math.inf if self.shortfall else self.simulation.step_time

    @property
    def schedule_name(self) -> str:
        if not self.pipeline.training:
            return "forward only"
        if self.style.order == "greedy":
            split = any(action.kind == INPUT_HALF for own in self.actions for action in own)
            return "searched, backward split" if split else "searched"
        several = len(self.specs) > self.pipeline.pp_size
        return "interleaved" if several and self.style.order == "1f1b" else self.style.order


def rank(candidate: Candidate) -> tuple[int, float]:
    return candidate.shortfall, candidate.simulation.step_time


def fit(
    model: CostModel,
    replicas: Replicas,
    specs: Sequence[StageSpec],
    style: ScheduleSettings,
    recompute: str,
) -> Candidate:
    """Schedule the pieces, recomputing more until the simulator agrees that they fit."""
    found = _fit(model, replicas, specs, style, recompute)
    # A margin holds buffers longer, so giving it up can free as much as those take.
    buffers = max(kinds["transfers"] for kinds in found.simulation.memory)
    if 0 < found.shortfall <= buffers and found.pipeline.jitter and style.margin:
        tight = _fit(model, replicas, specs, dataclasses.replace(style, margin=0.0), recompute)
        return min(found, tight, key=rank)
    return found


def with_safety_margin(candidate: Candidate, recompute: str) -> Candidate:
    """Try other margins for a late device, where the ops' times vary."""
    if not candidate.pipeline.jitter or candidate.shortfall:
        return candidate
    specs = [StageSpec(spec.start, spec.stop, spec.device) for spec in candidate.specs]
    styles = (dataclasses.replace(candidate.style, margin=margin) for margin in _MARGINS)
    others = (_fit(candidate.model, candidate.replicas, specs, s, recompute) for s in styles)
    return min(candidate, *others, key=rank)


def _fit(
    model: CostModel,
    replicas: Replicas,
    specs: Sequence[StageSpec],
    style: ScheduleSettings,
    recompute: str,
) -> Candidate:
    if model.target.recomputes == "anything" or not model.training:
        return fit_freely(model, replicas, specs, style, recompute)

    @functools.cache
    def recomputing(count: int) -> Candidate:
        alike = [
            dataclasses.replace(spec, recomputed_blocks=first_blocks(model, spec, count))
            for spec in specs
        ]
        return fit_freely(model, replicas, alike, style, "never")

    most = max(len(first_blocks(model, spec, len(model.blocks))) for spec in specs)
    choices = {"first layers": range(most + 1), "all layers": (0, most), "nothing": (0,)}
    counts: Sequence[int] = choices[model.target.recomputes]
    counts = {"auto": counts, "never": counts[:1], "always": counts[-1:]}[recompute]
    least, last = recomputing(counts[0]), len(counts) - 1
    if not least.shortfall:
        return least
    enough = bisect.bisect(counts, False, hi=last, key=lambda n: not recomputing(n).shortfall)
    return min(least, recomputing(counts[enough]), key=rank)


def fit_freely(
    model: CostModel,
    replicas: Replicas,
    specs: Sequence[StageSpec],
    style: ScheduleSettings,
    recompute: str,
) -> Candidate:
    devices = replicas.cluster.devices
    plain = model.pipeline(specs, replicas)
    if recompute == "always" and model.training:
        specs = [recompute_all(model, spec, devices[spec.device]) for spec in specs]
        plain = model.pipeline(specs, replicas)
    homes = orders.stages_by_device(plain)
    in_flight = _in_flight(plain, style)
    needed = _in_flight(plain, dataclasses.replace(style, slack=min(style.slack, ENOUGH_SLACK)))
    room = [
        float(device.usable_memory - plain.fixed_bytes(place))
        for place, device in enumerate(devices)
    ]
    if style.order == "greedy":
        room = [free - _buffer_bytes(plain, own) for free, own in zip(room, homes, strict=True)]

    candidate = None
    for attempt in range(1, _ATTEMPTS + 1):
        chosen = list(specs)
        for device, own in enumerate(homes) if model.training and recompute == "auto" else ():
            counts = [needed[stage] for stage in own]
            inputs = sum(needed[stage] * plain.input_bytes(stage) for stage in own)
            own_pieces = [specs[stage] for stage in own]
            picked = choose_recomputation(
                model,
                own_pieces,
                devices[device],
                counts,
                room[device] - inputs,
                style.whole_stages,
            )
            for stage, spec in zip(own, picked, strict=True):
                chosen[stage] = spec
        if candidate and chosen == candidate.specs and style.order != "greedy":
            break
        pipeline = model.pipeline(chosen, replicas)
        period = sum(stage.forward + stage.backward for stage in plain.stages) / plain.pp_size
        policy = _policy(pipeline, style, in_flight, room)
        actions = ListScheduler(pipeline, policy, style.margin * plain.jitter * period).actions()
        simulation = simulate(pipeline, actions)
        before = candidate
        candidate = Candidate(
            model, replicas, style, chosen, pipeline, actions, simulation, attempt
        )
        if not candidate.shortfall or (before and before.shortfall <= candidate.shortfall / 2):
            break
        for device, peak in enumerate(simulation.peaks):
            if peak > devices[device].usable_memory:
                excess = peak - devices[device].usable_memory
                room[device] -= attempt * max(
                    excess, 0.03 * room[device] * (style.order == "greedy")
                )
    assert candidate is not None
    return candidate


def _policy(
    pipeline: CostedPipeline, style: ScheduleSettings, in_flight: list[float], room: list[float]
) -> orders.Policy:
    if not pipeline.training or style.order == "greedy":
        # The first stage's cap sets the pace. The others' only keep one from crowding the rest out.
        leeway = [0, *[pipeline.training] * (len(in_flight) - 1)]
        caps = [math.ceil(held) + extra for held, extra in zip(in_flight, leeway, strict=True)]
        return orders.Greedy(pipeline, caps, room, style.split, style.eager, style.run_ahead)
    if style.order == "gpipe":
        return orders.FixedOrder(orders.gpipe(pipeline))
    return orders.FixedOrder(orders.one_forward_one_backward(pipeline))


def _in_flight(pipeline: CostedPipeline, style: ScheduleSettings) -> list[float]:
    """Return how many microbatches each stage holds when its device is fullest."""
    count, stages = pipeline.microbatches, range(len(pipeline.stages))
    if not pipeline.training:
        farthest = [max(pipeline.targets[stage][0], default=stage) for stage in stages]
        return [max(1, math.ceil(style.slack * (farthest[stage] - stage + 1))) for stage in stages]
    if style.order == "gpipe":
        return [count for _ in stages]
    if style.order == "1f1b":
        held = [0.0 for _ in stages]
        for order in orders.one_forward_one_backward(pipeline):
            for action in itertools.takewhile(lambda action: action.kind == FORWARD, order):
                held[action.stage] += 1
        return held

    # By Little's law: the time that a microbatch spends beyond a stage, over the time between two.
    loads = [0.0] * pipeline.pp_size
    for cost, device in zip(pipeline.stages, pipeline.placement, strict=True):
        loads[device] += cost.forward + cost.backward + 2 * cost.overhead
    held, beyond, period = [], 0.0, max(loads)
    wait = period * QUEUEING * pipeline.pp_size / len(stages)
    for stage in reversed(stages):
        cost = pipeline.stages[stage]
        beyond += cost.forward + cost.backward - cost.weight_half * style.split + wait
        for target in pipeline.targets[stage][0][:1]:
            is_remote = pipeline.placement[target] != pipeline.placement[stage]
            beyond += 2 * pipeline.transfer_seconds(stage, target) * is_remote
        held.append(max(1.0, min(count, style.slack * (beyond / period + 0.5))))
    return held[::-1]


def _buffer_bytes(pipeline: CostedPipeline, stages: list[int]) -> int:
    """Guess what a device's transfers will hold. The simulator has the last word."""
    return 2 * sum(edge.bytes for (source, _), edge in pipeline.edges.items() if source in stages)
