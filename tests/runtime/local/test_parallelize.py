import copy
import inspect

import pytest
import torch
import transformers
from torch import nn

import autopart
from autopart.ops.fixed_draws import FixedDraws
from autopart.runtime.local import overlap
from tests.support import models
from tests.support.exported import Normalised
from tests.support.fake_devices import fake_batch, faked
from tests.support.parity import ESTIMATED, assert_same_outputs, close, gradients, reference
from tests.support.shared import sharing_captures

TWO, THREE = ["cpu:0", "cpu:1"], ["cpu:0", "cpu:1", "cpu:2"]


def spread(model, batch, devices=TWO, **options):
    with sharing_captures():
        return autopart.parallelize(model, batch, devices, **ESTIMATED | options)


def spread_unshared(model, batch, **options):
    return autopart.parallelize(model, batch, TWO, **ESTIMATED | options)


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", ["t5", "gpt2", "bert"])
def test_a_plain_loop_trains_it_as_it_does_the_original(name):
    model, batch_of = getattr(models, name)(), models.t5_batch if name == "t5" else models.tokens
    module = spread(model, batch_of(2, 8), THREE)
    assert type(module) is type(model)
    assert inspect.signature(module.forward) == inspect.signature(model.forward)
    assert list(module.state_dict()) == list(model.state_dict())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (module, model)]
    for seed, (rows, length) in enumerate([(7, 9), (30, 6), (1, 12)]):
        batch = batch_of(rows, length, seed)
        batch |= {"num_items_in_batch": torch.tensor(50)} if seed == 1 else {}
        with FixedDraws():
            outputs = [each.train()(**batch, use_cache=False) for each in (module, model)]
        assert_same_outputs(*outputs)
        for output in outputs:
            output.loss.backward()
        close(gradients(module), gradients(model))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        assert_same_outputs(module.eval()(**batch), model.eval()(**batch, use_cache=False))

    mode = faked(module.train(), module.hf_device_map.get)
    assert {str(parameter.device) for parameter in module.parameters()} == set(THREE)
    with mode:
        output = module(**fake_batch(batch_of(6, 8), "cpu:3"))
        output.loss.backward()
    assert {str(output.loss.device), str(output.logits.device)} == {"cpu:3"}
    assert all(p.grad.device == p.device for p in module.parameters())


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, others, gate=None, *, power=1):
        early = self.a(x) + others["y"][0]
        late = self.c(self.b(early) * others["y"][1]) ** power
        return late, {"early": early.transpose(0, 1), "signs": [late > 0, None], "given": x}


def test_any_inputs_and_outputs_with_a_loss_of_ones_own():
    def call(rows):
        x, y = models.pair(rows, 3)
        return {"x": x, "others": {"y": (y, y + 1)}, "power": 2}

    model = Several()
    module, found = spread_unshared(model, call(2)), []
    for each in (module, model):
        batch = call(9)
        output = each(batch["x"].requires_grad_(), batch["others"], power=2)
        (output[0].mean() + output[1]["early"].square().sum()).backward()
        found.append((output, batch["x"].grad))
    assert_same_outputs(*found)
    close(gradients(module), gradients(model))


def test_each_device_has_work_queued_while_the_others_do(monkeypatch):
    module = spread(models.Stack(), models.stack_batch(1), THREE, microbatches=4)
    queued, call_module = [], overlap.call_module

    def recording(stage, *rest):
        queued.append(int(type(stage).__name__[-1]))
        return call_module(stage, *rest)

    monkeypatch.setattr(overlap, "call_module", recording)
    module(**models.stack_batch(4))
    assert queued == [0, 1, 0, 2, 1, 0, 2, 1, 0, 2, 1, 2]


@pytest.mark.parametrize("blocks", [2, 6])
def test_recomputation_draws_the_same_dropout_and_finds_tied_weights(blocks):
    model, batch = models.Stack(blocks, dropout=0.5, tied=True), models.stack_batch(8)
    found = []
    for recompute in ("never", "always"):
        cut = f"blocks.{blocks // 2}"
        module = spread(model, models.stack_batch(2), recompute=recompute, cut_before=cut)
        torch.manual_seed(1)
        module(**batch)["loss"].backward()
        found.append(gradients(module))
    assert all(s.recompute or s.recomputed_blocks for s in module.autopart_plan.stages)
    close(*found)
    with faked(module, module.hf_device_map.get):
        module(**fake_batch(batch, "cpu:0"))["loss"].backward()
    assert module.head.weight is module.embed.weight


