"""Each stage on a fake GPU of its own, where mixing devices or reading a value raises."""

import dataclasses

import pytest
import torch
import transformers
from torch import nn

from autopart.compat import internals
from autopart.ops import weight_gradients
from autopart.runtime.engine.calls import match
from autopart.runtime.engine.ports import take_totals
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors
from tests.support import fake_gpu, parity
from tests.support.fake_devices import fake_batch, faked
from tests.support.spies import AttentionCalls

pytestmark = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="fake CUDA tensors need torch's CUDA build"
)

WORDS = 4096
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=WORDS,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=3,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=WORDS, n_embd=32, n_layer=3, n_head=4)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=WORDS,
            d_model=32,
            d_kv=8,
            d_ff=32,
            num_layers=1,
            num_heads=4,
            decoder_start_token_id=0,
        )
    ),
}
CUTS = {"llama": "model.layers.2", "gpt2": "transformer.h.2", "t5": "decoder.block.0"}


class OnlyOn(internals.TorchDispatchMode):
    """Also catches a CPU tensor without axes, which torch would accept and copy each time."""

    def __init__(self, device):
        super().__init__()
        self.device, self.ops = device, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.ops.add(func.overloadpacket.__name__)
        # That is how torch 2.11 passes the number in `x[i] = 0`, which it then fills in.
        is_number = func is torch.ops.aten.lift_fresh.default and not result.dim()
        for tensor in () if is_number else internals.tensors_in(result):
            assert tensor.device == self.device, func
        return result


def text(rows, length):
    ids = torch.randint(WORDS, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


@pytest.fixture
def without_driver(monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", fake_gpu.backward)
    monkeypatch.setattr(torch.autograd, "grad", fake_gpu.grad)
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    # A fake parameter is of another class, and would be left to autograd.
    monkeypatch.setattr(weight_gradients, "is_plain", lambda w: isinstance(w, nn.Parameter))


def step_on_fake_gpus(bundle, weights, batch):
    """Run one microbatch forward and backward, and return the calls of attention."""
    manifest, cpu = bundle.manifest, torch.device("cpu")
    call = dataclasses.replace(match(bundle.interface, (), batch, True), loss_only=True)
    values = take_totals(bundle.totals(), manifest, call, cpu)
    stages, tensors = nn.ModuleList(), Tensors(bundle, weights, cpu)
    for index in range(len(manifest.stages)):
        tensors.loaded.clear()  # each device has its own copy of a tied weight
        tensors.fill(stages.append(bundle.stage(index))[-1])
    devices = [torch.device("cuda", index) for index in range(len(stages))]
    trained = {p.value for s in manifest.stages for p in s.results if p.needs_grad & call.bit}

    with faked(stages, lambda name: devices[int(name.partition(".")[0])]), AttentionCalls() as spy:
        runners = []
        for stage, ports, planned, device in zip(
            stages, manifest.stages, bundle.plan.stages, devices, strict=True
        ):
            runners.append(StageRunner(stage.train(), ports, planned, manifest.flags, (), device))
            inputs = fake_batch(
                {v: values[v] for v in ports.arguments.values() if v in values}, device
            )
            for value in inputs.keys() & trained:
                inputs[value].requires_grad_()
            own = dataclasses.replace(call, inputs=fake_batch(call.inputs, device))
            with OnlyOn(device):
                values |= runners[-1].forward(0, own, inputs, split=True)
        for runner, device in reversed(list(zip(runners, devices, strict=True))):
            made = [port.value for port in runner.ports.results if values[port.value] is not None]
            gradients = fake_batch({value: values[value] for value in made}, device)
            with OnlyOn(device) as seen:
                runner.backward(0, gradients)
                seen.ops.clear()
                runner.weight_gradients(0)
            assert seen.ops, "no weight gradient was deferred"
            for name, parameter in runner.module.named_parameters():
                assert parameter.grad.device == device, name
    return spy.calls


@pytest.mark.parametrize(
    ("name", "autocast"), [("llama", ""), ("llama", "bfloat16"), ("gpt2", ""), ("t5", "")]
)
def test_stages_keep_to_their_device_read_nothing_and_suit_flash(tmp_path, request, name, autocast):
    model = MODELS[name]().to(torch.float32 if autocast else torch.bfloat16)
    options = {"cut_before": CUTS[name], "schedule": "1f1b", "autocast": autocast}
    parity.split(model, text(2, 40), tmp_path, 2, hardware="a100-40gb", **options)
    request.getfixturevalue("without_driver")
    bundle, batch = Bundle(tmp_path), text(2, 48)

    calls = step_on_fake_gpus(bundle, model.state_dict(), batch)
    assert len(calls) == 3
    with AttentionCalls() as original:
        model(**batch)
    for call, own in zip(calls, original.calls, strict=True):
        operands = [call[operand] for operand in ("query", "key", "value")]
        assert all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[-1] % 8 == 0 for t in operands)
        assert autocast or {t.dtype for t in operands} == {torch.bfloat16}
        if name == "t5":  # its position bias rules out flash, in the original too
            # The memory-efficient kernel needs a stride of 1, which older Transformers lack.
            assert call["attn_mask"].stride(-1) in (1, own["attn_mask"].stride(-1))
        else:
            assert (call["attn_mask"], call["is_causal"]) == (None, True)
            assert call["enable_gqa"] == (name == "llama")
            assert call["key"].shape[1] == (2 if name == "llama" else 4)

    batch["attention_mask"][1, :3] = 0
    for call in step_on_fake_gpus(bundle, model.state_dict(), batch):
        assert call["attn_mask"].is_cuda
        assert not call["enable_gqa"]  # beside a mask, it would get the unfused kernel


def test_a_read_or_a_stray_tensor_would_be_noticed():
    with internals.FakeTensorMode(), OnlyOn(device := torch.device("cuda", 1)):
        with pytest.raises(RuntimeError, match="local_scalar"):
            torch.ones(2, device=device).sum().item()
        with pytest.raises(AssertionError):
            torch.ones(())


def test_the_stand_in_for_the_engine_gives_torchs_gradients():
    layer, features = nn.Linear(3, 3), torch.randn(2, 3)
    loss = (layer(layer(features)) * layer.bias).square().sum()
    expected = torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)
    fake_gpu.backward([loss], [torch.ones(())])
    parity.close([parameter.grad for parameter in layer.parameters()], list(expected))
