"""A model under `parallelize` captures whatever it has not met, and moves no weight for that."""

import collections
import copy
import dataclasses
import random
import types

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autopart
from autopart.capture import variants
from autopart.ops.fixed_draws import FixedDraws
from autopart.runtime.local import overlap, staged_calls
from tests.support import models
from tests.support.fake_devices import fake_batch, faked
from tests.support.parity import ESTIMATED, assert_same_outputs, close, gradients
from tests.support.shared import sharing_captures

TWO = ["cpu:0", "cpu:1"]


def spread(model, batch, devices=TWO, **options):
    with sharing_captures():
        return autopart.parallelize(model, batch, devices, **ESTIMATED | options)


@pytest.fixture
def captures(monkeypatch):
    """The class of each module that is captured for a new call."""
    made, capture_call = [], variants.capture_call

    def recording(model, *rest):
        made.append(type(model).__name__)
        return capture_call(model, *rest)

    monkeypatch.setattr(variants, "capture_call", recording)
    return made


def assert_alike(module, model, call):
    """`call(model)` gives the same outputs, and those the same gradients."""
    outputs = []
    for each in (module, model):
        each.zero_grad()
        with FixedDraws():  # which a capture must not take in
            outputs.append(output := call(each))
            leaves = torch.utils._pytree.tree_leaves(output)
            sum(t.sin().mean() for t in leaves if t.requires_grad).backward()
    assert_same_outputs(*outputs)
    close(gradients(module), gradients(model))


def assert_on_fake_devices(module, call, monkeypatch):
    """The call runs where each weight lies, with no copy of any, and finds no stray tensor."""
    twin = copy.deepcopy(module)
    before = {name.replace(".base_layer", ""): name for name in twin.hf_device_map}

    def device_of(name):
        plain = name.removeprefix("base_model.model.").replace(".base_layer", "")
        layer = plain.partition(".lora_")[0]
        return twin.hf_device_map[before.get(plain) or before[f"{layer}.weight"]]

    def only_buffers_move(value, device):
        assert not isinstance(value, nn.Parameter) or value.device == device
        return value.to(device) if isinstance(value, torch.Tensor) else value

    with monkeypatch.context() as patch, faked(twin, device_of):
        patch.setattr(overlap, "moved", only_buffers_move)
        return call(twin)


def positions(rows, length, document=None):
    return (torch.arange(length) % (document or length)).repeat(rows, 1)


def ids_of(batch):
    return {"input_ids": batch["input_ids"], "labels": batch["labels"]}


CALLS = {
    "no mask": lambda batch, shape: ids_of(batch),
    "packed": lambda batch, shape: (
        ids_of(batch) | {"position_ids": positions(*shape, 4), "use_cache": False}
    ),
    "shared positions": lambda batch, shape: batch | {"position_ids": positions(1, shape[1]) * 2},
    "last logits": lambda batch, shape: {"input_ids": batch["input_ids"], "logits_to_keep": 2},
    "all states": lambda batch, shape: batch | {"output_hidden_states": True, "return_dict": False},
}


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = models.llama(2)
    return spread(model, models.tokens(2, 8), cut_before="model.layers.1"), model


@pytest.mark.filterwarnings("error::autopart.AutopartWarning")  # such as that rows are not split
@pytest.mark.parametrize("name", CALLS)
def test_a_language_models_optional_arguments(llama, name, captures, monkeypatch):
    weights = [(parameter, parameter.data_ptr()) for parameter in llama[0].parameters()]
    for shape in [(5, 9), (3, 12)]:
        call = CALLS[name](models.tokens(*shape), shape) | {"use_cache": False}
        assert_alike(*llama, lambda each, call=call: each(**call))
    assert_on_fake_devices(llama[0], lambda twin: twin(**fake_batch(call, "cpu:0")), monkeypatch)
    assert captures == ["LlamaForCausalLM"]
    pairs = zip(llama[0].parameters(), weights, strict=True)
    assert all(now is old and now.data_ptr() == address for now, (old, address) in pairs)


def test_packed_texts_warn_where_the_originals_cache_would_let_them_see_each_other(llama):
    module, model = llama
    call = CALLS["packed"](models.tokens(2, 8), (2, 8))
    del call["use_cache"]
    assert not model(**call).logits.allclose(model(**call, use_cache=False).logits)
    with pytest.warns(autopart.AutopartWarning, match="Pass use_cache=False"):
        module(**call)


def test_a_single_row_on_which_the_model_branches(llama):
    """Without a mask, Transformers asks whether there is one row. A trace has several."""
    ids = models.tokens(1, 7)["input_ids"]
    assert_alike(*llama, lambda each: each(ids, use_cache=False))


