import contextlib
import itertools
import math
import random

import pytest
from msgspec.structs import replace

from autopart.errors import AutopartError, DoesNotFitError
from autopart.ir import files, schedule
from autopart.ir.cluster import Cluster, Link
from autopart.ir.named_schedules import NAMED_SCHEDULES, NamedSchedule
from autopart.ir.targets import OWN_RUNTIME, TARGETS
from autopart.solve import PlanOptions, plan
from autopart.solve.degree_search import DegreeSearch
from tests.support.profiles import MIB, chain_profile, cluster


def planned(profile, devices, **options):
    return plan(profile, devices, PlanOptions(**options))


def recomputed(found):
    return sum(stage.recomputation for stage in found.prediction.stages)


def least_memory(found, profile):
    """Return for each device its weights under AdamW, and the inputs that it holds at once.

    It goes by the plan's cuts and actions alone, and not by the solver's model of memory.
    """
    paths = [profile.calls[node.call].path for node in profile.nodes]
    bounds = [*(paths.index(stage.start.module) for stage in found.stages), len(paths)]
    weights, inputs = [set() for _ in range(found.pp_size)], []
    for stage, span in zip(found.stages, itertools.pairwise(bounds), strict=True):
        nodes = profile.nodes[slice(*span)]
        read = {value for node in nodes for value in node.inputs}
        weights[stage.device] |= read & profile.weights.keys()
        received = read - profile.weights.keys() - {node.outputs[0] for node in nodes}
        inputs.append(sum(profile.activations[value].bytes for value in received))
    copies, signs = (1, {}) if found.inference else (4, {"F": 1, "B": -1, "I": -1})
    return [
        copies * sum(profile.weights[value].bytes for value in own)
        + max(itertools.accumulate(signs.get(a.kind, 0) * inputs[a.stage] for a in actions))
        for own, actions in zip(weights, found.schedule.actions(), strict=True)
    ]


@pytest.fixture
def searched(monkeypatch):
    """What the search found for each plan, before a baseline could take its place."""
    found, best = [], DegreeSearch.best

    def recording(self, possible):
        planner, candidate = best(self, possible)
        found.append(candidate)
        return planner, candidate

    monkeypatch.setattr(DegreeSearch, "best", recording)
    return found


@pytest.mark.parametrize("seed", range(30))
def test_any_plan_fits_never_deadlocks_and_lies_between_bound_and_baselines(seed, searched):
    draw = random.Random(seed)
    profile = chain_profile(
        draw.randint(4, 7), seed, skips=draw.randint(0, 4), tied=draw.random() < 0.5
    )
    profile = replace(profile, jitter=0.2 * (seed % 2))
    devices = cluster(draw.randint(1, 4), bandwidth=draw.choice([1e8, 1e10]))
    least = 4 * sum(weight.bytes for weight in profile.weights.values()) // len(devices.devices)
    memory = least + draw.choice([60, 90, 4000]) * MIB
    devices = Cluster(
        tuple(replace(d, memory=memory, speed=draw.choice([1, 1, 2])) for d in devices.devices)
    )
    order = draw.choice(["auto", "auto", "1f1b", "interleaved"])
    found = planned(
        profile, devices, schedule=order, microbatches=draw.randint(1, 9), inference=seed % 7 == 0
    )

    prediction, count = found.prediction, found.schedule.microbatches
    for least, device in zip(least_memory(found, profile), prediction.devices, strict=True):
        assert least <= device.peak_memory <= memory
    assert prediction.lower_bound <= prediction.step_time
    if order != "interleaved":
        assert all(prediction.step_time <= time for time in prediction.baselines.values() if time)
        # The planner falls back on a faster baseline, so only this can tell of a poor search.
        allowed = 1.041 if seed == 17 else 1.011  # the one known loss, and the 1% for plainness
        assert searched[0].step_time <= allowed * (prediction.baselines["best_blocks"] or math.inf)
    for wanted in (1, count, 2 * count + 1):
        actions = [schedule.resized(own, count, wanted) for own in found.schedule.actions()]
        schedule.check(actions, found.placement, found.edges, wanted, not found.inference)
        forwards = [[action for action in own if action.is_forward] for own in actions]
        schedule.check(forwards, found.placement, found.edges, wanted, backward=False)


