"""Seeing which attention a step asks for, and how large its tensors get."""

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from autopart.compat import internals

_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class AttentionCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            defaults = {"attn_mask": None, "is_causal": False, "enable_gqa": False}
            self.calls.append(defaults | dict(zip(_ATTENTION, args, strict=False)) | (kwargs or {}))
        return func(*args, **kwargs or {})

    def kinds(self):
        """Return for each call whether it has a mask, is causal and shares heads."""
        return [(c["attn_mask"] is not None, c["is_causal"], c["enable_gqa"]) for c in self.calls]


class Shapes(internals.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.made.update((t.dtype, tuple(t.shape)) for t in internals.tensors_in(result))
        return result
