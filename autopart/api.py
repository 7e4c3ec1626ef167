"""Wires the passes together. Those that need torch are imported only where they are used."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart import solve
from autopart.errors import AutopartError, AutopartWarning
from autopart.options import Capturing, Devices, Measuring, Workload, grouped
from autopart.report.progress import step
from autopart.schema import files
from autopart.schema.files import StrPath
from autopart.schema.manifest import PLAN_FILE, PROFILE_FILE
from autopart.schema.plan import Plan
from autopart.schema.profile import Profile
from autopart.schema.source import Source
from autopart.schema.verdict import Verdict

if TYPE_CHECKING:
    from torch import nn

    from autopart.capture import Captured
    from autopart.common.batches import Batch
    from autopart.models.sources import Original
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
    if not chosen:
        cluster = hardware.resolve(
            devices,
            costs.origin if costs else measure.origin(measuring.hardware, measuring.threads),
        )
    original = _original(model, batch, workload, capturing, progress)
    captured = _capture(original, capturing, progress)
    for given in (costs, chosen):
        if given and given.graph != measure.fingerprint(captured.graph):
            sizes = ", ".join(f"{name} {size}" for name, size in given.sizes.items())
            raise AutopartError(
                f"That {given.FORMAT} is of another model or workload: "
                f"{given.model}, {sizes}, {given.dtype}. "
                "Give the same model and options as it was made with, or make it again."
            )
    costs = costs or _profile(original, captured, measuring, progress)
    if not chosen:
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


def profile(
    model: nn.Module | StrPath,
    batch: Batch | None = None,
    out: StrPath | None = None,
    *,
    progress: bool = False,
    **options: Any,
) -> Profile:
    """Measure each op on this machine, or estimate it for `hardware`. Save the result to `out`."""
    workload, capturing, measuring = grouped(options, Workload, Capturing, Measuring)
    if out is not None:
        files.check_replaceable(Profile, out)
    original = _original(model, batch, workload, capturing, progress)
    costs = _profile(original, _capture(original, capturing, progress), measuring, progress)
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
        original = _original(model, batch, Workload(), Capturing(loss_fn), False)
    return verification.verify(
        bundle, original, os.fspath(weights or ""), timeout, lambda text: step(text, progress)
    )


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
    unused = dataclasses.replace(planning, inference=False) != solve.PlanOptions()
    if unused or dataclasses.replace(hardware, hardware="") != Devices():
        raise AutopartError(
            "A given plan is used as it is. Leave out the options for the solver and the devices."
        )


def _original(
    model: nn.Module | StrPath,
    batch: Batch | None,
    workload: Workload,
    capturing: Capturing,
    progress: bool,
) -> Original:
    from autopart.models import checkpoints, sources

    settings = dataclasses.asdict(workload)
    settings["remote_code"] = settings.pop("trust_remote_code")
    if not isinstance(workload.weights, str | os.PathLike):
        raise AutopartError(
            "`weights` here is a checkpoint's path, to record. "
            "Give a state dict to load or Pipeline."
        )
    settings["weights"] = os.fspath(workload.weights)
    if settings["weights"] and Path(settings["weights"]).suffix in checkpoints.SUFFIXES:
        checkpoints.Checkpoint(settings["weights"])
    if isinstance(model, str | os.PathLike):
        with step(f"Building {model}", progress):
            built = sources.build(sources.source_named(os.fspath(model), **settings), weights=False)
        return dataclasses.replace(
            built,
            batch=built.batch if batch is None else batch,
            other_batches=built.other_batches if batch is None else (),
            loss_fn=capturing.loss_fn or built.loss_fn,
        )
    if batch is None:
        raise AutopartError(
            "Give an example batch with the model: a dict of keyword arguments, or a tuple."
        )
    if dataclasses.replace(workload, weights="") != Workload():
        raise AutopartError(
            "task, dtype and the sizes are for models given by name. "
            "Here the model and its batch set them."
        )
    return sources.Original(
        Source("object", type(model).__name__, weights=settings["weights"]),
        model,
        batch,
        capturing.loss_fn,
    )


def _capture(original: Original, capturing: Capturing, progress: bool) -> Captured:
    from autopart.capture import capture

    with step("Capturing", progress):
        captured = capture(
            original.model,
            original.batch,
            loss_fn=original.loss_fn,
            batch_axes=capturing.batch_axes,
            other_batches=[*capturing.other_batches, *original.other_batches],
            inference=capturing.inference,
        )
    primary = captured.graph.interface.variants[0]
    if primary.coupled and not capturing.inference:
        more = f" and {len(primary.coupled) - 1} more modules" * (len(primary.coupled) > 1)
        _warn(
            "Rows of a batch can affect each other in "
            f"{primary.coupled[0] or 'the model'}{more}. A step gives "
            "the result of gradient accumulation over its microbatches, not that of "
            "one large batch."
        )
    for given in (given for given in primary.inputs if "float" not in given.dtype):
        for axis, size in enumerate(given.shape if given.batch_axis is not None else ()):
            if isinstance(size, int) and size > 1:
                _warn(f"The model fixes axis {axis} of {given.path} at {size}. No other will do.")
    for where in captured.assumed:
        _warn(
            f"Only one side of the branch on data in {where} is captured, since it spans several "
            "layers or holds another branch. A batch that takes the other side is an error. "
            "Join tests with & and |, or move the branch into a module of its own."
        )
    if primary.loss is None and not capturing.inference:
        _warn(
            "The model returns no loss, so Pipeline.step will not work. "
            "Give a loss_fn, or plan with --inference."
        )
    return captured


def _warn(message: str) -> None:
    warnings.warn(message, AutopartWarning, stacklevel=4)


def _profile(
    original: Original, captured: Captured, measuring: Measuring, progress: bool
) -> Profile:
    from autopart import measure
    from autopart.measure import cache

    origin, label = measure.origin(measuring.hardware, measuring.threads), original.source.label
    path = cache.cache_path(captured.graph, origin)
    uses_cache = measuring.cache and origin.kind == "measured"
    if uses_cache and (known := cache.cached(path)):
        with step("Using the cached profile", progress):
            return replace(known, model=label)
    with step(
        f"{'Measuring on' if origin.kind == 'measured' else 'Estimating for'} {origin.device}",
        progress,
    ) as advance:
        tensors = captured.example | captured.constants
        costs = measure.profile(
            captured.graph,
            tensors,
            model=label,
            hardware=measuring.hardware,
            threads=measuring.threads,
            on_progress=advance,
        )
    if origin.kind == "measured":
        cache.store(path, costs)
    return costs
