"""Plans whose steps overlap: their periods, memory, advice and edits."""

import itertools
import json
import random
import re

import pytest
from autopart_cli.main import main
from click.testing import CliRunner

import autopart
from autopart import solve
from autopart.api import read_plan
from autopart.errors import AutopartError, DoesNotFitError, FileError
from autopart.ir import files, periods, schedule
from autopart.ir.periods import PREDICTION, STALE_RULES, TWO_VERSIONS
from autopart.ir.schedule import CLOSING, SEND, Action
from autopart.solve import PlanOptions
from autopart.solve.deadline import Deadline
from autopart.solve.degrees import Degrees
from autopart.solve.explain.timeline import timeline
from autopart.solve.planners import Planners
from tests.solve.test_editing import edit
from tests.support.profiles import MIB, chain_profile, cluster

pytestmark = pytest.mark.filterwarnings("ignore:.*has been edited")


def planned(profile, devices, memory=2**36, **options):
    return solve.plan(profile, cluster(devices, memory), PlanOptions(staleness=1, **options))


def unrolled(actions, count, steps):
    """Return a device's actions from an empty pipeline to an empty one, as one long step."""
    numbered = (
        each._replace(microbatch=each.microbatch + (period - 1) * count)
        for period in range(steps + 1)
        for each in actions
        if each.kind not in CLOSING
    )
    return [each for each in numbered if 0 <= each.microbatch < steps * count]


@pytest.mark.parametrize("seed", range(24))
def test_any_period_holds_across_steps_and_takes_at_least_the_bound(seed):
    draw, rule = random.Random(seed), STALE_RULES[seed % 2]
    profile = chain_profile(draw.randint(4, 8), seed, skips=draw.randint(0, 3), tied=seed % 3 > 0)
    devices, count = draw.randint(1, 4), draw.randint(1, 6)
    weights = sum(each.bytes for each in profile.weights.values())
    memory = draw.choice([2**36, int(6.5 * weights / devices) + 24 * MIB])
    options = PlanOptions(
        microbatches=count,
        staleness=1,
        stale_rule=rule,
        schedule=draw.choice(["auto", "auto", "1f1b"]),
    )
    planners = Planners(profile, cluster(devices, memory, 1e9, 1e-4), options, Deadline())
    planner, replicas = planners.prepared(Degrees(1, 2, count))
    found = planner.search(replicas, 20_000)
    shape = found.pipeline.placement, found.pipeline.edges
    periods.check(found.actions, *shape, count, rule)
    schedule.check([unrolled(own, count, 3) for own in found.actions], *shape, 3 * count)
    assert not found.shortfall
    assert found.step_time >= max(planner.bound(replicas), *found.simulation.busy) * (1 - 1e-9)


def test_equal_stages_never_idle():
    prediction = planned(chain_profile(4), 4, microbatches=8).prediction
    assert prediction.utilization > 0.99
    assert prediction.baselines["synchronous"] > 1.03 * prediction.step_time
    assert prediction.update_time == 0


def test_a_step_has_only_two_periods_for_its_way():
    plan = planned(chain_profile(4), 4, microbatches=1, schedule="1f1b")
    assert plan.prediction.step_time == pytest.approx(4 * 3 * 0.03 / 2, rel=0.03)


