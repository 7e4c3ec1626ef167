"""`autopart.profile`: a model -> what each of its ops costs."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart.api.generation_work import (
    Lengths,
    generation_profile_of,
    original_to_generate,
    passes_from,
)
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
from autopart.ir.generation import DEFAULT_NEW_TOKENS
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
    generate: bool = False,
    max_new_tokens: int | None = None,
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
    for_generation: dict[str, Any] = {"generate": generate, "max_new_tokens": max_new_tokens}
    for_generation |= {"compile": bool(options.get("compile"))} if generate else {}
    PlanOptions(global_batch=global_batch, **layout, **for_generation)  # checks them
    workload, capturing, measuring = grouped(with_autocast(options), Workload, Capturing, Measuring)
    if out is not None:
        files.check_replaceable(Profile, out)

    from autopart import parallel, profiling

    capturing = capturing.aimed_at(profiling.origin(measuring.hardware, measuring.threads).is_gpu)
    costs = None
    if generate:
        original, prompt = original_to_generate(model, batch, workload, capturing, progress)
        lengths = Lengths(prompt, max_new_tokens or DEFAULT_NEW_TOKENS)
        if passes := passes_from(original, lengths, capturing, progress):
            size = workload.microbatch_size
            costs = generation_profile_of(
                original, passes, lengths, measuring, devices, size, progress
            )
        capturing = dataclasses.replace(capturing, inference=True)
    else:
        original = original_of(model, batch, workload, capturing, progress)
    if costs is None:
        captured = captured_from(original, capturing, cache_graph and measuring.cache, progress)
        warn_about_steps(captured, capturing)
        divisions = parallel.divisions_of(captured.graph)
        check_divisions(divisions, tensor_parallel, split_vocabulary)
        costs = profile_of(original, captured, measuring, devices, progress, two_sizes=True)
        costs = replace(costs, gathers=capturing.coupled == "exact", divisions=divisions)
    costs = replace(costs, global_batch=global_batch or 0, layout=layout)
    if out is not None:
        files.write(costs, out)
    return costs