def test_embeddings_get_their_gradient_though_a_stage_has_nothing_left_to_do(monkeypatch):
    model, batch = models.llama(1), models.tokens(3, 8)
    module = spread(model, batch, cut_before="model.layers.0")
    del batch["input_ids"]
    embeddings = {
        each: torch.linspace(-1, 1, 3 * 8 * 16).sin().view(3, 8, 16) for each in (module, model)
    }

    def call(each):
        return each(inputs_embeds=embeddings[each].requires_grad_(), **batch, use_cache=False)

    assert_alike(module, model, call)
    close(embeddings[module].grad, embeddings[model].grad)
    given = batch | {"inputs_embeds": embeddings[model]}
    assert_on_fake_devices(module, lambda twin: twin(**fake_batch(given, "cpu:0")), monkeypatch)


def test_its_submodules_can_be_called(llama, captures, monkeypatch):
    ids = models.tokens(5, 7)["input_ids"]

    def by_parts(each, ids=ids):
        embedded = each.get_input_embeddings()(ids)
        return each.lm_head(each.model(inputs_embeds=embedded, use_cache=False).last_hidden_state)

    assert_alike(*llama, by_parts)
    found = assert_on_fake_devices(
        llama[0], lambda twin: by_parts(twin, fake_batch(ids, "cpu:2")), monkeypatch
    )
    assert (captures, str(found.device)) == (["LlamaModel"], "cpu:2")


def test_a_trainers_own_forward_returns_to_the_callers_device(llama):
    def with_own_head(self, ids):
        hidden = self.model(inputs_embeds=self.model.embed_tokens(ids)).last_hidden_state
        return hidden.to(self.lm_head.weight.device) @ self.lm_head.weight.T

    module, ids = copy.deepcopy(llama[0]), models.tokens(5, 7)["input_ids"]
    module.forward = types.MethodType(with_own_head, module)
    close(module(ids), with_own_head(llama[1], ids))
    with faked(module, module.hf_device_map.get):
        fake = fake_batch(ids, "cpu:0")
        assert module.lm_head.weight.device != fake.device
        assert module(fake).device == fake.device
        assert module.train().forward(fake).device == fake.device  # as PEFT calls it


