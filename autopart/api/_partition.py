"""`autopart.partition`: a model's way through all the passes."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopart import solve
from autopart.api.options import Capturing, Devices, Measuring, Workload, grouped, with_autocast
from autopart.api.preparation import captured_from, original_of, profile_of, warn_about_steps
from autopart.api.reuse import EarlierWork
from autopart.errors import AutopartError
from autopart.ir.cluster import Cluster
from autopart.ir.files import StrPath
from autopart.ir.manifest import MANIFEST_FILE, PLAN_FILE
from autopart.ir.plan import Plan, UncheckedPlan
from autopart.ir.profile import Profile
from autopart.ir.targets import ONE_PROCESS, TARGETS
from autopart.report.progress import step
from autopart.solve import stored

if TYPE_CHECKING:
    from torch import nn

    from autopart.frontend.batches import Batch


def partition(
    model: nn.Module | StrPath,
    batch: Batch | None = None,
    devices: int | None = None,
    out: StrPath | None = None,
    *,
    profile: Profile | StrPath | None = None,
    plan: Plan | StrPath | None = None,
    force: bool = False,
    progress: bool = False,
    cache_graph: bool = False,
    **options: Any,
) -> Plan:
    """Split a model over `devices` devices, write the bundle to `out`, and return its plan.

    `model` is a module, with `batch` as one microbatch for it, or a name as on the command line.
    `profile` and `plan` reuse earlier work on the same model. `force` overwrites edited files.
    `options` are the command's flags as keywords, and `loss_fn`, `batch_axes` and `other_batches`.
    """
    earlier = EarlierWork(profile, plan)
    groups = Workload, Capturing, Measuring, Devices, solve.PlanOptions
    workload, capturing, measuring, hardware, planning = grouped(
        with_autocast(options, earlier.autocast), *groups
    )
    folder = Path(out) if out is not None else default_folder(model)
    if not force and (folder / MANIFEST_FILE).exists():
        stored.check_unedited(
            folder / PLAN_FILE, "Give another folder, or --force.", earlier.unchecked_plan
        )
    if made := earlier.unchecked_plan:
        planning = _without_coupled(planning, made)
    earlier.check_options(devices, hardware, planning, capturing.autocast)

    from autopart import codegen, profiling

    # Refuse whatever can be refused before the slow passes.
    codegen.check_destination(folder, force)
    origin = earlier.origin or profiling.origin(measuring.hardware, measuring.threads)
    if earlier.plan:
        cluster = earlier.plan.cluster
    else:
        cluster = hardware.resolve(devices, origin)
        solve.check_request(cluster, planning)
    is_for_gpus = origin.is_gpu or any(device.hardware for device in cluster.devices)
    capturing = capturing.aimed_at(is_for_gpus)

    # Frontend: a name or a module -> the model and its example batch.
    original = original_of(model, batch, workload, capturing, progress)
    modules = original.model.named_modules(remove_duplicate=False)
    solve.check_names(planning, {path: type(module).__name__ for path, module in modules})
    solve.check_task(TARGETS[planning.target], original.task)
    earlier.check_model(original)

    # Capture -> Graph.
    captured = captured_from(original, capturing, cache_graph and measuring.cache, progress)
    costs = earlier.profile_for(profiling.fingerprint(captured.graph))
    is_one_process = planning.target == ONE_PROCESS.name
    if not is_one_process:
        if (reused := earlier.plan or costs) and reused.gathers and not capturing.coupled:
            capturing = dataclasses.replace(capturing, coupled="exact")
        warn_about_steps(captured, capturing)

    # Profiling -> Profile.
    if costs:
        costs = profiling.with_coupled_ops(costs, captured.graph)  # an older one lacks them
    else:
        ranks = 1 if is_one_process else _ranks_on_a_host(cluster, earlier.plan, measuring)
        needs_link = not earlier.plan and hardware.bandwidth is None
        costs = profile_of(original, captured, measuring, ranks, progress, needs_link)

    # Solve -> Plan.
    chosen = earlier.plan
    if not chosen:
        with step("Solving", progress):
            chosen = solve.plan(costs, hardware.resolve(devices, costs.origin), planning)

    # Codegen -> the bundle.
    with step(f"Writing {folder}", progress):
        codegen.write_bundle(
            folder,
            captured.graph,
            captured.constants | original.new_head,
            costs,
            chosen,
            original.source,
            getattr(original.model, "base_model_prefix", ""),
            original.pretrained(),
            force,
        )
    return chosen


def _without_coupled(planning: solve.PlanOptions, plan: UncheckedPlan) -> solve.PlanOptions:
    """Leave out `coupled`, which a given plan has settled, after checking that the two agree."""
    planned = "exact" if plan.gathers else "accumulate"
    if plan.coupled and planning.coupled not in ("", planned):
        raise AutopartError(
            f"That plan was made with --coupled {planned}. "
            f"Plan again with --coupled {planning.coupled}."
        )
    return dataclasses.replace(planning, coupled="")


def _ranks_on_a_host(cluster: Cluster, plan: Plan | None, measuring: Measuring) -> int | None:
    """Return how many ranks to measure beside, or None for as many as `profile` assumes."""
    from autopart import profiling

    ranks = sum(device.host == cluster.devices[0].host for device in cluster.devices)
    origin = profiling.origin(measuring.hardware, measuring.threads, ranks)
    return None if plan and not plan.has_costs_from(origin) else ranks


def default_folder(model: nn.Module | StrPath) -> Path:
    """Return where a bundle goes if no folder is given: `generated/` and the model's name."""
    if not isinstance(model, str | os.PathLike):
        return Path("generated", type(model).__name__)
    return Path("generated", Path(os.fspath(model).split(".py:")[0]).resolve().name)
