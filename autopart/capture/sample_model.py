"""A model that does each thing that capture needs torch's private parts to notice."""

from typing import Any

import torch
from torch import Tensor, nn

from autopart.capture.model import pieces
from autopart.capture.opaque.selection import ProbeNeeded


class Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()


class SampleModel(nn.Module):
    def __init__(self, noticed: dict[str, bool]) -> None:
        super().__init__()
        # Not `nn.Linear`'s own initialisation, which would draw from the user's generator.
        self.layer = nn.Linear(2, 2, device="meta")
        self._report = noticed.__setitem__

    def _apply(self, *args: Any, **kwargs: Any) -> "SampleModel":
        self._report("Module.to", False)
        return self

    def forward(self, x: Tensor) -> Tensor:
        self._report("Module.to", True)
        self.to(x.device)
        self._report("len of a tensor", isinstance(len(x), torch.SymInt))
        self._report("a tensor's device", x.is_cuda and x.device.type == "cuda")
        self._report("tolist", False)
        self._report("tolist", pieces.is_tensors(x.split(x[:, 0].long().tolist())))
        self._report("an autograd.Function", False)
        try:
            Unchanged.apply(x)
        except ProbeNeeded:
            self._report("an autograd.Function", True)
        with torch.autocast("cuda", torch.bfloat16):
            self._report("a question about autocast", not torch.is_autocast_enabled("cpu"))
            result = self.layer(x).t()
        if x.shape[0] == 1 or x.sum() > 0:
            return -result
        return result
