import torch
from torch.utils.flop_counter import FlopCounterMode

from autopart.compat import suspending
from tests.support import models


def test_the_callers_modes_are_left_and_then_entered_again():
    with torch.device("meta"), FlopCounterMode(display=False) as counter, torch.inference_mode():
        with suspending.outside_callers_modes():
            inside = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        assert (inside.is_cpu, inside.requires_grad, counter.get_total_flops()) == (True, True, 0)
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).is_meta
    assert counter.get_total_flops()


def test_only_the_hooks_that_ask_for_an_input_gradient_are_passed_over():
    model, seen = models.llama(1).requires_grad_(False), []
    embedding, ids = model.get_input_embeddings(), torch.zeros(1, 2, dtype=torch.long)
    model.enable_input_require_grads()
    embedding.register_forward_hook(own := lambda _, __, output: seen.append(output.requires_grad))
    assert suspending.hooks_of(embedding) == [own]
    with suspending.without_input_gradient_hooks(model):
        embedding(ids)
    embedding(ids)
    assert seen == [False, True]
