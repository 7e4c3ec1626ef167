"""`train`, `verify` and `bench` on a bundle whose steps overlap."""

import json
from unittest import mock

import pytest
import torch

import autopart
from autopart.apps.verify import stale_steps
from autopart.errors import AutopartError
from autopart.frontend.checkpoints import Checkpoint
from autopart.ir.periods import PREDICTION, STALE_RULES
from autopart.runtime.pipeline import Pipeline
from tests.support import models
from tests.support.models import Stack, stack_batch
from tests.support.parity import split
from tests.support.texts import bundle_of, sentences, train, write_rows

pytestmark = pytest.mark.timeout(300)
SETTINGS = {"steps": 7, "lr": 1e-2, "dropout": False}


@pytest.mark.parametrize("rule", STALE_RULES)
def test_a_run_that_evaluates_stops_and_resumes_ends_as_an_unbroken_one(tmp_path, rule):
    bundle = bundle_of(models.gpt2(2), "$A", tmp_path, staleness=1, stale_rule=rule)
    data = write_rows(tmp_path / "rows.jsonl", text=sentences(12))
    unbroken = train(bundle, data, tmp_path / "unbroken", **SETTINGS)
    assert [record["step"] for record in unbroken] == list(range(1, 8))
    train_step, pausing = Pipeline.train_step, {"save_every": 3, "eval_data": data, "eval_every": 2}

    def until_step_5(pipe, optimizer, *args, **kwargs):
        if optimizer.param_groups[0]["lr"] < unbroken[4]["lr"]:
            raise KeyboardInterrupt
        return train_step(pipe, optimizer, *args, **kwargs)

    with mock.patch.object(Pipeline, "train_step", until_step_5), pytest.raises(KeyboardInterrupt):
        train(bundle, data, tmp_path / "broken", **SETTINGS, **pausing)
    resumed = train(bundle, data, tmp_path / "broken", resume=True)
    assert [r["loss"] for r in resumed] == [r["loss"] for r in unbroken]
    assert [r["step"] for r in resumed if "eval_loss" in r] == [2, 4, 6, 7]
    weights = (dict(Checkpoint(tmp_path / name)) for name in ("broken", "unbroken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    pairs = write_rows(tmp_path / "pairs.jsonl", prompt=["a"], chosen=["b"], rejected=["c"])
    with pytest.raises(AutopartError, match="no two steps can overlap"):
        train(bundle, pairs, tmp_path / "pairs")
    with pytest.raises(AutopartError, match="cannot overlap steps"):
        autopart.export_to(bundle, "torch-pipelining")


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("options", "label"),
    [
        ({"devices": 4, "replicas": 2}, "4 stale steps"),
        ({"stale_rule": PREDICTION}, "4 stale steps"),
        ({"stale_rule": PREDICTION, "recompute": "always"}, "4 stale steps of the stages"),
    ],
    ids=str,
)
def test_verify_holds_a_bundle_to_its_rule_and_to_no_other(tmp_path, options, label):
    model, batch = Stack(tied=True, dropout=0.1), stack_batch(2)
    split(model, batch, tmp_path, microbatches=4, staleness=1, **options)
    verdict = autopart.verify(tmp_path, model, batch)
    assert verdict.passed
    assert verdict.checks[-2].label == f"{label}: gradients"
    # With no weight that is stale, the rule is the synchronous one.
    synchronous = {"versioned_weights": lambda _: set(), "early_forwards": lambda *_: [0] * 99}
    with mock.patch.multiple(stale_steps, **synchronous):
        wrong = [
            check.label for check in autopart.verify(tmp_path, model, batch).checks if check.wrong
        ]
    assert f"{label}: gradients" in wrong


@pytest.mark.end_to_end
def test_bench_times_steady_periods_within_the_planned_memory(tmp_path):
    model, batch = Stack(width=256, tied=True), stack_batch(4, 32)
    plan = split(model, batch, tmp_path / "b", microbatches=2, staleness=1, schedule="1f1b")
    measured = autopart.bench(
        tmp_path / "b", batch, steps=2, device="cpu", trace=tmp_path / "t.json"
    )
    assert measured.update_time == 0
    for rank, predicted in zip(measured.ranks, plan.prediction.devices, strict=True):
        assert 0.8 * predicted.peak_in_bench < rank.peak_memory <= predicted.peak_in_bench
    names = [each["name"] for each in json.loads((tmp_path / "t.json").read_text())["traceEvents"]]
    assert names.count("update") == 4
