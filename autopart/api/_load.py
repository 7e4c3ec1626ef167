"""`autopart.load`: a bundle in one process, as a module that stands in for the original."""

import torch
from torch import nn

from autopart.api.widening import Widening
from autopart.errors import AutopartError
from autopart.frontend.checkpoints import Weights
from autopart.ir.files import StrPath
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.local.sequential import loaded_model


def load(
    folder: StrPath, weights: Weights | None = None, device: torch.device | str = "cpu"
) -> nn.Module:
    """Return a module with the original's signature, outputs and parameter names.

    `weights` is a state dict, a checkpoint's path or a hub id, and is copied. By default it is the
    source that the bundle records. The module starts in the mode that the original was in.
    """
    bundle = Bundle(folder)
    bundle.check_runs_forward()
    if bundle.plan.divides_stages:
        raise AutopartError(
            f"Under {bundle.plan.layout_flags[-1]} the stages hold parts of weights, so they "
            "cannot stand in for the model in one process. Use autopart.Pipeline."
        )
    return loaded_model(bundle, weights, device, Widening(bundle).bundle_for)
