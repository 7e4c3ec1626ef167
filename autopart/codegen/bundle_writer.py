"""Writing a bundle: all of it or nothing, and never over someone's work."""

import collections
import shutil
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from autopart import parallel
from autopart.codegen.conditions import Flags
from autopart.codegen.division import divide, stage_starts
from autopart.codegen.header import DECODE, PREFILL, opaque_notes, stage_docstring, totals_docstring
from autopart.codegen.naming import ValueNames
from autopart.codegen.pipeline_file import pipeline_source, result_names
from autopart.codegen.recomputed_regions import mark_unplaced, marked
from autopart.codegen.stage_file import GeneratedModule
from autopart.errors import AutopartWarning, FileError
from autopart.frontend.sources import is_bare
from autopart.ir import files, manifest
from autopart.ir.generation import DECODE_FOLDER
from autopart.ir.graph import Graph
from autopart.ir.manifest import Manifest, Pretrained
from autopart.ir.model_source import Source
from autopart.ir.plan import Plan
from autopart.ir.profile import Profile
from autopart.kernels import with_fast_kernels
from autopart.pysource.formatting import format_folder
from autopart.solve.cost.divided import as_divided

_DATA_FILES = (
    manifest.MANIFEST_FILE,
    manifest.PLAN_FILE,
    manifest.PROFILE_FILE,
    manifest.CONSTANTS_FILE,
)


class Decode(NamedTuple):
    graph: Graph
    constants: Mapping[str, Tensor]
    plan: Plan


def edited_files(folder: Path, written: Mapping[str, str]) -> list[str]:
    """Return those of a manifest's `files` that are no longer as they were written."""
    present = (name for name in written if (folder / name).exists())
    return [name for name in present if _fingerprint(folder / name) != written[name]]


def check_destination(folder: Path, force: bool) -> None:
    """Raise unless writing a bundle there would lose nothing."""
    if folder.exists() and not folder.is_dir():
        raise FileError(f"{folder} is a file. Give a folder for the bundle.")
    files.check_writable(folder.resolve().parent)
    present = {path.name for path in folder.glob("*")} - {"__pycache__", ".ruff_cache"}
    written: dict[str, str] = {}
    if manifest.MANIFEST_FILE in present:
        try:
            written = files.read(Manifest, folder / manifest.MANIFEST_FILE).files
        except FileError as error:
            if not force:
                raise FileError(
                    f"{folder} holds a damaged bundle. Use --force to replace it."
                ) from error
            patterns = ("stage_*.py", manifest.PIPELINE_FILE, manifest.TOTALS_FILE)
            written = {path.name: "" for pattern in patterns for path in folder.glob(pattern)}
        present -= {*_DATA_FILES, *written}
        if (folder / DECODE_FOLDER / manifest.MANIFEST_FILE).exists():
            check_destination(folder / DECODE_FOLDER, force)
            present.remove(DECODE_FOLDER)
    if present:
        raise FileError(
            f"{folder} holds other files, such as {min(present)}. "
            "Move them, or give another folder."
        )
    edited = edited_files(folder, written)
    if edited and not force:
        raise FileError(
            f"{folder / edited[0]} has been edited. "
            "Give another folder, or --force to overwrite it."
        )


