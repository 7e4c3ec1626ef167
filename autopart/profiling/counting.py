"""Counting the FLOPs, the memory traffic and the temporary memory of the kernels that run."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopart.compat import internals
from autopart.compat.op_accounting import flops_of, sparse_parts
from autopart.ir.hardware import Work

_GATHERS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_SCATTERS = ("index_add_", "index_put_")  # which touch only as many elements as they are given


class _Counter(internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = Work()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.addmm.dtype_out and args[0].is_meta:
            result = kwargs["out"]  # torch 2.11 has no meta kernel for it
        else:
            result = func(*args, **kwargs)
        operands, results = _stored((args, kwargs)), _stored(result)
        known = {internals.storage_key(operand) for operand in operands}
        fresh = [item for item in results if internals.storage_key(item) not in known]
        for storage in (item.untyped_storage() for item in fresh):
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)

        name = func.overloadpacket.__name__
        writes = fresh or name.endswith("_") or "out" in kwargs
        if writes and "empty" not in name:
            is_scatter = name in _SCATTERS or (name == "add_" and _is_sparse(args[1]))
            written = sum(map(dense_bytes, operands[-1:] if is_scatter else results))
            sources = operands[:-1] if "out" in kwargs else operands
            read = written if name in _GATHERS else sum(map(dense_bytes, sources))
            read = 2 * written if is_scatter else read
            self.work += Work(flops_of(func, args, kwargs, result), read + written, 1)
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def _is_sparse(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_sparse


def _stored(tree: Any) -> list[Tensor]:
    """Return the tensors in a tree, with a sparse one's indices and values in its place."""
    tensors = internals.tensors_in(tree)
    return [part for t in tensors for part in (sparse_parts(t) if t.is_sparse else [t])]


def count(run: Callable[[], Any] | None) -> tuple[Work, int]:
    """Return the work of a function, and the most bytes that it has allocated at once."""
    if run is None:
        return Work(), 0
    with _Counter() as counter:
        run()
    return counter.work, counter.peak


def dense_bytes(tensor: Tensor) -> int:
    """Return the size of a tensor, not counting the repeats of an expanded axis."""
    stored = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(stored) * tensor.element_size()
