"""`autopart.partition`: a model's way through all the passes."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopart import solve
from autopart.api import reuse
from autopart.api.options import Capturing, Devices, Measuring, Workload, grouped, with_autocast
from autopart.api.preparation import captured_from, original_of, profile_of, warn_about_steps
from autopart.api.reading import read_profile
from autopart.ir.files import StrPath
from autopart.ir.manifest import MANIFEST_FILE, PLAN_FILE
from autopart.ir.plan import Plan, PlanDraft
from autopart.ir.profile import Profile
from autopart.ir.targets import ONE_PROCESS, TARGETS
from autopart.report.progress import step
from autopart.solve import stored
from autopart.solve.explain.shortfall import check_fits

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
    """Capture, profile and solve, write the bundle to `out`, and return its plan.

    `model` is a module, with `batch` as one microbatch for it, or a name as on the command line.
    `options` are the command's flags as keywords, and `loss_fn`, `batch_axes` and `other_batches`.
    """
    costs = None if profile is None else read_profile(profile)
    draft: PlanDraft | None = plan if isinstance(plan, Plan) else None
    if isinstance(plan, str | os.PathLike):
        draft = stored.read_draft(Path(plan))
        costs = costs or stored.own_profile(draft, Path(plan))
    made_with = draft.autocast if draft else costs.autocast if costs else ""
    workload, capturing, measuring, hardware, planning = grouped(
        with_autocast(options, made_with),
        Workload,
        Capturing,
        Measuring,
        Devices,
        solve.PlanOptions,
    )
    folder = Path(out) if out is not None else default_folder(model)
    if not force and (folder / MANIFEST_FILE).exists():
        stored.check_unedited(folder / PLAN_FILE, "Give another folder, or --force.", draft)
    chosen = None
    if draft:
        reuse.check_nothing_to_solve(draft, devices, hardware, planning)
        check_fits(chosen := stored.settled(draft, costs, "The plan"))
    reused: list[Profile | Plan] = [*filter(None, [costs]), *filter(None, [chosen])]
    # `parallelize` asks for a plan's cuts again, under an autocast that its profile lacks.
    plain = costs if chosen and costs and chosen.autocast and not costs.autocast else None
    for given in (given for given in reused if given is not plain):
        reuse.check_autocast(given, capturing.autocast)
    if plain and plain.origin.kind == "estimated":
        measuring = dataclasses.replace(measuring, hardware=plain.origin.device)

    from autopart import codegen, profiling

    codegen.check_destination(folder, force)
    origin = costs.origin if costs else profiling.origin(measuring.hardware, measuring.threads)
    cluster = chosen.cluster if chosen else hardware.resolve(devices, origin)
    if not chosen:
        solve.check_request(cluster, planning)
    is_for_gpus = origin.is_gpu or any(device.hardware for device in cluster.devices)
    capturing = capturing.aimed_at(is_for_gpus)
    original = original_of(model, batch, workload, capturing, progress)
    modules = original.model.named_modules(remove_duplicate=False)
    solve.check_names(planning, {path: type(module).__name__ for path, module in modules})
    solve.check_task(TARGETS[planning.target], original.task)
    for given in reused:
        reuse.check_outline(given, original)

    captured = captured_from(original, capturing, cache_graph and measuring.cache, progress)
    is_one_process = planning.target == ONE_PROCESS.name
    if not is_one_process:
        warn_about_steps(captured, capturing)
    for given in () if plain else reused:
        reuse.check_graph(given, profiling.fingerprint(captured.graph))
    ranks: int | None = sum(device.host == cluster.devices[0].host for device in cluster.devices)
    if chosen and not chosen.has_costs_from(
        profiling.origin(measuring.hardware, measuring.threads, ranks)
    ):
        ranks = None  # as `profile` measures by default
    if plain or not costs:
        needs_link = not chosen and hardware.bandwidth is None
        ranks = 1 if is_one_process else ranks
        costs = profile_of(original, captured, measuring, ranks, progress, needs_link)
    if chosen and plain:
        chosen = reuse.carried_over(chosen, plain, costs)
    if not chosen:
        with step("Solving", progress):
            chosen = solve.plan(costs, hardware.resolve(devices, costs.origin), planning)
    with step(f"Writing {folder}", progress):
        prefix = getattr(original.model, "base_model_prefix", "")
        codegen.write_bundle(
            folder,
            captured.graph,
            captured.constants | original.new_head,
            costs,
            chosen,
            original.source,
            prefix,
            original.pretrained(),
            force,
        )
    return chosen


def default_folder(model: nn.Module | StrPath) -> Path:
    if not isinstance(model, str | os.PathLike):
        return Path("generated", type(model).__name__)
    return Path("generated", Path(os.fspath(model).split(".py:")[0]).resolve().name)
