"""What is counted or decided for the whole batch, before it is split.

Each mean in the loss divides by a count, so the microbatches' losses add up to the batch's.
"""

import torch
from torch import Tensor, nn


def all_hold(*tests: Tensor) -> bool:
    """Say whether all elements are true. In a trace, where none can be read, say no."""
    if torch.compiler.is_compiling():
        return False
    return all(
        type(test) is Tensor and not test.is_meta and test.all() for test in tests
    )


def is_causal_order(keys: Tensor, queries: Tensor) -> Tensor:
    """Say whether `keys <= queries` shows each token itself and all before it."""
    if keys.shape[-1] != queries.shape[-2]:
        return keys.new_zeros((), dtype=torch.bool)
    return (keys == queries.mT).all() & (keys[..., 1:] > keys[..., :-1]).all()


class Totals(nn.Module):
    def forward(self, input_ids: Tensor, labels: Tensor) -> tuple[bool, Tensor]:
        seq = input_ids.shape[1]
        device = input_ids.device
        at = torch.arange(seq, device=device)
        needs_mask = not all_hold(
            is_causal_order(at[None], at[:, None]), (input_ids >= 0)[:, None, None]
        )
        label_count = (labels.reshape(-1) != -100).sum()
        return needs_mask, label_count
