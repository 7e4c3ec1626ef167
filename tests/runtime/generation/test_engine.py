"""What the passes are given, and what travels."""

import functools

import pytest
import torch

from autopart.errors import InputError, RankError
from autopart.runtime.generation import driver
from autopart.runtime.generation.cache import Work
from autopart.runtime.generation.engine import Engine
from autopart.runtime.generation.stages import PassBundles, Passes
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from autopart.runtime.loading.bundle import Bundle
from tests.support import generating, on_gloo, parity, zoo
from tests.support.generating import generate_on
from tests.support.ranks import on_ranks


@pytest.fixture
def submitted(monkeypatch):
    """Each pass, with the number of others that were waiting or in flight."""
    found, submit = [], driver.Driver.submit

    def spy(self, work):
        found.append((work, self.is_busy))
        submit(self, work)

    monkeypatch.setattr(driver.Driver, "submit", spy)
    return found


def test_a_finished_sequence_makes_room_while_the_others_go_on(submitted):
    model, folder = generating.shared("gpt2")
    call = generating.prompts(model, 16) | {"max_new_tokens": 12}
    (found,) = generating.generated(folder, model, call)
    works = [work for work, _ in submitted]
    assert {work.group for work in works} == {0, 1}
    assert all(work.rows.stop <= 2 for work in works)
    assert any(work.is_prefill and work.rows.start for work in works[4:])
    # Each token is computed once, and none for a row that has ended.
    assert sum(len(work.rows) for work in works) == (found[:, 9:] != 0).sum()
    assert sum(is_busy for _, is_busy in submitted) > 0.8 * len(works)


def test_no_logits_leave_their_device():
    model, folder = generating.shared("gpt2")
    call = generating.prompts(model) | {"max_new_tokens": 6}

    def work(pipe):
        pipe.generate(**call)
        return {size for _, size in pipe.transport.sent}

    assert on_ranks(folder, model.state_dict(), work)[1] == {4096}  # only the driver's messages


def test_what_cannot_wait_must_fit(tmp_path):
    model, folder = generating.shared("gpt2")
    peak = max(each.peak_memory for each in Bundle(folder).plan.prediction.devices)
    cluster = {"memory": max(peak, 2**20), "profile": folder}
    plan = generating.split(model, tmp_path, **cluster)
    rows = 2 * plan.generation.sequences_that_fit
    call = generating.prompts(model, rows, 12) | {"max_new_tokens": 14}
    with pytest.raises(InputError, match=f"room for .* sequences, and this call needs {rows}"):
        generating.generated(tmp_path, model, call | {"logits_processor": [lambda _, s: s]})


@pytest.mark.parametrize("name", ["mistral", "t5"])
def test_the_stages_mix_no_devices_and_read_no_value(name):
    """On the meta device either would raise."""
    model, folder = generating.shared(name)
    passes = Passes.of(PassBundles.stored_in(Bundle(folder)), [0, 1])
    devices, prefix = dict.fromkeys([0, 1], torch.device("meta")), passes.layout.prefix
    passes.fill(model.state_dict(), devices)
    leader = driver.Driver(passes, Engine(passes, devices), None)
    room, total = passes.layout.capacities(8, 3), 1 if prefix else 3
    for is_prefill in (True, False):
        shapes = {f"{prefix}attention_mask": (2, total if is_prefill else 1)}
        for given in passes.prefill.variant.inputs:
            if is_prefill or given.name.startswith(prefix):
                shapes.setdefault(
                    given.name, (2, 3 if given.shape[1] == "seq" and is_prefill else 1)
                )
        inputs = {name: torch.ones(shape).long() for name, shape in shapes.items()}
        lengths = passes.layout.lengths(total + (not is_prefill), 3)
        moves = [] if is_prefill else [(1, 0, True)]
        leader.submit(Work(0, 2, room, moves, is_prefill, range(2), lengths, inputs))
        ((_, logits),) = leader.results()
        assert logits.is_meta and logits.shape == (2, 128)


@pytest.mark.end_to_end
def test_on_real_ranks(tmp_path):
    works, cases = {}, {}
    for name in ("llama", "t5", "whisper"):
        generating.split(model := generating.model_of(name), tmp_path / name, 3)
        cases[name] = model, generating.usual_calls(model)
        works[name] = functools.partial(
            generate_on, tmp_path / name, model.state_dict(), cases[name][1]
        )
    model = generating.model_of("gpt2")
    batch, calls = zoo.batch("causal-lm", 2, 12, 0), generating.usual_calls(model)
    for shard in ("optimizer", "full"):
        parity.split(model, batch, tmp_path / shard, 3, replicas=3, shard=shard)
        cases[shard] = model, calls
        works[shard] = functools.partial(generate_on, tmp_path / shard, model.state_dict(), calls)
    for name, by_rank in on_gloo.on_gloo(3, works, tmp_path).items():
        for found in by_rank:
            generating.assert_same_answers(found, *cases[name])


@pytest.mark.end_to_end
def test_a_stage_that_raises_ends_all_ranks_with_its_cause(tmp_path):
    generating.split(model := generating.model_of("gpt2"), tmp_path)
    stage = tmp_path / "decode" / "stage_00.py"
    failing = "require_weights(self)\n        assert attention_mask.shape[1] < 12, 'worn out'"
    stage.write_text(stage.read_text().replace("require_weights(self)", failing))
    work = functools.partial(
        generate_on, tmp_path, model.state_dict(), generating.usual_calls(model)
    )
    with pytest.raises(RankError, match="worn out"):
        run_locally(Job(work, 2, "cpu", timeout=60, threads=1))
