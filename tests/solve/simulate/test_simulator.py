"""Step times and memory that were worked out by hand."""

import dataclasses
import math

import pytest
from msgspec.structs import replace

from autopart.ir.cluster import Cluster, Device, Link
from autopart.ir.named_schedules import NAMED_SCHEDULES
from autopart.ir.profile import Weight
from autopart.ir.schedule import Action, Schedule
from autopart.ir.targets import EXPORTS
from autopart.solve.cost.activations import ActivationMemory, Lifetimes
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import CostedPipeline, Edge, StageCost, StageSpec
from autopart.solve.cost.memory import held_bytes, working_bytes
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.weights import WeightTable
from autopart.solve.schedule import orders
from autopart.solve.schedule.fitting import policy_for
from autopart.solve.schedule.greedy import Greedy
from autopart.solve.schedule.list_scheduler import ListScheduler
from autopart.solve.simulate.simulator import play, simulate
from tests.support.profiles import MIB, chain_profile, cluster

STAGE = StageCost(1, 2, weight_gradient=1, memory=ActivationMemory(saved=100, forward_peak=100))


def line(stages, microbatches, size=0, stage=STAGE, **link):
    edges = {ends: Edge(size) for at in range(stages - 1) for ends in ((at, at + 1), (at + 1, at))}
    return CostedPipeline(
        [stage] * stages, range(stages), edges, cluster(stages, **link), microbatches
    )


def scheduled(pipeline, name, margin=0.0):
    work = NAMED_SCHEDULES[name].work(pipeline.placement, pipeline.microbatches)
    return ListScheduler(pipeline, orders.FixedOrder(pipeline, work), margin).actions()


def played(pipeline, name):
    return simulate(pipeline, scheduled(pipeline, name))


def written(pipeline, *lines):
    return simulate(pipeline, [[Action.parse(token) for token in line.split()] for line in lines])


@pytest.mark.parametrize("order", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (4, 8), (4, 2)])
def test_equal_stages_take_the_textbook_time(order, stages, microbatches):
    assert played(line(stages, microbatches), order).step_time == 3 * (microbatches + stages - 1)


def test_interleaving_halves_the_bubble():
    pipeline = dataclasses.replace(line(8, 8), placement=[0, 1, 2, 3] * 2, cluster=cluster(4))
    assert played(pipeline, "1f1b").step_time == 8 * 6 + 3 * 3


def splitting(name, pp_size):
    """Return the idle time and the most microbatches held, with each kind of action taking 1."""
    placement = [*range(pp_size)]
    placement += placement[::-1] if NAMED_SCHEDULES[name].has_v_placement else []
    stage = dataclasses.replace(STAGE, memory=ActivationMemory(1, 1, deferred=1))
    pipeline = line(len(placement), 4 * pp_size, stage=stage)
    pipeline = dataclasses.replace(pipeline, placement=placement, cluster=cluster(pp_size))
    result = played(pipeline, name)
    return result.step_time - max(result.busy), max(result.peaks)


@pytest.mark.parametrize("pp_size", [3, 4, 8])
def test_a_zero_bubble_order_idles_only_until_the_first_forward_reaches_the_last_device(pp_size):
    assert splitting("zb-h1", pp_size) == (pp_size - 1, pp_size)
    assert splitting("zb-h2", pp_size) == (pp_size - 1, 2 * pp_size - 1)
    assert splitting("zb-v", pp_size) == (pp_size - 1, 2 * pp_size)  # of stages half as large


@pytest.mark.parametrize("pp_size", [4, 5, 8, 16])
def test_the_lean_v_orders_hold_a_half_and_a_third_and_idle_less_than_1f1b(pp_size):
    (half_idle, half), (min_idle, third) = (splitting(n, pp_size) for n in ("v-half", "v-min"))
    assert half <= 2 * math.ceil((pp_size + 1) / 2)
    assert third <= 2 * math.ceil((pp_size + 2) / 3)
    assert half_idle <= min_idle < 6 * (pp_size - 1)


def idle_in_a_line(settings, stage, room):
    pipeline = line(4, 24, stage=stage, latency=0.05)
    table = ListScheduler(pipeline, policy_for(pipeline, pipeline, settings, [room] * 4)).table()
    return simulate(pipeline, table)