def test_lora_can_be_added_afterwards_and_switched_off(llama, captures, monkeypatch):
    def with_lora(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(copy.deepcopy(model), config)

    (module, model), batch = map(with_lora, llama), models.tokens(5, 7) | {"use_cache": False}
    for _ in range(2):
        assert_alike(module, model, lambda each: each(**batch))
        with torch.no_grad(), module.disable_adapter(), model.disable_adapter():
            assert_same_outputs(module(**batch), model(**batch))
    assert_on_fake_devices(module, lambda twin: twin(**fake_batch(batch, "cpu:0")), monkeypatch)
    assert len(captures) == 2
    module.merge_adapter()
    close(module(**batch).logits, model(**batch).logits)


def saved_bytes(call):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        call()
    return sum(sizes)


def test_gradient_checkpointing_recomputes_however_often_it_is_switched(llama, captures):
    (module, model), batch = map(copy.deepcopy, llama), models.tokens(6, 16) | {"use_cache": False}
    plain = saved_bytes(lambda: module(**batch))
    for reentrant in (True, False):
        for each in (module, model):  # each time, this adds a hook to the embedding
            each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_alike(module, model, lambda each: each(**batch))
        assert saved_bytes(lambda: module(**batch)) < 0.4 * plain
        module.gradient_checkpointing_disable()
        assert saved_bytes(lambda: module(**batch)) == plain
    assert len(captures) == 1


def test_gradient_checkpointing_that_was_on_before_is_planned_for(captures):
    model, batch = models.llama(2), models.tokens(2, 8)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    module = spread(model, batch)
    assert all(s.recompute or s.recomputed_blocks for s in module.autopart_plan.stages)
    assert_alike(module, model, lambda each: each(**batch, use_cache=False))
    assert model.is_gradient_checkpointing
    assert not captures


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


class Tunable(models.Stack):
    def __init__(self):
        super().__init__(blocks=2, tied=True)
        self.config = transformers.PretrainedConfig(shift=0.0)
        self.settings, self.squash, self._gain = Settings(), torch.tanh, 1.0
        self.offsets, self.skipped = torch.zeros(models.VOCABULARY), set()
        self.rate, self.weights = np.float32(1), np.ones(2)
        self.recent, self.slotted = collections.deque([1.0]), Slotted()

    def forward(self, input_ids, power=1):
        gain = float(self.rate * self.weights[0]) * self.recent[-1] * self.slotted.gain
        hidden = self.embed(input_ids) * self._gain * gain
        for index, block in enumerate(self.blocks):
            hidden = hidden if index in self.skipped else block(hidden)
        logits = self.head(self.squash(hidden * self.settings.scale + self.config.shift))
        return (logits + self.offsets) ** power


@pytest.fixture(scope="module")
def tunable():
    model = Tunable()
    model.blocks[1].dropout.p = 0.5
    ids = models.tokens(2, 6)["input_ids"]
    return autopart.parallelize(model, ids, TWO, cut_before="blocks.1", **ESTIMATED), model


CHANGES = {
    "a new module": lambda m: m.blocks.append(nn.Linear(8, 8)),
    "another class": lambda m: setattr(m.blocks[1], "norm", nn.RMSNorm(8)),
    "a mode": lambda m: m.blocks[1].eval(),
    "a number": lambda m: setattr(m.blocks[1].dropout, "p", 0.2),
    "a private number": lambda m: setattr(m, "_gain", 2.0),
    "a config": lambda m: setattr(m.config, "shift", 0.5),
    "a dataclass": lambda m: setattr(m.settings, "scale", 2.0),
    "a function": lambda m: setattr(m, "squash", torch.sin),
    "a NumPy number": lambda m: setattr(m, "rate", np.float32(2)),
    "an array": lambda m: m.weights.fill(2),
    "a deque": lambda m: m.recent.append(2.0),
    "a slot": lambda m: setattr(m.slotted, "gain", 2.0),
    "a set": lambda m: m.skipped.add(0),
    "an unregistered tensor": lambda m: m.offsets.add_(1),
    "a dtype": lambda m: m.double(),
    "a tie": lambda m: setattr(m.head, "weight", nn.Parameter(2 * m.head.weight.detach())),
    "a forward": lambda m: setattr(m.blocks[1], "forward", lambda hidden: hidden.cos()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_takes_effect(tunable, change):
    pair, ids = list(map(copy.deepcopy, tunable)), models.tokens(5, 6)["input_ids"]
    assert_alike(*pair, lambda each: each(ids))
    for each in pair:
        torch.manual_seed(1)
        CHANGES[change](each)
    assert_alike(*pair, lambda each: each(ids))


def test_a_new_hook_is_traced_with_a_warning_and_those_that_can_run_do(tunable):
    pair, ids = list(map(copy.deepcopy, tunable)), models.tokens(5, 6)["input_ids"]
    for each in pair:
        each.blocks[0].register_forward_hook(lambda _, __, hidden: hidden.cos())
        each.register_forward_hook(lambda _, __, logits: logits / 2)
        each.head.weight.register_hook(lambda gradient: 3 * gradient)
    with pytest.warns(autopart.AutopartWarning, match="new hook on blocks.0 .* no Python side"):
        assert_alike(*pair, lambda each: each(ids))


def test_a_capture_draws_no_random_number_and_keeps_dropout(tunable):
    module, ids = copy.deepcopy(tunable[0]), models.tokens(5, 6)["input_ids"]
    with FixedDraws(), torch.inference_mode():
        module(ids, 3)
    assert not module(ids, 3).equal(module(ids, 3))
    found, python_state = [], random.getstate()
    for _ in range(2):
        torch.manual_seed(1)
        found.append((module(ids, power=2), torch.rand(3)))
    close(*found)
    assert random.getstate() == python_state


def test_only_so_many_captures_are_kept(tunable, captures, monkeypatch):
    monkeypatch.setattr(staged_calls, "MOST_CAPTURES", 2)
    (module, model), ids = map(copy.deepcopy, tunable), models.tokens(5, 6)["input_ids"]
    module(ids)
    with pytest.warns(autopart.AutopartWarning, match="more than 2 kinds .* differs in _gain"):
        for gain in (2.0, 3.0, 2.0, 1.0):
            module._gain = model._gain = gain
            assert_alike(module, model, lambda each: each(ids))
    assert len(captures) == 3


@pytest.mark.filterwarnings("error::autopart.AutopartWarning")
def test_a_coupled_loss_is_still_gathered_from_microbatches(captures):
    def contrastive(m, x, y):
        scores = m.c(m.b(m.a(x))) @ y.T / m.temperature
        return F.cross_entropy(scores, torch.arange(x.shape[0]))

    model, batch = models.Around(contrastive), models.pair(9)
    model.temperature = 1.0
    module = autopart.parallelize(model, models.pair(2), TWO, coupled="exact", **ESTIMATED)
    module.temperature = model.temperature = 0.5
    assert_alike(module, model, lambda each: each(*batch))
    assert len(captures) == 1


def test_a_refusal_leaves_the_model_as_it_was(tunable, captures):
    (module, model), ids = map(copy.deepcopy, tunable), models.tokens(5, 6)["input_ids"]
    handle = module.blocks[0].register_full_backward_hook(print)
    with (
        pytest.warns(autopart.AutopartWarning, match="new hook"),
        pytest.raises(autopart.AutopartError, match=r"blocks\.0 has a backward hook"),
    ):
        module(ids)
    handle.remove()
    with pytest.raises(autopart.AutopartError, match="has no argument 'colour'"):
        module(ids, colour=1)
    captures.clear()
    assert_alike(module, model, lambda each: each(ids))
    assert not captures
