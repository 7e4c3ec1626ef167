"""Finding the wanted columns in a header, and a header below its title."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from autopart.errors import suggestion

TITLE_LINES = 50
_DELIMITERS = "\t,;|"


class Column(NamedTuple):
    flag: str  # by which the user can name it
    names: Sequence[str]  # the one that was given, or the usual ones
    is_required: bool = True
    # Whether it may hold a conversation, and where JSON's `messages` stands among its names.
    chat: Literal["", "first", "last", "only"] = ""


class BadRowError(Exception):
    """A fault in one row. `Rows` adds the file's name, and the line unless that is given."""

    def __init__(self, problem: str, line: int = 0) -> None:
        super().__init__(problem)
        self.line = line


class LooseQuotesError(BadRowError):
    """A tab-separated file's quotation marks are not those of CSV, so they must be text."""


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def positions(header: Sequence[str], column: Column) -> list[int]:
    if len(column.names) == 1 and header.count(column.names[0]) == 1:
        return [header.index(column.names[0])]
    wanted = set(map(folded, column.names))
    return [index for index, name in enumerate(header) if folded(name) in wanted]


def chosen_in(header: Sequence[str], columns: Sequence[Column]) -> list[int]:
    """Return where each column stands in a header. Raise if one is missing or ambiguous."""
    chosen = []
    for column in columns:
        found = positions(header, column)
        if len(found) > 1:
            names = " and ".join(repr(header[index]) for index in found)
            raise BadRowError(f"there are columns {names}. Choose one with {column.flag}.")
        if not found and column.is_required:
            listed = ", ".join(repr(name[:40]) for name in header[:20])
            raise BadRowError(
                f"there is no column {' or '.join(map(repr, column.names[:3]))}, only {listed}."
                f"{suggestion(column.names[0], header)} Name one with {column.flag}."
            )
        chosen += found
    if len(set(chosen)) < len(chosen):
        raise BadRowError("one column cannot serve twice. Name each with its own flag.")
    return chosen


def records(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ([cell.strip() for cell in record] for record in reader)


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    matched: int  # of the wanted columns


def find_header(head: Sequence[str], columns: Sequence[Column]) -> Header:
    """Take the line that has the columns, or failing that the one that looks most like it."""
    lines = [_split(number, line, columns) for number, line in enumerate(head, start=1)]
    required = [column for column in columns if column.is_required]
    found = [each for each in lines if all(positions(each.cells, c) for c in required)]
    if not found:
        return max(lines, key=lambda each: (each.matched, min(sum(map(bool, each.cells)), 2)))

    def likelihood(header: Header) -> tuple[int, bool, int, int]:
        below = next(filter(any, records(head[header.line :], header.delimiter, False)), None)
        as_typed = sum(len(c.names) == 1 and c.names[0] in header.cells for c in columns)
        fits = len(below or ()) == len(header.cells)
        return header.matched, fits, sum(map(bool, header.cells)), as_typed

    # A title can hold a column's name too, as in `Source,Kaggle`, and so can a row.
    best = max(found, key=likelihood)
    for other in (other for other in found if likelihood(other) == likelihood(best)):
        names = [
            [folded(each.cells[index]) for c in columns for index in positions(each.cells, c)]
            for each in (best, other)
        ]
        if names[0] != names[1]:
            raise BadRowError(
                f"this or line {other.line} could be the header. Name a column with "
                f"{columns[0].flag}.",
                best.line,
            )
    return best


def _split(number: int, line: str, columns: Sequence[Column]) -> Header:
    """Split a line at the delimiter that fits best. A tie goes to the tab, so commas stay text."""
    ways = [(each, next(records([line], each, False), [])) for each in _DELIMITERS]
    headers = (
        Header(number, each, cells, sum(bool(positions(cells, column)) for column in columns))
        for each, cells in ways
    )
    return max(headers, key=lambda header: (header.matched, len(header.cells)))