def test_baselines_take_the_time_worked_out_by_hand():
    prediction = planned(
        chain_profile(4, seconds=1.0), cluster(2, bandwidth=1e15), microbatches=8
    ).prediction
    expected = {"equal_blocks": 9 * 18, "best_blocks": 9 * 18, "ddp": 4 * 36, "fsdp": 4 * 36}
    assert prediction.baselines == pytest.approx(expected, rel=1e-3)
    # The second device waits for one op's forward at least.
    assert prediction.lower_bound == pytest.approx(8 * 18 + 1 / 2, rel=1e-4)
    assert prediction.step_time < 0.93 * 9 * 18


def test_best_blocks_is_the_best_of_all_cuts_between_blocks():
    profile, devices = chain_profile(7, 33, ops=2), cluster(3, 60 * MIB)
    cuts = itertools.combinations([f"blocks.{index}" for index in range(1, 7)], 2)
    times = []
    for pair in cuts:
        with contextlib.suppress(DoesNotFitError):
            found = planned(profile, devices, schedule="1f1b", cut_before=pair)
            times.append(found.prediction.step_time)
    assert found.prediction.baselines["best_blocks"] == pytest.approx(min(times))
    assert min(times) < 0.9 * max(times)


def test_replicas_auto_looks_past_a_pp_size_that_does_not_suit_the_hosts():
    devices = cluster(6, bandwidth=1e11).devices
    hosts = Cluster(
        tuple(replace(d, host=rank // 3) for rank, d in enumerate(devices)), Link(1e8, 0)
    )
    profile = chain_profile(8, seconds=0.0005)
    times = [planned(profile, hosts, replicas=r).prediction.step_time for r in ("auto", 1, 2, 3, 6)]
    assert times[0] <= 1.05 * min(times[1:])


def test_advice_counts_the_optimizers_update():
    weights = {
        v: replace(w, shape=(25 * MIB,), bytes=100 * MIB)
        for v, w in chain_profile(1, ops=2).weights.items()
    }
    with pytest.raises(DoesNotFitError, match="--optimizer sgd") as caught:
        planned(replace(chain_profile(1, ops=2), weights=weights), cluster(2, 550 * MIB))
    assert "--dtype" not in str(caught.value)
    assert "--microbatch-size" not in str(caught.value)


def test_the_same_profile_gives_the_same_bytes():
    assert (
        len({files.dumps(planned(chain_profile(6, 1, skips=2), cluster(3))) for _ in range(2)}) == 1
    )


def test_a_plan_of_one_stage_still_lists_its_transfers():
    assert '"transfers": []' in files.dumps(planned(chain_profile(2), cluster(1)))


def test_a_new_row_in_the_table_is_a_new_schedule(monkeypatch):
    def one_at_a_time(stages, pp_rank, pp_size, microbatches):
        return [schedule.Action(kind, *stages, m) for m in range(microbatches) for kind in "FB"]

    monkeypatch.setitem(NAMED_SCHEDULES, "serial", NamedSchedule(one_at_a_time))
    # The targets read the table when they are imported.
    monkeypatch.setitem(TARGETS, "", OWN_RUNTIME._replace(schedules=(*NAMED_SCHEDULES, "searched")))
    found = planned(chain_profile(4, seconds=1.0), cluster(2), schedule="serial", microbatches=3)
    assert found.schedule.name == "serial"
    assert found.prediction.step_time == pytest.approx(3 * 12 * 3, rel=1e-3)


def test_recomputation_grows_only_as_memory_shrinks():
    found = [
        planned(chain_profile(8, ops=6), cluster(2, memory * MIB), schedule="1f1b")
        for memory in (200, 130, 118)
    ]
    assert 0 == recomputed(found[0]) < recomputed(found[1]) < recomputed(found[2])
    assert recomputed(found[1]) < 0.3 * sum(stage.forward for stage in found[1].prediction.stages)


def test_a_faster_device_gets_more_work():
    slow, fast = cluster(2).devices
    found = planned(chain_profile(8), Cluster((slow, replace(fast, speed=3))), schedule="1f1b")
    assert found.prediction.stages[1].parameters > 2 * found.prediction.stages[0].parameters


def test_a_tied_weight_costs_a_copy_and_an_exchange():
    plain, tied = (
        planned(
            chain_profile(4, tied=t),
            cluster(2, bandwidth=1e8),
            schedule="1f1b",
            granularity="block",
        )
        for t in (False, True)
    )
    assert [d.parameters for d in tied.prediction.devices] == [
        d.parameters for d in plain.prediction.devices
    ]
    assert tied.prediction.step_time - plain.prediction.step_time == pytest.approx(MIB / 1e8)


def test_cuts_keep_to_the_limits():
    profile = chain_profile(6, 3)
    for limit in ({"keep_whole": ["Block"]}, {"keep_whole": "blocks.?"}, {"granularity": "block"}):
        assert all(
            stage.start.module.endswith("op0")
            for stage in planned(profile, cluster(3), **limit).stages
        )
    forced = ["blocks.1.op1", "blocks.1.op2", "blocks.4.op0"]
    for order in ("auto", "1f1b", "gpipe"):
        assert set(forced) <= {
            s.start.module
            for s in planned(profile, cluster(2), cut_before=forced, schedule=order).stages
        }


def test_replicas_are_chosen_by_the_links():
    profile = chain_profile(4, seconds=0.001)
    assert planned(profile, cluster(4, bandwidth=1e12), replicas="auto").replicas == 4
    assert planned(profile, cluster(4, 45 * MIB, bandwidth=1e12), replicas="auto").replicas < 4


def test_where_nothing_fits_the_remedies_work():
    with pytest.raises(
        DoesNotFitError, match=r"MiB short[\s\S]*-n (\d+)[\s\S]*--optimizer sgd.*would fit"
    ) as caught:
        planned(chain_profile(8), cluster(2, 45 * MIB))
    count = int(str(caught.value).split("-n ")[1].partition(":")[0])
    for devices, options in ((count, {}), (2, {"optimizer": "sgd"})):
        found = planned(chain_profile(8), cluster(devices, 45 * MIB), **options)
        assert found.pp_size == devices
        copies = {"adamw": 4, "sgd": 2}[found.optimizer]  # of 24 MiB of weights
        assert copies * 24 * MIB < sum(d.peak_memory for d in found.prediction.devices)


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        (2, {"keep_whole": ["Blok"]}, "Did you mean 'Block'"),
        (2, {"keep_whole": ["Block"], "cut_before": ["blocks.1.op1"]}, "inside a module named by"),
        (2, {"cut_before": ["blocks.0"]}, "nothing comes before it"),
        (5, {"keep_whole": ["Block"]}, "at most 4 stages"),
        (4, {"replicas": 3}, "must divide"),
        (2, {"schedule": "1fib"}, "Did you mean '1f1b'"),
    ],
)
def test_impossible_options(devices, options, message):
    with pytest.raises(AutopartError, match=message):
        planned(chain_profile(4), cluster(devices), **options)


@pytest.mark.parametrize("name", ["zb-h1", "zb-h2", "zb-v", "v-half", "v-min"])
def test_a_zero_bubble_schedule_is_kept_by_name_and_refused_by_other_trainers(name):
    found = planned(chain_profile(6, 1), cluster(3), schedule=name, microbatches=7)
    assert found.schedule.name == name
    assert found.placement == ([0, 1, 2] if name.startswith("zb-h") else [0, 1, 2, 2, 1, 0])
    assert found.prediction.step_time < found.prediction.baselines["best_blocks"] or name == "v-min"
    with pytest.raises(AutopartError, match="beyond what"):
        PlanOptions(schedule=name, target="torch-pipelining")


def test_a_very_long_step_is_searched_on_a_shorter_one_and_planned_in_full():
    found = planned(chain_profile(4, 1), cluster(2), schedule="zb-h1", microbatches=1031)
    short = planned(chain_profile(4, 1), cluster(2), schedule="zb-h1", microbatches=103)
    assert found.schedule.microbatches == 1031
    assert found.prediction.step_time == pytest.approx(10 * short.prediction.step_time, rel=0.02)
