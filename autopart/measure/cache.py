"""Profiles kept on disk, by graph, device and torch version."""

import contextlib
import os
from pathlib import Path

from autopart.errors import FileError
from autopart.schema import files
from autopart.schema.graph import Graph
from autopart.schema.profile import Origin, Profile

_METHOD = 1  # raise it whenever the way of measuring changes


def cache_path(graph: Graph, origin: Origin) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autopart"
    folder = Path(os.environ.get("AUTOPART_CACHE") or default)
    key = [
        _METHOD,
        graph.ops,
        graph.values,
        graph.calls,
        graph.modules,
        graph.interface.state,
        graph.interface.sizes,
        origin,
    ]
    return folder / f"{files.digest(key)}.json"


def cached(path: Path) -> Profile | None:
    try:
        return files.read(Profile, path)
    except FileError:  # missing or damaged: either way, it is measured again
        return None


def store(path: Path, profile: Profile) -> None:
    with contextlib.suppress(FileError):  # a cache that cannot be written costs only time
        files.write(profile, path)
