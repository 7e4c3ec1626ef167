import torch
from torch import nn

from autopart.runtime.engine.ports import HostCopies


def test_a_host_copy_follows_its_buffer(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)  # as from a GPU
    loss = nn.CrossEntropyLoss(weight := torch.ones(2))
    (copies := HostCopies(loss)).refresh()
    first = loss.weight
    copies.refresh()
    assert loss.weight is first is not weight
    weight.copy_(torch.tensor([2.0, 3.0]))
    copies.refresh()
    assert loss.weight.tolist() == [2, 3]
