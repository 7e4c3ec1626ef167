"""A text file's lines, unpacked and decoded."""

import contextlib
import io
import json
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow

from autopart.apps.data.columns import BadRowError

LONGEST_LINE = 2**26  # characters
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def suffix_of(path: Path) -> str:
    """Return the suffix of a file's format, which that of a compression may follow."""
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()


def _unpacked(path: Path) -> Any:
    return lzma.open(path) if path.suffix == ".xz" else pyarrow.input_stream(path)


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """A byte order mark overrules `encoding`. Line ends are left as they are."""
    with _unpacked(path) as file:
        marked = json.detect_encoding(file.read(4))
    codec = encoding if encoding and marked == "utf-8" else marked
    with io.TextIOWrapper(_unpacked(path), codec, "surrogateescape", newline="") as text:
        yield text


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), start=1):
            if _NOT_TEXT.search(line):
                raise undecodable(text.encoding, number)
            if len(line) == LONGEST_LINE:
                raise BadRowError("over 64 million characters long.", number)
            yield line.removeprefix("\ufeff")  # files that were joined have a mark at each seam


def undecodable(encoding: str, line: int = 0) -> BadRowError:
    return BadRowError(
        f"this is not {encoding.upper().removesuffix('-SIG')} text. "
        "Save the file as UTF-8, or name its encoding, as in --encoding cp1252.",
        line,
    )
