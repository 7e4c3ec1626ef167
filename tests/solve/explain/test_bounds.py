"""No plan that fits is faster than the lower bound."""

import itertools
import math
import random

import pytest
from msgspec.structs import replace

from autopart import solve
from autopart.ir.cluster import Cluster
from autopart.ir.profile import Gathered
from autopart.ir.targets import TARGETS
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.explain.bounds import lower_bound
from autopart.solve.schedule.fitting import fit_freely
from autopart.solve.schedule.orders import GREEDY, ScheduleSettings
from tests.solve.test_optimum import stage_seconds, time_in_best_order, time_in_order
from tests.support.profiles import MIB, chain_profile, cluster


def costs_of(profile, target="", optimizer="sgd"):
    chain = Chain(profile)
    return CostModel(chain, find_blocks(chain), optimizer, TARGETS[target])


def free_links(devices, memory=2**36):
    return cluster(devices, memory, bandwidth=1e15)


def with_large_activations(profile):
    """Let what is saved inside the ops outweigh the weights and all that a cut sends."""
    return replace(profile, costs=tuple(replace(c, saved_bytes=50 * MIB) for c in profile.costs))


def bound_of(model, devices, microbatches, copies):
    return lower_bound(model, Replicas(devices, copies, microbatches, model.total_seconds))


def test_the_pipeline_fills_and_drains():
    """Four equal ops on four devices. Each takes a second for forward and for each gradient."""
    profile, devices = chain_profile(4, ops=1, seconds=1.0), free_links(4)
    found = [
        bound_of(costs_of(profile, *how), devices, 8, 1)
        for how in (("", "sgd"), ("deepspeed", "sgd"), ("", None))
    ]
    assert found == pytest.approx([8 * 3 + 3, (8 + 3) * 3, 8 + 3], rel=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_against_the_best_of_all_placements_and_orders(seed):
    profile, optimum = chain_profile(4, seed, ops=1, seconds=1.0), math.inf
    for others in itertools.product((0, 1), repeat=3):
        devices = (0, *others)
        if cuts := [at for at in range(1, 4) if devices[at] != devices[at - 1]]:
            placement = [devices[at] for at in (0, *cuts)]
            optimum = time_in_best_order(stage_seconds(profile, cuts), placement, 2, optimum)
    assert 0.75 * optimum < bound_of(costs_of(profile), free_links(2), 2, 1) <= optimum + 1e-3


@pytest.mark.parametrize("seed", range(8))
def test_against_the_best_of_all_cuts_for_one_stage_on_each_device(seed):
    profile = chain_profile(4, seed, seconds=1.0)
    every = (stage_seconds(profile, cuts) for cuts in itertools.combinations(range(1, 12), 2))
    optimum = min(time_in_order(seconds, 12, "1f1b") for seconds in every)
    bound = bound_of(costs_of(profile, "deepspeed"), free_links(3), 12, 1)
    assert 0.9 * optimum < bound <= optimum + 1e-2


@pytest.mark.parametrize(("target", "count", "memory"), [("", 6, 64), ("parallelize", 3, 200)])
def test_against_all_cuts_and_recomputation_in_tight_memory(target, count, memory):
    model = costs_of(with_large_activations(chain_profile(3, ops=2)), target)
    devices = free_links(count, memory * MIB)
    replicas, times = Replicas(devices, 1, 24, model.total_seconds), []
    orders = [ScheduleSettings(GREEDY, True, slack) for slack in (0.5, 2)]
    for cuts in itertools.combinations(range(1, 6), count - 1):
        spans = list(itertools.pairwise([0, *cuts, 6]))
        for whole in itertools.product((False, True), repeat=count):
            specs = [StageSpec(*span, at, whole[at]) for at, span in enumerate(spans)]
            for order in [ScheduleSettings("gpipe")] if target else orders:
                times.append(fit_freely(model, replicas, specs, order, "never").step_time)
    ample = bound_of(model, free_links(count), 24, 1)
    assert 1.01 * ample < bound_of(model, devices, 24, 1) <= min(times) < math.inf


@pytest.mark.parametrize("seed", range(16))
def test_against_random_plans(seed):
    """Any placement, with mixed devices, replicas, tied weights and all kinds of recomputation."""
    draw = random.Random(seed)
    profile = chain_profile(4, seed, skips=draw.randrange(3), tied=draw.random() < 0.3)
    model = costs_of(with_large_activations(profile), optimizer=None if seed % 4 == 3 else "sgd")
    pp_size, copies, microbatches = draw.randint(1, 4), draw.randint(1, 2), draw.randint(1, 12)
    one = cluster(1).devices[0]
    speeds = [draw.choice([1, 1, 2]) for _ in range(pp_size * copies)]
    for _ in range(12):
        placement = [*range(pp_size), *(draw.randrange(pp_size) for _ in range(draw.randrange(6)))]
        draw.shuffle(placement)
        cuts = sorted(draw.sample(range(1, 12), len(placement) - 1))
        specs = []
        for (start, stop), device in zip(
            itertools.pairwise([0, *cuts, 12]), placement, strict=True
        ):
            ops = tuple(at for at in range(start, stop) if draw.random() < 0.5)
            ways = [{}, {"recompute": True}, {"recomputed_ops": ops}]
            specs.append(
                StageSpec(start, stop, device, **draw.choice(ways) if model.training else {})
            )
        ample = Cluster(tuple(replace(one, speed=speed) for speed in speeds))
        replicas = Replicas(ample, copies, microbatches, model.total_seconds)
        order = ScheduleSettings(GREEDY, model.training and draw.random() < 0.5, draw.random() * 2)
        found = fit_freely(model, replicas, specs, order, "never")
        # The least memory in which this very plan fits.
        peaks = zip(ample.devices, itertools.cycle(found.simulation.peaks))
        tight = Cluster(tuple(replace(d, memory=max(peak, MIB), reserve=0) for d, peak in peaks))
        assert bound_of(model, tight, microbatches, copies) <= found.step_time


def test_a_found_plan_has_the_bound_of_its_memory():
    profile, options = with_large_activations(chain_profile(6, 0)), {"optimizer": "sgd"}
    ample, tight = (
        solve.plan(profile, free_links(3, size * MIB), solve.PlanOptions(**options)).prediction
        for size in (2**16, 200)
    )
    assert 1.02 * ample.lower_bound < tight.lower_bound <= tight.step_time


@pytest.mark.parametrize(
    "options",
    [
        {"coupled": "exact"},
        {"schedule": "zb-v"},
        {"target": "parallelize"},
        {"target": "deepspeed", "replicas": 2},
        {"inference": True},
    ],
    ids=str,
)
def test_against_found_plans_and_their_baselines(options):
    profile = with_large_activations(chain_profile(6, seed=len(str(options)), skips=1))
    if "coupled" in options:
        profile = replace(profile, coupled=("blocks.5",), gathered=Gathered(15, {}))
    asked = solve.PlanOptions(optimizer="sgd", microbatches=8, **options)
    found = solve.plan(profile, free_links(4, 400 * MIB), asked).prediction
    fastest = min(filter(None, [found.step_time, *found.baselines.values()]))
    assert 0.4 * fastest < found.lower_bound <= fastest
