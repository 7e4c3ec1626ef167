"""One global order of posts, in every schedule, and what the communicators cost."""

import dataclasses
import json
import shutil
from pathlib import Path

import networkx as nx
import pytest
from msgspec.structs import replace

from autopart import solve
from autopart.errors import AutopartWarning, DoesNotFitError
from autopart.ir import files
from autopart.ir.cluster import Cluster, Device, Link
from autopart.ir.communicators import communicators
from autopart.ir.named_schedules import NAMED_SCHEDULES
from autopart.ir.profile import Weight
from autopart.ir.schedule import RECEIVE, SEND, Action, resized
from autopart.ir.targets import TARGETS
from autopart.solve import stored
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.cost_model import CostModel
from autopart.solve.cost.costed_pipeline import CostedPipeline, Edge, StageCost, StageSpec
from autopart.solve.cost.replicas import Replicas
from autopart.solve.schedule import orders
from autopart.solve.schedule.fitting import fit
from autopart.solve.schedule.list_scheduler import ListScheduler
from autopart.solve.schedule.orders import ScheduleSettings
from autopart.solve.schedule.post_order import in_global_order
from autopart.solve.simulate.simulator import simulate
from tests.support.profiles import MIB, chain_profile, cluster

RELEASED = Path(__file__).parents[2] / "formats" / "version_1"


def has_global_order(actions):
    """Apart from the checker: one sequence can hold every device's posts if they form no cycle."""
    graph = nx.DiGraph()
    for own in actions:
        nx.add_path(graph, [action.message for action in own if action.kind in (SEND, RECEIVE)])
    return nx.is_directed_acyclic_graph(graph)


def without_receives(actions):
    return [[action for action in own if action.kind != RECEIVE] for own in actions]


def candidate(seed, settings):
    """Six stages on three devices, with values that skip some."""
    chain = Chain(chain_profile(6, seed, skips=4, tied=True))
    model = CostModel(chain, find_blocks(chain), "sgd")
    specs = [StageSpec(3 * stage, 3 * stage + 3, stage % 3) for stage in range(6)]
    replicas = Replicas(cluster(3, bandwidth=1e8), 1, 6, lambda _: 0)
    return fit(model, replicas, specs, settings, "always" if seed % 2 else "never")


@pytest.mark.parametrize(
    "settings",
    [*map(ScheduleSettings, ("1f1b", "gpipe")), ScheduleSettings("greedy", split=True)],
)
@pytest.mark.parametrize("seed", range(4))
def test_any_margin_count_and_direction_keeps_the_order(settings, seed):
    found = candidate(seed, settings)
    for margin in (0, 0.05, 10):
        policy = orders.FixedOrder(found.pipeline, orders.work_in(found.actions))
        actions = ListScheduler(found.pipeline, policy, margin).actions()
        forward = [[action for action in own if action.is_forward] for own in actions]
        for count in (1, 5, 6, 13):
            assert has_global_order(resized(own, 6, count) for own in actions)
            assert has_global_order(resized(own, 6, count) for own in forward)


@pytest.mark.parametrize("seed", range(4))
def test_receives_that_are_all_posted_first_are_moved_and_nothing_else(seed):
    found = candidate(seed, ScheduleSettings("greedy", split=True))
    early = [sorted(own, key=lambda action: action.kind != RECEIVE) for own in found.actions]
    mended = in_global_order(found.pipeline, early)
    assert (has_global_order(early), has_global_order(mended)) == (False, True)
    assert without_receives(mended) == without_receives(early)
    assert list(map(sorted, mended)) == list(map(sorted, early))
    assert simulate(found.pipeline, mended).step_time < 1.05 * found.step_time


def two_devices(size=0, microbatches=1):
    edges = {(0, 1): Edge(size), (1, 0): Edge(size)}
    return CostedPipeline(
        [StageCost(1, 2)] * 2, [0, 1], edges, cluster(2, bandwidth=1), microbatches
    )


def test_a_receive_is_not_posted_before_an_action_that_ends_before_its_send():
    policy = orders.FixedOrder(two_devices(), NAMED_SCHEDULES["gpipe"].work([0, 1], 1))
    first, _ = ListScheduler(two_devices(), policy).actions()
    assert " ".join(map(str, first)) == "F0.0 send0>1.0 recv1>0.0 wait1>0.0 B0.0 wait0>1.0"


