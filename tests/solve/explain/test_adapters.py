"""The advice to try `--lora`, against a plan for the real adapters."""

import pytest
import transformers

import autopart
from autopart.errors import DoesNotFitError
from tests.support.parity import ESTIMATED

pytestmark = pytest.mark.end_to_end


def test_the_advice_holds_for_real_adapters(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=4, **sizes)
    config.save_pretrained(tmp_path / "llama")
    workload = {"task": "causal-lm", "seq_len": 512, "hardware": ESTIMATED["hardware"]}
    whole = autopart.profile(tmp_path / "llama", **workload)
    adapted = autopart.profile(tmp_path / "llama", lora=16, **workload)

    for layout in ({}, {"tensor_parallel": 2}, {"shard": "full"}, {"global_batch": 8}):
        with pytest.raises(DoesNotFitError, match="--lora 16: a plan fits, simulated"):
            autopart.plan(whole, 2, memory="2GiB", **layout)
        assert autopart.plan(adapted, 2, memory="2GiB", **layout)
    memory = autopart.plan(adapted, 2, memory="2GiB").prediction.devices[0].memory
    assert memory["optimizer"] < memory["parameters"] / 20

    with pytest.raises(DoesNotFitError, match="--lora 16: still too much"):
        autopart.plan(whole, 2, memory="500MiB")
    with pytest.raises(DoesNotFitError) as caught:
        autopart.plan(adapted, 2, memory="500MiB")
    assert "--lora" not in str(caught.value)

    with pytest.raises(DoesNotFitError, match=r"--lora 16.*would fit"):  # before any profile
        autopart.partition(tmp_path / "llama", None, 2, tmp_path / "b", memory="2GiB", **workload)
