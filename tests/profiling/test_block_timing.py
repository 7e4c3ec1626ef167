"""Blocks that are timed as a whole, and the ops that share out their time."""

import pytest
import torch
from msgspec.structs import replace

import autopart
from autopart.ir import fusion
from autopart.profiling import block_timing, timing
from tests.support import models, zoo


@pytest.fixture
def trials(monkeypatch):
    """Those of the blocks that get timed. Each takes 1, 2 and 3 seconds."""
    seen, timed = [], block_timing._timed

    def fixed(trial, *args):
        seen.append(trial)
        return replace(timed(trial, *args), seconds=(1.0, 2.0, 3.0))

    monkeypatch.setattr(block_timing, "_timed", fixed)
    monkeypatch.setattr(timing, "_MOST_SECONDS", 0.0)
    return seen


def seconds_by_block(profile):
    return [
        sum(sum(profile.costs[profile.nodes[index].cost].seconds) for index in graph)
        for graph in fusion.graphs_of(profile)
    ]


def test_a_repeated_block_is_timed_once_and_keeps_its_ops_memory(trials, monkeypatch):
    model, batch = models.Stack(blocks=4, dropout=0.1), models.stack_batch(2)
    profile = autopart.profile(model, batch, devices=1)
    assert seconds_by_block(profile)[1:5] == pytest.approx([6] * 4, rel=1e-3)
    shapes = [sorted(weight.shape for weight in trial.weights) for trial in trials]
    of_block = sorted(weight.shape for weight in model.blocks[0].parameters())
    assert shapes.count(of_block) == 2  # one for each microbatch size

    monkeypatch.setattr(block_timing, "_MOST_MEMORY", 0.0)
    trials.clear()
    too_large = autopart.profile(model, batch, devices=1, cache=False)
    assert not trials
    assert [profile.costs[node.cost].saved_bytes for node in profile.nodes] == [
        too_large.costs[node.cost].saved_bytes for node in too_large.nodes
    ]


@pytest.mark.end_to_end
def test_a_block_runs_the_attention_that_its_stage_will_on_finite_values(trials, monkeypatch):
    model, ids = zoo.build("causal-lm", "llama"), torch.randint(2, 99, (1, 8))
    assert model.config.num_key_value_heads < model.config.num_attention_heads
    autopart.profile(model, {"input_ids": ids, "labels": ids}, devices=1, autocast="bfloat16")
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, value, **options):
        calls.append((key.shape[1], options["is_causal"]))
        return attend(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    results = [result for trial in trials for result in trial.prepare_forward()()]
    assert set(calls) == {(model.config.num_key_value_heads, True)}
    assert all(result.isfinite().all() for result in results)
