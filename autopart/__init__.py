"""Split an unmodified PyTorch model into the fastest pipeline that fits your devices.

`partition` takes a model and gives a bundle: a folder with a Python file for each stage.
`Pipeline` runs a bundle on several processes, and `load` in one. The names in `__all__` are the
public API. Read `api/_partition.py` first, with docs/contributing.md beside it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autopart.api import (
        bench,
        export_to,
        links,
        parallelize,
        partition,
        plan,
        profile,
        run,
        train,
        verify,
    )
    from autopart.api._load import load
    from autopart.api._pipeline import Pipeline
    from autopart.errors import AutopartError, AutopartWarning, RankError
    from autopart.frontend.empty_weights import without_weights
    from autopart.runtime.precision import MixedPrecision

__all__ = [
    "AutopartError",
    "AutopartWarning",
    "MixedPrecision",
    "Pipeline",
    "RankError",
    "bench",
    "export_to",
    "links",
    "load",
    "parallelize",
    "partition",
    "plan",
    "profile",
    "run",
    "train",
    "verify",
    "without_weights",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    **dict.fromkeys(("export_to", "parallelize", "partition", "plan", "profile"), "api"),
    **dict.fromkeys(("bench", "links", "run", "train", "verify"), "api"),
    **dict.fromkeys(("AutopartError", "AutopartWarning", "RankError"), "errors"),
    "MixedPrecision": "runtime.precision",
    "Pipeline": "api._pipeline",
    "load": "api._load",
    "without_weights": "frontend.empty_weights",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autopart' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autopart.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
