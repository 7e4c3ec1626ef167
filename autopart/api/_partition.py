"""`autopart.partition`: a model's way through all the passes."""

from __future__ import annotations

import dataclasses
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart import solve
from autopart.api.generation_work import Options, partition_to_generate
from autopart.api.options import (
    Capturing,
    Devices,
    Measuring,
    Workload,
    device_flags,
    grouped,
    with_autocast,
    with_defaults_of,
)
from autopart.api.preparation import (
    captured_from,
    original_of,
    profile_of,
    ranks_on_a_host,
    warn_about_steps,
)
from autopart.api.reuse import EarlierWork
from autopart.errors import AutopartError, AutopartWarning
from autopart.ir.cluster import Cluster
from autopart.ir.divisions import Divisions, doubt_about
from autopart.ir.files import StrPath
from autopart.ir.graph import Graph
from autopart.ir.manifest import MANIFEST_FILE, PLAN_FILE
from autopart.ir.plan import Plan, UncheckedPlan
from autopart.ir.profile import Profile
from autopart.ir.sizes import BATCH, evaluate
from autopart.ir.targets import ONE_PROCESS, TARGETS
from autopart.ir.units import parse_count
from autopart.process.garbage_collection import rare_collection
from autopart.report.progress import step
from autopart.solve import stored
from autopart.solve.cost.divided import check_divisions
from autopart.solve.degrees import fixed_batch_size

if TYPE_CHECKING:
    from torch import nn

    from autopart.frontend.batches import Batch


