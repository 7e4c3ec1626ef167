"""Measurements kept on disk: profiles by graph and origin, and the link of this host."""

import contextlib
import datetime
import os
import socket
from pathlib import Path
from typing import ClassVar

from autopart.errors import FileError
from autopart.ir import files
from autopart.ir.graph import Graph
from autopart.ir.hardware import Link
from autopart.ir.profile import Origin
from autopart.profiling.gpu_kernels import float32_precisions

_METHOD = 12  # raise it whenever the way of measuring changes
_LINK_SETTINGS = ("CUDA_VISIBLE_DEVICES", "NCCL_", "GLOO_")


class KnownLink(files.Document, frozen=True):
    FORMAT: ClassVar[str] = "link"
    REMEDY: ClassVar[str] = "It is measured again."

    link: Link


def profile_path(graph: Graph, origin: Origin, compiled: bool = False) -> Path:
    interface = graph.interface
    model = [graph.ops, graph.values, graph.calls, graph.modules, interface.state, interface.sizes]
    key = [_METHOD, *model, float32_precisions(), origin, compiled]
    return files.cache_folder() / f"{files.digest(key)}.json"


def link_path(origin: Origin) -> Path:
    chosen = sorted(item for item in os.environ.items() if item[0].startswith(_LINK_SETTINGS))
    day = datetime.date.today()  # so that one measurement on a busy machine does not stay
    key = [_METHOD, socket.gethostname(), origin.device, origin.torch_version, chosen, day]
    return files.cache_folder() / f"{files.digest(key)}.link.json"


def cached(kind: type[files.D], path: Path) -> files.D | None:
    try:
        return files.read(kind, path)
    except FileError:  # missing or damaged: either way, it is measured again
        return None


def store(path: Path, document: files.Document) -> None:
    with contextlib.suppress(FileError):  # a cache that cannot be written costs only time
        files.write(document, path)
