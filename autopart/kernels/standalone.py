"""The functions that are copied into the stage files that call them. They need only torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def all_hold(*tests: Tensor) -> bool:
    """Say whether all elements are true. In a trace, where none can be read, say no."""
    if torch.compiler.is_compiling():
        return False
    return all(type(test) is Tensor and not test.is_meta and test.all() for test in tests)


def is_causal_order(keys: Tensor, queries: Tensor) -> Tensor:
    """Say whether `keys <= queries` shows each token itself and all before it."""
    if keys.shape[-1] != queries.shape[-2]:
        return keys.new_zeros((), dtype=torch.bool)
    return (keys == queries.mT).all() & (keys[..., 1:] > keys[..., :-1]).all()


def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """Attention in which several heads share a key and a value.

    On a GPU only flash attention takes shared heads. Where that cannot run they are
    copied, so that the memory-efficient kernel runs and not the unfused one.
    """
    takes_shared_heads = mask is None
    if query.is_cuda:
        takes_shared_heads &= query.element_size() == 2 or torch.is_autocast_enabled()
        takes_shared_heads &= query.shape[-1] == value.shape[-1] <= 256
        if torch.cuda.is_available():
            generation, _ = torch.cuda.get_device_capability(query.device)
            takes_shared_heads &= generation >= 8  # Ampere
    if takes_shared_heads:
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    value = value.repeat_interleave(query.shape[-3] // value.shape[-3], dim=-3)
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


class ChunkedCrossEntropy(torch.autograd.Function):
    """Makes the logits for a slice of the vocabulary at a time, and again in backward.

    For each token it gives their logsumexp, the one at its label, and their sum.
    """

    @staticmethod
    def slices(tokens: int, words: int) -> list[slice]:
        most_logits = min(tokens * words // 16, 2**24)
        width = max(most_logits // tokens // 128, 1) * 128  # as tensor cores prefer
        return [slice(at, min(at + width, words)) for at in range(0, words, width)]

    @staticmethod
    def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to `total`, in one kernel where cuBLAS can also widen it."""
        can_widen = total.is_meta  # where a GPU's work is estimated
        if total.is_cuda and torch.cuda.is_available() and not torch.version.hip:
            generation, _ = torch.cuda.get_device_capability(total.device)
            can_widen = generation >= (7 if left.dtype == torch.float16 else 8)
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        elif can_widen and total.dtype == torch.float32 and total.is_contiguous():
            torch.addmm(total, left, right, torch.float32, out=total)
        else:
            total += left @ right

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        transform: Callable[[Tensor], Tensor],
        with_sum: bool,
    ) -> Tensor:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        log_total = hidden.new_full(labels.shape, -torch.inf, dtype=wide)
        at_label, summed = torch.zeros_like(log_total), torch.zeros_like(log_total)
        for words in ChunkedCrossEntropy.slices(len(hidden), len(weight)):
            offsets = None if bias is None else bias[words]
            logits = F.linear(hidden, weight[words].to(hidden.dtype), offsets)
            logits = transform(logits)
            # Not logsumexp, for which all of them would first be widened.
            peak = logits.amax(1).to(wide).clamp(min=torch.finfo(wide).min)
            own_total = (logits - peak[:, None]).exp_().sum(1)
            log_total = torch.logaddexp(log_total, peak + own_total.log())
            nearest = labels.clamp(words.start, words.stop - 1)
            picked = logits.gather(1, nearest[:, None] - words.start)[:, 0]
            at_label = picked.where(nearest == labels, at_label)
            if with_sum:
                summed += logits.sum(1, dtype=wide)
        ctx.save_for_backward(hidden, bias, labels, log_total, at_label)
        ctx.settings = weight, transform, with_sum
        return torch.stack([log_total, at_label, summed], 1)

    @staticmethod
    def backward(ctx: Any, of_terms: Tensor) -> tuple[Tensor | None, ...]:
        hidden, bias, labels, log_total, at_label = ctx.saved_tensors
        weight, transform, with_sum = ctx.settings
        of_hidden = hidden.new_zeros(hidden.shape, dtype=log_total.dtype)
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        if ctx.needs_input_grad[1] and weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        # To spare a pass over the logits, each token's factor goes into its exponent,
        # and that factor's sign onto the narrow side of the products.
        signs = (of_terms[:, :1] - of_terms[:, 1:2]).sign()
        factors, of_label, of_sum = (of_terms * signs).unbind(1)
        signs, factors = signs.to(hidden.dtype), factors.where(signs[:, 0] != 0, 1)
        shifts, signed = (log_total - factors.log())[:, None], hidden * signs
        of_label = ((at_label - log_total).exp() * factors + of_label)[:, None]
        for words in ChunkedCrossEntropy.slices(len(hidden), len(weight)):
            matrix = weight[words].to(hidden.dtype)
            product = F.linear(hidden, matrix, None if bias is None else bias[words])
            with torch.enable_grad():
                logits = transform(product.requires_grad_())
            gradient = logits - shifts
            if logits.dtype == gradient.dtype or logits.is_cpu:
                gradient = gradient.exp_().to(logits.dtype)
            else:  # a GPU narrows the result in the same kernel
                gradient = torch.exp(gradient, out=torch.empty_like(logits))
            nearest = labels.clamp(words.start, words.stop - 1)
            index, is_here = nearest[:, None] - words.start, (nearest == labels)[:, None]
            own = of_label.to(gradient.dtype).where(is_here, gradient.gather(1, index))
            gradient.scatter_(1, index, own)
            if with_sum:
                gradient += of_sum[:, None]
            (gradient,) = torch.autograd.grad(logits, product, gradient)
            if ctx.needs_input_grad[0]:
                ChunkedCrossEntropy.add_product(of_hidden, gradient, matrix)
            if ctx.needs_input_grad[1]:
                ChunkedCrossEntropy.add_product(weight.grad[words], gradient.T, signed)
            if of_bias is not None:
                of_bias[words] = (signs.T @ gradient)[0]
        return of_hidden.to(hidden.dtype) * signs, None, of_bias, None, None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def loss_terms(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    transform: Callable[[Tensor], Tensor] = lambda logits: logits,
    dtype: torch.dtype | None = None,
    start: int = 0,
    with_sum: bool = False,
    in_chunks: bool = True,
) -> Tensor:
    """Return what the loss needs of `transform(F.linear(hidden, weight, bias))`.

    `weight` has the words from `start` on. The product is taken in `dtype`. In chunks,
    backward adds to `weight.grad` itself, since a new gradient for each microbatch
    would take as much memory as the logits.
    """
    hidden = hidden.reshape(-1, hidden.shape[-1]).to(dtype or hidden.dtype)
    if bias is not None:
        bias = bias.flatten()[start : start + len(weight)].to(hidden.dtype)
    own = labels.flatten() - start
    if in_chunks:
        terms = ChunkedCrossEntropy.apply(hidden, weight, bias, own, transform, with_sum)
        return terms.view(*labels.shape, 3)
    logits = transform(F.linear(hidden, weight.to(hidden.dtype), bias))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    nearest = own.clamp(0, len(weight) - 1)
    at_label = logits.gather(1, nearest[:, None])[:, 0].where(nearest == own, 0)
    summed = logits.sum(1) if with_sum else torch.zeros_like(at_label)
    return torch.stack([logits.logsumexp(1), at_label, summed], 1).view(*labels.shape, 3)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def loss_from_terms(
    slices: Sequence[Tensor],
    labels: Tensor,
    words: int,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return each token's cross-entropy, from the terms of each slice of the words."""
    counts = labels != ignore_index
    # The lookup fails on a label outside the vocabulary, as in torch's own loss.
    known = torch.arange(words, device=labels.device)
    known.index_select(0, labels.where(counts, 0).flatten())
    log_totals, at_label, summed = torch.stack(list(slices)).unbind(-1)
    losses = log_totals.logsumexp(0) - at_label.sum(0) * (1 - label_smoothing)
    return (losses - summed.sum(0) * (label_smoothing / words)).where(counts, 0)


@torch.compiler.disable  # type: ignore[untyped-decorator]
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
    """Return each token's loss under `transform(F.linear(hidden, weight, bias))`."""
    with_sum = bool(label_smoothing)
    terms = loss_terms(hidden, weight, labels, bias, transform, dtype, with_sum=with_sum)
    return loss_from_terms([terms], labels, len(weight), ignore_index, label_smoothing)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def embedding_slice(
    tokens: Tensor, weight: Tensor, start: int, words: int, padding_idx: int | None = None
) -> Tensor:
    """Look up the tokens that are among `weight`'s words, and give zeros for the rest."""
    # The first lookup fails on a token outside the vocabulary, as nn.Embedding does.
    rows = F.embedding(tokens, torch.arange(words, device=tokens.device)[:, None] - start)
    is_here = (rows >= 0) & (rows < len(weight))
    padding = None if padding_idx is None else padding_idx - start
    return F.embedding(rows.where(is_here, 0)[..., 0], weight, padding).where(is_here, 0)


def sum_of_slices(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def logits_slice(
    hidden: Tensor, weight: Tensor, loss_only: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the logits of `weight`'s words, or none at all if only the loss is needed."""
    hidden, weight = hidden.detach(), weight.detach()[: 0 if loss_only else None]
    return F.linear(hidden.to(dtype or hidden.dtype), weight.to(dtype or hidden.dtype))


def joined_logits(slices: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    logits = torch.cat(list(slices), -1)
    return logits if bias is None else logits + bias.to(logits.dtype)