def write_bundle(
    folder: Path,
    graph: Graph,
    constants: Mapping[str, Tensor],
    profile: Profile,
    plan: Plan,
    source: Source,
    checkpoint_prefix: str = "",
    pretrained: Pretrained | None = None,
    force: bool = False,
    decode: Decode | None = None,
    pass_name: str = "",
) -> None:
    """Write the stage files and the data beside them into a new folder, and swap that in.

    With `decode`, the graph is generation's prefill, and decode becomes a bundle inside its folder.
    """
    interface, conditional = graph.interface, parallel.conditional_weights(graph)
    opaque_backward = parallel.opaque_backward(graph)
    graph, starts = _as_a_rank_runs_it(graph, plan)
    flags = Flags(graph)
    counting, shares = divide(graph, plan, starts)
    mark_unplaced(shares, graph, as_divided(profile, plan), plan)
    names = ValueNames(graph, flags.reserved, [counting, *shares])
    totals = GeneratedModule(graph, flags, names, counting, "Totals", constants)
    stages = [
        GeneratedModule(graph, flags, names, share, f"Stage{index}", constants)
        for index, share in enumerate(shares)
    ]
    readers = collections.defaultdict(list)
    for index, stage in enumerate(stages):
        for need in stage.arguments.values():
            if isinstance(need, int) and need not in graph.inputs:
                readers[need].append(index)

    sources = {
        manifest.stage_file(index): stage.source(
            stage_docstring(plan, stages, index, readers, pass_name or (PREFILL if decode else ""))
        )
        for index, stage in enumerate(stages)
    }
    sources[manifest.PIPELINE_FILE] = pipeline_source(plan.model, flags, totals, stages)
    if counting.ops:
        sources[manifest.TOTALS_FILE] = totals.source(totals_docstring(totals, readers))
    notes = opaque_notes(graph.opaque_calls, graph)
    if notes:
        notes.insert(0, "Some code is opaque to the trace, so the stages call it as it is.")
    if outside := sorted({name for stage in stages for name in stage.outside}):
        notes.append(f"The stage files are not standalone: they import {', '.join(outside)}.")
    if notes:
        warnings.warn(" ".join(notes), AutopartWarning, stacklevel=2)

    check_destination(folder, force)
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    try:
        staging.mkdir(parents=True)
        for name, text in sources.items():
            (staging / name).write_text(text, encoding="utf-8")
        format_folder(staging)
        if constants:
            stored = {name: tensor.contiguous().clone() for name, tensor in constants.items()}
            save_file(stored, staging / manifest.CONSTANTS_FILE)
            shutil.copymode(staging / manifest.PIPELINE_FILE, staging / manifest.CONSTANTS_FILE)
        described = Manifest(
            source=source,
            source_from_bundle=files.relative(source.location, folder)
            if source.kind in ("folder", "function")
            else "",
            weights_from_bundle=files.relative(source.weights, folder),
            checkpoint_prefix=checkpoint_prefix,
            is_bare=is_bare(source),
            pretrained=pretrained,
            graph=plan.graph,
            layout=plan.layout,
            interface=interface,
            flags=flags.sets,
            result_names=result_names(graph),
            written=tuple(
                v for v in profile.weights if v in interface.state and profile.weights[v].written
            ),
            totals=totals.ports({}),
            stages=tuple(stage.ports(readers) for stage in stages),
            files={name: _fingerprint(staging / name) for name in sources},
            imports={
                each.module: (files.relative(each.file, folder), each.file)
                for stage in stages
                for each in stage.imports
                if each.file
            },
            divided={part.whole: part.division for part in graph.parts.values()},
            conditional=conditional,
            opaque_backward=opaque_backward,
            cache=profile.generation.cache if profile.generation else None,
        )
        if decode and profile.generation:
            own = decode.graph, decode.constants, profile.generation.decode, decode.plan
            with warnings.catch_warnings(action="ignore"):  # prefill has given the same
                write_bundle(staging / DECODE_FOLDER, *own, source, pass_name=DECODE)
        files.write(described, staging / manifest.MANIFEST_FILE)
        files.write(plan, staging / manifest.PLAN_FILE)
        files.write(profile, staging / manifest.PROFILE_FILE)
        _swap(staging, folder)
    except (OSError, SafetensorError) as error:
        raise files.unwritable(folder, error) from error
    except FileError as error:  # it would name the staging
        raise files.unwritable(folder, error.__cause__ or error) from error  # type: ignore[arg-type]
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _as_a_rank_runs_it(graph: Graph, plan: Plan) -> tuple[Graph, list[int]]:
    """Return the graph that the stage files are written from, and each stage's first op."""
    if plan.tensor_parallel > 1:
        graph = parallel.with_tensor_parallelism(graph, plan.tensor_parallel)
    graph, named = marked(graph, plan), stage_starts(graph, plan)
    starts = [start for start in named if isinstance(start, int)]
    if plan.split_vocabulary:
        graph, starts = parallel.with_split_vocabulary(
            graph, plan.pp_size, named, plan.whole_logits
        )
    graph, starts = with_fast_kernels(graph, starts, plan.whole_logits)
    return parallel.with_heads_by_tokens(graph) if plan.tensor_parallel > 1 else graph, starts


def _swap(staging: Path, folder: Path) -> None:
    old = staging.with_name(staging.name + ".old")
    if folder.exists():
        folder.rename(old)
    try:
        staging.rename(folder)
    finally:
        if not folder.exists() and old.exists():
            old.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def _fingerprint(path: Path) -> str:
    return files.digest(path.read_bytes().replace(b"\r\n", b"\n"))
