"""What is counted over the whole batch, before it is split into microbatches.

Each mean in the loss divides by one of these, so the microbatches' losses add up to the batch's.
"""

from torch import Tensor, nn


class Totals(nn.Module):
    def forward(self, labels: Tensor) -> Tensor:
        return (labels.flatten() != -100).sum()
