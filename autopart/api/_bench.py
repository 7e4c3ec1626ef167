"""`autopart.bench`: a bundle against the clock."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopart.api.options import grouped
from autopart.api.ranks import is_first_rank
from autopart.apps.bench.bench_options import BenchOptions
from autopart.errors import AutopartError
from autopart.ir import files
from autopart.ir.files import StrPath
from autopart.ir.measurement import Measurement
from autopart.report.progress import step

if TYPE_CHECKING:
    from autopart.frontend.batches import Batch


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
    (benching,) = grouped(options, BenchOptions)
    if trace is not None and is_first_rank():
        files.check_holds(trace, "traceEvents", "trace")
    from autopart.apps.bench.benchmark import bench
    from autopart.report import traces
    from autopart.runtime.loading.bundle import Bundle

    if trace is not None and Bundle(folder).plan.generation:
        raise AutopartError("Generation records no trace. Leave out --trace.")
    shown = progress and is_first_rank()
    found = bench(Bundle(folder), batch, benching, lambda text: step(text, shown))
    if trace is not None and is_first_rank():
        files.write_json(traces.measured(found), Path(trace), indent=None)
    return found
