"""`--global-batch` searches the microbatch size and the replicas."""

import contextlib

import pytest
from msgspec.structs import replace

from autopart.errors import AutopartError, DoesNotFitError
from autopart.solve import PlanOptions, plan
from autopart.solve.pipeline_planner import PipelinePlanner
from tests.support.profiles import MIB, chain_profile, cluster, with_two_sizes

PROFILE = with_two_sizes(replace(chain_profile(4, 1), update_bandwidth=1e9), 0.3)


def planned(profile=PROFILE, devices=None, **options):
    return plan(profile, devices or cluster(2), PlanOptions(schedule="1f1b", **options))


@pytest.mark.parametrize(
    "devices",
    [cluster(4), cluster(4, bandwidth=5e7), cluster(4, 45 * MIB, 1e9)],
)
def test_it_is_about_as_fast_as_the_best_of_all_combinations(devices):
    times = []
    for size, replicas in ((b, r) for b in (1, 2, 3, 4, 6, 8) for r in (1, 2, 4)):
        with contextlib.suppress(AutopartError):
            fixed = {"microbatch_size": size, "replicas": replicas}
            times.append(planned(PROFILE, devices, global_batch=24, **fixed).iteration_time)
    found = planned(PROFILE, devices, global_batch=24)
    assert found.rows == 24 and found.fits
    # It gives up 1% for a plainer choice, and ranks the choices by brief searches.
    assert found.iteration_time <= 1.02 * min(times) < 0.9 * max(times)


def test_bounds_spare_most_combinations_a_search(monkeypatch):
    searched, search = [], PipelinePlanner.search
    monkeypatch.setattr(
        PipelinePlanner, "search", lambda *given: searched.append(given) or search(*given)
    )
    assert planned(devices=cluster(8), global_batch=240).rows == 240  # in 21 ways
    assert len(searched) <= 5


def test_a_slow_update_favours_a_pipeline_over_replicas():
    slow = replace(PROFILE, update_bandwidth=2e7)
    counts = [planned(each, global_batch=8, shard="none").replicas for each in (PROFILE, slow)]
    assert counts == [2, 1]
    assert planned(slow, global_batch=8).shard == "optimizer"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"global_batch": 13}, (1, 1, 13)),
        ({"global_batch": 1}, (1, 1, 1)),
        ({"global_batch": 12, "microbatches": 3}, (1, 4, 3)),
        ({"global_batch": 12, "microbatch_size": 3}, (2, 3, 2)),
        ({"global_batch": 12, "microbatch_size": 2, "microbatches": 6, "replicas": 1}, (1, 2, 6)),
        ({"microbatch_size": 5}, (1, 5, 8)),
    ],
)
def test_what_is_given_is_kept(options, expected):
    found = planned(**options)
    assert (found.replicas, found.sizes["batch"], found.schedule.microbatches) == expected


def test_measured_times_are_not_trusted_far_and_the_plan_says_how_they_were_found():
    found = planned(devices=cluster(1), global_batch=64)
    assert found.sizes["batch"] == 8
    assert "timed on microbatches of 1 and 2 rows, and taken as linear" in found.notes[0]


@pytest.mark.parametrize(
    ("profile", "reason"),
    [
        (chain_profile(4), "no other size"),
        (replace(PROFILE, coupled=("blocks.0",)), "affect each other in blocks.0"),
    ],
)
def test_where_the_size_must_stay_only_the_replicas_are_searched(profile, reason):
    found = planned(profile, global_batch=16)
    assert (found.rows, found.sizes["batch"], found.replicas) == (16, 2, 2)
    assert reason in found.notes[0]
    for options in (
        {"global_batch": 7},
        {"global_batch": 6, "replicas": 2},
        {"microbatch_size": 4},
    ):
        with pytest.raises(AutopartError, match=reason):
            planned(profile, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch": 10, "microbatches": 4}, "cannot be met with --microbatches 4"),
        ({"global_batch": 8, "microbatches": 4, "microbatch_size": 4}, "cannot be met"),
        ({"global_batch": 7, "replicas": 2}, "cannot be met with --replicas 2"),
        ({"global_batch": 6, "microbatch_size": 2, "replicas": 2}, "cannot be met"),
        ({"global_batch": 9, "replicas": 3}, "must divide the 2 devices"),
        ({"global_batch": 0}, "global_batch must be 1 to"),
        ({"global_batch": "64"}, "global_batch must be 1 to"),
        ({"global_batch": 1_000_003}, "too large"),
        ({"global_batch": 4, "profile": replace(chain_profile(2), sizes={})}, "example's batch"),
    ],
)
def test_what_cannot_be_met_is_refused(options, message):
    with pytest.raises(AutopartError, match=message):
        planned(**options)


def test_weights_that_cannot_fit_are_refused_without_a_search(monkeypatch):
    monkeypatch.setattr(PipelinePlanner, "search", None)
    with pytest.raises(DoesNotFitError, match=r"take 48.0 MiB, and the 2 devices have 40.0 MiB"):
        planned(chain_profile(4), cluster(2, 20 * MIB), global_batch=8)
