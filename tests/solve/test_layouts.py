"""One search over replicas, sharding, tensor parallelism and the vocabulary."""

import contextlib
import itertools
import json
import re

import pytest
import transformers
from autopart_cli.main import main
from click.testing import CliRunner
from msgspec.structs import replace

import autopart
from autopart.errors import AutopartError, DoesNotFitError
from autopart.ir import files
from autopart.ir.profile import Profile
from tests.support import models
from tests.support.parity import close, split
from tests.support.ranks import on_ranks
from tests.support.shared import shared_folder


def profile_of(words):
    def make(folder):
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
        heads = {
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "max_position_embeddings": 4096,
        }
        transformers.LlamaConfig(vocab_size=words, **sizes, **heads).save_pretrained(folder)
        options = {"hardware": "a100-80gb", "dtype": "bfloat16", "seq_len": 4096}
        autopart.profile(folder, out=folder / "profile.json", **options)

    return shared_folder(f"layouts-{words}", make) / "profile.json"


def planned(devices=4, words=1024, **options):
    return autopart.plan(profile_of(words), devices, **options)


def resident(plan, *kinds):
    return max(sum(each.memory.get(kind, 0) for kind in kinds) for each in plan.prediction.devices)


@pytest.mark.parametrize("bandwidth", ["300GB/s", "2GB/s"])
@pytest.mark.end_to_end
def test_the_search_is_about_as_fast_as_the_best_layout_and_any_baseline(bandwidth):
    times, given = [], {"global_batch": 8, "bandwidth": bandwidth, "granularity": "block"}
    layouts = itertools.product((1, 2, 4), (1, 2, 4), ("none", "optimizer", "full"))
    for replicas, tp_size, shard in layouts:
        with contextlib.suppress(AutopartError):
            layout = {"replicas": replicas, "tensor_parallel": tp_size, "shard": shard}
            times.append(planned(**given, **layout, time_limit=0.5).iteration_time)
    found = planned(**given)
    assert len(times) == 12 and found.iteration_time <= 1.02 * min(times) < 0.9 * max(times)
    assert (found.pp_size == 1) == (bandwidth == "300GB/s")
    for name, update in found.prediction.baseline_updates.items():
        assert found.iteration_time <= found.prediction.baselines[name] + update
    assert set(found.prediction.baseline_updates) == {"ddp", "fsdp"}


def test_rows_that_the_devices_cannot_share_have_no_baseline_without_a_pipeline():
    assert {"ddp", "fsdp"}.isdisjoint(planned(3, global_batch=4).prediction.baselines)


def test_each_kind_of_sharding_divides_what_it_says():
    plans = [planned(replicas=4, shard=shard) for shard in ("none", "optimizer", "full")]
    state = [resident(plan, "optimizer", "master copies") for plan in plans]
    weights = [resident(plan, "parameters") for plan in plans]
    gradients = [resident(plan, "gradients") for plan in plans]
    assert state[0] / 4 == state[1] == state[2]
    assert weights[0] == weights[1] > 100 * weights[2]  # the master copies stand for them
    assert gradients[0] == gradients[1] == 4 * gradients[2]


def test_collectives_are_charged_by_their_link():
    def seconds(bandwidth, **layout):
        return planned(2, bandwidth=bandwidth, microbatches=2, **layout).prediction.step_time

    # A layer has four exchanges each way, and the head's input one. Each sends half of its tensor.
    sent = 2 * (4 * 8 + 2) * 4096 * 1024
    extra = seconds("1GB/s", tensor_parallel=2) - seconds("2GB/s", tensor_parallel=2)
    assert extra == pytest.approx(sent / 2e9, rel=0.05)
    assert seconds("1GB/s", shard="full") > seconds("1GB/s", shard="optimizer")


