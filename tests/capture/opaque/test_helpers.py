"""Functions and methods that read values in a stack's own `forward`."""

import pytest
import torch
from torch import nn

import autopart
from autopart.capture import capture
from autopart.errors import CaptureError
from tests.support import models
from tests.support.parity import assert_loaded_matches, assert_tidy, split

pytestmark = pytest.mark.filterwarnings("ignore::autopart.AutopartWarning")


def positions_in(lengths):
    assert lengths.min() > 1  # which numbers that are drawn do not pass
    return torch.cat([torch.arange(n, device=lengths.device) for n in lengths.tolist()])


class Packed(nn.Module):
    """Sequences that lie end to end."""

    def __init__(self):
        super().__init__()
        self.blocks, self.step = nn.ModuleList(models.Block(4) for _ in range(3)), 2

    def positions(self, lengths):
        return positions_in(lengths)

    def forward(self, x, lengths):
        positions = self.positions(lengths)
        for block in self.blocks:
            x = block(x) + positions[:, None].sin()
        return x.square().mean()


class WithMethod(Packed):
    def positions(self, lengths):
        return torch.tensor([self.step * i for n in lengths.tolist() for i in range(n)])


class WithCounter(Packed):
    def positions(self, lengths):
        self.step += 1
        return torch.tensor([self.step * i for n in lengths.tolist() for i in range(n)])


def packed(*lengths):
    return {"x": torch.randn(sum(lengths), 4), "lengths": torch.tensor(lengths)}


@pytest.mark.parametrize("cls", [Packed, WithMethod])
def test_a_helper_that_reads_lengths_is_opaque_and_the_stack_is_split(cls, tmp_path):
    model, folder = cls(), tmp_path / "b"
    split(model, packed(3, 3), folder, 3, cut_before=["blocks.1", "blocks.2"])
    assert_loaded_matches(folder, model, packed(2, 6, 3))
    assert_tidy(folder)
    with pytest.raises(RuntimeError, match="unexpected shape"):
        autopart.load(folder, model.state_dict())(torch.randn(5, 4), torch.tensor([2, 2]))


def test_a_method_that_changes_its_module_is_refused():
    with pytest.raises(CaptureError, match="values in a tensor"):
        capture(WithCounter(), packed(3, 3))
