"""Gradients that are sparse, as those of `nn.Embedding(sparse=True)` are."""

from torch import Tensor


def elements_of(gradient: Tensor) -> Tensor:
    """Return a dense tensor with the gradient's norm. A sparse one may list a place many times."""
    return gradient.coalesce().values() if gradient.is_sparse else gradient