def test_tensor_parallelism_stays_within_a_host(tmp_path):
    hosts = [{"count": 4, "devices": [{"count": 2}]}]
    described = {"format": "autopart-cluster", "version": 1, "hosts": hosts}
    (path := tmp_path / "c.json").write_text(
        json.dumps(described | {"network": {"bandwidth": 1e9}})
    )
    plan = planned(None, cluster=path, global_batch=1)
    assert max(each.tensor_parallel for each in plan.prediction.alternatives) == 2
    across = planned(None, cluster=path, global_batch=1, tensor_parallel=4)
    assert across.prediction.step_time > 3 * plan.prediction.step_time


def test_a_heavy_head_is_split_and_memory_forces_sharding():
    plan = planned(words=2**17, global_batch=16, replicas=1, tensor_parallel=1)
    assert (
        plan.split_vocabulary
        and plan.prediction.baselines["best_blocks"] > 2 * plan.prediction.step_time
    )
    small = {"words": 2**17, "global_batch": 4, "replicas": 4, "memory": "5GiB"}
    assert planned(**small).shard != "none"
    with pytest.raises(DoesNotFitError):
        planned(**small, shard="none")


@pytest.mark.parametrize("layout", [{"replicas": 2}, {"split_vocabulary": True}])
def test_the_search_keeps_whole_logits_only_where_they_are_small(layout, tmp_path):
    model, batch = models.Stack(2, 256, vocabulary=4096), models.stack_batch(2, 512)
    for memory, is_whole in (("16GiB", True), ("512MiB", False)):
        options = {"global_batch": 4, "microbatch_size": 2, "shard": "none", "tensor_parallel": 1}
        plan = split(model, batch, tmp_path / memory, memory=memory, **options, **layout)
        source = "".join(path.read_text() for path in (tmp_path / memory).glob("stage_*.py"))
        assert (
            plan.whole_logits == is_whole == (re.search("in_chunks ?= ?(?!False)", source) is None)
        )
    for loss in on_ranks(tmp_path / "16GiB", model.state_dict(), lambda pipe: pipe.step(batch)):
        close(loss, model(**batch)["loss"].detach())


def test_the_summary_the_page_and_the_json_show_the_layout_and_why(tmp_path):
    def shown(*words):
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False).stdout

    path, page = tmp_path / "plan.json", tmp_path / "page.html"
    summary = shown("plan", profile_of(1024), "-n", 4, "--global-batch", 8, "-o", path)
    shown("inspect", path, "--html", page)
    for text in (summary, page.read_text()):
        assert all(each in text for each in ("no pipeline", "It won", "(this plan)", "fsdp"))
    figures = json.loads(shown("inspect", path, "--json"))
    assert {"ddp", "fsdp"} <= figures["baselines"].keys() and figures["tensor_parallel"] == 1
    assert "no pipeline" in shown("plan", profile_of(1024), "-n", 4, "-o", path).lower()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "fsdp"}, "shard must be one of none, optimizer, full, auto"),
        ({"shard": "full", "replicas": 1}, "nothing to shard across"),
        ({"shard": "full", "tensor_parallel": 4}, "allow only one"),
        ({"shard": "optimizer", "optimizer": "adafactor"}, "need whole weights"),
        ({"tensor_parallel": 0}, "tensor_parallel must be 1 or more"),
        ({"tensor_parallel": 2, "replicas": 4}, "must divide the 2 tensor-parallel groups"),
        ({"tensor_parallel": 2, "target": "deepspeed"}, "beyond what DeepSpeed can do"),
        ({"split_vocabulary": True, "inference": True}, "no loss"),
    ],
)
def test_what_cannot_be_is_refused(options, message):
    with pytest.raises(AutopartError, match=message):
        planned(**options)


def test_an_older_profile_is_searched_without_what_it_does_not_record():
    older = replace(files.read(Profile, profile_of(1024)), divisions=None)
    assert autopart.plan(older, 2, global_batch=2).tensor_parallel == 1
    with pytest.raises(AutopartError, match="Profile the model again"):
        autopart.plan(older, 2, tensor_parallel=2)
