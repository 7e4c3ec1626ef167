"""A text file's lines, with the byte offset of each, so that any can be read again."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from autopart.errors import FileError

LONGEST_LINE = 2**26  # characters
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# These two would count a byte order mark in the length of every line.
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le"}
_BINARY = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip", ".zst", ".bz2", ".xz")
_UNDECODED = "autopart-undecoded"
codecs.register_error(_UNDECODED, lambda error: ("\0", error.end))


def check_readable(path: Path) -> None:
    if not path.exists():
        raise FileError(f"There is no file {path}.")
    if not path.is_file():
        raise FileError(f"{path} is a folder or a pipe. Give a file, which is read more than once.")
    if path.suffix.lower() in _BINARY:
        raise FileError(f"{path} is not plain text. Save it as text, JSON Lines, CSV or TSV.")


class Lines(Iterator[str]):
    """Decoded lines that end in a plain newline. `offset` and `number` are the next line's."""

    def __init__(self, path: Path, encoding: str | None, offset: int = 0, number: int = 1) -> None:
        self.path, self.number = path, number
        file = path.open("rb")
        head = file.read(3)
        mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        named = codecs.lookup(encoding or "utf-8").name
        self._encoding = _MARKS.get(mark) or _WITHOUT_MARK.get(named, named)
        self.offset = file.seek(offset or len(mark))
        self._file = io.TextIOWrapper(file, self._encoding, errors=_UNDECODED, newline="")

    def __next__(self) -> str:
        line = self._file.readline(LONGEST_LINE)
        if not line:
            raise StopIteration
        if "\0" in line:
            raise FileError(
                f"{self.path}, line {self.number}: this is not {self._encoding.upper()} text. "
                "Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
            )
        if len(line) == LONGEST_LINE:
            raise FileError(f"{self.path}, line {self.number}: over 64 million characters long.")
        self.offset += len(line.encode(self._encoding))
        self.number += 1
        # Files that were joined have a byte order mark at each seam.
        return line.rstrip("\r\n").removeprefix("\ufeff") + "\n"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