def test_an_exact_warm_up_idles_less_than_zb_h2_at_the_same_memory():
    stage = StageCost(1, 1.6, 0.6, memory=ActivationMemory(100, 100, deferred=40))
    exact = orders.ScheduleSettings("greedy", split=True, eager=True, exact_warm_up=True)
    found, named = (
        idle_in_a_line(s, stage, 800) for s in (exact, orders.ScheduleSettings("zb-h2"))
    )
    assert max(found.peaks) <= 800
    assert found.idle[0] == pytest.approx(6 * 0.05) and named.idle[0] > 1


def test_inputs_do_not_pile_up_at_a_stage_that_has_no_room():
    light, heavy = (StageCost(1, 2, memory=ActivationMemory(size, size)) for size in (1, 400))
    pipeline = dataclasses.replace(line(2, 64, size=100), stages=[light, heavy])
    policy = Greedy(pipeline, orders.ScheduleSettings("greedy"), [64, 64], [1e6, 1000])
    assert simulate(pipeline, ListScheduler(pipeline, policy).table()).peaks[1] <= 1000 + 4 * 100


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", ["1f1b", "zb-h1"])
def test_the_list_scheduler_and_the_simulator_agree_on_the_times(name, recompute):
    stages = [StageCost(1 + n / 7, 2.3 - n / 3, 0.9, recompute=recompute) for n in range(4)]
    pipeline = dataclasses.replace(line(4, 9, size=1, bandwidth=3.1), stages=stages)
    settings = orders.ScheduleSettings(name)
    scheduler = ListScheduler(pipeline, policy_for(pipeline, pipeline, settings, []))
    rough, exact = scheduler.playback(), play(pipeline, scheduler.actions())
    assert (rough.end, *rough.idle) == pytest.approx((exact.end, *exact.idle))
    assert scheduler.table().lines() == Schedule.of(name, 9, scheduler.actions()).devices


def test_a_transfer_takes_its_latency_and_its_bytes():
    pipeline = line(2, 1, size=10, bandwidth=5, latency=0.25)
    assert played(pipeline, "gpipe").step_time == 1 + 2.25 + 1 + 2 + 2.25 + 2


def test_a_slow_link_carries_one_transfer_at_a_time():
    # Forwards arrive at 5, 9 and 13. The first gradient leaves at 16, and the last arrives at 28.
    assert played(line(2, 3, size=4, bandwidth=1), "gpipe").step_time == 30


def test_hosts_share_one_connection():
    edges = {(0, 2): Edge(4), (1, 3): Edge(4)}
    lines = (
        "F0.0 send0>2.0 wait0>2.0",
        "F1.0 send1>3.0 wait1>3.0",
        "recv0>2.0 wait0>2.0 F2.0",
        "recv1>3.0 wait1>3.0 F3.0",
    )
    for hosts, expected in (((0, 1, 2, 3), 6), ((0, 0, 1, 1), 10)):
        devices = tuple(Device(2**30, Link(1e9, 0), host=host) for host in hosts)
        pipeline = CostedPipeline(
            [STAGE] * 4, range(4), edges, Cluster(devices, Link(1, 0)), 1, training=False
        )
        assert written(pipeline, *lines).step_time == expected


def test_a_transfer_waits_for_its_receive_and_overlaps_with_the_weight_gradient():
    pipeline = line(2, 1, size=1, bandwidth=1)
    first = "F0.0 send0>1.0 recv1>0.0 wait0>1.0 wait1>0.0 B0.0"
    assert (
        written(pipeline, first, "recv0>1.0 wait0>1.0 F1.0 B1.0 send1>0.0 wait1>0.0").step_time == 8
    )
    assert (
        written(pipeline, first, "recv0>1.0 wait0>1.0 F1.0 I1.0 send1>0.0 W1.0 wait1>0.0").step_time
        == 7
    )
    late = "F0.0 send0>1.0 R0.0 R0.0 R0.0 R0.0 recv1>0.0 wait0>1.0 wait1>0.0 B0.0"
    assert (
        written(pipeline, late, "recv0>1.0 wait0>1.0 F1.0 I1.0 send1>0.0 W1.0 wait1>0.0").step_time
        == 8
    )


def test_recomputation_costs_a_forward_and_saves_all_but_one_microbatch():
    result = played(line(1, 4, stage=dataclasses.replace(STAGE, recompute=True)), "gpipe")
    assert (result.step_time, result.peaks) == (16, [100])


def test_microbatches_in_flight():
    assert played(line(4, 8), "gpipe").peaks == [800] * 4
    for microbatches in (4, 64):
        assert played(line(4, microbatches), "1f1b").peaks == [
            400,
            300,
            200,
            100,
        ]


