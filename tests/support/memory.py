"""The bytes of live tensors that this thread's ops have made."""

import weakref

import torch

from autopart.compat.internals import TorchDispatchMode, tree_leaves


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {t.untyped_storage() for t in tree_leaves(args) if isinstance(t, torch.Tensor)}
        made = {t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)}
        self.storages |= made - given
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result
