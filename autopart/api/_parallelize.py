"""`autopart.parallelize`: a model spread over the devices of one process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart.api._partition import partition
from autopart.api.options import Capturing, Measuring
from autopart.api.reading import read_profile
from autopart.errors import AutopartError
from autopart.ir.files import StrPath
from autopart.ir.plan import Plan
from autopart.ir.profile import Profile
from autopart.ir.targets import ONE_PROCESS

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch import device, nn

    from autopart.frontend.batches import Batch
    from autopart.frontend.checkpoints import Weights
    from autopart.runtime.loading.bundle import Bundle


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

    from autopart.frontend.batches import map_leaves
    from autopart.runtime.loading.bundle import Bundle
    from autopart.runtime.local import drop_in

    if not isinstance(model, nn.Module):
        raise AutopartError(f"parallelize takes a torch.nn.Module, not a {type(model).__name__}.")
    if hasattr(model, "autopart_plan"):
        raise AutopartError("This model is spread over devices already. Give the original.")
    if "target" in options or "loss_fn" in options:
        raise AutopartError("parallelize takes no target and no loss_fn: your own loop trains it.")
    if weights is None and any(parameter.is_meta for parameter in model.parameters()):
        raise AutopartError("The model is on the meta device, so give its `weights`.")
    chosen = drop_in.usable_devices(devices)
    if not any(options.get(name) for name in ("memory", "cluster", "hardware")):
        options["memory"] = drop_in.least_memory(chosen)
    options["device_type"] = "cuda" if any(d.type == "cuda" for d in chosen) else "cpu"
    others = list(options.get("other_batches") or ())
    options["other_batches"] = others + drop_in.trainer_calls(model, [batch, *others])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle") if out is None else out
        partition(model, batch, len(chosen), folder, target=ONE_PROCESS.name, **options)
        bundle = Bundle(folder)
        under_autocast = None
        if not bundle.interface.autocast:
            under_autocast = functools.partial(
                _same_cuts_under_autocast,
                drop_in.weightless_copy(model),
                map_leaves(lambda _, leaf: leaf, batch),  # the caller may change its containers
                bundle.plan,
                read_profile(folder),
                options,
            )
        return drop_in.spread(model, bundle, chosen, weights, under_autocast)


@contextlib.contextmanager
def _same_cuts_under_autocast(
    model: nn.Module,
    batch: Batch,
    plain: Plan,
    costs: Profile,
    options: dict[str, Any],
    autocast: str,
) -> Iterator[Bundle]:
    """Yield the bundle for a call of a parallelized model that brings its own autocast."""
    from autopart.runtime.loading.bundle import Bundle

    same = replace(plain, autocast=autocast)
    same = replace(same, fingerprints=same.current_fingerprints())
    names = {field.name for group in (Capturing, Measuring) for field in dataclasses.fields(group)}
    passed_on = {name: options[name] for name in options.keys() & names}
    passed_on["autocast"] = autocast
    with tempfile.TemporaryDirectory() as folder:
        try:
            with warnings.catch_warnings(action="ignore"):  # they have been given once
                partition(model, batch, out=folder, profile=costs, plan=same, **passed_on)
        except AutopartError as error:
            raise AutopartError(
                "Cannot follow this call's torch.autocast. "
                f'Give parallelize autocast="{autocast}".\n{error}'
            ) from error
        yield Bundle(folder)
