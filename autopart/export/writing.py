"""Checking that a target can express a bundle's plan, and writing the file for it."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from autopart.errors import AutopartError, AutopartWarning, FileError
from autopart.export import deepspeed, device_map, megatron, torch_pipelining, torchtitan
from autopart.export.remedy import partition_command
from autopart.export.request import ExportRequest, Written
from autopart.ir import files
from autopart.ir.interface import Interface
from autopart.ir.manifest import PROFILE_FILE
from autopart.ir.plan import Plan
from autopart.ir.profile import Profile
from autopart.ir.targets import EXPORTS, Target, target_named
from autopart.ir.units import format_bytes, format_seconds
from autopart.solve.explain.resimulation import candidate_of, under
from autopart.solve.stored import read_bundle
from autopart.solve.targets.layer_stack import check_stack
from autopart.solve.targets.limits import broken_limit

_EXPORTERS: dict[str, tuple[Callable[[ExportRequest], Written], str]] = {
    "torch-pipelining": (torch_pipelining.write, ".py"),
    "deepspeed": (deepspeed.write, ".py"),
    "device-map": (device_map.write, ".json"),
    "megatron": (megatron.write, ".txt"),
    "torchtitan": (torchtitan.write, ".json"),
}


class Export(NamedTuple):
    path: Path
    usage: str


def export(folder: Path, to: str, out: Path | None, force: bool) -> Export:
    target = target_named(to, EXPORTS)
    manifest, plan = read_bundle(folder)
    if plan.generation:
        raise AutopartError("A bundle for generation cannot be exported. Leave out --generate.")
    if plan.staleness:
        raise AutopartError(f"{target.title} cannot overlap steps. Partition without --staleness.")
    if target.schedules and all(variant.loss is None for variant in manifest.interface.variants):
        raise AutopartError(
            f"The model returns no loss, so {target.title} has nothing to train. Partition it "
            "with labels in its batch, or with a loss_fn."
        )
    if _EXPORTERS[target.name][1] == ".py":
        _check_rows(manifest.interface, target)
    candidate = candidate_of(plan, files.read(Profile, folder / PROFILE_FILE))
    if target.cuts == "between layers" and not plan.split_vocabulary:
        check_stack(target, candidate.model.chain, candidate.model.blocks)
    limit = broken_limit(target, candidate)
    if not limit and (candidate := under(target, candidate)).shortfall:
        limit = f"needs {format_bytes(candidate.shortfall)} more for this plan than a device has"
    if limit:
        raise AutopartError(
            f"Cannot export {folder}: {target.title} {limit}. Solve within its limits, with any "
            f"options for the search that you still want, and export again:\n"
            f"  {partition_command(folder, manifest, plan, target)}"
        )

    write, suffix = _EXPORTERS[target.name]
    path = _destination(folder, out, target.name, suffix)
    text, usage = write(ExportRequest(folder, manifest, plan, candidate, path))
    if path.is_file() and not force and path.read_bytes() not in (b"", text.encode()):
        raise FileError(f"{path} exists and differs. Give another name, or --force to replace it.")
    files.write_text(text, path)
    if plan.target != target.name and target.schedules:
        warnings.warn(
            f"This plan was not solved for {target.title}, under which its step is simulated to "
            f"take {format_seconds(candidate.step_time)}. `--for {target.name}` may find a faster.",
            AutopartWarning,
            stacklevel=3,
        )
    if plan.compiled and target.name != "torchtitan":
        warnings.warn(
            f"This plan is costed for --compile, and {target.title} will run it eagerly. "
            "Partition without that flag, for its true times and balance.",
            AutopartWarning,
            stacklevel=3,
        )
    if _runs_unscaled(plan, target):
        warnings.warn(
            f"Under {target.title} this plan's float16 steps have no loss scale, so small "
            "gradients vanish. Partition with bfloat16, or train with autopart's own runtime.",
            AutopartWarning,
            stacklevel=3,
        )
    return Export(path, "\n".join(usage))


def _check_rows(interface: Interface, target: Target) -> None:
    """Refuse a batch that a builder, which takes plain slices of rows, would split wrongly."""
    for variant in interface.variants:
        problems = [
            f"the rows of {given.path} belong together in groups of {given.rows_per_example}"
            for given in variant.inputs
            if given.rows_per_example > 1
        ]
        ragged = variant.splitting.ragged if variant.splitting else ()
        problems += [f"{path} does not line up with the batch's rows" for path in ragged]
        if problems:
            raise AutopartError(
                f"The builder for {target.title} splits a batch into plain slices of rows, and "
                f"{problems[0]}. Train this model with autopart.Pipeline."
            )


def _runs_unscaled(plan: Plan, target: Target) -> bool:
    if target.name == "deepspeed":  # which scales only where it casts the weights too
        return plan.needs_loss_scale and plan.dtype != "float16"
    return plan.needs_loss_scale and target.name == "torch-pipelining"


def _destination(folder: Path, out: Path | None, target: str, suffix: str) -> Path:
    """By default it lies beside the bundle, under a name that Python can import."""
    named = folder if folder.name not in ("", "..") else folder.resolve()
    name = re.sub(r"\W+", "_", f"{named.name}_{target}", flags=re.ASCII).strip("_")
    name = f"model_{name}{suffix}" if name[0].isdigit() else name + suffix
    if out is None:
        return named.parent / name
    return (
        out / name
        if out.is_dir() or (not out.suffix and not out.exists() and suffix == ".py")
        else out
    )
