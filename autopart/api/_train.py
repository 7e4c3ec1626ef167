"""`autopart.train`: fine-tuning on a data file."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from autopart.api.options import grouped
from autopart.api.ranks import on_ranks
from autopart.ir.files import StrPath


def train(folder: StrPath, data: StrPath, out: StrPath, **options: Any) -> None:
    """Fine-tune on a data file, and write a Transformers checkpoint to `out`.

    It starts the ranks, or under torchrun is one of them. `options` are the flags as keywords.
    """
    from autopart.apps.data import run_options as groups

    data_options, run_options, training, saving = grouped(
        options, groups.DataOptions, groups.RunOptions, groups.TrainingOptions, groups.SavingOptions
    )
    from autopart.api._pipeline import Pipeline
    from autopart.apps.train.loop import check_only, train
    from autopart.runtime.loading.bundle import Bundle

    Bundle(folder).check_runs_forward()
    paths = Path(folder), Path(data), Path(out)
    work = functools.partial(
        train, *paths, data_options, run_options, training, saving, pipeline=Pipeline
    )
    if saving.dry_run:  # which needs no device, and no other rank
        check_only(*paths, data_options, run_options, training, saving)
        return
    on_ranks(work, folder, [data, saving.eval_data], run_options)
