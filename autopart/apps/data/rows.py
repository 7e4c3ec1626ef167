"""The rows of a data set that are used: checked once, and then read as they are needed."""

import array
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autopart.apps.data.columns import BadFileError, BadRowError, Record, is_empty
from autopart.apps.data.lookup import Shape
from autopart.apps.data.table import Table
from autopart.errors import FileError
from autopart.ir.units import counted

_LISTED = 5


class Row(NamedTuple):
    line: int  # or its number, in a format without lines
    cells: list[Any]
    place: str = ""  # as messages name it
    file: Path = Path()
    record: Record | None = None


@dataclasses.dataclass
class _Skipped:
    count: int = 0
    first: list[str] = dataclasses.field(default_factory=list)

    def add(self, described: str) -> None:
        self.count += 1
        self.first += [described][: _LISTED - len(self.first)]


class Rows:
    def __init__(
        self,
        table: Table,
        shape: Shape,
        check: Callable[[Row], None] = lambda row: None,
        skips_bad_rows: bool = False,
    ) -> None:
        """Check every record. `check` may refuse a row with `BadRowError`."""
        self.table, self.shape, self.path, self.checksum = table, shape, table.path, 0
        self._indices, self._empty, self._bad = array.array("I"), _Skipped(), _Skipped()
        for name in table.reading.repeated.intersection(shape.used):
            raise table.mistake(f"two columns are called {name!r}. Rename one.")
        self._required = [name for name in shape.used if name not in shape.optional]
        for index in range(len(table)):
            record = table.record(index)
            if self._is_empty(record):
                self._empty.add(str(table.line(index)))
                continue
            try:
                check(row := self._row(index, record))
            except BadFileError as error:
                raise FileError(f"{table.place(index)}: {error}") from None
            except BadRowError as error:
                if not skips_bad_rows:
                    remedy = "To leave out such rows, add --skip-bad-rows."
                    raise FileError(f"{table.place(index)}: {error}\n{remedy}") from None
                self._bad.add(f"{table.place(index)}: {error}")
                continue
            self._indices.append(index)
            self.checksum = zlib.crc32(repr(row.cells).encode(), self.checksum)
        if not self._indices:
            raise FileError(" ".join([f"{self.path} has no rows to use.", *self._bad.first[:1]]))

    def _is_empty(self, record: Record) -> bool:
        """A row whose columns are lacking, and not merely empty, has them under other names."""
        is_lacking = not record.keys() >= set(self._required)
        values = record.values() if is_lacking else map(record.get, self.shape.used)
        return all(map(is_empty, values))

    def _row(self, index: int, record: Record) -> Row:
        for name in self._required:
            if name not in record:
                raise BadRowError(f"there is no column {name!r} in this row.")
            if is_empty(record[name]):
                raise BadRowError(f"{name!r} is empty.")
        table, cells = self.table, self.shape.cells(record)
        return Row(table.line(index), cells, table.place(index), table.file(index), record)

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, positions: Iterable[int]) -> list[Row]:
        indices = (self._indices[position] for position in positions)
        return [self._row(index, self.table.record(index)) for index in indices]

    def in_batches(self, size: int) -> Iterable[list[Row]]:
        starts = range(0, len(self), size)
        return (self.read(range(start, min(start + size, len(self)))) for start in starts)

    @property
    def warnings(self) -> list[str]:
        found = [*self.table.reading.warnings, self.shape.warning]
        if left_out := self.table.files.left_out:
            found.append(
                f"{self.path} has {counted(len(left_out), 'file')} in no split, which "
                f"{'are' if left_out[1:] else 'is'} not read: {_listed(sorted(left_out))}."
            )
        return list(filter(None, found))

    def described(self) -> Iterator[str]:
        """Yield lines that say how the data is read."""
        files, shape, reading = self.table.files, self.shape, self.table.reading
        part = f" (split {files.split}, {counted(len(files.paths), 'file')})" if files.split else ""
        yield f"{self.path}{part}: {counted(len(self), 'row')} of {shape.name}"
        targets = f" -> {_listed(shape.targets)}" if shape.targets else ""
        ignored = [name for name in self.table.columns if name not in shape.used]
        yield f"  Columns used: {_listed(shape.inputs)}{targets}".replace(":  ->", ":")
        yield f"  Columns ignored: {_listed(ignored, 20) or 'none'}"
        empty, unit = self._empty, "line" if reading.has_lines else "row"
        if empty.count:
            more = ", ..." if empty.count > _LISTED else ""
            where = f"{unit}{'s' if empty.count > 1 else ''} {', '.join(empty.first)}{more}"
            yield f"  Skipped: {counted(empty.count, 'empty row')} ({where})"
        if self._bad.count:
            yield f"  Skipped: {counted(self._bad.count, 'bad row')}"
            yield from (f"    {each}" for each in self._bad.first)
        if not (empty.count or self._bad.count):
            yield "  Skipped: no rows"
        yield from (f"  {note}" for note in reading.notes)


def _listed(names: Iterable[str], most: int = _LISTED) -> str:
    shown = [name if name.isprintable() and name else repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")
