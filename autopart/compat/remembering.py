"""The base of an opaque module that keeps something between calls. Stage files hold a copy."""

from typing import Any

import torch
from torch import nn


class Remembering(nn.Module):
    """Keeps all that `forward` changes in `remembered`, which each call replaces.

    So the buffers stay those that were loaded, and a call can be made again from where it began.
    """

    remembered: dict[tuple[str, str, bool], Any] | None = None  # by path, name and "is a buffer"

    def forward(self, *args: Any, first_tensors: Any = None, **kwargs: Any) -> Any:
        """`first_tensors` are the attributes that hold a tensor before any call, by full name."""
        holders: dict[tuple[str, bool], dict[str, Any]] = {}
        for path, part in self.named_modules():
            holders[path, False], holders[path, True] = vars(part), part._buffers
        before = {key: dict(holder) for key, holder in holders.items()}
        start = self.remembered
        if start is None:
            own = vars(nn.Module())
            start = {
                (path, name, is_buffer): item
                for (path, is_buffer), holder in before.items()
                for name, item in holder.items()
                if type(item) in (dict, list) and name not in own
            }
            for full_name, tensor in (first_tensors or {}).items():
                path, _, name = full_name.rpartition(".")
                start[path, name, False] = tensor
        given = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor)]
        try:
            for (path, name, is_buffer), item in start.items():
                if isinstance(item, torch.Tensor) and given:
                    item = item.to(given[0].device)
                holders[path, is_buffer][name] = item.copy() if type(item) in (dict, list) else item
            output = super().forward(*args, **kwargs)
            remembered = {
                (path, name, is_buffer): item
                for (path, is_buffer), holder in holders.items()
                for name, item in holder.items()
                if before[path, is_buffer].get(name, holder) is not item
            }
        finally:
            for key, holder in holders.items():
                for name in holder.keys() - before[key].keys():
                    del holder[name]
                holder.update(before[key])
        if not any(tensor.is_meta for tensor in given):
            self.remembered = remembered
        return output
