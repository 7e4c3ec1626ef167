import pytest
import torch

from autopart.compat.transformers_generation import with_loop
from tests.support import models


@pytest.mark.parametrize("beams", [1, 2])
def test_the_loop_gets_the_prepared_call_and_the_model_stays_as_it_was(beams):
    model, tokens = models.gpt2(1).eval(), torch.tensor([[5, 6]])
    stand_in = with_loop(model, lambda _, ids, **given: (ids, given), torch.device("cpu"))
    ids, given = stand_in.generate(
        tokens, max_new_tokens=2, num_beams=beams, repetition_penalty=2.0
    )
    assert ids.tolist() == [[5, 6]] * beams and given["generation_config"].max_length == 4
    assert len(given["logits_processor"]) == 1 and given["stopping_criteria"].max_length == 4
    assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
