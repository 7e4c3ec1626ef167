"""Plans for generation, from a profile alone."""

import itertools
import json
import math

import pytest
import transformers
from autopart_cli.main import main
from click.testing import CliRunner

import autopart
from autopart.errors import AutopartError, DoesNotFitError, FileError
from autopart.solve.generation.estimate import PassTime
from tests.support import generating, parity
from tests.support.processes import ROOT
from tests.support.shared import shared_folder

LAYERS, HEADS, FEATURES, PROMPT, NEW = 4, 4, 64, 96, 32
TOKEN_BYTES = LAYERS * 2 * HEADS * FEATURES * 4


@pytest.fixture(scope="module")
def profile():
    def make(root):
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 8192}
        heads = {"num_attention_heads": 8, "num_key_value_heads": HEADS}
        transformers.LlamaConfig(num_hidden_layers=LAYERS, **sizes, **heads).save_pretrained(
            root / "m"
        )
        lengths = {"seq_len": PROMPT, "max_new_tokens": NEW}
        autopart.profile(
            root / "m", None, root / "p.json", generate=True, **lengths, **parity.ESTIMATED
        )

    return shared_folder("generation-profile", make) / "p.json"


def test_each_device_is_charged_for_the_cache_of_its_layers(profile):
    plan = autopart.plan(profile, 2, microbatch_size=5, cut_before=["model.layers.1"])
    whole = 10 * (PROMPT + NEW) * TOKEN_BYTES
    assert plan.rows == 10
    assert [each.memory["cache"] for each in plan.prediction.devices] == [whole / 4, 3 * whole / 4]
    assert plan.generation.decode_stages[1].start.module.startswith("model.layers.1")
    assert plan.tokens_per_second == pytest.approx(10 * NEW / plan.prediction.step_time)


def test_as_many_sequences_fit_as_the_plan_says(profile):
    fixed = {"memory": "128MiB", "microbatch_size": 1, "cut_before": ["model.layers.2"]}
    most = autopart.plan(profile, 2, **fixed).generation.sequences_that_fit
    assert autopart.plan(profile, 2, microbatches=most, **fixed).fits
    with pytest.raises(DoesNotFitError, match=f"With {most + 1} sequences in flight.*its cache"):
        autopart.plan(profile, 2, microbatches=most + 1, **fixed)


def test_groups_are_as_large_as_pays_and_fits(profile):
    ample, tight = (autopart.plan(profile, 2, memory=each) for each in ("16GiB", "96MiB"))
    assert ample.generation.group_size > tight.generation.group_size > 1 and tight.fits
    assert autopart.plan(profile, 2, global_batch=12).generation.group_size == 6
    assert (
        ample.tokens_per_second
        > 1.5
        * autopart.plan(profile, 1, microbatch_size=ample.generation.group_size).tokens_per_second
    )


def test_replicas_are_searched_on_request_and_only_where_they_fit(profile):
    one, two = (autopart.plan(profile, n, replicas=n, microbatch_size=4) for n in (1, 2))
    assert two.tokens_per_second == pytest.approx(2 * one.tokens_per_second) and two.rows == 8
    assert two.generation.sequences_that_fit == 2 * one.generation.sequences_that_fit
    assert autopart.plan(profile, 2).replicas == 1
    assert autopart.plan(profile, 2, replicas="auto").replicas == 2
    tight = autopart.plan(profile, 4, global_batch=8, memory="80MiB")
    assert (tight.replicas, tight.rows, tight.fits) == (2, 8, True)


def test_a_late_device_holds_up_the_other():
    steady, jittery = (PassTime([1.0, 1.0], 2.0, jitter).round(2) for jitter in (0, 0.1))
    # The mean of the larger of two normal draws is one over the root of pi.
    assert steady == 2 and jittery == pytest.approx(2 + 0.2 / math.pi**0.5, rel=0.005)
    assert PassTime([1.0], 1.0, 0.1).round(1) == pytest.approx(1)


def test_the_cuts_are_near_the_best_of_all(profile):
    plan = autopart.plan(profile, 3, microbatch_size=16)
    starts = [f"model.layers.{index}" for index in range(LAYERS)] + ["model.norm", "lm_head"]
    others = [
        autopart.plan(profile, 3, microbatch_size=16, cut_before=pair).tokens_per_second
        for pair in itertools.combinations(starts[1:], 2)
    ]
    assert plan.tokens_per_second >= 0.98 * max(others) > 1.2 * min(others)


def test_an_encoder_and_its_decoder_each_use_all_devices():
    plan = autopart.plan(generating.shared("t5")[1], 2)
    assert plan.placement == [0, 1, 0, 1]
    assert [stage.device for stage in plan.generation.decode_stages] == [0, 1]
    assert "encoder" in plan.prediction.stages[1].modules


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devices": 64}, "at most .* stages"),
        ({"max_new_tokens": 8, "generate": True}, "profile is for 32 new tokens"),
        ({"max_new_tokens": 8}, "is for --generate"),
        ({"replicas": 3}, "--replicas 3 must divide the 2 devices"),
        ({"replicas": 2, "microbatches": 3}, "and the 3 groups"),
        ({"compile": True}, "--compile cannot be used"),
        ({"target": "deepspeed"}, "--for cannot be used"),
        ({"autocast": "bfloat16"}, "without --autocast"),
        (
            {"cut_before": ["model.layers.1", "model.layers.2"]},
            "more stages than there are devices",
        ),
    ],
)
def test_refusals(options, words, profile):
    with pytest.raises(AutopartError, match=words):
        autopart.plan(profile, **{"devices": 2} | options)


def test_a_profile_for_training_cannot_be_planned_for_generation():
    with pytest.raises(AutopartError, match="again with --generate"):
        autopart.plan(ROOT / "generated" / "example", 2, generate=True)


def test_a_stored_plan_is_shown_and_written_out(profile, tmp_path):
    def command(*words):
        done = CliRunner().invoke(main, list(map(str, words)))
        assert not done.exit_code, done.output
        return done.output

    shown = command("plan", profile, "-n", 2, "--generate", "-o", saved := tmp_path / "plan.json")
    for words in ("new tokens a second", "first token after", "would fit", "decode", "Cache"):
        assert words in shown
    assert "Tokens/s" in command("plan", profile, "-n", "1,2")
    for _ in range(2):  # the second replaces the first
        command("partition", profile.with_name("m"), "--plan", saved, "-o", tmp_path / "b")
    figures = json.loads(command("inspect", tmp_path / "b", "--json"))
    assert figures == json.loads(command("inspect", saved, "--json"))
    assert figures["sequences_that_fit"] >= figures["rows"] and figures["time_to_first_token"] > 0

    (stage := tmp_path / "b" / "decode" / "stage_01.py").write_text("# mine")
    with pytest.raises(FileError, match=f"{stage.name} has been edited"):
        autopart.partition(profile.with_name("m"), out=tmp_path / "b", plan=saved)
    saved.write_text(saved.read_text().replace('"new_tokens": 32', '"new_tokens": 64'))
    with pytest.raises(FileError, match="takes no edits"):
        autopart.api.read_plan(saved)
