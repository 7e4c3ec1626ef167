"""From a model to a bundle for a global batch, and the answer that the commands give."""

import json
import re
import shlex
from pathlib import Path

import pytest
import transformers
from autopart_cli.main import main
from click.testing import CliRunner

import autopart
from autopart import profiling
from autopart.api import read_plan
from autopart.api.reading import read_profile
from autopart.errors import AutopartError, DoesNotFitError
from autopart.export.remedy import partition_command
from autopart.ir.resizing import resized
from autopart.ir.targets import EXPORTS
from autopart.ir.units import parse_count
from autopart.solve.explain.throughput import model_flops
from autopart.solve.stored import read_bundle
from tests.support import models
from tests.support.parity import assert_pipeline_matches
from tests.support.shared import sharing_captures

OLD_PLAN = Path(__file__).parents[1] / "formats" / "version_1" / "plan.json"


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False).stdout


def test_a_profile_gives_another_sizes_work_and_memory():
    def profiled(rows):
        return autopart.profile(models.Stack(), models.stack_batch(rows), hardware="a100-80gb")

    found, expected = resized(profiled(1), 7), profiled(7)
    assert (found.sizes, found.input_bytes) == (expected.sizes, expected.input_bytes)
    assert found.activations == expected.activations
    assert model_flops(found, training=True) == model_flops(expected, training=True) > 0
    for own, other in zip(found.nodes, expected.nodes, strict=True):
        a, b = found.costs[own.cost], expected.costs[other.cost]
        assert (own.saves, a.saved_bytes) == (other.saves, b.saved_bytes)
        if own.op != "embedding":  # whose gradient is dense from some number of tokens on
            assert a.seconds == pytest.approx(b.seconds, rel=1e-2)


def test_a_bundle_for_a_global_batch_runs_and_can_be_written_again(tmp_path):
    model, example, folder = models.Stack(), models.stack_batch(2), tmp_path / "bundle"
    options = {"global_batch": 12, "microbatches": 4, "replicas": 1, "bandwidth": "10GB/s"}
    with sharing_captures():
        plan = autopart.partition(model, example, 2, folder, tokens="1M", **options)
        again = autopart.partition(model, example, out=tmp_path / "again", plan=folder)
    assert (plan.rows, plan.sizes["batch"], plan.profiled_rows) == (12, 3, 2) and again == plan
    assert plan.hours == pytest.approx(1e6 / (12 * 6) * plan.iteration_time / 3600)
    assert plan.prediction.update_time > 0 and "timed no update" not in str(plan.notes)
    assert_pipeline_matches(folder, model, models.stack_batch(12))

    edited = json.loads((folder / "plan.json").read_text()) | {"optimizer": "sgd"}
    (folder / "plan.json").write_text(json.dumps(edited))
    with pytest.warns(autopart.AutopartWarning, match="edited"):
        found = read_plan(folder)
    assert (found.rows, found.tokens) == (12, 10**6)
    assert found.prediction.step_time == pytest.approx(plan.prediction.step_time)

    shown = json.loads(run("inspect", tmp_path / "again", "--json", "--tokens", "2M"))
    seconds = shown["step_time"] + shown["update_time"]
    assert shown["tokens_per_second"] == pytest.approx(12 * 6 / seconds)
    assert (shown["hours"], shown["mfu"]) == (pytest.approx(2 * plan.hours), None)
    _, rate, length, *_ = run("inspect", tmp_path / "again").splitlines()
    assert re.fullmatch(r"[\d,.]+ tokens a second, peak memory .* of .*\.", rate)
    assert re.fullmatch(r"1.0M tokens take .*, in 13,889 steps\.", length)


def test_a_named_model_goes_from_profile_to_plan_to_a_bundle_of_another_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.llama(layers=1).config.save_pretrained("llama")
    workload = ["--seq-len", 8, "--hardware", "a100-80gb"]
    run("profile", "llama", *workload, "--microbatch-size", 3, "--global-batch", 16, "-o", "p.json")
    profile = read_profile("p.json")
    # One row is costed as padded too. Older Transformers have one small product for all rows.
    one_row = model_flops(resized(profile, 1), True)
    assert 3 * one_row == pytest.approx(model_flops(profile, True), rel=1e-3)
    assert re.search(r"tokens a second, MFU", run("plan", "p.json", "-n", 2, "-o", "plan.json"))
    run("partition", "llama", *workload, "--plan", "plan.json", "-o", "bundle")
    plan = read_plan("bundle")
    assert (plan.rows, plan.profiled_rows) == (16, 3) and plan == read_plan("plan.json")
    remedy = partition_command(Path("bundle"), *read_bundle(Path("bundle")), EXPORTS["deepspeed"])
    run(*shlex.split(remedy)[1:])
    assert (read_plan("bundle").rows, read_plan("bundle").target) == (16, "deepspeed")


def test_partition_refuses_too_many_weights_before_it_measures(tmp_path, monkeypatch):
    monkeypatch.setattr(profiling, "profile", None)
    with sharing_captures(), pytest.raises(DoesNotFitError, match="the weights alone fill"):
        autopart.partition(models.Stack(), models.stack_batch(2), 2, tmp_path, memory="4KiB")


def test_an_old_plan_says_what_it_lacks():
    assert "update is not counted" in run("inspect", OLD_PLAN)
    shown = json.loads(run("inspect", OLD_PLAN, "--json"))
    assert shown["update_time"] is shown["mfu"] is None and "Plan again" in shown["advice"]


def test_counts_of_tokens():
    typed = ["1B", "1.5t", "300 M", "2e9", "1,000,000", 500]
    assert list(map(parse_count, typed)) == [10**9, 15 * 10**11, 3 * 10**8, 2 * 10**9, 10**6, 500]
    for wrong in ("0", "-1B", "1GB", "1,5B", "many", "1e30", True):
        with pytest.raises(AutopartError, match="is not a count"):
            parse_count(wrong)


def test_partition_takes_a_profile_for_another_microbatch_size(tmp_path):
    shape = {"n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 40}
    transformers.GPT2Config(**shape).save_pretrained(model := tmp_path / "model")
    options = {"seq_len": 8, "cache_graph": True}
    profile = autopart.profile(model, hardware="t4", **options)
    plan = autopart.partition(
        model, None, 1, tmp_path / "b", profile=profile, microbatch_size=3, **options
    )
    assert (plan.sizes["batch"], plan.profiled_rows) == (3, 1)
