"""Wires the passes together. Those that need torch are imported only where they are used."""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart import solve
from autopart.errors import AutopartError
from autopart.options import (
    Benching,
    Capturing,
    Devices,
    Measuring,
    Workload,
    check_devices,
    grouped,
)
from autopart.preparation import captured_from, original_of, profile_of, warn_about_steps
from autopart.report.progress import step
from autopart.schema import files
from autopart.schema.cluster import ClusterFile
from autopart.schema.files import StrPath
from autopart.schema.manifest import PLAN_FILE, PROFILE_FILE
from autopart.schema.measurement import Measurement
from autopart.schema.plan import Plan
from autopart.schema.profile import Profile
from autopart.schema.targets import ONE_PROCESS, TARGETS
from autopart.schema.verdict import Verdict

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import device, nn

    from autopart.common.batches import Batch
    from autopart.export.writing import Export
    from autopart.models.checkpoints import Weights
    from autopart.training.options import Running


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
    workload, capturing, measuring, hardware, planning = grouped(
        options, Workload, Capturing, Measuring, Devices, solve.PlanOptions
    )
    costs = None if profile is None else _read(Profile, profile, PROFILE_FILE)
    chosen = None if plan is None else _read(Plan, plan, PLAN_FILE)
    if chosen:
        _check_nothing_to_solve(chosen, devices, hardware, planning)

    from autopart import codegen, measure

    folder = Path(out) if out is not None else default_folder(model)
    codegen.check_destination(folder, force)
    origin = costs.origin if costs else measure.origin(measuring.hardware, measuring.threads)
    cluster = chosen.cluster if chosen else hardware.resolve(devices, origin)
    original = original_of(model, batch, workload, capturing, progress)
    solve.check_task(TARGETS[planning.target], original.task)
    captured = captured_from(original, capturing, cache_graph and measuring.cache, progress)
    is_one_process = planning.target == ONE_PROCESS.name
    if not is_one_process:
        warn_about_steps(captured, capturing)
    for given in (costs, chosen):
        if given and given.graph != measure.fingerprint(captured.graph):
            sizes = ", ".join(f"{name} {size}" for name, size in given.sizes.items())
            raise AutopartError(
                f"That {given.FORMAT} is of another model or workload: "
                f"{given.model}, {sizes}, {given.dtype}. "
                "Give the same model and options as it was made with, or make it again."
            )
    ranks: int | None = sum(device.host == cluster.devices[0].host for device in cluster.devices)
    if (
        chosen
        and str(measure.origin(measuring.hardware, measuring.threads, ranks)) not in chosen.origin
    ):
        ranks = None  # as `profile` measures by default
    if not costs:
        needs_link = not chosen and hardware.bandwidth is None
        ranks = 1 if is_one_process else ranks
        costs = profile_of(original, captured, measuring, ranks, progress, needs_link)
    if not chosen:
        cluster = hardware.resolve(devices, costs.origin)
        with step("Solving", progress):
            chosen = solve.plan(costs, cluster, planning)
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

    from autopart.runtime import drop_in
    from autopart.runtime.bundle import Bundle

    if not isinstance(model, nn.Module):
        raise AutopartError(f"parallelize takes a torch.nn.Module, not a {type(model).__name__}.")
    if "target" in options or "loss_fn" in options:
        raise AutopartError("parallelize takes no target and no loss_fn: your own loop trains it.")
    if weights is None and any(parameter.is_meta for parameter in model.parameters()):
        raise AutopartError("The model is on the meta device, so give its `weights`.")
    chosen = drop_in.usable_devices(devices)
    if not any(options.get(name) for name in ("memory", "cluster", "hardware")):
        options["memory"] = drop_in.least_memory(chosen)
    others = list(options.get("other_batches") or ())
    options["other_batches"] = others + drop_in.trainer_calls(model, [batch, *others])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle") if out is None else out
        partition(model, batch, len(chosen), folder, target=ONE_PROCESS.name, **options)
        return drop_in.spread(model, Bundle(folder), chosen, weights)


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
    workload, capturing, measuring = grouped(options, Workload, Capturing, Measuring)
    if out is not None:
        files.check_replaceable(Profile, out)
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
    hardware, planning = grouped(options, Devices, solve.PlanOptions)
    if out is not None:
        files.check_replaceable(Plan, out)
    costs = _read(Profile, profile, PROFILE_FILE)
    cluster = hardware.resolve(devices, costs.origin)
    with step("Solving", progress):
        chosen = solve.plan(costs, cluster, planning)
    if out is not None:
        files.write(chosen, out)
    return chosen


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
    from autopart import verification
    from autopart.models import sources
    from autopart.runtime.bundle import Bundle

    bundle, original = Bundle(folder), None
    if isinstance(model, str | os.PathLike):
        named = sources.source_named(os.fspath(model))
        kept = bundle.source if bundle.source.task and named.kind != "function" else named
        source = replace(
            kept, kind=named.kind, location=named.location, revision="", dtype=bundle.source.dtype
        )
        original = sources.build(source, weights=True)
    elif model is not None:
        original = original_of(model, batch, Workload(), Capturing(loss_fn), False)
    return verification.verify(
        bundle, original, os.fspath(weights or ""), timeout, lambda text: step(text, progress)
    )