@rare_collection()
def partition(
    model: nn.Module | StrPath,
    batch: Batch | None = None,
    devices: int | None = None,
    out: StrPath | None = None,
    *,
    profile: Profile | StrPath | None = None,
    plan: Plan | StrPath | None = None,
    tokens: int | str | None = None,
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
    length = None if tokens is None else parse_count(tokens)
    earlier = EarlierWork(profile, plan)
    groups = Workload, Capturing, Measuring, Devices, solve.PlanOptions
    workload, capturing, measuring, hardware, planning = grouped(
        with_autocast(with_defaults_of(options, earlier.defaults), earlier.autocast), *groups
    )
    folder = Path(out) if out is not None else default_folder(model)
    if not force and (folder / MANIFEST_FILE).exists():
        stored.check_unedited(
            folder / PLAN_FILE, "Give another folder, or --force.", earlier.unchecked_plan
        )
    original = None
    if planning.generate or earlier.generates:
        options_given = Options(workload, capturing, measuring, hardware, planning, length)
        found = partition_to_generate(
            model, batch, devices, folder, options_given, earlier, force, progress
        )
        if isinstance(found, Plan):
            return found
        original, capturing = found, dataclasses.replace(capturing, inference=True)
        planning = dataclasses.replace(planning, generate=False, max_new_tokens=None)
    if made := earlier.unchecked_plan:
        planning = _without_coupled(planning, made)
    workload, planning = _with_sizes(workload, planning, earlier, model, batch)
    earlier.check_options(devices, hardware, planning, capturing.autocast)

    from autopart import codegen, parallel, profiling
    from autopart.profiling.other_size import graph_with_rows

    # Refuse whatever can be refused before the slow passes.
    codegen.check_destination(folder, force)
    origin = earlier.origin or profiling.origin(measuring.hardware, measuring.threads)
    if earlier.plan:
        cluster = earlier.plan.cluster
    else:
        cluster = hardware.resolve(devices, origin)
        solve.check_request(cluster, planning)
    capturing = capturing.aimed_at(cluster.has_gpus(origin))

    # Frontend: a name or a module -> the model and its example batch.
    original = original or original_of(model, batch, workload, capturing, progress)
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

    if costs and costs.inference:
        planning = dataclasses.replace(planning, inference=True)
    divisions = parallel.divisions_of(captured.graph)
    if not earlier.plan:
        _check_plan_is_possible(captured.graph, divisions, cluster, planning, original.task)

    # Profiling -> Profile.
    if costs:
        costs = profiling.with_coupled_ops(costs, captured.graph)  # an older one lacks them
    else:
        captured_rows = captured.graph.interface.sizes.get(BATCH)
        ranks = 1 if is_one_process else ranks_on_a_host(cluster, earlier.plan, measuring)
        needs_link = not earlier.plan and hardware.bandwidth is None
        # Timing a second size takes as long again, so it is done only where it is needed.
        is_open = planning.global_batch and planning.microbatch_size != captured_rows
        is_cheap = origin.kind == "estimated" and not is_one_process
        two_sizes = bool(is_open or is_cheap or (earlier.plan and earlier.plan.profiled_rows))
        costs = profile_of(original, captured, measuring, ranks, progress, needs_link, two_sizes)
    costs = replace(costs, divisions=divisions)

    # Solve -> Plan.
    chosen = earlier.plan
    if not chosen:
        with step("Solving", progress):
            flags = None if is_one_process else device_flags(options)  # no command plans for that
            chosen = solve.plan(costs, hardware.resolve(devices, costs.origin), planning, flags)
    chosen = chosen.for_tokens(length)
    if chosen.tensor_parallel > 1 and divisions.opaque_backward and not chosen.inference:
        message = (
            "Tensor-parallel ranks but the first run opaque code with a gradient of zero. "
            f"{doubt_about(divisions.opaque_backward)} Check with `autopart verify`."
        )
        warnings.warn(message, AutopartWarning, stacklevel=3)

    # Codegen -> the bundle.
    graph = captured.graph
    if chosen.profiled_rows:
        graph = graph_with_rows(graph, chosen.sizes[BATCH])
    with step(f"Writing {folder}", progress):
        codegen.write_bundle(
            folder,
            graph,
            captured.constants | original.new_head,
            costs,
            chosen,
            original.source,
            getattr(original.model, "base_model_prefix", ""),
            original.pretrained(),
            force,
        )
    return chosen


def _with_sizes(
    workload: Workload,
    planning: solve.PlanOptions,
    earlier: EarlierWork,
    model: nn.Module | StrPath,
    batch: Batch | None,
) -> tuple[Workload, solve.PlanOptions]:
    """Divide `microbatch_size` into the size to capture the model at, and the size to plan for.

    They differ only under `global_batch`, or where a given profile or plan is of another size.
    """
    made, asked = earlier.unchecked_plan, workload.microbatch_size
    if (
        made
        and made.profiled_rows
        and asked not in (None, made.profiled_rows, made.sizes.get(BATCH))
    ):
        raise AutopartError(
            f"That plan is for microbatches of {made.sizes.get(BATCH)} rows, not {asked}. "
            "Leave out --microbatch-size."
        )
    is_resized = (
        made.profiled_rows if made else asked and earlier.profiled_rows not in (None, asked)
    )
    if not (planning.global_batch or is_resized):
        return workload, dataclasses.replace(planning, microbatch_size=None)
    if planning.global_batch and planning.microbatches:
        asked = planning.global_batch // planning.microbatches
    is_named = isinstance(model, str | os.PathLike) and ".py:" not in os.fspath(model)
    rows = (earlier.profiled_rows or asked) if is_named and batch is None else None
    planning = dataclasses.replace(planning, microbatch_size=None if made else asked)
    return dataclasses.replace(workload, microbatch_size=rows), planning


def _check_plan_is_possible(
    graph: Graph, divisions: Divisions, cluster: Cluster, planning: solve.PlanOptions, task: str
) -> None:
    """Refuse what the graph alone rules out, before its ops are measured."""
    from autopart import profiling

    solve.check_weights_fit(profiling.weights_of(graph), cluster, planning, task)
    check_divisions(divisions, planning.tensor_parallel, planning.split_vocabulary)
    if (rows := planning.global_batch) is None:
        return
    first, sizes = graph.interface.variants[0], graph.interface.sizes
    if BATCH not in sizes:
        raise fixed_batch_size()
    for guard in (each for each in first.guards if not evaluate(each, sizes | {BATCH: rows})):
        raise AutopartError(
            f"The model is captured as it runs where {guard}, and --global-batch is {rows}. "
            "Give an example with rows for which it runs as it does for a step."
        )


def _without_coupled(planning: solve.PlanOptions, plan: UncheckedPlan) -> solve.PlanOptions:
    """Leave out `coupled`, which a given plan has settled, after checking that the two agree."""
    planned = "exact" if plan.gathers else "accumulate"
    if plan.coupled and planning.coupled not in ("", planned):
        raise AutopartError(
            f"That plan was made with --coupled {planned}. "
            f"Plan again with --coupled {planning.coupled}."
        )
    return dataclasses.replace(planning, coupled="")


def default_folder(model: nn.Module | StrPath) -> Path:
    """Return where a bundle goes if no folder is given: `generated/` and the model's name."""
    if not isinstance(model, str | os.PathLike):
        return Path("generated", type(model).__name__)
    return Path("generated", Path(os.fspath(model).split(".py:")[0]).resolve().name)