def test_a_block_that_is_recomputed_keeps_only_its_input():
    profile = chain_profile(2)
    plain = Lifetimes(profile, True).memory(range(6), [5])
    assert (plain.saved, plain.forward_peak, plain.deferred) == (5 * MIB, 6 * MIB, 11 * MIB)
    blocks = dict(enumerate([1, 1, 1, 2, 2, 2]))
    assert Lifetimes(profile, True).memory(range(6), [5], blocks).saved == MIB
    assert Lifetimes(profile, False).memory(range(6), [5]) == ActivationMemory(forward_peak=2 * MIB)


@pytest.mark.parametrize(
    ("weight", "optimizer", "expected"),
    [
        (Weight("w", (10, 20), 800), "sgd", (800, 800, 0, 0)),
        (Weight("w", (10, 20), 800), "adamw", (800, 800, 1600, 0)),
        (Weight("w", (10, 20), 800), "adafactor", (800, 800, 120, 0)),
        (Weight("w", (10, 20), 400), "adamw", (400, 400, 1600, 800)),
        (Weight("w", (10, 20), 800, trainable=False), "adamw", (800, 0, 0, 0)),
        (Weight("w", (10, 20), 800), None, (800, 0, 0, 0)),
    ],
)
def test_memory_of_a_weight(weight, optimizer, expected):
    assert WeightTable({0: weight}, optimizer, EXPORTS["deepspeed"]).resident([0]) == (*expected, 0)


@pytest.mark.parametrize(
    ("recompute", "actions", "peak"),
    [(False, "B", 130), (False, "IW", 150), (True, "RB", 130), (True, "RIW", 150)],
)
def test_the_search_and_the_simulator_agree_on_a_microbatchs_memory(recompute, actions, peak):
    memory = ActivationMemory(100, 120, 30, 25, deferred=80, weight_gradient_peak=70)
    pipeline = line(1, 1, stage=StageCost(1, 2, recompute=recompute, memory=memory))
    assert written(pipeline, " ".join(f"{kind}0.0" for kind in f"F{actions}")).peaks == [peak]
    working = working_bytes(pipeline.stages[0], actions.removeprefix("R"))
    assert held_bytes(pipeline, 0) + working == peak


def test_a_ring_all_reduce():
    replicas = Replicas(cluster(8, bandwidth=100, latency=1), 4, 8, lambda _: 0)
    assert replicas.all_reduce_seconds([0], [400]) == 6 * (1 + 1)


def test_jitter_costs_nothing_alone_and_a_wait_where_two_devices_meet():
    lines = "F0.0 recv1>0.0 wait1>0.0", "F1.0 send1>0.0 wait1>0.0"
    pipeline = dataclasses.replace(line(2, 1), jitter=0.2)
    assert written(pipeline, "F0.0 B0.0", "").step_time == pytest.approx(3)
    # The larger of two uniform draws lies 0.58 standard deviations above their mean.
    assert written(pipeline, *lines).step_time == pytest.approx(1 + 0.58 * 0.2, abs=0.05)


def test_a_margin_posts_receives_sooner_and_waits_for_sends_later():
    def positions(margin):
        first, second = ([*map(str, own)] for own in scheduled(line(2, 6), "gpipe", margin))
        is_sooner = second.index("recv0>1.5") < second.index("F1.3")
        return is_sooner, first.index("wait0>1.0") > first.index("F0.3")

    assert (positions(0), positions(2.5)) == ((False, False), (True, True))


def two_stages(profile, link):
    model = CostModel(chain := Chain(profile), [], "sgd")
    replicas = Replicas(Cluster((Device(2**36, link),) * 2), 1, 1, lambda _: 0)
    return model.pipeline([StageSpec(0, 3, 0), StageSpec(3, len(chain), 1)], replicas)


def test_a_processor_that_moves_the_data_itself_is_busy_for_that_time():
    free, loaded = (
        played(two_stages(chain_profile(2), Link(MIB, 0, load=load)), "gpipe") for load in (0, 0.5)
    )
    assert [b - a for a, b in zip(free.busy, loaded.busy, strict=True)] == pytest.approx([1, 1])


@pytest.mark.parametrize(("launch", "expected"), [(0.001, (0.03, 0.06)), (0.05, (0.15, 0.3))])
def test_the_slower_of_a_gpu_and_its_host_sets_the_pace(launch, expected):
    profile = chain_profile(2)
    costs = tuple(replace(cost, launch_seconds=(launch,) * 3) for cost in profile.costs)
    stage = two_stages(replace(profile, costs=costs), Link(MIB, 0)).stages[0]
    assert (stage.forward, stage.backward) == pytest.approx(expected)
