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
    from autopart.apps.train.loop import train
    from autopart.runtime.loading.bundle import Bundle

    Bundle(folder).check_runs_forward()
    work = functools.partial(train, Path(folder), Path(data), Path(out), data_options, run_options)
    on_ranks(
        functools.partial(work, training, saving), folder, [data, saving.eval_data], run_options
    )
