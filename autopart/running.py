"""The commands that run on ranks. torch is imported only where it is used."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from autopart.errors import AutopartError
from autopart.options import (
    Benching,
    Capturing,
    Workload,
    check_devices,
    grouped,
)
from autopart.preparation import original_of
from autopart.report.progress import step
from autopart.schema import files
from autopart.schema.cluster import ClusterFile
from autopart.schema.files import StrPath
from autopart.schema.measurement import Measurement
from autopart.schema.verdict import Verdict

if TYPE_CHECKING:
    from torch import nn

    from autopart.common.batches import Batch
    from autopart.training.options import Running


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
    from autopart.common import autocast
    from autopart.models import sources
    from autopart.runtime.bundle import Bundle
    from autopart.runtime.calls import check_autocast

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
    check_autocast(bundle.interface)
    with autocast.turned_off():  # the backward passes must not run under the caller's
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
    from autopart.report import traces
    from autopart.runtime.bundle import Bundle

    shown = progress and is_first_rank()
    found = bench(Bundle(folder), batch, benching, lambda text: step(text, shown))
    if trace is not None and is_first_rank():
        files.write_json(traces.measured(found), Path(trace), indent=None)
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
