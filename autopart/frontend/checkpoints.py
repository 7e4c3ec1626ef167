"""Reading single tensors from a checkpoint, by their names in the model."""

import functools
import json
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import huggingface_hub
import safetensors
import torch
from huggingface_hub import errors as hub_errors
from torch import Tensor

from autopart.errors import FileError, first_line, suggestion
from autopart.ir import files
from autopart.ir.checkpoint import CHECKPOINT_FILE, OLD_ENDINGS, STATE_FOLDER, Saved
from autopart.ir.files import StrPath
from autopart.ir.interface import StateTensor

Weights = Mapping[str, Tensor] | StrPath

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
ADAPTER_FILE = "adapter_model.safetensors"
_MAPPED_BYTES = 2**25
_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


def check_if_file(weights: object) -> None:
    """Open a checkpoint that is one file, so that a fault in it shows before any long work."""
    if isinstance(weights, str | os.PathLike) and Path(weights).suffix in _SUFFIXES:
        Checkpoint(weights)


class Checkpoint(Mapping[str, Tensor]):
    """A file, a folder or a hub id. A shard is fetched and mapped only when it is needed."""

    def __init__(self, location: StrPath, revision: str = "") -> None:
        path = Path(location)
        if (path / CHECKPOINT_FILE).is_file() and not has_weights(path):
            path /= files.read(Saved, path / CHECKPOINT_FILE).folder
        self._fetch: Callable[[str], Path | None]
        if path.exists():
            folder = path if path.is_dir() else path.parent
            self._fetch = lambda name: folder / name if (folder / name).exists() else None
        elif (
            re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(location)) and path.suffix not in _SUFFIXES
        ):
            self._fetch = functools.partial(_download, str(location), revision)
        else:
            raise FileError(f"There is no checkpoint at {location}.")
        self.is_in_model_form = bool(STATE_FOLDER.fullmatch(path.name))
        self._shards: dict[str, Mapping[str, Tensor]] = {}
        self._unmapped: set[str] = set()
        self._bytes_read = 0
        names = (path.name,) if path.is_file() else _FILES
        first = next((name for name in names if self._fetch(name)), None)
        if first is None:
            raise FileError(
                f"{location} holds no weights. Give a checkpoint that does, as `weights`."
            )
        self._shard_of = (
            self._read_index(first)
            if first.endswith(".json")
            else dict.fromkeys(self._shard(first), first)
        )

    def _read_index(self, name: str) -> dict[str, str]:
        path = self._fetch(name)
        assert path is not None
        try:
            shards = json.loads(path.read_bytes())["weight_map"]
            return {key: Path(shard).name for key, shard in shards.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FileError(f"The checkpoint index {path} is damaged.") from error

    def _shard(self, name: str) -> Mapping[str, Tensor]:
        if name not in self._shards:
            path = self._fetch(name)
            if path is None:
                raise FileError(f"The checkpoint's shard {name} is missing.")
            self._shards[name] = _open(path)
            if not _can_map(path):
                self._unmapped.add(name)
        return self._shards[name]

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._shard(self._shard_of[name])[name]
        self._bytes_read += getattr(tensor, "nbytes", 0)
        if self._bytes_read > _MAPPED_BYTES:
            # Pages that were read count against this process for as long as their file is mapped.
            self._shards = {n: shard for n, shard in self._shards.items() if n in self._unmapped}
            self._bytes_read = 0
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)


class _Safetensors(Mapping[str, Tensor]):
    def __init__(self, path: Path) -> None:
        self._file = safetensors.safe_open(path, "pt")
        self._names = self._file.keys()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise FileError(f"The checkpoint's index lists {name}, but its shard does not hold it.")
        return self._file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _can_map(path: Path) -> bool:
    with path.open("rb") as file:
        # torch's older format is no zip file, and can only be read whole.
        return path.suffix == ".safetensors" or file.read(2) == b"PK"


def _open(path: Path) -> Mapping[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return _Safetensors(path)
        stored = torch.load(path, map_location="cpu", mmap=_can_map(path), weights_only=True)
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        OSError,
        RuntimeError,
        EOFError,
        KeyError,
        IndexError,
    ) as error:
        detail = "." if isinstance(error, LookupError) else f": {first_line(error)}"
        raise FileError(f"{path} is damaged or not a checkpoint{detail}") from error
    if not isinstance(stored, Mapping) or not any(
        isinstance(item, Tensor) for item in stored.values()
    ):
        raise FileError(f"{path} is not a state dict. Save `model.state_dict()` by itself.")
    return stored


def _download(repository: str, revision: str, name: str) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))
    except hub_errors.EntryNotFoundError:
        return None
    except Exception as error:
        raise FileError(
            f"{repository} is no local path, and the hub did not serve it: {first_line(error)}"
        ) from error


def stored_names(stored: Mapping[str, Tensor], own: Sequence[str], prefix: str) -> list[str]:
    """Find a tensor under any of its names. The base model's prefix may be there or not."""
    names = list(own)
    if prefix:
        names += [
            n.removeprefix(f"{prefix}.") if n.startswith(f"{prefix}.") else f"{prefix}.{n}"
            for n in names
        ]
    names += [
        name.removesuffix(new) + old
        for name in names
        for new, old in OLD_ENDINGS.items()
        if name.endswith(new)
    ]
    return [name for name in dict.fromkeys(names) if name in stored]


def are_same(first: Tensor, second: Tensor) -> bool:
    if first.is_meta or second.is_meta or first.is_set_to(second):
        return True
    return first.shape == second.shape and first.equal(second.to(first))


def read_tensor(
    stored: Mapping[str, Tensor],
    tensor: StateTensor,
    prefix: str,
    renamed: Mapping[str, str] | None = None,
) -> Tensor:
    each = (stored_names(stored, [n, (renamed or {}).get(n, n)], prefix) for n in tensor.names)
    if not (present := [names[0] for names in each if names]):
        raise FileError(
            f"The weights hold no tensor {tensor.name}.{suggestion(tensor.name, stored)}"
        )
    name, *others = present
    found = stored[name]
    if found.is_meta:
        raise FileError(f"The tensor {name} is on the meta device, so it has no values to load.")
    if tuple(found.shape) != tensor.shape:
        raise FileError(
            f"The tensor {name} has the shape {list(found.shape)}, and the model needs "
            f"{list(tensor.shape)}."
        )
    for other in (other for other in others if not are_same(found, stored[other])):
        raise FileError(
            f"The bundle ties {name} to {other}, and in these weights they differ. "
            "Partition again, with this checkpoint as --weights."
        )
    return found
