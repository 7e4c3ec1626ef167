"""The formats of data files. Each turns the next lines into the cells of the wanted columns."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autopart.errors import FileError, suggestion
from autopart.training.lines import LONGEST_LINE, Lines

_DELIMITERS = "\t,;|"
_TITLE_LINES = 50


class Column(NamedTuple):
    flag: str
    names: Sequence[str]  # the one that was given, or the usual ones
    is_required: bool = True


class BadRowError(Exception):
    """Its reader adds the file and the line."""


class LooseQuotesError(BadRowError):
    """The quotation marks are not those of CSV."""


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _positions(header: Sequence[str], column: Column) -> list[int]:
    if len(column.names) == 1 and header.count(column.names[0]) == 1:
        return [header.index(column.names[0])]
    wanted = set(map(_folded, column.names))
    return [index for index, name in enumerate(header) if _folded(name) in wanted]


def _chosen(header: Sequence[str], columns: Sequence[Column]) -> list[int]:
    chosen = []
    for column in columns:
        found = _positions(header, column)
        listed = ", ".join(repr(name[:40]) for name in header[:20])
        if len(found) > 1:
            names = " and ".join(repr(header[index]) for index in found)
            raise BadRowError(f"there are columns {names}. Choose one with {column.flag}.")
        if not found and column.is_required:
            raise BadRowError(
                f"there is no column {' or '.join(map(repr, column.names[:3]))}, only {listed}."
                f"{suggestion(column.names[0], header)} Name one with {column.flag}."
            )
        chosen += found
    if len(set(chosen)) < len(chosen):
        raise BadRowError("one column cannot serve twice. Name each with its own flag.")
    return chosen


class Text:
    """A row on each line."""

    names = ("text",)

    def cells(self, lines: Lines) -> list[str] | None:
        return [line] if (line := next(lines).strip()) else None


class JsonLines:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self.names: tuple[str, ...] = ()

    def cells(self, lines: Lines) -> list[str] | None:
        if not (line := next(lines)).strip():
            return None
        try:
            pairs = json.loads(line, object_pairs_hook=tuple)
        except json.JSONDecodeError as error:
            raise BadRowError(
                f"not JSON: {error.msg} at column {error.pos + 1}. Write one object on each line."
            ) from None
        except (ValueError, RecursionError):
            raise BadRowError("this JSON is nested too deeply, or has too long a number.") from None
        if not isinstance(pairs, tuple):
            raise BadRowError("not a JSON object. Write one object on each line.")
        keys = [key for key, _ in pairs]
        chosen = _chosen(keys, self._columns)
        if not self.names:
            self.names = tuple(keys[index] for index in chosen)
            used = [c for c in self._columns if _positions(keys, c)]
            self._columns = [Column(c.flag, [n]) for c, n in zip(used, self.names, strict=True)]
        return [_as_text(*pairs[index]) for index in chosen]


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, tuple | list):
        raise BadRowError(f"{key!r} holds a list or an object, and must hold text or a number.")
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value)
    if re.search("[\ud800-\udfff]", value):
        raise BadRowError(f"{key!r} holds half of a character, a lone \\u escape.")
    return value


class Table:
    """CSV or TSV. It reads past any title to the header, which also shows the delimiter."""

    def __init__(self, lines: Lines, columns: Sequence[Column], is_quoted: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        self._is_quoted = is_quoted
        self.delimiter, self._header = _find_header(lines, columns)
        self._chosen = _chosen(self._header, columns)
        self.names = tuple(self._header[index] for index in self._chosen)

    def cells(self, lines: Lines) -> list[str] | None:
        found = self._record(lines)
        if not any(found) or found == self._header:  # files that were joined repeat it
            return None
        if len(found) != len(self._header) and (
            any(found[len(self._header) :]) or any(self._header[len(found) :])
        ):
            remedy = f" Put a cell that holds a {self.delimiter!r} in double quotes."
            raise BadRowError(
                f"the header has {len(self._header)} cells, and this row has {len(found)}."
                + remedy * (len(found) > len(self._header))
            )
        return [found[index] for index in self._chosen]

    def _record(self, lines: Lines) -> list[str]:
        if not self._is_quoted:
            return [cell.strip() for cell in next(lines).split(self.delimiter)]
        try:
            found = next(_reader(lines, self.delimiter, strict=True))
        except csv.Error as error:
            raise LooseQuotesError(
                f"a quotation mark is out of place or never closed ({error}). "
                'Inside a quoted cell, write it twice: "".'
            ) from None
        if self.delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in found):
            raise LooseQuotesError("a quotation mark would join several rows.")
        return [cell.strip() for cell in found]


def _reader(lines: Any, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(lines: Lines, columns: Sequence[Column]) -> tuple[str, list[str]]:
    """Take the first line that has every column. Failing that, the one that looks most like it."""
    closest: tuple[tuple[int, int], str, list[str], int] = ((-1, 0), ",", [], 1)
    for line in itertools.islice(lines, _TITLE_LINES):
        splits = {d: [c.strip() for c in next(_reader([line], d, False), [])] for d in _DELIMITERS}
        scores = {
            delimiter: (sum(bool(_positions(cells, c)) for c in columns), sum(map(bool, cells)))
            for delimiter, cells in splits.items()
        }
        delimiter = max(scores, key=scores.__getitem__)
        header = splits[delimiter]
        if all(_positions(header, column) for column in columns if column.is_required):
            # With one column there is no delimiter to see, and a spreadsheet would quote commas.
            return delimiter if len(header) > 1 else "\t", header
        if scores[delimiter] > closest[0] and (
            closest[0][1] < 2 or scores[delimiter][0] > closest[0][0]
        ):
            closest = scores[delimiter], delimiter, header, lines.number
    lines.number = closest[3]
    return closest[1], closest[2]


def reader_for(
    path: Path, lines: Lines, first: str, columns: Sequence[Column], is_quoted: bool
) -> Text | JsonLines | Table:
    """The file's name decides, or else its first line."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or (
        suffix not in (".csv", ".tsv") and re.match(r'\s*\{\s*"', first)
    ):
        if first.lstrip().startswith("[") or first.strip() == "{":
            raise FileError(f"{path} is one JSON value. Write one object on each line instead.")
        return JsonLines(columns)
    needs_header = sum(c.is_required for c in columns) > 1 or len(columns[0].names) == 1
    has_header = "\t" in first and _positions([c.strip() for c in first.split("\t")], columns[0])
    if suffix in (".csv", ".tsv", ".tab") or needs_header or has_header:
        return Table(lines, columns, is_quoted)
    return Text()
