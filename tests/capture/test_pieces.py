"""Lists of tensors whose length is a size of the inputs."""

import pytest
import torch
from torch import nn

import autopart
from autopart.errors import InputError
from tests.support.parity import assert_loaded_matches, assert_pipeline_matches, split

pytestmark = pytest.mark.filterwarnings("ignore:Rows of a batch")


class Cutting(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layers, self.function = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), function

    def forward(self, x, lengths):
        pieces, joined = self.function(self.layers[0](x), lengths)
        return {"loss": self.layers[1](joined).square().mean(), "pieces": pieces}


def batch(rows):
    return {"x": torch.randn(rows, 3, 4), "lengths": torch.full((rows,), 3)}


def listed(x, lengths):
    pieces = list(x)
    assert isinstance(pieces, list)
    return pieces, torch.cat(pieces, dim=0)


def stacked(x, lengths):
    pieces = tuple(x)
    return pieces, torch.stack(pieces)


def by_lengths(x, lengths):
    pieces = x.flatten(0, 1).split(lengths.tolist())
    return pieces, torch.cat(pieces)


@pytest.mark.parametrize("function", [listed, stacked, by_lengths])
def test_pieces_that_are_only_joined_or_returned_fix_no_size(function, tmp_path):
    model = Cutting(function)
    split(model, batch(2), tmp_path / "b")
    assert_loaded_matches(tmp_path / "b", model, batch(3))
    assert_pipeline_matches(tmp_path / "b", model, batch(6))
    assert "list" not in globals() and "tuple" not in globals()


def reversed_in_place(x, lengths):
    pieces = list(x)
    pieces.reverse()
    return pieces, torch.cat(pieces).cumsum(0)


def appended_to(x, lengths):
    pieces = [x[0]] + list(x)  # noqa: RUF005
    return pieces, torch.cat(pieces)


def joined_sideways(x, lengths):
    pieces = list(x)
    return pieces, torch.cat(pieces, 1)[:, -4:]


@pytest.mark.filterwarnings("ignore:The model runs only")
@pytest.mark.parametrize("function", [reversed_in_place, appended_to, joined_sideways])
def test_any_other_use_sees_the_real_pieces_and_fixes_their_number(function, tmp_path):
    model = Cutting(function)
    split(model, batch(2), tmp_path / "b")
    assert_loaded_matches(tmp_path / "b", model, batch(2))
    with pytest.raises(InputError, match="fixes axis 0"):
        autopart.load(tmp_path / "b", model.state_dict())(**batch(3))