@pytest.mark.parametrize(("is_gpu", "expected"), [(False, 4), (True, 8)])
def test_two_gpus_take_turns_on_their_one_communicator(is_gpu, expected):
    lines = "send0>1.0 recv1>0.0 wait1>0.0 wait0>1.0", "recv0>1.0 send1>0.0 wait0>1.0 wait1>0.0"
    actions = [[Action.parse(token) for token in line.split()] for line in lines]
    pipeline = dataclasses.replace(two_devices(size=4), is_gpu=is_gpu)
    assert simulate(pipeline, actions).step_time == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["plan.json", "bundle/plan.json"])
def test_a_released_plan_gets_the_order_without_its_profile_and_is_not_edited(name, tmp_path):
    path = Path(shutil.copy(RELEASED / name, tmp_path))
    written, plan = stored.read_unchecked(path), stored.read_plan(path)
    before, after = written.schedule.actions(), plan.schedule.actions()
    assert (has_global_order(before), has_global_order(after)) == (False, True)
    assert without_receives(after) == without_receives(before)
    assert (plan.prediction, plan.is_edited) == (written.prediction, False)
    files.write(plan, path)
    assert stored.read_plan(path) == plan


def test_edited_actions_get_the_order_too(tmp_path):
    shutil.copy(RELEASED / "profile.json", tmp_path)
    fields = json.loads((RELEASED / "plan.json").read_text()) | {"target": ""}
    lines = fields["schedule"]["devices"]
    lines[0] = lines[0].replace(" wait0>1.0", "") + " wait0>1.0"
    (path := tmp_path / "plan.json").write_text(json.dumps(fields))
    with pytest.warns(AutopartWarning, match="has been edited"):
        after = stored.read_plan(path).schedule.actions()
    assert has_global_order(after)
    assert without_receives(after) == without_receives(
        stored.read_unchecked(path).schedule.actions()
    )


def test_communicators_of_two_replicas():
    needed = communicators([0, 1, 1, 0], [(0, 1), (1, 2), (2, 3)], [(0,), (0, 1), (0,)], 2)
    assert needed == ([(0, 1), (1, 0)], [(0,), (0, 1)])
    assert communicators([0, 1], [(0, 1)], [(0,), (1,)], 1).groups == []


def memory_on_three(profile, bandwidth=12e9, target=""):
    chain = Chain(profile)
    model = CostModel(chain, find_blocks(chain), "adamw", TARGETS[target])
    replicas = Replicas(Cluster((Device(2**34, Link(bandwidth, 0)),) * 3), 1, 1, lambda _: 0)
    specs = [StageSpec(3 * stage, 3 * stage + 3, stage) for stage in range(3)]
    return fit(model, replicas, specs, ScheduleSettings("gpipe"), "never").simulation.memory


def on_gpus(profile):
    return replace(profile, origin=replace(profile.origin, is_gpu=True))


@pytest.mark.parametrize(
    ("bandwidth", "tied", "mebibytes"),
    [
        (12e9, False, [120, 160, 120]),
        (12e9, True, [200, 160, 200]),
        (2e11, False, [1280, 1920, 1280]),
    ],
)
def test_gpus_are_charged_for_each_neighbour_and_group(bandwidth, tied, mebibytes):
    memory = memory_on_three(on_gpus(chain_profile(3, tied=tied)), bandwidth)
    assert [kinds["communicators"] / MIB for kinds in memory] == mebibytes


def test_cpus_and_one_process_have_no_communicators():
    assert "communicators" not in memory_on_three(chain_profile(3))[0]
    assert (
        "communicators" not in memory_on_three(on_gpus(chain_profile(3)), target="parallelize")[0]
    )


@pytest.mark.parametrize(("target", "size"), [("", 4), ("megatron", 4), ("torch-pipelining", 2)])
def test_16_bit_gradients_are_charged_as_the_target_keeps_them(target, size):
    profile = chain_profile(3)
    halves = {value: Weight(each.name, (100,), 200) for value, each in profile.weights.items()}
    memory = memory_on_three(replace(profile, weights=halves), target=target)
    assert memory[0]["gradients"] == 3 * 100 * size


def test_a_plan_fits_only_with_room_for_its_communicators():
    def planned(memory):
        devices = Cluster((Device(2**30, Link(12e9, 0), reserve=2**30 - memory),) * 2)
        return solve.plan(on_gpus(chain_profile(2)), devices, solve.PlanOptions(schedule="1f1b"))

    assert planned(200 * MIB).fits
    with pytest.raises(DoesNotFitError, match=r"communicators 120\.0 MiB"):
        planned(120 * MIB)
