"""The files of a data set, given as a file, a folder or a name on the hub."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from autopart.errors import FileError, first_line, suggestion
from autopart.process.quiet import quietly

IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".jfif", ".avif")
SOUNDS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff")
_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|tab|txt|conll|parquet|arrow|xlsx?|zip)\b", re.I)
_NO_DATA = re.compile(r"readme.*|licen[cs]e.*|dataset_(infos?|dict)\.json|state\.json", re.I)


class DataName(NamedTuple):
    """A data set as the user names it."""

    location: Path
    subset: str | None = None
    split: str | None = None
    usual_split: str = ""  # that is taken from several, unless one is named
    flag: str = "--split"  # that names one


class DataFiles(NamedTuple):
    paths: list[Path]
    root: Path | None = None  # that the names of several are shown from
    split: str = ""
    left_out: Sequence[str] = ()  # the files of a folder that belong to no split


def check_readable(path: Path) -> None:
    if not path.exists() and not _is_hub_name(path):
        raise FileError(f"There is no file {path}.")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise FileError(f"{path} is a pipe or a device. Give a file, since each rank reads it.")
    if path.suffix.lower() in _SPREADSHEETS:
        raise FileError(f"{path} is not plain text. Save it as CSV, TSV, JSON or Parquet.")
    if path.suffix.lower() in (".zip", ".tar", ".tgz") or path.name.endswith(".tar.gz"):
        raise FileError(
            f"{path} is an archive. Unpack it, and give its folder or one of its files."
        )


def _is_hub_name(path: Path) -> bool:
    is_like_one = _HUB_NAME.fullmatch(path.as_posix()) and not _FILE_NAME.match(path.name)
    return bool(is_like_one) and not path.parent.is_dir()


def files_of(name: DataName) -> DataFiles:
    path = name.location
    check_readable(path)
    if path.is_file():
        if name.split or name.subset:
            flag = name.flag if name.split else "--subset"
            raise FileError(f"{path} is one file, so it has no parts. Leave out {flag}.")
        return DataFiles([path])
    splits = _splits_of(path, name.subset)
    split = _chosen_split(name, splits)
    if not path.is_dir():
        return _downloaded(splits[split])._replace(split=split)
    root, taken = path.resolve(), {file for files in splits.values() for file in files}
    others = (file for file in root.rglob("*") if str(file) not in taken and file.is_file())
    relative = (file.relative_to(root) for file in others if not _NO_DATA.fullmatch(file.name))
    shown = [str(file) for file in relative if not any(p.startswith(".") for p in file.parts)]
    own = list(map(Path, splits[split]))
    if len(splits) == 1 and not (name.split or name.subset):
        # The hub's rules also see a split in a class called `train`, or a file called `test_1.jpg`.
        media = [root / each for each in shown if is_medium(Path(each))]
        if media and all(is_medium(at) and at.parent.parent == root for at in (*own, *media)):
            rest = [each for each in shown if not is_medium(Path(each))]
            return DataFiles(sorted([*own, *media]), root, "", rest)
    return DataFiles(own, root, split, [] if name.subset else shown)


def is_medium(path: Path) -> bool:
    return path.suffix.lower() in (*IMAGES, *SOUNDS)


def _splits_of(path: Path, subset: str | None) -> Mapping[str, list[str]]:
    """Return each split's files, by the hub's rules or as `save_to_disk` has laid them out."""
    root = path.resolve()
    saved = (at.parent for pattern in ("state.json", "*/state.json") for at in root.glob(pattern))
    arrows = {at: sorted(map(str, at.glob("data-*.arrow"))) for at in sorted(saved)}
    if arrows and all(arrows.values()):
        return {"train" if at == root else at.name: own for at, own in arrows.items()}
    import datasets  # slow to import

    try:
        with quietly():
            location = str(root) if path.is_dir() else path.as_posix()
            found = datasets.load_dataset_builder(location, subset).config.data_files
    except Exception as error:
        if not subset and (names := re.search(r"available configs: (.*)", str(error))):
            raise FileError(
                f"{path} has the subsets {names[1]}. Choose one with --subset."
            ) from None
        what = "holds no data set" if path.is_dir() else "is no file, and the hub did not serve it"
        raise FileError(f"{path} {what}: {first_line(error)}") from error
    return {str(split): list(files) for split, files in found.items()}


def _chosen_split(name: DataName, splits: Collection[str]) -> str:
    split = name.split or (next(iter(splits)) if len(splits) == 1 else name.usual_split)
    if split not in splits:
        raise FileError(
            f"{name.location} has the splits {', '.join(splits)}.{suggestion(split, splits)} "
            f"Choose one with {name.flag}."
        )
    return split


def _downloaded(urls: list[str]) -> DataFiles:
    """The hub's cache keeps the files' names and folders, which say what they hold."""
    paths = []
    for url in urls:
        if not (parts := re.fullmatch(r"hf://datasets/([^@]+)@([^/]+)/(.+)", url)):
            raise FileError(f"{url} is not on the hub. Download it, and give that file.")
        repository, revision, name = parts.groups()
        where: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
        try:
            paths.append(Path(huggingface_hub.hf_hub_download(repository, name, **where)))
        except Exception as error:
            raise FileError(f"Cannot download {url}: {first_line(error)}") from error
    return DataFiles(paths, paths[-1].parents[name.count("/")])
