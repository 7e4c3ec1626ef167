"""Wires the compiler's passes together. Those that need torch are imported where they are used."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart import reuse, solve
from autopart.errors import AutopartError, first_line
from autopart.options import (
    Capturing,
    Devices,
    Measuring,
    Workload,
    check_devices,
    grouped,
    with_autocast,
)
from autopart.preparation import captured_from, original_of, profile_of, warn_about_steps
from autopart.report.progress import step
from autopart.schema import files
from autopart.schema.files import StrPath
from autopart.schema.manifest import MANIFEST_FILE, PLAN_FILE, PROFILE_FILE
from autopart.schema.plan import Plan, PlanDraft
from autopart.schema.profile import Profile
from autopart.schema.targets import ONE_PROCESS, TARGETS
from autopart.solve import stored
from autopart.solve.shortfall import check_fits

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch import device, nn

    from autopart.common.batches import Batch
    from autopart.export.writing import Export
    from autopart.models.checkpoints import Weights
    from autopart.runtime.bundle import Bundle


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

    from autopart import codegen, measure

    codegen.check_destination(folder, force)
    origin = costs.origin if costs else measure.origin(measuring.hardware, measuring.threads)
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
        reuse.check_graph(given, measure.fingerprint(captured.graph))
    ranks: int | None = sum(device.host == cluster.devices[0].host for device in cluster.devices)
    if (
        chosen
        and str(measure.origin(measuring.hardware, measuring.threads, ranks)) not in chosen.origin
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


def parallelize(
    model: nn.Module,
    batch: Batch,
    devices: Sequence[device | str | int] | None = None,
    *,
    weights: Weights | None = None,
    out: StrPath | None = None,
    **options: Any,
) -> nn.Module:
    """Return a copy of the model that runs over the devices, by default all GPUs, in this process.

    `batch` is one microbatch, and `options` are those of `partition`. `weights` replace its own.
    """
    from torch import nn

    from autopart.common.batches import map_leaves
    from autopart.runtime import drop_in
    from autopart.runtime.bundle import Bundle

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
    from autopart.runtime.bundle import Bundle

    same = replace(plain, autocast=autocast)
    same = replace(same, fingerprints=same.current_fingerprints())
    names = {field.name for group in (Capturing, Measuring) for field in dataclasses.fields(group)}
    kept = {name: options[name] for name in options.keys() & names}
    kept["autocast"] = autocast
    with tempfile.TemporaryDirectory() as folder:
        try:
            with warnings.catch_warnings(action="ignore"):  # they have been given once
                partition(model, batch, out=folder, profile=costs, plan=same, **kept)
        except AutopartError as error:
            raise AutopartError(
                "Cannot follow this call's torch.autocast. "
                f'Give parallelize autocast="{autocast}".\n{error}'
            ) from error
        yield Bundle(folder)


def profile(
    model: nn.Module | StrPath,
    batch: Batch | None = None,
    out: StrPath | None = None,
    *,
    devices: int | None = None,
    progress: bool = False,
    cache_graph: bool = False,
    **options: Any,
) -> Profile:
    """Measure each op on this machine, or estimate it for `hardware`. Save the result to `out`.

    `devices` is how many CPU ranks will share a host like this one.
    """
    check_devices(devices)
    workload, capturing, measuring = grouped(with_autocast(options), Workload, Capturing, Measuring)
    if out is not None:
        files.check_replaceable(Profile, out)

    from autopart import measure

    capturing = capturing.aimed_at(measure.origin(measuring.hardware, measuring.threads).is_gpu)
    original = original_of(model, batch, workload, capturing, progress)
    captured = captured_from(original, capturing, cache_graph and measuring.cache, progress)
    warn_about_steps(captured, capturing)
    costs = profile_of(original, captured, measuring, devices, progress)
    if out is not None:
        files.write(costs, out)
    return costs


def plan(
    profile: Profile | StrPath,
    devices: int | None = None,
    out: StrPath | None = None,
    *,
    progress: bool = False,
    **options: Any,
) -> Plan:
    """Find the fastest plan that fits, from a profile alone. Save it to `out`."""
    hardware, planning = grouped(with_autocast(options), Devices, solve.PlanOptions)
    if out is not None:
        files.check_replaceable(Plan, out)
        stored.check_unedited(Path(out), "Give another name.")
        if Path(out).name == PLAN_FILE and Path(out).with_name(MANIFEST_FILE).exists():
            raise AutopartError(
                f"{out} belongs to a bundle's stage files. Save the plan elsewhere, and give it to "
                "`autopart partition MODEL --plan FILE`."
            )
    costs = read_profile(profile)
    cluster = hardware.resolve(devices, costs.origin)
    with step("Solving", progress):
        chosen = solve.plan(costs, cluster, planning)
    if out is not None:
        source = (
            ""
            if isinstance(profile, Profile)
            else files.relative(_profile_file(profile), Path(out).parent)
        )
        files.write(replace(chosen, profile=source), out)
    return chosen


def compare(profile: StrPath, counts: Sequence[int], **options: Any) -> dict[int, Plan | str]:
    """Return for each number of devices its plan, or the first line of why it has none."""
    costs, found, last = read_profile(profile), dict[int, Plan | str](), None
    for count in counts:
        check_devices(count)
    for count in counts:
        try:
            with step(f"Solving for {count}", True):
                found[count] = plan(costs, count, **options)
        except AutopartError as error:
            found[count], last = first_line(error), error
    if last and not any(isinstance(each, Plan) for each in found.values()):
        raise last
    return found


def export_to(
    folder: StrPath, to: str, out: StrPath | None = None, *, force: bool = False
) -> Export:
    """Write a bundle's plan for another trainer. Return the file's `path`, and its `usage`."""
    from autopart.export import export

    return export(Path(folder), to, None if out is None else Path(out), force)


def read_plan(path: StrPath, profile: StrPath | None = None) -> Plan:
    """Return the plan in a plan file or in a bundle."""
    return stored.read_plan(Path(path), None if profile is None else read_profile(profile))


def read_profile(given: Profile | StrPath) -> Profile:
    return given if isinstance(given, Profile) else files.read(Profile, _profile_file(given))


def _profile_file(path: StrPath) -> Path:
    return Path(path, PROFILE_FILE) if Path(path).is_dir() else Path(path)


def default_folder(model: nn.Module | StrPath) -> Path:
    if not isinstance(model, str | os.PathLike):
        return Path("generated", type(model).__name__)
    return Path("generated", Path(os.fspath(model).split(".py:")[0]).resolve().name)
