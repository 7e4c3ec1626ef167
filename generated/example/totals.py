"""What is counted or decided for the whole batch, before it is split.

Each mean in the loss divides by a count, so the microbatches' losses add up to the batch's.

Takes    labels       int64 [batch, target]  from the batch
Returns  label_count  int64 []               to stage 1

To run it alone, given those arguments:

    from totals import Totals

    totals = Totals().eval()  # or .train()
    label_count = totals(labels)
"""

from torch import Tensor, nn


class Totals(nn.Module):
    def forward(self, labels: Tensor | None) -> Tensor | None:
        if labels is not None:
            label_count = (labels.reshape(-1) != -100).sum()
        else:
            label_count = None
        return label_count
