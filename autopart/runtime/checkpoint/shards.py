"""Writing each rank's tensors as one sharded safetensors checkpoint."""

import collections
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from autopart.errors import FileError
from autopart.ir.files import sync, write_json
from autopart.runtime.comm.collectives import on_all, on_first
from autopart.runtime.comm.transport import Transport

_SHARD_BYTES = 2**30  # which a rank may hold a second copy of


def make_shared_folder(transport: Transport, folder: Path) -> None:
    """Make a folder, and check that it is the same one on every host."""

    def mark() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (marker := folder / f".shared-{uuid.uuid4().hex}").touch()
        return marker.name

    def look() -> None:
        if not marker.exists():
            raise FileError(
                f"Rank {transport.rank} does not see the {folder} that rank 0 does. "
                "Give a folder on a file system that all hosts share."
            )

    marker = folder / on_first(transport, f"making {folder}", mark)
    try:
        on_all(transport, f"looking for {folder}", look)
    finally:
        if transport.rank == 0:
            marker.unlink(missing_ok=True)


def write_shards(
    transport: Transport, folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Write each rank's tensors. An earlier checkpoint stays whole until the new index is in."""
    partials: list[Path] = []
    remaining = iter(tensors)

    def write() -> list[Any]:
        try:
            return write_own()
        finally:
            collections.deque(remaining, maxlen=0)  # the others may need this rank's elements

    def write_own() -> list[Any]:
        described = []
        for shard in _in_shards(remaining):
            partials.append(partial := folder / f".{stem}-{uuid.uuid4().hex}.partial")
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would make it private
            save_file(shard, partial, {"format": "pt"})
            partial.chmod(mode)
            sync(partial)
            described.append([partial.name, {name: t.nbytes for name, t in shard.items()}])
        return described

    try:
        shards = [
            shard for own in on_all(transport, f"writing to {folder}", write) for shard in own
        ]
        on_first(transport, f"indexing {folder}", lambda: _publish(folder, stem, shards))
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    storages: set[int] = set()
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, storages, size = {}, set(), 0
        # safetensors takes no two views of one storage.
        is_shared = tensor.untyped_storage().data_ptr() in storages
        shard[name] = tensor.detach().to(torch.device("cpu"), copy=is_shared).contiguous()
        storages.add(shard[name].untyped_storage().data_ptr())
        size += tensor.nbytes
    if shard:
        yield shard


def _publish(folder: Path, stem: str, shards: list[Any]) -> None:
    ours = rf"{stem}((-[0-9a-f]{{8}})?-\d{{5}}-of-\d{{5}})?\.safetensors"
    stale = [path for path in folder.iterdir() if re.fullmatch(ours, path.name)]
    names = [f"{stem}-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    if any((folder / name).exists() for name in names):
        tag = uuid.uuid4().hex[:8]
        names = [name.replace(stem, f"{stem}-{tag}", 1) for name in names]
    weight_map: dict[str, str] = {}
    total = 0
    for name, (partial, sizes) in zip(names, shards, strict=True):
        (folder / partial).replace(folder / name)
        weight_map |= dict.fromkeys(sizes, name)
        total += sum(sizes.values())
    sync(folder)
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
    write_json(index, folder / f"{stem}.safetensors.index.json")
    for path in (*stale, *folder.glob(f".{stem}-*.partial")):
        path.unlink()
