"""CSV and TSV: finding the header below a title, and telling quoting from quotation marks."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from autopart.apps.data.columns import USUAL_NAMES, BadRowError, FileReading, Records, folded
from autopart.apps.data.lines import LONGEST_LINE, lines_of

TITLE_LINES = 50
_DELIMITERS = "\t,;|"
_NUMBER = re.compile(r"[-+]?[\d.]+")
_USUAL = frozenset(map(folded, USUAL_NAMES))


class Header(NamedTuple):
    line: int  # or 0 if there is none
    delimiter: str
    cells: list[str]
    named: int = 0  # of the columns that the user has named
    usual: int = 0


class _JoinsRowsError(BadRowError):
    """A quoted cell spans lines that would each be a whole row."""


def read_delimited(path: Path, reading: FileReading) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    head = list(itertools.islice(lines_of(path, reading.encoding), TITLE_LINES))
    if not any(line.strip() for line in head):
        return
    header = find_header(head, reading)
    reading.header_line = header.line
    if not header.line:
        reading.notes["There is no header, so the columns are numbered from 1."] = None
    elif any(line.strip() for line in head[: header.line - 1]):
        reading.notes[f"The header is on line {header.line}, and the title above is skipped."] = (
            None
        )
    if reading.quotes is not None or header.delimiter != "\t":
        yield from _records(path, reading, header, reading.quotes is not False)
        return
    # Tab-separated files come with CSV's quoting from spreadsheets, and with none from scripts.
    errors: list[BadRowError] = []
    for is_quoted, is_wary in ((True, True), (False, False), (True, False)):
        try:
            yield from _records(path, reading, header, is_quoted, is_wary)
        except BadRowError as error:
            errors.append(error)
            reading.start_over()
            continue
        if not is_quoted and isinstance(errors[0], _JoinsRowsError):
            doubt = (
                f"{path}, line {errors[0].line}: the quotation marks are taken as text. "
                "If they hold one cell of several lines, add --quotes."
            )
            reading.warnings[doubt] = None
        return
    raise max(errors[:0:-1], key=lambda error: error.line)


def _records(
    path: Path, reading: FileReading, header: Header, is_quoted: bool, is_wary: bool = False
) -> Records:
    names = _trimmed(header.cells)
    reading.repeated |= {name for name in names if names.count(name) > 1}
    width, alike, delimiter = len(names), list(map(folded, names)), header.delimiter
    lines = itertools.islice(lines_of(path, reading.encoding), header.line, None)
    number, taken = header.line + 1, list[str]()

    def taking() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.rstrip("\r\n") + "\n"

    try:
        for cells in _split(taking(), delimiter, is_quoted, strict=True):
            if is_wary and _could_be_rows(taken, width):
                raise _JoinsRowsError("", number)
            filled = _trimmed(cells)
            is_header = header.line and len(filled) == width and max(map(len, cells)) < 100
            if not filled:
                yield number, None
            elif is_header and all(folded(a) == b for a, b in zip(cells, alike, strict=False)):
                reading.notes["A line that repeats the header is skipped."] = None
            elif len(cells) < width or len(filled) > width:
                raise BadRowError(_wrong_width(header, width, cells), number)
            else:
                yield number, dict(zip(names, cells, strict=False))
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise BadRowError(
            f"a quotation mark is out of place or never closed ({error}). "
            'Inside a quoted cell, write it twice: "". If the marks are all text, add --no-quotes.',
            number,
        ) from None


def _could_be_rows(lines: Sequence[str], width: int) -> bool:
    """`csv.writer` and spreadsheets end their rows otherwise than the lines inside a cell."""
    if len(lines) < 2 or len({line.endswith("\r\n") for line in lines if line[-1] in "\r\n"}) > 1:
        return False
    return width > 1 and all(line.count("\t") + 1 == width for line in lines if line.strip())


def _wrong_width(header: Header, width: int, cells: list[str]) -> str:
    first = "the header" if header.line else "the first row"
    problem = f"{first} has {width} cells, and this row has {len(_trimmed(cells))}."
    if len(cells) > width:
        problem += f" Put a cell that holds a {header.delimiter!r} in double quotes."
    return problem


def _split(
    lines: Iterable[str], delimiter: str, is_quoted: bool = True, strict: bool = False
) -> Iterator[list[str]]:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    rows = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict
    )
    return ([cell.strip() for cell in row] for row in rows)


def _trimmed(cells: list[str]) -> list[str]:
    if cells and cells[-1]:
        return cells
    return list(itertools.dropwhile(lambda cell: not cell, reversed(cells)))[::-1]


def has_tabbed_header(head: Sequence[str]) -> bool:
    rows = (list(filter(None, cells)) for cells in _split(head, "\t", is_quoted=False))
    return any(len(cells) > 1 and not _USUAL.isdisjoint(map(folded, cells)) for cells in rows)


def find_header(head: Sequence[str], reading: FileReading) -> Header:
    """Take the line that names the most columns. A title can hold such a name, and so can a row."""
    lines = [_as_header(number, line, reading) for number, line in enumerate(head, start=1)]
    found = [each for each in lines if each.named or each.usual]
    if reading.header is False or not found:
        return _without_names(head, lines, reading)

    def likelihood(header: Header) -> tuple[int, bool, int, int]:
        below = next(filter(any, _split(head[header.line :], header.delimiter)), ())
        fits = len(below) == len(header.cells)
        return header.named, fits, header.usual, sum(map(bool, header.cells))

    best = max(found, key=likelihood)
    above = [each for each in lines[: best.line - 1] if any(each.cells)]
    if best.named or best.usual > 1:
        return best
    if above and above[-1].line + 1 == best.line and _are_rows(above, best):
        if _is_data(above[0], head):
            return _without_names(head, lines, reading)
        raise _two_headers(above[0].line, best.line)
    for other in (other for other in found if likelihood(other) == likelihood(best)):
        is_repeated = list(map(folded, other.cells)) == list(map(folded, best.cells))
        is_apart = not set(map(folded, best.cells)) <= _USUAL
        if not is_repeated and is_apart and not _is_data(other, head):
            raise _two_headers(best.line, other.line)
    return best


def _two_headers(first: int, second: int) -> BadRowError:
    return BadRowError(
        f"this or line {second} could be the header. Name a column with --input-column, or add "
        "--no-header.",
        first,
    )


def _are_rows(above: Sequence[Header], header: Header) -> bool:
    """Say whether the lines above a header are like the rows below, and so hardly a title."""
    widths = {sum(map(bool, each.cells)) for each in (*above, header)}
    is_one_phrase = len(above) == 1 and widths == {1} and " " in "".join(above[0].cells)
    return len(widths) == 1 and not is_one_phrase


def _without_names(head: Sequence[str], lines: Sequence[Header], reading: FileReading) -> Header:
    """Return a header of unusual names, or numbers in its place if the first line is a row."""
    filled = [line for line in head if line.strip()]

    def regularity(delimiter: str) -> tuple[bool, int]:
        rows = _split(filled, delimiter, is_quoted=delimiter != "\t")
        widths = [len(_trimmed(cells)) for cells in rows if any(cells)]
        widths = widths[:-1] if len(head) == TITLE_LINES else widths  # the last may be cut off
        return len(set(widths)) == 1 and widths[0] > 1, sum(width > 1 for width in widths)

    delimiter = max(_DELIMITERS, key=regularity)
    number = next((each.line for each in lines if any(each.cells)), 1)
    is_quoted = delimiter != "\t" or bool(reading.quotes)
    first = Header(number, delimiter, next(_split(head[number - 1 :], delimiter, is_quoted)))
    is_regular = regularity(delimiter)[0]
    if reading.header is False or (not reading.header and is_regular and _is_data(first, head)):
        return Header(0, delimiter, [str(at + 1) for at in range(len(_trimmed(first.cells)))])
    return max(lines, key=lambda each: min(sum(map(bool, each.cells)), 2))


def _is_data(line: Header, head: Sequence[str]) -> bool:
    """Say whether a line has a number, a sentence, or a cell that recurs in its column."""
    below = list(_split(head[line.line :], line.delimiter, is_quoted=False))
    for at, cell in enumerate(line.cells):
        column = [row[at] for row in below if row[at:]]
        if cell and not _NUMBER.fullmatch(cell) and column and all(map(_NUMBER.fullmatch, column)):
            return False  # a name above numbers
    return any(
        _NUMBER.fullmatch(cell)
        or re.fullmatch(r".*[.!?。]|(\S+ +){3}.*", cell, re.DOTALL)
        or any(cell and row[at : at + 1] == [cell] and row != line.cells for row in below)
        for at, cell in enumerate(line.cells)
    )


def _as_header(number: int, line: str, reading: FileReading) -> Header:
    """Split a line at the delimiter that fits best. A tie goes to the tab, so commas stay text."""
    named, headers = {folded(name) for name in reading.named if not name.isdecimal()}, []
    for delimiter in _DELIMITERS:
        cells = next(_split([line], delimiter), [])
        names = set(map(folded, cells))
        headers.append(Header(number, delimiter, cells, len(names & named), len(names & _USUAL)))
    return max(headers, key=lambda header: (header.named, header.usual, len(header.cells)))
