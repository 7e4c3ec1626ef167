"""`parallelize` under other people's loops ends with the weights that the original does."""

import copy
import runpy

import lightning  # noqa: F401  (so that a missing package fails at once)
import pytest
import torch
import transformers

import autopart
from autopart.ops.fixed_draws import FixedDraws
from tests.support import models
from tests.support.parity import ESTIMATED, close
from tests.support.processes import ROOT

pytestmark = pytest.mark.filterwarnings("error::autopart.AutopartWarning")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return runpy.run_path(str(ROOT / "examples" / "in_one_process.py"))


@pytest.fixture(params=["t5", "gpt2", "bert"])
def case(request, example, monkeypatch):
    """Return the original, a way to spread it, and rows. Moving the result whole is an error."""
    model = getattr(models, request.param)()
    batch_of = models.t5_batch if request.param == "t5" else models.tokens

    def spread():
        module = autopart.parallelize(model, batch_of(2, 8), ["cpu:0", "cpu:1"], **ESTIMATED)
        monkeypatch.setattr(module, "_apply", lambda *_, **__: pytest.fail("It was moved."))
        return module

    return model, spread, example["as_rows"](batch_of(48, 9))


def test_trainer_accumulates_evaluates_saves_and_resumes(case, tmp_path):
    model, spread, rows = case

    def trained(module, name, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            per_device_train_batch_size=6,
            gradient_accumulation_steps=2,
            max_steps=4,
            save_steps=2,
            optim="sgd",
            learning_rate=0.5,
        )
        trainer = transformers.Trainer(module, arguments, train_dataset=rows, eval_dataset=rows[:9])
        with FixedDraws():
            trainer.train(resume)
        return trainer

    original, split = trained(copy.deepcopy(model), "original"), trained(spread(), "split")
    expected = original.model.state_dict()
    assert not any(
        torch.equal(t, model.state_dict()[n])
        for n, t in expected.items()
        if t.dim() > 1 and "token_type" not in n
    )
    close(split.model.state_dict(), expected)
    close(split.evaluate()["eval_loss"], original.evaluate()["eval_loss"])
    split.save_model(tmp_path / "saved")
    close(type(model).from_pretrained(tmp_path / "saved").state_dict(), expected)
    resumed = trained(spread(), "resumed", str(tmp_path / "split" / "checkpoint-2"))
    close(resumed.model.state_dict(), expected)


def test_trainer_may_take_the_loss_itself(case, tmp_path):
    model, spread, rows = case
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, label_smoothing_factor=0.1)
    if model.config.is_encoder_decoder:
        rows = [row | {"decoder_input_ids": row["labels"].clamp(min=0)} for row in rows]
    with FixedDraws():
        losses = [
            transformers.Trainer(each, arguments, train_dataset=rows).train().training_loss
            for each in (spread(), model)
        ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_trainers_gradient_checkpointing(case, tmp_path):
    model, spread, rows = case
    module = spread()
    for each in (module, model):
        steps = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5}
        arguments = transformers.TrainingArguments(tmp_path, gradient_checkpointing=True, **steps)
        with FixedDraws():
            transformers.Trainer(each, arguments, train_dataset=rows).train()
    close(module.state_dict(), model.state_dict())


def test_lightning(case, example):
    model, spread, rows = case
    module, before = spread(), copy.deepcopy(model.state_dict())
    for each in (module, model):
        with FixedDraws():
            example["lightning"](each, rows, lambda own: torch.optim.SGD(own, lr=0.1))
    close(module.state_dict(), model.state_dict())
    assert not all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
