"""Devices that are not there. An op on fake tensors raises if its operands are on two."""

import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from autopart.frontend.batches import map_leaves
from autopart.runtime.loading.tensors import slots_of


def faked(model, device_of):
    """Put each of the model's tensors on `device_of(name)`, and return the mode to run it in."""
    mode, made = FakeTensorMode(allow_non_fake_inputs=True), {}
    with mode:
        for slot in slots_of(model):
            real = slot.tensor
            if real not in made:
                fake = torch.empty(real.shape, dtype=real.dtype, device=device_of(slot.name))
                is_parameter = isinstance(real, nn.Parameter)
                made[real] = nn.Parameter(fake, real.requires_grad) if is_parameter else fake
                made[made[real]] = made[real]
            slot.put(made[real])
    return mode


def fake_batch(batch, device):
    def fake(_, leaf):
        is_tensor = isinstance(leaf, torch.Tensor)
        return torch.empty(leaf.shape, dtype=leaf.dtype, device=device) if is_tensor else leaf

    return map_leaves(fake, batch)
