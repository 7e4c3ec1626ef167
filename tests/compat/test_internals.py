"""The private API behind updates that come while a step is in flight."""

import pytest
import torch

from autopart.compat import internals


def test_backward_reads_a_weight_that_has_changed_with_its_version_kept():
    weight, hidden = torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)
    loss = (weight * hidden).sum()
    with torch.no_grad(), internals.keeping_versions([weight]):
        weight.mul_(3)
    loss.backward()
    assert hidden.grad.tolist() == [3, 3]


def test_a_scheduler_does_not_warn_of_an_optimizer_that_counts_as_stepped(recwarn):
    def step_scheduler(prepare):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        prepare(optimizer)
        scheduler.step()

    step_scheduler(internals.count_as_stepped)
    assert not recwarn
    with pytest.warns(UserWarning, match="before"):
        step_scheduler(lambda _: None)