def test_the_stages_are_checked_and_switched_only_when_the_devices_or_the_mode_change(monkeypatch):
    module, checked = spread(models.Stack(), batch := models.stack_batch(2)), []
    monkeypatch.setattr(overlap, "check_device", lambda _, device: checked.append(device))
    counts = []
    for training in (True, True, False, False):
        module.train(training)(**batch)
        counts.append(len(checked))
    assert counts[0] == counts[1] < counts[2] == counts[3]


def test_coupled_rows_are_not_split():
    model, batch = Normalised(), models.pair(16)
    module = spread(model, models.pair(4), recompute="always")
    with pytest.warns(autopart.AutopartWarning, match="blocks.0.1, so a batch goes through whole"):
        module(*batch).backward()
    model(*batch).backward()
    close(gradients(module), gradients(model))
    close(module.state_dict(), model.state_dict())


def test_a_deep_copy_and_the_original_are_models_of_their_own():
    model, batch = models.Stack(tied=True), models.stack_batch(4)
    expected = reference(model, batch, True)
    module = spread(model, batch, recompute="always")
    twin = copy.deepcopy(module)
    for each in (model, module):
        for parameter in each.parameters():
            parameter.data.zero_()
    (loss := twin(**batch)["loss"]).backward()
    close((loss.detach(), gradients(twin)), expected[1:])
    assert all(gradient is None for gradient in gradients(module).values())


def test_hooks_that_were_there_run_once():
    model, batch = models.Stack(), models.stack_batch(4)
    model.register_forward_hook(lambda _, __, output: output | {"loss": 2 * output["loss"]})
    model.head.register_forward_hook(lambda _, __, logits: logits + logits.tanh())
    assert_same_outputs(spread_unshared(model, batch)(**batch), model(**batch))


def test_a_model_without_weights_reads_them_from_a_checkpoint(tmp_path):
    model, batch = models.llama(1).eval(), models.tokens(3, 8)
    model.save_pretrained(tmp_path / "model")
    with autopart.without_weights():
        empty = models.llama(1).eval()
    with pytest.raises(autopart.AutopartError, match="give its `weights`"):
        spread(empty, batch)
    module = spread_unshared(empty, batch, weights=tmp_path / "model", inference=True)
    close(module(**batch).logits, model(**batch).logits)
    module.save_pretrained(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    close(again.state_dict(), model.state_dict())


def test_a_model_that_is_moved_whole_still_runs_and_says_so():
    batch = models.stack_batch(4)
    module = spread(models.Stack(), batch, ["cpu", "meta"])
    with pytest.warns(autopart.AutopartWarning, match="no longer uses all of its devices"):
        assert module.to_empty(device="cpu")(**batch)["logits"].shape == (4, 6, 40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": 2}, "as a list"),
        ({"devices": []}, "as a list"),
        ({"devices": ["cpu", "gpu:1"]}, "Cannot use the device 'gpu:1'"),
        ({"devices": ["cpu", "cuda:99"]}, "Cannot use the device 'cuda:99'"),
        ({"schedule": "1f1b"}, "beyond what autopart.parallelize can do"),
        ({"loss_fn": print}, "no loss_fn"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(autopart.AutopartError, match=message):
        spread(models.Stack(), models.stack_batch(2), **arguments)


def test_recomputation_survives_an_evaluation_and_a_second_backward():
    model, batch = models.Stack(dropout=0.5, tied=True), models.stack_batch(8)
    found = []
    for recompute in ("never", "always"):
        module = spread(model, models.stack_batch(2), recompute=recompute, cut_before="blocks.2")
        torch.manual_seed(1)
        loss = module(**batch)["loss"]
        with torch.no_grad():
            module.eval()(**batch)
        loss.backward(retain_graph=True)
        loss.backward()
        found.append(gradients(module))
    close(*found)


def test_generating_and_pickling_are_refused_and_so_is_training_what_is_for_inference(tmp_path):
    model, batch = models.llama(1).eval(), models.tokens(3, 8)
    module = spread(model, batch, inference=True)
    mistakes = {
        "state_dict": lambda: torch.save(module, tmp_path / "model.pt"),
        "already": lambda: spread(module, batch),
        "inference only": lambda: module.train()(**batch),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(autopart.AutopartError, match=message):
            mistake()
    close(module.eval()(**batch).loss, model(**batch).loss)


def test_an_attribute_that_forward_sets_keeps_no_old_value():
    def forward(self, x, y):
        self.auxiliary = (hidden := self.a(x)).square().mean()
        return self.c(self.b(hidden))

    model = models.Around(forward)
    model.auxiliary = 0.0
    with pytest.warns(autopart.AutopartWarning, match="sets auxiliary, which here stays None"):
        module = spread_unshared(model, models.pair(2))
    assert (module.auxiliary, model.auxiliary) == (None, 0.0)
