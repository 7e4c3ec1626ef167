"""`autopart.run`: predictions for a data file."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from autopart.api.options import grouped
from autopart.api.ranks import on_ranks
from autopart.ir.files import StrPath


def run(folder: StrPath, data: StrPath, out: StrPath | None = None, **options: Any) -> None:
    """Write a prediction for each row of a data file, as JSON Lines, to `out` or stdout."""
    from autopart.apps.data import run_options as groups

    data_options, run_options, decoding = grouped(
        options, groups.DataOptions, groups.RunOptions, groups.DecodingOptions
    )
    from autopart.apps.generate.prediction import run

    target = None if out is None else Path(out)
    work = functools.partial(
        run, Path(folder), Path(data), target, data_options, run_options, decoding
    )
    on_ranks(work, folder, [data], run_options)
