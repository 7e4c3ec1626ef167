import inspect

import pytest
import torch
from torch import nn

import autopart
from autopart.errors import AutopartError, FileError, InputError
from tests.support import models
from tests.support.parity import assert_same_outputs, close, split
from tests.support.shared import split_shared


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    model, folder = models.Stack(tied=True, dropout=0.5), tmp_path_factory.mktemp("single") / "b"
    model.unused = nn.Linear(2, 2)
    split(model, models.stack_batch(2), folder, 3)
    return folder, model


def test_it_has_the_originals_names_signature_and_layers(made):
    folder, model = made
    module = autopart.load(folder, model.state_dict())
    assert list(module.state_dict()) == list(model.state_dict())
    assert list(dict(module.named_parameters())) == list(dict(model.named_parameters()))
    assert list(inspect.signature(module.forward).parameters)[:2] == ["input_ids", "labels"]
    assert module.head.weight is module.embed.weight
    assert isinstance(module.get_submodule("blocks.1.up"), nn.Linear)
    assert module.embed.weight.data_ptr() != model.embed.weight.data_ptr()


def test_dropout_follows_the_mode_and_draws_as_the_original_does(made):
    folder, model = made
    module, batch = autopart.load(folder, model.state_dict()), models.stack_batch(3)
    for training in (False, True, False):
        outputs = []
        for each in (module, model):
            torch.manual_seed(5)
            outputs.append(each.train(training)(**batch))
        assert_same_outputs(*outputs)


def test_assigned_weights_are_what_runs(made):
    folder, model = made
    module, other, batch = (
        autopart.load(folder, model.state_dict()),
        models.Stack(tied=True),
        models.stack_batch(3),
    )
    module.load_state_dict(other.state_dict(), strict=False, assign=True)
    close(module.eval()(**batch), other(**batch))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b | {"input_ids": b["input_ids"].int()}, "is int32"),
        (lambda b: b | {"labels": b["labels"][:2]}, r"labels has the shape \[2, 6\]"),
        (lambda b: b | {"input_ids": b["input_ids"][0]}, "input_ids has the shape"),
        (lambda b: b | {"extra": b["labels"]}, "no graph for the call"),
        (lambda b: {"input_ids": b["input_ids"]}, "no graph for the call"),
    ],
)
def test_a_call_that_capture_did_not_see_is_refused(made, change, message):
    folder, model = made
    with pytest.raises(InputError, match=message):
        autopart.load(folder, model.state_dict())(**change(models.stack_batch(3)))


def test_another_dtype_is_refused(made):
    folder, model = made
    with pytest.raises(InputError, match="no longer float32"):
        autopart.load(folder, model.state_dict()).half()(**models.stack_batch(3))


def test_missing_and_misshapen_weights_are_named(made):
    folder, model = made
    weights = model.state_dict()
    with pytest.raises(AutopartError, match="pass weights"):
        autopart.load(folder)
    with pytest.raises(FileError, match=r"blocks.0.up.bias has the shape \[3\]"):
        autopart.load(folder, weights | {"blocks.0.up.bias": torch.zeros(3)})
    del weights["blocks.2.norm.weight"]
    with pytest.raises(FileError, match=r"no tensor blocks\.2\.norm\.weight"):
        autopart.load(folder, weights)


def test_a_pipeline_outside_torchrun_says_how_to_start(made):
    with pytest.raises(AutopartError, match="torchrun --nproc-per-node 3"):
        autopart.Pipeline(made[0], made[1].state_dict())


def test_a_batch_that_is_nearly_right_is_told_what_it_lacks(tmp_path):
    model, batch = models.Stack(), models.stack_batch(2)
    split_shared(model, batch, tmp_path / "b", 1)
    module = autopart.load(tmp_path / "b", model.state_dict())
    with pytest.raises(InputError, match="input_ids must be a tensor"):
        module(batch["input_ids"].tolist(), batch["labels"])
    with pytest.raises(InputError, match="Add labels"):
        module(batch["input_ids"])
