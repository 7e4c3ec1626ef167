"""A model given as `file.py:function`."""

import importlib.util
import random
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from autopart.errors import AutopartError, first_line, suggestion
from autopart.ir.files import digest


def call_builder(path: Path, function: str, seed: int = 0) -> tuple[nn.Module, Any, Any]:
    """Return the model, its example batch and its loss function, if it has one.

    The function runs under a fixed seed, so that every process gets the same random weights.
    """
    if not path.is_file():
        raise AutopartError(f"There is no file {path}.")
    name = f"{path.stem}_{digest(path.read_bytes())[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    states = random.getstate(), np.random.get_state()
    # As for a script, its neighbours can be imported.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with torch.random.fork_rng():
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(seed)
            exec(compile(path.read_bytes(), path.resolve(), "exec"), vars(module))
            if not callable(getattr(module, function, None)):
                raise AutopartError(
                    f"{path} has no function {function!r}.{suggestion(function, vars(module))}"
                )
            built = getattr(module, function)()
    except AutopartError:
        raise
    except Exception as error:
        lines = [
            f.lineno
            for f in traceback.extract_tb(error.__traceback__)
            if Path(f.filename) == path.resolve()
        ]
        place = f"{path}:{lines[-1]}" if lines else f"{path}:{function}"
        raise AutopartError(
            f"{place} raised {type(error).__name__}: {first_line(error)}"
        ) from error
    finally:
        sys.path.remove(str(path.resolve().parent))
        random.setstate(states[0])
        np.random.set_state(states[1])
    if (
        not isinstance(built, tuple)
        or len(built) not in (2, 3)
        or not isinstance(built[0], nn.Module)
    ):
        raise AutopartError(
            f"{path}:{function} must return (model, example_batch) or (model, "
            "example_batch, loss_fn), "
            f"but returned a {type(built).__name__}."
        )
    return built[0], built[1], built[2] if len(built) == 3 else None
