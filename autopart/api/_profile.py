"""`autopart.profile`: a model -> what each of its ops costs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart.api.options import (
    Capturing,
    Measuring,
    Workload,
    check_devices,
    grouped,
    with_autocast,
)
from autopart.api.preparation import captured_from, original_of, profile_of, warn_about_steps
from autopart.ir import files
from autopart.ir.files import StrPath
from autopart.ir.profile import Profile
from autopart.process.garbage_collection import rare_collection
from autopart.solve import PlanOptions
from autopart.solve.cost.divided import check_divisions

if TYPE_CHECKING:
    from torch import nn

    from autopart.frontend.batches import Batch


@rare_collection()
def profile(
    model: nn.Module | StrPath,
    batch: Batch | None = None,
    out: StrPath | None = None,
    *,
    devices: int | None = None,
    global_batch: int | None = None,
    shard: str | None = None,
    tensor_parallel: int | str | None = None,
    split_vocabulary: bool | None = None,
    progress: bool = False,
    cache_graph: bool = False,
    **options: Any,
) -> Profile:
    """Return what each op of a model costs, and save that to `out` if it is given.

    Ops are measured on this machine, or with `hardware` estimated from that GPU's data sheet.
    `devices` is how many CPU ranks will share a host like this one. The profile also has the
    costs of a second microbatch size, from which `plan` works out any other. Its plans get
    `global_batch`, `shard`, `tensor_parallel` and `split_vocabulary` as their defaults.
    """
    check_devices(devices)
    asked = {
        "shard": shard,
        "tensor_parallel": tensor_parallel,
        "split_vocabulary": split_vocabulary,
    }
    layout: dict[str, Any] = {name: item for name, item in asked.items() if item is not None}
    PlanOptions(global_batch=global_batch, **layout)  # checks them
    workload, capturing, measuring = grouped(with_autocast(options), Workload, Capturing, Measuring)
    if out is not None:
        files.check_replaceable(Profile, out)

    from autopart import parallel, profiling

    capturing = capturing.aimed_at(profiling.origin(measuring.hardware, measuring.threads).is_gpu)
    original = original_of(model, batch, workload, capturing, progress)
    captured = captured_from(original, capturing, cache_graph and measuring.cache, progress)
    warn_about_steps(captured, capturing)
    divisions = parallel.divisions_of(captured.graph)
    check_divisions(divisions, tensor_parallel, split_vocabulary)
    costs = profile_of(original, captured, measuring, devices, progress, two_sizes=True)
    costs = replace(costs, gathers=capturing.coupled == "exact", global_batch=global_batch or 0)
    costs = replace(costs, layout=layout, divisions=divisions)
    if out is not None:
        files.write(costs, out)
    return costs
