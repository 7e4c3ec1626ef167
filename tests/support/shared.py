"""Work that several tests need, done once in a run, by whichever worker comes first."""

import functools
import os
import shutil
from pathlib import Path
from unittest import mock

import filelock

from autopart import capture as capture_package
from autopart.capture import graph_cache
from tests.support.parity import split

VARIABLE = "AUTOPART_TESTS_SHARED"  # conftest.py sets it to a folder that is new for each run


def shared_folder(name, make):
    """Return the folder that `make(folder)` has filled. Copy it before you change anything."""
    folder = Path(os.environ[VARIABLE], name)
    done = folder.with_name(f"{name}.done")
    with filelock.FileLock(f"{folder}.lock"):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            done.touch()
    return folder


def split_shared(model, batch, folder, devices=2, **options):
    """As `split`, under `sharing_captures`."""
    with sharing_captures():
        return split(model, batch, folder, devices, **options)


def sharing_captures():
    """In this scope, reuse the capture of any like model, batch and options in this run.

    Models are told apart by their classes, configs, shapes, ties, modes and frozen weights. So this
    is for those of `models.py` and `zoo.py` as built: no hooks, and no functions of a test.
    """
    capture = capture_package.capture

    def capture_once(model, batch, **settings):
        assert settings["loss_fn"] is None
        modes = [module.training for module in model.modules()]
        dtypes = [tensor.dtype for tensor in model.state_dict().values()]
        key = repr(model), modes, dtypes, _described(batch), _described(settings)
        path = Path(os.environ[VARIABLE], graph_cache.cache_path(model, key).name)
        with filelock.FileLock(f"{path}.lock"):
            run = functools.partial(capture, model, batch, **settings)
            return graph_cache.cached(path) or graph_cache.storing(path, run)

    return mock.patch.object(capture_package, "capture", capture_once)


def _described(item):
    if isinstance(item, dict):
        return {name: _described(each) for name, each in item.items()}
    if isinstance(item, list | tuple):
        return [_described(each) for each in item]
    return (item.dtype, item.tolist()) if hasattr(item, "tolist") else item
