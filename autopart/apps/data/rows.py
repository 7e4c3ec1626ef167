"""A data file's rows, checked once and then read as they are needed."""

import array
import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from autopart.apps.data.columns import TITLE_LINES, BadRowError, Column, LooseQuotesError
from autopart.apps.data.formats import format_of
from autopart.apps.data.lines import Lines, check_readable
from autopart.errors import FileError


class Row(NamedTuple):
    line: int
    cells: list[str]


class Rows:
    """Random access to the rows of a file. It holds each row's offset, and none of its text."""

    def __init__(
        self,
        path: Path,
        columns: Sequence[Column],
        encoding: str | None = None,
        check: Callable[[Row], None] = lambda row: None,
    ) -> None:
        """Read the whole file. `check` may refuse a row with `BadRowError`, and see it twice."""
        check_readable(path)
        self.path, self._encoding, self._stamp = path, encoding, _stamp_of(path)
        self._check = check
        with Lines(path, encoding) as lines:
            head = list(itertools.islice(lines, TITLE_LINES))
            if not any(line.strip() for line in itertools.chain(head, lines)):
                raise FileError(f"{path} is empty.")
        # Tab-separated files come with CSV's quoting from spreadsheets, and with none from scripts.
        try:
            self._scan(head, columns, is_quoted=True)
        except LooseQuotesError:
            self._scan(head, columns, is_quoted=False)
        if not self._offsets:
            raise FileError(f"{path} has a header and no rows.")
        self.columns: Sequence[str] = self._reader.names
        self.ignores_messages = self._reader.ignores_messages

    def _scan(self, head: list[str], columns: Sequence[Column], is_quoted: bool) -> None:
        self._offsets, self._numbers = array.array("Q"), array.array("I")
        self.checksum, number, kind = 0, None, format_of(self.path.suffix, head, columns)
        with Lines(self.path, self._encoding) as lines:
            try:
                self._reader = reader = kind(lines, head, columns, is_quoted)
                while True:
                    offset, number = lines.offset, lines.number
                    if (cells := reader.cells(lines)) is not None:
                        for name, cell in zip(reader.names, cells, strict=True):
                            if not cell.strip():
                                raise BadRowError(f"{name!r} is empty. Fill it, or drop the row.")
                        self._check(Row(number, cells))
                        self._offsets.append(offset)
                        self._numbers.append(number)
                        self.checksum = zlib.crc32(repr(cells).encode(), self.checksum)
            except StopIteration:
                return
            except LooseQuotesError:
                raise
            except BadRowError as error:
                raise self.mistake(error.line or number or lines.number - 1, str(error)) from None

    def mistake(self, line: int, problem: str) -> FileError:
        return FileError(f"{self.path}, line {line}: {problem}")

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, indices: Iterable[int]) -> list[Row]:
        if not self.path.exists() or _stamp_of(self.path) != self._stamp:
            raise FileError(f"{self.path} has changed since the run began.")
        found = []
        for index in indices:
            number = self._numbers[index]
            with Lines(self.path, self._encoding, self._offsets[index], number) as lines:
                found.append(Row(number, self._reader.cells(lines) or []))
        return found

    def in_batches(self, size: int) -> Iterable[list[Row]]:
        starts = range(0, len(self), size)
        return (self.read(range(start, min(start + size, len(self)))) for start in starts)


def _stamp_of(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns
