"""Stage 1 of 2 of Causal, on device 1: narrow, head.

Takes    x            float32 [batch, seq, 4]     from stage 0
         labels       int64 [batch, seq]          from the batch
         label_count  int64 []                    from totals.py
Returns  logits       float32 [batch, seq, 4096]  to the caller
         loss         float32 []                  to the caller
8.2K parameters. Predicted: 2.85 ms forward, 2.02 ms backward.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ChunkedCrossEntropy(torch.autograd.Function):
    """Makes the logits for a slice of the vocabulary at a time, and again in backward."""

    @staticmethod
    def slices(tokens: int, words: int) -> list[slice]:
        most_logits = min(tokens * words // 16, 2**24)
        width = max(most_logits // tokens // 128, 1) * 128  # as tensor cores prefer
        return [slice(at, min(at + width, words)) for at in range(0, words, width)]

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        transform: Callable[[Tensor], Tensor],
        smoothing: float,
    ) -> Tensor:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        log_total = hidden.new_full(labels.shape, -torch.inf, dtype=wide)
        expected = torch.zeros_like(log_total)  # the logit under the smoothed label
        for words in ChunkedCrossEntropy.slices(len(hidden), len(weight)):
            offsets = None if bias is None else bias[words]
            logits = F.linear(hidden, weight[words].to(hidden.dtype), offsets)
            logits = transform(logits)
            # Not logsumexp, for which all of them would first be widened.
            peak = logits.amax(1).to(wide).clamp(min=torch.finfo(wide).min)
            own_total = (logits - peak[:, None]).exp_().sum(1)
            log_total = torch.logaddexp(log_total, peak + own_total.log())
            nearest = labels.clamp(words.start, words.stop - 1)
            picked = logits.gather(1, nearest[:, None] - words.start)[:, 0].to(wide)
            expected += picked.where(nearest == labels, 0) * (1 - smoothing)
            if smoothing:
                expected += logits.sum(1, dtype=wide) * (smoothing / len(weight))
        ctx.save_for_backward(hidden, bias, labels, log_total)
        ctx.settings = weight, transform, smoothing
        return log_total - expected

    @staticmethod
    def backward(ctx: Any, of_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, bias, labels, log_total = ctx.saved_tensors
        weight, transform, smoothing = ctx.settings
        of_hidden = torch.zeros_like(hidden, dtype=log_total.dtype)
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        if ctx.needs_input_grad[1] and weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        for words in ChunkedCrossEntropy.slices(len(hidden), len(weight)):
            matrix = weight[words].to(hidden.dtype)
            product = F.linear(hidden, matrix, None if bias is None else bias[words])
            with torch.enable_grad():
                logits = transform(product.requires_grad_())
            gradient = (logits - log_total[:, None]).exp_()
            nearest = labels.clamp(words.start, words.stop - 1)
            at_label = (nearest == labels).to(gradient.dtype) * (smoothing - 1)
            gradient.scatter_add_(1, nearest[:, None] - words.start, at_label[:, None])
            if smoothing:
                gradient -= smoothing / len(weight)
            gradient *= of_losses[:, None]
            (gradient,) = torch.autograd.grad(
                logits, product, gradient.to(logits.dtype)
            )
            if ctx.needs_input_grad[0]:
                of_hidden += gradient @ matrix
            if ctx.needs_input_grad[1]:
                weight.grad[words].add_(gradient.T @ hidden)
            if of_bias is not None:
                of_bias[words] = gradient.sum(0)
        return of_hidden.to(hidden.dtype), None, of_bias, None, None, None


@torch.compiler.disable
def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    transform: Callable[[Tensor], Tensor] = lambda logits: logits,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return each token's loss under `transform(F.linear(hidden, weight, bias))`.

    The product is taken in `dtype`. Backward adds to `weight.grad` itself, since a new
    gradient for each microbatch would take as much memory as the logits.
    """
    hidden = hidden.reshape(-1, hidden.shape[-1]).to(dtype or hidden.dtype)
    bias = None if bias is None else bias.flatten().to(hidden.dtype)
    counts = labels != ignore_index
    # The lookup fails on a label outside the vocabulary, as F.cross_entropy does.
    words = torch.arange(len(weight), device=labels.device)
    words = words.index_select(0, labels.where(counts, 0).flatten())
    losses = ChunkedCrossEntropy.apply(
        hidden, weight, bias, words, transform, label_smoothing
    )
    return losses.view(labels.shape).where(counts, 0)


class Stage1(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.narrow = nn.Linear(4, 2)
        self.head = nn.Linear(2, 4096, bias=False)

    def forward(
        self, x: Tensor, labels: Tensor, label_count: Tensor, loss_only: bool
    ) -> tuple[Tensor, Tensor]:
        batch, seq = x.shape[:2]
        logits = None
        narrow = self.narrow(x)
        in_chunks = loss_only and batch * seq > 2
        if not in_chunks:
            logits = self.head(narrow)
        reshape = labels.reshape(-1)
        if not in_chunks:
            loss_sum = F.cross_entropy(
                logits.reshape(-1, 4096), reshape, reduction="sum"
            )
        else:
            loss_sum = chunked_cross_entropy(narrow, self.head.weight, reshape).sum()
        return logits, loss_sum / label_count
