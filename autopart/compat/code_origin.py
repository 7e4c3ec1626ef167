"""Whose code a file holds: the user's, Transformers', or that of torch and autopart."""

import functools
import importlib.util
from pathlib import Path
from types import FrameType

import torch

_MACHINERY = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_SAMPLE_MODEL = str(Path(__file__).parents[1] / "capture" / "sample_model.py")


def is_machinery(filename: str) -> bool:
    return filename.startswith(_MACHINERY) and filename != _SAMPLE_MODEL


def is_model_code(filename: str) -> bool:
    return not is_machinery(filename) and not filename.startswith("<")


def is_transformers(filename: str) -> bool:
    return filename.startswith(_transformers_folders())


def is_users(frame: FrameType) -> bool:
    return is_users_code(frame.f_code.co_filename)


def is_users_code(filename: str) -> bool:
    return not is_machinery(filename) and not is_transformers(filename)


@functools.cache
def _transformers_folders() -> tuple[str, ...]:
    found = importlib.util.find_spec("transformers")
    return tuple(f"{folder}/" for folder in (found and found.submodule_search_locations) or ())
