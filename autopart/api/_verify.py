"""`autopart.verify`: a bundle against the original model."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart.api.options import Capturing, Workload
from autopart.api.preparation import original_of
from autopart.ir.files import StrPath
from autopart.ir.verdict import Verdict
from autopart.report.progress import step

if TYPE_CHECKING:
    from torch import nn

    from autopart.frontend.batches import Batch


def verify(
    folder: StrPath,
    model: nn.Module | StrPath | None = None,
    batch: Batch | None = None,
    *,
    loss_fn: Any = None,
    weights: StrPath | None = None,
    timeout: float = 600.0,
    progress: bool = False,
) -> Verdict:
    """Run a bundle on real processes and compare it with the original model.

    By default the original is the bundle's recorded source. The verdict is true if they match.
    """
    from autopart.apps.verify import verifier
    from autopart.frontend import sources
    from autopart.ops import autocast
    from autopart.runtime.engine.calls import check_autocast
    from autopart.runtime.loading.bundle import Bundle

    bundle, original = Bundle(folder), None
    if isinstance(model, str | os.PathLike):
        named = sources.source_named(os.fspath(model))
        recorded = bundle.source if bundle.source.task and named.kind != "function" else named
        source = replace(
            recorded,
            kind=named.kind,
            location=named.location,
            revision="",
            dtype=bundle.source.dtype,
        )
        original = sources.build(source, weights=True)
    elif model is not None:
        original = original_of(model, batch, Workload(), Capturing(loss_fn), False)
    check_autocast(bundle.interface)
    with autocast.turned_off():  # the backward passes must not run under the caller's
        return verifier.verify(
            bundle, original, os.fspath(weights or ""), timeout, lambda text: step(text, progress)
        )