def bench(
    folder: StrPath,
    batch: Batch | None = None,
    *,
    trace: StrPath | None = None,
    progress: bool = False,
    **options: Any,
) -> Measurement:
    """Time a bundle on real ranks, which it starts, or under torchrun is one of.

    `batch` is an example, whose rows are repeated to fill a step. `options` are the flags.
    """
    (benching,) = grouped(options, Benching)
    if trace is not None and is_first_rank():
        files.check_holds(trace, "traceEvents", "trace")
    from autopart.benchmarking.bench import bench
    from autopart.report import measured
    from autopart.runtime.bundle import Bundle

    shown = progress and is_first_rank()
    found = bench(Bundle(folder), batch, benching, lambda text: step(text, shown))
    if trace is not None and is_first_rank():
        files.write_json(measured.trace(found), Path(trace), indent=None)
    return found


def links(
    devices: int = 2,
    out: StrPath | None = None,
    *,
    device: str | None = None,
    timeout: float = 600.0,
) -> ClusterFile:
    """Measure the links between ranks, and describe their hosts. Save the result to `out`."""
    check_devices(devices)
    if devices == 1:
        raise AutopartError("A link needs two ranks. Give -n 2 or more.")
    if out is not None and is_first_rank():
        files.check_replaceable(ClusterFile, out)
    from autopart.benchmarking.links import survey
    from autopart.launch.job import Job
    from autopart.launch.start import start

    described: ClusterFile = start(Job(survey, devices, device, timeout)).as_cluster()
    if out is not None and is_first_rank():
        files.write(described, out)
    return described


def export_to(
    folder: StrPath, to: str, out: StrPath | None = None, *, force: bool = False
) -> Export:
    """Write a bundle's plan for another trainer. Return the file's `path`, and its `usage`."""
    from autopart.export import export

    return export(Path(folder), to, None if out is None else Path(out), force)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def train(folder: StrPath, data: StrPath, out: StrPath, **options: Any) -> None:
    """Fine-tune on a data file, and write a Transformers checkpoint to `out`.

    It starts the ranks, or under torchrun is one of them. `options` are the flags as keywords.
    """
    from autopart.training import options as groups

    reading, running, recipe, keeping = grouped(
        options, groups.Reading, groups.Running, groups.Recipe, groups.Keeping
    )
    from autopart.training.loop import train

    work = functools.partial(train, Path(folder), Path(data), Path(out), reading, running)
    _on_ranks(functools.partial(work, recipe, keeping), folder, [data, keeping.eval_data], running)


def run(folder: StrPath, data: StrPath, out: StrPath | None = None, **options: Any) -> None:
    """Write a prediction for each row of a data file, as JSON Lines, to `out` or stdout."""
    from autopart.training import options as groups

    reading, running, decoding = grouped(options, groups.Reading, groups.Running, groups.Decoding)
    from autopart.training.prediction import run

    target = None if out is None else Path(out)
    work = functools.partial(run, Path(folder), Path(data), target, reading, running, decoding)
    _on_ranks(work, folder, [data], running)


def _on_ranks(work: Any, folder: StrPath, data: list[StrPath | None], running: Running) -> None:
    from autopart.launch.job import Job
    from autopart.launch.start import start
    from autopart.runtime.bundle import Bundle
    from autopart.training.lines import check_readable

    ranks = len(Bundle(folder).plan.cluster.devices)
    for path in filter(None, data):
        check_readable(Path(path))
    start(Job(work, ranks, running.device, running.timeout, running.threads))


def read_plan(path: StrPath) -> Plan:
    """Return the plan in a plan file or in a bundle."""
    return _read(Plan, path, PLAN_FILE)


def default_folder(model: nn.Module | StrPath) -> Path:
    if not isinstance(model, str | os.PathLike):
        return Path("generated", type(model).__name__)
    return Path("generated", Path(os.fspath(model).split(".py:")[0]).resolve().name)


def _read(kind: type[files.D], given: files.D | StrPath, name_in_bundle: str) -> files.D:
    if isinstance(given, str | os.PathLike):
        return files.read(kind, Path(given, name_in_bundle) if Path(given).is_dir() else given)
    return given


def _check_nothing_to_solve(
    chosen: Plan, devices: int | None, hardware: Devices, planning: solve.PlanOptions
) -> None:
    if devices not in (None, len(chosen.cluster.devices)):
        raise AutopartError(
            f"That plan is for {len(chosen.cluster.devices)} devices, not {devices}."
        )
    plain = solve.PlanOptions(
        inference=planning.inference, target=planning.target and chosen.target
    )
    unused = planning != plain
    if unused or dataclasses.replace(hardware, hardware="") != Devices():
        raise AutopartError(
            "A given plan is used as it is. Leave out the options for the solver and the devices."
        )
