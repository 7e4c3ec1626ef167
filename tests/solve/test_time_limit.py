"""`--time-limit` is honoured everywhere. The clock here moves only as actions are scheduled."""

import pytest
from msgspec.structs import replace

from autopart.errors import DoesNotFitError
from autopart.solve import PlanOptions, deadline, plan
from autopart.solve.partition import layouts
from autopart.solve.pipeline_planner import PipelinePlanner
from autopart.solve.schedule import fitting
from tests.support.profiles import MIB, chain_profile, cluster

PROFILE = replace(chain_profile(6, 1), jitter=0.1)
NOTE = "The time limit ended the search"


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """Scheduling takes a millisecond for each action."""
    found, simulate = Clock(), fitting.simulate

    def timed(pipeline, table, played):
        found.now += table.size / 1000
        return simulate(pipeline, table, played)

    monkeypatch.setattr(deadline, "time", found)
    monkeypatch.setattr(fitting, "simulate", timed)
    return found


@pytest.mark.parametrize(
    ("devices", "options", "limit"),
    [
        (cluster(3), {}, 2),
        (cluster(3, 70 * MIB), {}, 3),
        (cluster(4, bandwidth=1e7), {"replicas": "auto"}, 2),
        (cluster(2), {"microbatches": 2048}, 100),
    ],
)
def test_a_plan_and_its_baselines_come_within_twice_the_limit(devices, options, limit, clock):
    found = plan(PROFILE, devices, PlanOptions(time_limit=limit, **options), device_flags=[])
    assert found.fits and found.notes[0].startswith(NOTE)
    assert limit / 2 < clock.now <= 2 * limit
    assert set(found.prediction.baselines) == {"equal_blocks", "best_blocks", "ddp", "fsdp"}


@pytest.mark.parametrize("microbatches", [8, 256])
def test_past_the_limit_the_replicas_that_won_are_not_searched_again(
    microbatches, clock, monkeypatch
):
    searched, search = [], PipelinePlanner.search

    def spy(self, replicas, *effort):
        searched.append(replicas.count)
        return search(self, replicas, *effort)

    monkeypatch.setattr(PipelinePlanner, "search", spy)
    options = PlanOptions(time_limit=0.001, replicas="auto", microbatches=microbatches)
    found = plan(PROFILE, cluster(4), options)
    assert found.fits and found.schedule.microbatches * found.replicas == microbatches
    assert searched == [found.replicas]


def test_a_refusal_comes_within_twice_the_limit(clock):
    with pytest.raises(DoesNotFitError):
        plan(PROFILE, cluster(3, 30 * MIB), PlanOptions(time_limit=1))
    assert clock.now <= 2


def test_a_limit_that_is_not_reached_changes_nothing(clock):
    limited = plan(PROFILE, cluster(2), PlanOptions(time_limit=1e6, schedule="zb-v"))
    assert limited == plan(PROFILE, cluster(2), PlanOptions(schedule="zb-v"))


def test_the_integer_program_gets_only_the_time_that_is_left(clock, monkeypatch):
    left = []
    monkeypatch.setattr(layouts, "solve_ilp", lambda *given: left.append(given[2] + clock.now))
    plan(PROFILE, cluster(2), PlanOptions(time_limit=500))
    assert left == [pytest.approx(500)]
