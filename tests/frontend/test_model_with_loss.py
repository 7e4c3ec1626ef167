import torch
import transformers

from autopart.frontend.model_with_loss import ModelWithLoss

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_a_model_whose_inner_config_asks_for_a_cache_is_called_without_one():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=16, **SIZES),
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES),
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    batch = {"input_ids": torch.ones(1, 3, dtype=torch.long)}
    assert model(**batch).past_key_values is not None
    output, _ = ModelWithLoss(model, None, batch).call(batch)
    assert output.past_key_values is None
