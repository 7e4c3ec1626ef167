"""Captures kept on disk, for models that are wholly described by a config and installed code."""

import contextlib
import hashlib
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from autopart.capture.captured import Captured
from autopart.errors import AutopartWarning, FileError
from autopart.ir import files
from autopart.ir.graph import Graph

_SETTINGS = ("TRANSFORMERS_", "USE_", "TORCH")  # variables that choose among a model's code paths
_CHECKSUM = 32  # bytes


class _Stored(files.Record, frozen=True):
    graph: Graph
    constants: bytes
    example: bytes
    assumed: tuple[str, ...]
    warnings: tuple[str, ...]


def cache_path(model: Any, workload: object) -> Path:
    """`model` is one of Transformers, built from a config. `workload` has all else that matters."""
    tensors = model.state_dict(keep_vars=True)
    first_name = {id(tensor): name for name, tensor in reversed(tensors.items())}
    # Not `to_dict`, which leaves out such choices as the kind of attention.
    configs = [vars(module.config) for module in model.modules() if hasattr(module, "config")]
    key = [
        repr((workload, sys.version, torch.__version__)),
        list(dict.fromkeys(map(repr, {id(each): each for each in configs}.values()))),
        [type(module).__qualname__ for module in model.modules()],
        [(name, first_name[id(t)], t.shape, t.requires_grad) for name, t in tensors.items()],
        sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS)),
        torch.cuda.is_available(),
        sorted(path.name for place in sys.path for path in Path(place).glob("*.dist-info")),
        [_last_edits(package) for package in ("autopart", "transformers")],
    ]
    return files.cache_folder() / f"{files.digest(msgspec.to_builtins(key, enc_hook=list))}.graph"


def _last_edits(package: str) -> list[tuple[str, int, int]]:
    paths = sorted(Path(sys.modules[package].__path__[0]).rglob("*.py"))
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def cached(path: Path) -> Captured | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(data[_CHECKSUM:]).digest() != data[:_CHECKSUM]:
        return None
    stored = msgspec.msgpack.decode(data[_CHECKSUM:], type=_Stored)
    for message in stored.warnings:
        warnings.warn(message, AutopartWarning, stacklevel=2)
    constants, example = map(safetensors.torch.load, (stored.constants, stored.example))
    return Captured(stored.graph, constants, example, stored.assumed)


def storing(path: Path, capture: Callable[[], Captured]) -> Captured:
    """Capture, and keep the result with its warnings if it reads back exactly."""
    with warnings.catch_warnings(record=True, action="always", category=AutopartWarning) as given:
        captured = capture()
    for each in given or ():
        warnings.warn(each.message, stacklevel=2)
    messages = tuple(str(each.message) for each in given or () if each.category is AutopartWarning)
    # A cache that cannot be written costs only time.
    with contextlib.suppress(FileError, msgspec.MsgspecError, OverflowError, KeyError, TypeError):
        tensors = _packed(captured.constants), _packed(captured.example)
        data = msgspec.msgpack.encode(_Stored(captured.graph, *tensors, captured.assumed, messages))
        if repr(msgspec.msgpack.decode(data, type=_Stored).graph) == repr(captured.graph):
            with files.replacing(path) as file:
                file.buffer.write(hashlib.sha256(data).digest() + data)
    return captured


def _packed(tensors: dict[str, Tensor]) -> bytes:
    dense = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    return safetensors.torch.save(dense)