def test_the_timeline_has_a_whole_step_between_two_others():
    plan = planned(chain_profile(6, 1, tied=True), 3, microbatches=3)
    events = [event for event in timeline(plan) if event.action.kind != SEND]
    assert {event.step for event in events} == {0, 1, 2}
    assert sum(e.step == 1 and e.action.kind == "F" for e in events) == 3 * len(plan.stages)
    for device in range(3):
        own = [event for event in events if event.device == device]
        assert all(a.stop <= b.start + 1e-9 for a, b in itertools.pairwise(own))
        first, second = own[len(own) // 2 - 1].stop, own[-1].stop
        assert second - first == pytest.approx(plan.prediction.step_time, rel=0.02)


def test_each_rule_is_charged_for_its_versions():
    profile, fixed = chain_profile(4, tied=True), {"schedule": "1f1b", "cut_before": ["blocks.2"]}
    second = {
        rule: [
            each.memory["second versions"]
            for each in planned(profile, 2, stale_rule=rule, **fixed).prediction.devices
        ]
        for rule in STALE_RULES
    }
    assert second == {TWO_VERSIONS: [6 * MIB, 6 * MIB], PREDICTION: [MIB, MIB]}


def test_a_period_starts_with_the_activations_that_it_leaves():
    plan = planned(chain_profile(4), 4, microbatches=4, schedule="1f1b", recompute="never")
    first = plan.prediction.devices[0].memory
    assert first["activations"] == 4 * plan.prediction.stages[0].saved_bytes


def test_prediction_fits_where_two_versions_do_not():
    profile, memory = chain_profile(16), 117 * MIB
    with pytest.raises(DoesNotFitError, match="--stale-rule prediction: a plan fits"):
        planned(profile, 2, memory, microbatches=2)
    assert planned(profile, 2, memory, microbatches=2, stale_rule=PREDICTION).fits


def command(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


@pytest.fixture
def costs(tmp_path):
    files.write(chain_profile(4), path := tmp_path / "costs.json")
    return path


def test_advice_mentions_it_only_where_it_gains_a_tenth(costs):
    def advice(count):
        found = autopart.plan(costs, 4, microbatches=count, bandwidth="10GB/s", memory="1GiB")
        return found, [each for each in found.prediction.suggestions if "staleness" in each.change]

    assert not advice(32)[1]
    before, (suggestion,) = advice(2)
    command("plan", costs, *suggestion.flags, "-o", out := costs.with_name("plan.json"))
    assert read_plan(out).rows_per_second / before.rows_per_second >= 0.99 * suggestion.gain > 1.1


@pytest.fixture
def path(costs):
    settings = {"memory": "1GiB", "bandwidth": "10GB/s", "microbatches": 2, "staleness": 1}
    autopart.plan(costs, 2, out := costs.with_name("plan.json"), **settings)
    return out


def test_all_that_shows_a_plan_says_that_the_result_differs(path, tmp_path):
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    said = "the result is no longer the unsplit model"
    assert said in command("inspect", path, "--html", page, "--trace", trace)
    assert said in page.read_text()
    assert "The steady state" in page.read_text()
    spans = [each for each in json.loads(trace.read_text())["traceEvents"] if each["ph"] == "X"]
    assert {each["args"]["step"] for each in spans} == {0, 1, 2}
    figures = json.loads(command("inspect", path, "--json"))
    assert (figures["staleness"], figures["stale_rule"]) == (1, TWO_VERSIONS)


def test_a_plan_that_gains_nothing_says_so():
    assert "Leave out --staleness" in planned(chain_profile(4), 1).notes[0]


def test_a_faster_ddp_is_still_advised(costs):
    plan = autopart.plan(
        costs,
        4,
        microbatches=4,
        staleness=1,
        schedule="1f1b",
        cut_before=["blocks.0.op1", "blocks.0.op2", "blocks.1"],
        bandwidth="100GB/s",
        memory="1GiB",
    )
    assert "Leave out --staleness" in plan.notes[0]
    assert any("DDP" in each.change for each in plan.prediction.suggestions)


@pytest.mark.parametrize(
    "changes",
    [
        {"schedule.microbatches": 5},
        {"stale_rule": PREDICTION},
        {"stale_rule": ""},
        {"stages.0.recompute": True},
        {"cluster.devices.0.memory": "2GiB"},
    ],
    ids=str,
)
def test_an_edited_plan_gets_a_period_that_suits_it(path, changes):
    plan = read_plan(edit(path, changes))
    assert plan.stale_rule == changes.get("stale_rule", TWO_VERSIONS)
    assert plan.schedule.microbatches == changes.get("schedule.microbatches", 2)
    assert plan.schedule.devices[0].endswith("update") == bool(plan.stale_rule)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda line: line.replace(" sum ", " "), "must do sum and norm once each"),
        (lambda line: "sum " + line.replace(" sum ", " "), "before sum"),
        (lambda line: re.sub(r"F0\.\d ", "", line, count=1), "cannot do|out of order"),
    ],
)
def test_a_period_that_would_go_wrong_is_refused(path, change, problem):
    with pytest.raises(FileError, match=problem):
        read_plan(edit(path, {"schedule.devices.0": change}))


def check(first, second, rule=TWO_VERSIONS):
    actions = [list(map(Action.parse, line.split())) for line in (first, second)]
    periods.check(actions, [0, 1], [(0, 1), (1, 0)], 1, rule)


def test_the_proof_covers_the_reductions_and_the_rule():
    first = "F0.1 send0>1.1 recv1>0.0 wait1>0.0 B0.0 sum norm wait0>1.1 update"
    second = "recv0>1.1 B1.0 send1>0.0 sum norm wait0>1.1 F1.1 wait1>0.0 update"
    check(first, second)
    check(first, second, PREDICTION)
    with pytest.raises(ValueError, match="a period's posts follow no one global order"):
        check(first, second.replace("send1>0.0 sum", "sum send1>0.0"))
    ahead = "recv0>1.1 send1>0.0 sum norm wait0>1.1 F1.1 B1.1 wait1>0.0 update"
    check(first, ahead)
    with pytest.raises(ValueError, match=r"B1\.1 must wait for update"):
        check(first, ahead, PREDICTION)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"staleness": 2}, "0 or 1"),
        ({"staleness": 0, "stale_rule": PREDICTION}, "is for --staleness 1"),
        ({"stale_rule": "predict"}, "Did you mean"),
        ({"inference": True}, "with --inference"),
        ({"generate": True}, "with --generate"),
        ({"target": "deepspeed"}, "with --for deepspeed"),
        ({"schedule": "gpipe"}, "with --schedule gpipe"),
        ({"shard": "full"}, "whole weights"),
        ({"tensor_parallel": 2}, "whole weights"),
    ],
    ids=str,
)
def test_options_that_rule_it_out_are_named(options, problem):
    with pytest.raises(AutopartError, match=problem):
        PlanOptions(**{"staleness": 1} | options)
