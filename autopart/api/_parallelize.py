"""`autopart.parallelize`: a model spread over the devices of one process."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopart.api._partition import partition
from autopart.errors import AutopartError
from autopart.ir.files import StrPath
from autopart.ir.targets import ONE_PROCESS

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import device, nn

    from autopart.frontend.batches import Batch
    from autopart.frontend.checkpoints import Weights


def parallelize(
    model: nn.Module,
    batch: Batch,
    devices: Sequence[device | str | int] | None = None,
    *,
    weights: Weights | None = None,
    out: StrPath | None = None,
    **options: Any,
) -> nn.Module:
    """Return a copy of the model that runs over several devices, in this one process.

    `batch` is one microbatch. `devices` are by default all GPUs. `weights` replace the model's own,
    and `out` keeps the bundle. `options` are those of `partition`.
    """
    from torch import nn

    from autopart.api.recapture import bundle_for_call
    from autopart.runtime.loading.bundle import Bundle
    from autopart.runtime.local import drop_in
    from autopart.runtime.local.configuration import checkpointed_modules, without_checkpointing
    from autopart.runtime.local.staged_calls import Spread

    if not isinstance(model, nn.Module):
        raise AutopartError(f"parallelize takes a torch.nn.Module, not a {type(model).__name__}.")
    if hasattr(model, "autopart_plan"):
        raise AutopartError("This model is spread over devices already. Give the original.")
    if "target" in options or "loss_fn" in options:
        raise AutopartError("parallelize takes no target and no loss_fn: your own loop trains it.")
    if options.pop("generate", False):  # any model can, so this only spares it a plan for training
        options["inference"] = True
        options.pop("max_new_tokens", None)
    if weights is None and any(parameter.is_meta for parameter in model.parameters()):
        raise AutopartError("The model is on the meta device, so give its `weights`.")
    chosen = drop_in.usable_devices(devices)
    if not any(options.get(name) for name in ("memory", "cluster", "hardware")):
        options["memory"] = drop_in.least_memory(chosen)
    options["device_type"] = "cuda" if any(d.type == "cuda" for d in chosen) else "cpu"
    # The stages stand in for gradient checkpointing, so the plan is made for it.
    checkpointed = checkpointed_modules(model)
    if checkpointed and not options.get("inference") and not options.get("plan"):
        options.setdefault("recompute", "always")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle") if out is None else out
        with without_checkpointing(model):
            partition(model, batch, len(chosen), folder, target=ONE_PROCESS.name, **options)
        bundle = Bundle(folder)
        example = bundle.interface.variants[0].inputs
        capture = functools.partial(bundle_for_call, bundle.plan, example, options["device_type"])
        covered = checkpointed if options.get("recompute") == "always" else frozenset()
        passes = functools.partial(_passes_for_call, bundle.plan, options["device_type"])
        spread = Spread(bundle.plan, chosen, capture, passes)
        return drop_in.spread_copy(model, bundle, spread, weights, covered)


def _passes_for_call(*args: Any) -> Any:
    from autopart.api.generating import passes_for_call  # it imports Transformers

    return passes_for_call(*args)
