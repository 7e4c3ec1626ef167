"""The formats of data files. Each turns the next lines into the cells of the wanted columns."""

import csv
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, Protocol

from autopart.apps.data.chat import Conversation
from autopart.apps.data.columns import (
    BadRowError,
    Column,
    LooseQuotesError,
    chosen_in,
    find_header,
    folded,
    positions,
    records,
)
from autopart.apps.data.lines import LONGEST_LINE, Lines
from autopart.errors import FileError


class Reader(Protocol):
    """Parses one format. It gets the file at its start, and a copy of the first lines as `head`."""

    names: tuple[str, ...]  # of the wanted columns, as the file spells them
    ignores_messages: bool = False  # for another of the usual columns

    def __init__(
        self, lines: Lines, head: Sequence[str], columns: Sequence[Column], is_quoted: bool
    ) -> None: ...

    def cells(self, lines: Lines) -> list[str] | None:
        """Read one row, in any order of rows. Return None for a line that holds none."""


class Text(Reader):
    """A row on each line."""

    def __init__(self, *_: object) -> None:
        self.names = ("text",)

    def cells(self, lines: Lines) -> list[str] | None:
        return [line] if (line := next(lines).strip()) else None


class JsonLines(Reader):
    def __init__(
        self, lines: Lines, head: Sequence[str], columns: Sequence[Column], is_quoted: bool
    ) -> None:
        if re.match(r"\s*(\[|\{\s*\n)", "".join(head)):
            raise FileError(
                f"{lines.path} is one JSON value. Write one object on each line instead."
            )
        self._columns, self.names = columns, ()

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
        if not self.names:
            self._columns = [self._with_messages(keys, column) for column in self._columns]
        chosen = chosen_in(keys, self._columns)
        if not self.names:
            self.names = tuple(keys[index] for index in chosen)
            # The first row settles which of the usual names is meant.
            self._columns = [
                c._replace(names=[keys[found[0]]], is_required=True)
                if (found := positions(keys, c))
                else c
                for c in self._columns
            ]
        if len(chosen) > len(self.names):
            raise BadRowError(f"this row has {keys[chosen[-1]]!r}, and the first has none.")
        cells = zip(chosen, self._columns, strict=False)  # only the last column may be absent
        return [_as_cell(keys[index], pairs[index][1], column) for index, column in cells]

    def _with_messages(self, keys: Sequence[str], column: Column) -> Column:
        messages = column._replace(names=["messages"], chat="only")
        if not (column.chat and column.names[1:] and positions(keys, messages)):
            return column
        if column.chat == "last" and positions(keys, column):
            self.ignores_messages = True
            return column
        return messages


def _as_cell(key: str, value: Any, column: Column) -> str:
    if column.chat == "only" and not isinstance(value, list):
        raise BadRowError(f"{key!r} must be a list of messages.")
    if not (column.chat and isinstance(value, list)):
        return _as_text(key, value)
    found = Conversation.of(key, _with_dicts(value))
    for message in found.messages:
        _as_text(key, message["content"])
    return found


def _with_dicts(value: Any) -> Any:
    """Turn the pairs that a JSON object has been read as into a dict, at any depth."""
    if isinstance(value, tuple):
        return {key: _with_dicts(item) for key, item in value}
    return list(map(_with_dicts, value)) if isinstance(value, list) else value


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, tuple | list):
        raise BadRowError(f"{key!r} holds a list or an object, and must hold text or a number.")
    if not isinstance(value, str):
        return "" if value is None or value != value else json.dumps(value)  # NaN is no value
    if re.search("[\ud800-\udfff]", value):
        raise BadRowError(f"{key!r} holds half of a character, a lone \\u escape.")
    return value


class Table(Reader):
    """CSV or TSV. It reads past any title to the header, which also shows the delimiter."""

    def __init__(
        self, lines: Lines, head: Sequence[str], columns: Sequence[Column], is_quoted: bool
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        self._is_quoted = is_quoted
        line, self.delimiter, header, _ = find_header(head, columns)
        for _ in itertools.islice(lines, line):
            pass
        self._header = list(map(folded, _trimmed(header)))
        self._chosen = chosen_in(header, columns)
        self.names = tuple(header[index] for index in self._chosen)

    def cells(self, lines: Lines) -> list[str] | None:
        found, width = self._record(lines), len(self._header)
        is_header = all(folded(a) == b for a, b in zip(found, self._header, strict=False))
        if not any(found) or (is_header and len(_trimmed(found)) == width):  # of a joined file
            return None
        if len(found) < width or any(found[width:]):
            problem = f"the header has {width} cells, and this row has {len(_trimmed(found))}."
            if len(found) > width:
                problem += f" Put a cell that holds a {self.delimiter!r} in double quotes."
            raise BadRowError(problem)
        return [found[index] for index in self._chosen]

    def _record(self, lines: Lines) -> list[str]:
        if not self._is_quoted:
            return [cell.strip() for cell in next(lines).split(self.delimiter)]
        try:
            found = next(records(lines, self.delimiter, strict=True))
        except csv.Error as error:
            kind = LooseQuotesError if self.delimiter == "\t" else BadRowError
            raise kind(
                f"a quotation mark is out of place or never closed ({error}). "
                'Inside a quoted cell, write it twice: "".'
            ) from None
        if self.delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in found):
            raise LooseQuotesError("a quotation mark would join several rows.")
        return found


def _trimmed(cells: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell, reversed(cells)))[::-1]


READERS: dict[str, type[Reader]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonLines),
    **dict.fromkeys((".csv", ".tsv", ".tab"), Table),
}


def format_of(suffix: str, head: Sequence[str], columns: Sequence[Column]) -> type[Reader]:
    """Choose a file's reader by the suffix of its name, or else by its first lines."""
    if suffix.lower() in READERS:
        return READERS[suffix.lower()]
    if re.match(r'\s*\{\s*"', "".join(head)):
        return JsonLines
    needs_header = sum(c.is_required for c in columns) > 1 or len(columns[0].names) == 1
    tabbed = (_trimmed(line.rstrip("\n").split("\t")) for line in head)
    has_header = any(sum(map(bool, cells)) > 1 and positions(cells, columns[0]) for cells in tabbed)
    return Table if needs_header or has_header else Text
