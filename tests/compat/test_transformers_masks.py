import pytest
import torch
from transformers import masking_utils

from autopart.compat.transformers_masks import broadcasting_masks


def mask_of(overlay):
    function = masking_utils.or_masks(masking_utils.causal_mask_function, overlay)
    sizes = {"batch_size": 2, "q_length": 4, "kv_length": 4, "allow_is_causal_skip": False}
    return masking_utils.sdpa_mask(**sizes, mask_function=function, use_vmap=True)


def test_only_transformers_own_overlays_are_broadcast(monkeypatch):
    own = masking_utils.sliding_window_bidirectional_overlay(1)
    expected = mask_of(own)
    monkeypatch.setattr(torch, "vmap", None)
    with broadcasting_masks():
        assert mask_of(own).equal(expected)
        with pytest.raises(TypeError, match="not callable"):
            mask_of(lambda batch, head, query, key: query == key)
