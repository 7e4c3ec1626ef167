"""`--split-vocabulary` against the unsplit model, on ranks whose every post blocks."""

import functools
import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from autopart.errors import AutopartError
from tests.support import models
from tests.support import own_layers as own
from tests.support.on_gloo import assert_steps_match, stepping
from tests.support.own_layers import Language, words_batch
from tests.support.parity import assert_tidy, close, gradients, reference, split
from tests.support.ranks import on_ranks, on_transports

LAYERS = own.Gated, own.Gated, own.Gated


def assert_matches(model, batch_of, folder, devices, **options):
    split(model, batch_of(2, 8), folder, devices, split_vocabulary=True, **options)
    batch = batch_of(13, 13, 1)  # some microbatches have enough tokens for chunks
    work = stepping(folder, model, batch)
    assert_steps_match(on_transports(folder, work), model, batch)


@pytest.mark.parametrize(
    ("devices", "settings", "options"),
    [
        (3, {"tied": True, "padding": 36, "label_smoothing": 0.1, "cap": 2.0}, {}),
        (2, {"words": 4096, "tied": True, "label_smoothing": 0.1}, {"schedule": "zb-h1"}),
        (2, {"padding": 0, "ignore_index": 0, "reduction": "sum"}, {"schedule": "gpipe"}),
        (4, {"tied": True, "padding": 18}, {"replicas": 2, "recompute": "always"}),
    ],
)
def test_it_matches_with_ties_padding_and_ignored_labels(devices, settings, options, tmp_path):
    words, ignored = settings.get("words", 37), settings.get("ignore_index", -100)
    batch_of = functools.partial(words_batch, words=words, ignored=ignored)
    assert_matches(Language(*LAYERS, **settings), batch_of, tmp_path, devices, **options)
    assert_tidy(tmp_path)


def test_an_encoder_and_a_decoder_share_the_slices(tmp_path):
    assert_matches(models.t5(1), models.t5_batch, tmp_path, 2)


def test_each_rank_has_its_words_and_a_word_outside_them_all_is_an_error(tmp_path):
    model = Language(*LAYERS, tied=True)
    split(model, words_batch(2, 8), tmp_path, 3, split_vocabulary=True)
    held = on_ranks(tmp_path, model.state_dict(), lambda pipe: dict(pipe.named_parameters()))
    slices = [own["embedding.weight"] for own in held]
    assert [len(each) for each in slices] == [12, 12, 13]
    close(torch.cat(slices), model.embedding.weight)
    for name in ("input_ids", "labels"):
        batch = words_batch(2, 8)
        batch[name][0, 0] = 37
        with pytest.raises(IndexError):
            on_ranks(tmp_path, model.state_dict(), lambda pipe: pipe.step(batch))  # noqa: B023


def test_the_files_run_alone(tmp_path, monkeypatch):
    model, batch = Language(*LAYERS, tied=True), words_batch(3, 8)
    split(model, batch, tmp_path, 2, split_vocabulary=True)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        pipeline = runpy.run_path(str(tmp_path / "pipeline.py"))["Pipeline"]()
    pipeline.load_weights(model.state_dict())
    (found := pipeline(**batch))["loss"].backward()
    output, _, expected = reference(model, batch, training=True)
    close(found, output)
    slices = [each for name, each in gradients(pipeline).items() if name.endswith("head.weight")]
    close(torch.cat(slices), expected["embedding.weight"])


def weighted(model, input_ids, labels):
    logits = model.head(model.embedding(input_ids)).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten(), torch.arange(37.0))


def penalised(model, input_ids, labels):
    return Language.forward(model, input_ids, labels)["loss"] + model.head.weight.square().sum()


@pytest.mark.parametrize(
    ("forward", "message"),
    [(weighted, "without class weights"), (penalised, "head.weight has another use")],
)
def test_what_slices_cannot_compute_is_refused(forward, message, tmp_path):
    model = type("Other", (Language,), {"forward": forward})(*LAYERS)
    with pytest.raises(AutopartError, match=f"--split-vocabulary does not suit .*{message}"):
        split(model, words_batch(2, 8), tmp_path, split_vocabulary=True)
