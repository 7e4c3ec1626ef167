"""A data set's records, read once into a temporary file and from there in any order."""

import array
import bisect
import dataclasses
import lzma
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow

from autopart.apps.data.columns import BadRowError, FileReading, Record, Records, folded, is_empty
from autopart.apps.data.formats import READERS, reader_for
from autopart.apps.data.lines import suffix_of
from autopart.apps.data.sources import DataName, files_of, is_medium
from autopart.errors import FileError, first_line

MOST_COLUMNS = 4096
_SPLITS = ("train", "test", "val", "valid", "validation")
SAMPLED = 1000  # rows that tell what the columns hold


@dataclasses.dataclass
class Column:
    sample: Any = None  # its first value
    characters: int = 0  # in the sampled rows, as is the next
    spaces: int = 0


class Table:
    """It holds 12 bytes for each record. Empty ones are kept too, so that they can be counted."""

    def __init__(self, name: DataName, reading: FileReading) -> None:
        self.path, self.files, self.reading = name.location, files_of(name), reading
        self.columns: dict[str, Column] = {}
        self._spellings: dict[tuple[str, ...], list[str]] = {}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._offsets, self._lines = array.array("Q", [0]), array.array("I")
        self._paths, self._starts = list[Path](), list[int]()  # each file, and its first record
        reading.start_over = self._start_over
        # Beside images or sounds, a `metadata.csv` or the like says what they show.
        tables = paths = self.files.paths
        if any(map(is_medium, paths)):
            tables = [each for each in paths if suffix_of(each) in READERS]
        self._has_only_media = not tables
        for path in tables or paths:
            self._add(path)
        self._spool.flush()
        if not self.columns:
            has_header = reading.header_line > 0
            raise FileError(
                f"{self.path} {'has a header and no rows' if has_header else 'is empty'}."
            )
        for index in range(min(len(self), SAMPLED)):
            for key, value in self.record(index).items():
                if isinstance(value, str):
                    self.columns[key].characters += len(value)
                    self.columns[key].spaces += value.count(" ")

    def _add(self, path: Path) -> None:
        self._paths.append(path)
        self._starts.append(len(self))
        line = 0
        try:
            for line, record in self._records_of(path):
                data = pickle.dumps(self._with_known_names(dict(_flattened(record or {}))))
                self._offsets.append(self._offsets[-1] + self._spool.write(data))
                self._lines.append(line)
        except BadRowError as error:
            raise FileError(f"{self._place(path, error.line or line)}: {error}") from None
        except (pyarrow.ArrowException, lzma.LZMAError, OSError, EOFError, UnicodeError) as error:
            raise FileError(f"Cannot read {self._place(path, 0)}: {first_line(error)}") from error
        except RecursionError:
            raise FileError(f"{self._place(path, line)}: this is nested too deeply.") from None

    def _records_of(self, path: Path) -> Records:
        if not self._has_only_media:
            return reader_for(path, self.reading)(path, self.reading)
        has_class = self.files.root and path.parent != self.files.root
        is_split = self.files.split and folded(path.parent.name) in _SPLITS
        label = {"label": path.parent.name} if has_class and not is_split else {}
        return iter([(1, {"file_name": path.name} | label)])

    def _start_over(self) -> None:
        del self._offsets[self._starts[-1] + 1 :], self._lines[self._starts[-1] :]
        self._spool.seek(self._offsets[-1])

    def _with_known_names(self, record: Record) -> Record:
        """Spell each column as the first record that had it did."""
        if (names := self._spellings.get(keys := tuple(record))) is None:
            known = {folded(name): name for name in self.columns if name not in record}
            names = [key if key in self.columns else known.pop(folded(key), key) for key in keys]
            self.columns |= {name: Column() for name in names if name not in self.columns}
            if len(self.columns) > MOST_COLUMNS:
                raise BadRowError(f"this makes more than {MOST_COLUMNS:,} columns.")
            if len(self._spellings) < MOST_COLUMNS:
                self._spellings[keys] = names
        record = dict(zip(names, record.values(), strict=True))
        for name in names:
            if (column := self.columns[name]).sample is None and not is_empty(record[name]):
                column.sample = record[name]
        return record

    def __len__(self) -> int:
        return len(self._lines)

    def record(self, index: int) -> Record:
        start, stop = self._offsets[index], self._offsets[index + 1]
        return pickle.loads(os.pread(self._spool.fileno(), stop - start, start))

    def line(self, index: int) -> int:
        return self._lines[index]

    def file(self, index: int) -> Path:
        return self._paths[bisect.bisect(self._starts, index) - 1]

    def place(self, index: int) -> str:
        return self._place(self.file(index), self._lines[index])

    def _place(self, path: Path, line: int) -> str:
        shown = self.path / path.relative_to(self.files.root) if self.files.root else path
        unit = "line" if self.reading.has_lines else "row"
        return f"{shown}, {unit} {line}" if line and not self._has_only_media else str(shown)

    def mistake(self, problem: str) -> FileError:
        """Return an error about the columns."""
        line = self.reading.header_line if not self.files.root else 0
        return FileError(f"{self.path}{f', line {line}' if line else ''}: {problem}")


def _flattened(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
