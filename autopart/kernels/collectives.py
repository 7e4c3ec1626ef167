"""The functions that are copied into the stage files of a tensor-parallel plan.

Each one's backward is its exact adjoint, given that the gradient of a value which all ranks have is
the sum of theirs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


class TensorParallel(torch.autograd.Function):
    """Redistributes a tensor among the ranks that share this stage. Set `mesh` to those."""

    mesh: DeviceMesh

    @staticmethod
    def move(tensor: Tensor, source: Placement, target: Placement) -> Tensor:
        mesh = TensorParallel.mesh
        spread = DTensor.from_local(tensor.detach().contiguous(), mesh, [source])
        return spread.redistribute(mesh, [target]).to_local().contiguous().detach()

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Placement, target: Placement) -> Tensor:
        ctx.backwards = (
            Partial() if target.is_replicate() else target,
            Replicate() if source.is_partial() else source,
        )
        return TensorParallel.move(tensor, source, target)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return TensorParallel.move(gradient, *ctx.backwards), None, None


def padded(tensor: Tensor, axis: int) -> Tensor:
    """Repeat the last token until the ranks can have as many each. Zeros could give NaN."""
    length = tensor.shape[axis]
    if not (missing := -length % TensorParallel.mesh.size()):
        return tensor
    return torch.cat([tensor, *[tensor.narrow(axis, length - 1, 1)] * missing], axis)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def scatter_sequence(term: Tensor, axis: int) -> Tensor:
    """Sum the ranks' terms, and return this rank's tokens of the sum."""
    return TensorParallel.apply(padded(term, axis), Partial(), Shard(axis))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def gather_sequence(tokens: Tensor, axis: int, length: int) -> Tensor:
    """Join all ranks' tokens."""
    joined = TensorParallel.apply(tokens, Shard(axis), Replicate())
    return joined if joined.shape[axis] == length else joined.narrow(axis, 0, length).contiguous()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def sum_over_ranks(term: Tensor) -> Tensor:
    return TensorParallel.apply(term, Partial(), Replicate())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def from_first_rank(value: Any) -> Any:
    """Give all ranks the first one's result of a random op, or of opaque code."""
    if not isinstance(value, Tensor):
        return value
    is_first = torch.full((), TensorParallel.mesh.get_local_rank() == 0, device=value.device)
    term = value.to(torch.uint8) if value.dtype == torch.bool else value
    return sum_over_ranks(term.where(is_first, 0)).to(value.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def own_tokens(whole: Tensor, axis: int) -> Tensor:
    """Return this rank's tokens of a value that all ranks have."""
    mesh = TensorParallel.mesh
    own = padded(whole, axis).tensor_split(mesh.size(), axis)[mesh.get_local_rank()]
    return own.clone(memory_format=torch.contiguous_format)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def own_features(
    whole: Tensor, axis: int, sections: Sequence[int], start: int | None = None
) -> Tensor:
    """Return this rank's part of each section of an axis, or of its stretch from `start`."""
    if start is not None:
        whole = whole.narrow(axis, start, sum(sections))
    mesh, groups = TensorParallel.mesh, whole.unflatten(axis, (-1, sum(sections)))
    own = [
        section.chunk(mesh.size(), axis + 1)[mesh.get_local_rank()]
        for section in groups.split(list(sections), axis + 1)
    ]
    return torch.cat(own, axis + 1).flatten(axis, axis + 1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_own_tokens(
    loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any
) -> Tensor:
    """Run a head with its loss on this rank's tokens, and return the result for all tokens."""
    hidden = own_tokens(hidden.reshape(-1, hidden.shape[-1]), 0)
    found = loss(hidden, weight, own_tokens(labels.flatten(), 0), **options)
    return gather_sequence(found, 0, labels.numel()).unflatten(0, labels.shape)
