"""`autopart.run`: predictions for a data file."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from autopart.api.options import grouped
from autopart.api.ranks import on_ranks
from autopart.errors import AutopartError
from autopart.ir.files import StrPath


def run(
    folder: StrPath,
    data: StrPath | None = None,
    out: StrPath | None = None,
    *,
    prompt: str | None = None,
    **options: Any,
) -> None:
    """Write a prediction for each row of a data file, as JSON Lines, to `out` or stdout.

    With `prompt` in place of `data`, the one answer goes to stdout as it is made.
    """
    from autopart.apps.data import run_options as groups

    if (data is None) == (prompt is None):
        raise AutopartError("Give either --data FILE or --prompt TEXT.")
    data_options, run_options, decoding = grouped(
        options, groups.DataOptions, groups.RunOptions, groups.DecodingOptions
    )
    given = groups.Prompt(prompt or "") if data is None else Path(data)
    from autopart.api._pipeline import Pipeline
    from autopart.apps.generate.prediction import run

    target = None if out is None else Path(out)
    work = functools.partial(
        run, Path(folder), given, target, data_options, run_options, decoding, pipeline=Pipeline
    )
    on_ranks(work, folder, [data], run_options)
