"""`bench` and `links` on real ranks. No test here depends on how long anything takes."""

import functools
import json
import os

import pytest
import torch
from autopart_cli.main import main
from click.testing import CliRunner

import autopart
from autopart.apps.bench.peak_memory import peak_bytes
from autopart.ir.measurement import LinkSurvey, Measurement, RankMeasurement, Span, TimedStep
from autopart.report import measured
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from tests.support import models
from tests.support.benching import bench_each
from tests.support.parity import split
from tests.support.processes import finished, torchrun
from tests.support.profiles import chain_profile
from tests.support.shared import split_shared

CPU = torch.device("cpu")


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.skipif(
    torch.cuda.device_count() == 1, reason="a GPU profile needs a GPU for each rank"
)
@pytest.mark.end_to_end
def test_a_model_from_memory_is_timed_with_a_synthetic_batch_and_weights(tmp_path):
    model = models.Stack(blocks=2, width=32, dropout=0.1, tied=True)
    plan = autopart.partition(model, models.stack_batch(4), 2, tmp_path / "b", microbatches=4)
    assert plan.cluster.devices[0].link.source == "measured"
    result = run("bench", tmp_path / "b", "--json", "--steps=2", "--trace", tmp_path / "t.json")
    figures = json.loads(result.stdout)
    assert figures["predicted_step_time"] == plan.prediction.step_time
    assert len(figures["step_times"]) == 2
    assert all(s["measured_forward"] > 0 < s["measured_backward"] for s in figures["stages"])
    assert all(0 < d["measured_idle_time"] < max(figures["step_times"]) for d in figures["devices"])
    assert figures["links"][0]["measured"]["source"] == "measured"
    assert "weights are random" in figures["notes"][0]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    for rank, actions in enumerate(plan.schedule.devices):
        names = [event["name"] for event in events if event["ph"] == "X" and event["pid"] == rank]
        assert names == [*actions.split(), "exchange"] * 2


@pytest.mark.end_to_end
def test_peak_memory_is_as_predicted(tmp_path):
    cases = {
        "recomputed": (torch.float32, False, {"optimizer": "sgd", "recompute": "always"}),
        "bfloat16": (torch.bfloat16, False, {"optimizer": "adafactor", "schedule": "gpipe"}),
        "inference": (torch.float32, False, {"inference": True}),
        "tied": (torch.float32, True, {}),
    }
    batch, calls = models.stack_batch(2, 64), []
    for name, (dtype, tied, options) in cases.items():
        model = models.Stack(width=128, vocabulary=1000, tied=tied).to(dtype)
        split(model, batch, tmp_path / name, **options)
        given = {"weights": model.state_dict(), "steps": 1, "device": "cpu"}
        calls.append({"folder": tmp_path / name, "batch": batch, **given})
    results = run_locally(Job(functools.partial(bench_each, calls), 2, "cpu", 120, threads=1))
    for name, found in zip(cases, results, strict=True):
        for device in measured.figures(found)["devices"]:
            ratio = device["predicted_peak_memory"] / device["measured_peak_memory"]
            assert 0.95 <= ratio <= 1.15, name


@pytest.mark.end_to_end
def test_an_estimated_plan_under_torchrun_says_that_it_is_for_other_devices(tmp_path):
    split_shared(models.Stack(), models.stack_batch(2), tmp_path / "b")
    command = "-m", "autopart", "bench", tmp_path / "b", "--steps=1", "--device=cpu"
    status, out, err = finished(*torchrun(2), *command)
    assert status == 0, err
    assert out.count("A step takes") == 1
    assert "The prediction is from costs estimated from the t4 data sheet." in out
    assert max(map(len, out.splitlines())) <= 100


@pytest.mark.end_to_end
def test_measured_links_make_a_cluster_file_to_plan_with(tmp_path):
    path = tmp_path / "here.json"
    assert run("links", "--device=cpu", "-o", path).exit_code == 0
    (host,) = json.loads(path.read_text())["hosts"]
    assert {"bandwidth", "latency", "sum_bandwidth", "load"} <= host["link"].keys()
    assert len(autopart.plan(chain_profile(4), cluster=path).cluster.devices) == 2


@pytest.mark.parametrize("command", ["bench . --trace", "links -o"])
def test_another_kind_of_file_is_not_overwritten(command, tmp_path):
    (path := tmp_path / "notes.json").write_text("{}")
    result = run(*command.split(), path)
    assert (result.exit_code, path.read_text()) == (2, "{}")
    assert "exists and is not a" in result.stderr


def test_mistakes_are_named_before_any_rank_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    split_shared(models.Stack(), models.stack_batch(2), "b")
    with pytest.warns(match="no loss"):
        split(torch.nn.Linear(4, 4), torch.ones(2, 4), "lossless", 1)
    (tmp_path / "junk.pt").write_text("junk\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("autopart.runtime.launch.start.run_locally", None)
    for command, message in (
        ("bench b --device cuda", "no GPU here"),
        ("links --device cuda", "no GPU here"),
        ("links -n 1", "needs two ranks"),
        ("bench lossless", "with --inference"),
        ("bench b --weights junk.pt", "not a checkpoint"),
    ):
        result = run(*command.split())
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr


def test_the_allocator_counts_what_is_live_and_not_what_has_been_freed():
    held = torch.ones(100)

    def work():
        first = torch.empty(1000)
        torch.empty(500)
        del first
        return torch.empty(1200)

    assert peak_bytes(work, [held, held[:5]], CPU) == 4 * (100 + 1500)


@pytest.mark.parametrize("level", [None, "5"])
def test_measuring_memory_leaves_the_environment_as_it_was(level, monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    if level:
        monkeypatch.setenv("KINETO_LOG_LEVEL", level)
    during = []
    peak_bytes(lambda: during.append(os.getenv("KINETO_LOG_LEVEL")), [], CPU)
    assert (during, os.getenv("KINETO_LOG_LEVEL")) == ([level or "6"], level)


def test_figures_follow_from_the_spans():
    plan = autopart.plan(chain_profile(2), 2, microbatches=1, schedule="1f1b")

    def rank(seconds, *spans):
        steps = [
            TimedStep(
                seconds * scale, 0.5, tuple(Span(n, a * scale, b * scale) for n, a, b in spans), 3.0
            )
            for scale in (1, 0.5, 9)
        ]
        return RankMeasurement(tuple(steps), 1, 1)

    ranks = (
        rank(10, ("F0.0", 0, 1), ("wait1>0.0", 1, 6), ("R0.0", 6, 7), ("B0.0", 7, 9)),
        rank(9, ("F1.0", 1, 3), ("I1.0", 3, 6), ("W1.0", 6, 8), ("exchange", 8, 9)),
    )
    found = Measurement(plan, "", LinkSurvey((2,), (1, 1), (None,), None), ranks, 2.0)
    assert (found.step_time, found.slowdown) == (10, 1.5)
    assert found.stage_times() == [(1, 3), (2, 5)]
    assert [found.idle_time(number) for number in range(2)] == [6, 3]
