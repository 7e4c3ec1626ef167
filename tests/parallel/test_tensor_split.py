"""What tensor parallelism finds in a graph. `runtime/layouts` runs it."""

import json

import pytest
from torch import nn

import autopart
from autopart.errors import AutopartError
from autopart.runtime.loading.bundle import Bundle
from tests.support import models, zoo
from tests.support import own_layers as own
from tests.support.own_layers import Language, words_batch
from tests.support.parity import ESTIMATED, split
from tests.support.shared import split_shared


def divided(folder, block):
    """Return the axis and the sections of each divided weight in a block."""
    bundle = Bundle(folder)
    found = {bundle.interface.state[v].name: each for v, each in bundle.manifest.divided.items()}
    return {
        name.removeprefix(block): (each.axis, *each.sections)
        for name, each in found.items()
        if name.startswith(block)
    }


EXPECTED = {
    "gpt2": (
        "transformer.h.1.",
        {
            "attn.c_attn.weight": (1, 32, 32, 32),
            "attn.c_attn.bias": (0, 32, 32, 32),
            "attn.c_proj.weight": (0, 32),
            "mlp.c_fc.weight": (1, 64),
            "mlp.c_fc.bias": (0, 64),
            "mlp.c_proj.weight": (0, 64),
        },
    ),
    "mixtral": (
        "model.layers.1.",
        {
            "self_attn.q_proj.weight": (0, 32),
            "self_attn.k_proj.weight": (0, 16),
            "self_attn.v_proj.weight": (0, 16),
            "self_attn.o_proj.weight": (1, 32),
            "mlp.experts.gate_up_proj": (1, 64, 64),
            "mlp.experts.down_proj": (2, 64),
        },
    ),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_weights_are_divided_as_megatron_would_with_two_sums_in_a_block(name, tmp_path):
    model, (block, expected) = zoo.build("causal-lm", name), EXPECTED[name]
    split_shared(model, zoo.batch("causal-lm", 2, 12, 0), tmp_path, tensor_parallel=2)
    assert divided(tmp_path, block) == expected
    exchanges = json.loads((tmp_path / "profile.json").read_text())["divisions"]["tensors"]
    kinds = [kind for kind, *_ in exchanges["exchanges"]]
    assert (kinds.count("scatter_sequence"), kinds.count("gather_sequence")) == (8, 9)


def test_users_own_layers_are_found_without_their_names(tmp_path):
    model = Language(own.Fused, own.Sliced, own.Gated, own.NormedInside)
    plan = split(model, words_batch(2, 8), tmp_path, tensor_parallel=2)
    assert "of the FLOPs whole, and each rank repeats them" in plan.notes[0]
    assert divided(tmp_path, "layers.") == {
        "0.qkv.weight": (0, 24, 24, 24),
        "0.qkv.bias": (0, 24, 24, 24),
        "0.out.weight": (1, 24),
        "1.slopes": (0, 4),
        "1.qkv.weight": (0, 24, 12, 12),
        "1.qkv.bias": (0, 24, 12, 12),
        "1.out.weight": (1, 24),
        "2.up": (1, 40, 40),
        "2.down": (0, 40),
    }
    source = (tmp_path / "stage_00.py").read_text()
    assert "self.qkv = nn.Linear(24, 36)" in source and "import autopart" not in source
    with pytest.raises(AutopartError, match="--tensor-parallel 2"):
        autopart.load(tmp_path, model.state_dict())


def test_a_degree_that_does_not_divide_names_the_size_and_those_that_do(tmp_path):
    profile = autopart.profile(Language(own.Fused, own.Sliced), words_batch(2, 8), **ESTIMATED)
    with pytest.raises(AutopartError, match=r"the 2 heads or features in layers.1. These .* do: 2"):
        autopart.plan(profile, 4, tensor_parallel=4)
    with pytest.raises(AutopartError, match="--tensor-parallel 2 must divide the 3 devices"):
        autopart.plan(profile, 3, tensor_parallel=2)
    assert autopart.plan(profile, 4, tensor_parallel="auto").tensor_parallel in (1, 2)


def test_a_model_without_such_layers_is_refused(tmp_path):
    model = Language(own.MixingTokens, nn.Identity)
    with pytest.raises(AutopartError, match="no attention or feed-forward layer"):
        split(model, words_batch(2, 8), tmp_path, tensor_parallel=2)


def test_a_stored_plan_gives_the_same_stages_again(tmp_path):
    model, batch = models.llama(2), models.tokens(2, 8)
    options = {"tensor_parallel": 2, "shard": "optimizer", "replicas": 2, "split_vocabulary": True}
    split_shared(model, batch, tmp_path / "a", 8, **options)
    given = {name: tmp_path / "a" / f"{name}.json" for name in ("plan", "profile")}
    split_shared(model, batch, tmp_path / "b", None, **given)
    first, second = ({p.name: p.read_text() for p in (tmp_path / n).glob("*.py")} for n in "ab")
    assert first == second and len(first) > 6
