"""Each layout on real gloo ranks, against the unsplit model."""

import functools

import pytest

import autopart
from tests.support import models, parity, zoo
from tests.support import own_layers as own
from tests.support.on_gloo import assert_layouts_match, on_gloo
from tests.support.own_layers import Language, words_batch

pytestmark = pytest.mark.end_to_end

TENSOR, FULL, OPTIMIZER = {"tensor_parallel": 2}, {"shard": "full"}, {"shard": "optimizer"}


def of_zoo(task, name):
    return zoo.build(task, name), functools.partial(zoo.batch, task)


def large_vocabulary():
    options = {"tied": True, "padding": 36, "cap": 3.0, "label_smoothing": 0.1}
    model = Language(own.Gated, own.Fused, words=4099, **options)
    return model, functools.partial(words_batch, words=4099)


def unusual():
    layers = own.Gated, own.Branching, own.Fused, own.Opaque, own.MixingTokens, own.Sliced
    return Language(*layers, tied=True), words_batch


def test_tensor_parallelism_in_transformers_models(tmp_path):
    names = {"gpt2": "causal-lm", "llama": "causal-lm", "mixtral": "causal-lm"}
    names |= {"bert": "masked-lm", "t5": "seq2seq-lm"}
    cases = {name: (*of_zoo(task, name), TENSOR) for name, task in names.items()}
    assert_layouts_match(2, cases, tmp_path)


def test_tensor_parallelism_in_users_own_models(tmp_path):
    plain = Language(own.Fused, own.Sliced, own.Gated, own.feed_forward)
    standard = Language(own.standard, own.NormedInside, own.MixingTokens, own.Gated)
    cases = {
        "plain": (plain, words_batch, TENSOR),
        "recomputed": (
            Language(own.Fused, own.Fused),
            words_batch,
            TENSOR | {"recompute": "always"},
        ),
        "standard": (standard, words_batch, TENSOR),
        "unusual": (*unusual(), TENSOR),
        "chunked head": (*large_vocabulary(), TENSOR),
    }
    assert_layouts_match(2, cases, tmp_path)


def test_sharding(tmp_path):
    # Its gradients are too large for buckets, and its embedding's shards are uneven.
    wide = models.Stack(2, width=768, vocabulary=1401), models.stack_batch
    frozen = models.Stack(tied=True)
    frozen.blocks[1].requires_grad_(False)
    cases = {
        f"{name}, {options}": (*made, options)
        for name, made in {
            "wide": wide,
            "frozen": (frozen, models.stack_batch),
            "unusual": unusual(),
            "chunked head": large_vocabulary(),
        }.items()
        for options in (OPTIMIZER, FULL)
    }
    cases["t5"] = (*of_zoo("seq2seq-lm", "t5"), FULL | {"recompute": "always"})
    assert_layouts_match(2, cases, tmp_path)


def weighted(folder, weights, calls, transport):
    return parity.weighted_step(autopart.Pipeline(folder, weights, transport=transport), calls)


def test_microbatches_with_losses_and_weights_of_their_own(tmp_path):
    model, works = Language(own.Fused, own.Gated, tied=True), {}
    calls = [words_batch(1 + seed % 2, 6 + seed, seed) for seed in range(5)]
    for at, layout in enumerate((TENSOR, FULL, OPTIMIZER, {"split_vocabulary": True})):
        parity.split(model, words_batch(2, 12), folder := tmp_path / str(at), **layout)
        works[str(layout)] = functools.partial(weighted, folder, model.state_dict(), calls)
    for by_rank in on_gloo(2, works, tmp_path).values():
        parity.assert_weighted_steps_match(by_rank, model, calls)


def test_compiled_stages(tmp_path):
    model = Language(own.Gated, own.Gated), words_batch
    cases = {str(each): (*model, each | {"compile": True}) for each in (TENSOR, FULL)}
    assert_layouts_match(2, cases, tmp_path)


def test_sizes_that_three_ranks_share_unevenly(tmp_path):
    model = Language(lambda: own.feed_forward(18), own.MixingTokens, tied=True, words=2)
    batch_of = functools.partial(words_batch, words=2)  # one shard of the embedding is empty
    layouts = FULL, OPTIMIZER, {"tensor_parallel": 3}
    assert_layouts_match(3, {str(each): (model, batch_of, each) for each in layouts}, tmp_path)


def test_two_kinds_at_once(tmp_path):
    model = Language(own.Fused, own.Gated, own.Sliced, own.Gated, tied=True), words_batch
    in_a_v = {"schedule": "zb-v", "replicas": 2}
    layouts = (
        TENSOR | {"schedule": "zb-h1"},
        TENSOR | {"split_vocabulary": True},
        TENSOR | FULL,
        TENSOR | OPTIMIZER | {"replicas": 2},
        OPTIMIZER | in_a_v,
        FULL | {"replicas": 2, "schedule": "interleaved"},
        FULL | {"replicas": 2, "split_vocabulary": True},
    )
    assert_layouts_match(4, {str(each): (*model, each) for each in layouts}, tmp_path)


def test_two_replicas_of_two_stages_of_two_tensor_parallel_ranks(tmp_path):
    cube = TENSOR | {"replicas": 2}
    cases = {
        "plain": (*of_zoo("causal-lm", "gpt2"), cube),
        "full": (*of_zoo("causal-lm", "llama"), cube | FULL),
        "all at once": (*large_vocabulary(), cube | OPTIMIZER | {"split_vocabulary": True}),
    }
    assert_layouts_match(8, cases, tmp_path)
