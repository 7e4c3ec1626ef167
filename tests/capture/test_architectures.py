"""One model of each kind. `make zoo` runs many more."""

import copy

import peft
import pytest
import torch
import transformers

import autopart
from tests.support import models, wider_zoo, zoo
from tests.support.parity import assert_loaded_matches, assert_pipeline_matches, assert_tidy, split

pytestmark = [pytest.mark.end_to_end, pytest.mark.filterwarnings("ignore:.*not standalone")]


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("causal-lm", "mixtral"),
        ("causal-lm", "mamba"),
        ("masked-lm", "bert"),
        ("image-classification", "convnext"),
    ],
)
def test_an_architecture_matches_and_its_rows_stay_apart(task, name, tmp_path):
    assert not zoo.assert_matches(task, name, tmp_path / "b").coupled


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "clip", "DiTTransformer2DModel"])
@pytest.mark.filterwarnings("ignore:.*does not line up with the rows")
def test_a_model_of_images_matches(name, tmp_path):
    plan = wider_zoo.assert_matches(name, tmp_path / "b")
    assert plan.gathers == bool(plan.coupled) == (name == "clip")


def test_longformer_with_padding_and_changing_global_attention(tmp_path):
    def batch(rows, length, places):
        chosen = torch.zeros(rows, length, dtype=torch.long)
        for place in places:
            chosen[place] = 1
        return zoo.batch("masked-lm", rows, length, length) | {"global_attention_mask": chosen}

    model = zoo.build("masked-lm", "longformer")
    plan = split(model, batch(2, 12, [(0, 0), (1, 0)]), tmp_path / "b", 3)
    assert not plan.coupled
    holding_layers = [
        path
        for path in (tmp_path / "b").glob("stage_*")
        if "OriginalLongformerSelf" in path.read_text()
    ]
    assert len(holding_layers) >= 3
    for other in (batch(3, 8, []), batch(4, 9, [(0, 0), (0, 3), (2, 1)]), batch(1, 14, [(0, 2)])):
        assert_pipeline_matches(tmp_path / "b", model, other)
        assert_loaded_matches(tmp_path / "b", model, other)


def test_a_routers_balancing_loss_is_announced(tmp_path):
    config = copy.deepcopy(zoo.build("causal-lm", "mixtral").config)
    config.update({"output_router_logits": True, "num_hidden_layers": 1})
    with pytest.warns(autopart.AutopartWarning, match="gradient accumulation"):
        split(
            transformers.MixtralForCausalLM(config), zoo.batch("causal-lm", 2, 8, 0), tmp_path / "b"
        )


def test_lora_trains_only_its_adapters(tmp_path):
    settings = peft.LoraConfig(
        r=2,
        target_modules=["q_proj", "v_proj"],
        lora_dropout=0.1,
        init_lora_weights=False,
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(models.llama(2), settings)
    split(model, models.tokens(2, 8), tmp_path / "b", 3)
    assert_pipeline_matches(tmp_path / "b", model, models.tokens(5, 6))
    assert_loaded_matches(tmp_path / "b", model, models.tokens(1, 9))
    assert_tidy(tmp_path / "b")
