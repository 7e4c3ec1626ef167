"""The formats of data files. Each reader turns a file into records.

JSON and CSV go through the standard library. Arrow's readers would give no line numbers, and would
turn a text such as `1984-07-24` into a date.
"""

import collections
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import ijson
import pyarrow
import pyarrow.parquet

from autopart.apps.data.columns import TAGS, BadRowError, FileReading, Record, Records, folded
from autopart.apps.data.delimited import TITLE_LINES, has_tabbed_header, read_delimited
from autopart.apps.data.lines import lines_of, open_text, suffix_of, undecodable
from autopart.errors import first_line

Reader = Callable[[Path, FileReading], Records]

_HEAD = 2**16  # characters that a file's format is told from
_ROWS_AT_ONCE = 256
_ENTITY_TAG = re.compile("O|[BI]-.+")
_NO_WORDS = ("#", "-DOCSTART-")
# The keys under which one JSON object may hold all rows.
_WRAPPERS = ("data", "rows", "examples", "items", "records", "instances")


def read_text(path: Path, reading: FileReading) -> Records:
    for number, line in enumerate(lines_of(path, reading.encoding), start=1):
        if text := line.strip():
            yield number, {"text": text}


def read_conll(path: Path, reading: FileReading) -> Records:
    """A word on each line with its tags, and an empty line after each sentence."""
    numbered = enumerate(map(str.split, lines_of(path, reading.encoding)), start=1)
    width, is_numbered = 0, None
    for has_words, group in itertools.groupby(numbered, key=lambda line: bool(line[1])):
        lines = [(n, cells) for n, cells in group if has_words and cells[0] != "-DOCSTART-"]
        # A comment is told from the word `#` by the number of its cells, or by an equals sign.
        lines = list(itertools.dropwhile(lambda line: _is_comment(line[1], width), lines))
        if lines and not width and folded(lines[0][1][-1]) in (*map(folded, TAGS), "tag"):
            reading.notes[f"Line {lines.pop(0)[0]} is skipped as a header."] = None
        for number, cells in lines:
            if len(cells) != (width := width or len(cells)):
                problem = f"the first word's line has {width} cells, and this has {len(cells)}."
                raise BadRowError(problem, number)
        if not lines:
            continue
        first, *others = map(list, zip(*(cells for _, cells in lines), strict=True))
        counts = any(first == [str(at + n) for n in range(len(first))] for at in (0, 1))
        if is_numbered is None and (is_numbered := counts and width > 2):
            reading.notes["The first column numbers the words, and is skipped."] = None
            if width > 3 and all(map(_ENTITY_TAG.fullmatch, others[-2])):
                doubt = f"The tags are in the last column. For the one before, give {width - 1}"
                reading.warnings[f"{doubt} as --target-column."] = None
        if is_numbered and not counts:
            raise BadRowError(
                "the first sentence numbers its words, and this does not.", lines[0][0]
            )
        words = others.pop(0) if is_numbered else first
        names = [*map(str, range(width - len(others) + 1, width)), "tags"]
        yield lines[0][0], {"tokens": words, **dict(zip(names, others, strict=False))}


def _is_comment(cells: Sequence[str], width: int) -> bool:
    return cells[0] == "#" and ("=" in cells or (len(cells) != width if width else len(cells) > 2))


def read_json(path: Path, reading: FileReading) -> Records:
    head = _head_of(path, reading).lstrip()
    first, line_end, rest = head.replace("\r", "\n").partition("\n")
    has_more = bool(re.search(r"^\ufeff?\{", rest, re.MULTILINE))
    if head.startswith("["):
        return _in_document(path, reading, "item")
    if not has_more and (key := _wrapper_in(head)):
        return _in_document(path, reading, f"{key}.item")
    if line_end and first.rstrip().endswith(("{", "[", ",")) and not first.rstrip().endswith("},"):
        return _in_document(path, reading, "")
    return _json_lines(path, reading)


def _json_lines(path: Path, reading: FileReading) -> Records:
    def as_object(pairs: list[tuple[str, Any]]) -> Record:
        if len(found := dict(pairs)) < len(pairs):
            counts = collections.Counter(key for key, _ in pairs)
            reading.repeated |= {key for key in counts if counts[key] > 1}
        return found

    decode, remedy = json.JSONDecoder(object_pairs_hook=as_object).decode, "on each line"
    for number, line in enumerate(lines_of(path, reading.encoding), start=1):
        if not line.strip():
            continue
        try:
            record = decode(line)
        except json.JSONDecodeError as error:
            problem = f"not JSON: {error.msg} at column {error.pos + 1}. Write one object {remedy}."
            raise BadRowError(problem, number) from None
        except (ValueError, RecursionError):
            problem = "this JSON is nested too deeply, or has too long a number."
            raise BadRowError(problem, number) from None
        if not isinstance(record, dict):
            raise BadRowError(f"not a JSON object. Write one object {remedy}.", number)
        yield from ((number, each) for each in _questions_in(record))


def _wrapper_in(head: str) -> str:
    try:
        for prefix, event, _ in ijson.parse(head.encode(errors="replace")):
            if event == "start_map" and (key := prefix.removesuffix(".item")) in _WRAPPERS:
                return key if key != prefix else ""
    except ijson.JSONError:
        pass  # the head ends anywhere
    return ""


class _InUtf8:
    """The bytes that ijson reads."""

    def __init__(self, text: TextIO) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        try:
            return self._text.read(size).encode()
        except UnicodeEncodeError:
            raise undecodable(self._text.encoding) from None


def _in_document(path: Path, reading: FileReading, prefix: str) -> Records:
    """Yield the items of one array, or without a prefix some objects that follow each other."""
    reading.has_lines, number = False, 0
    with open_text(path, reading.encoding) as text:
        try:
            for item in ijson.items(
                _InUtf8(text), prefix, use_float=True, multiple_values=not prefix
            ):
                if not isinstance(item, dict | str):
                    raise BadRowError("this is neither an object nor a text.", number + 1)
                for record in _questions_in(item if isinstance(item, dict) else {"text": item}):
                    yield (number := number + 1), record
        except ijson.JSONError as error:
            raise BadRowError(
                f"not JSON here or further on: {first_line(error)}", number + 1
            ) from None


def _questions_in(record: Record) -> Iterator[Record]:
    """Yield a row for each question of an article in SQuAD's own layout, and any other as it is."""
    paragraphs = record.get("paragraphs", [record])
    try:
        questions = [
            {"context": each["context"]} | own for each in paragraphs for own in each["qas"]
        ]
    except (KeyError, TypeError):
        questions = []
    yield from questions or [record]


def read_parquet(path: Path, reading: FileReading) -> Records:
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        yield from _in_batches(file.schema_arrow, batches, reading)


def read_arrow(path: Path, reading: FileReading) -> Records:
    with pyarrow.OSFile(str(path)) as file:
        has_index = file.read(6) == b"ARROW1"  # or else it is a stream
        file.seek(0)
        if has_index:
            whole = pyarrow.ipc.open_file(file)
            batches = map(whole.get_batch, range(whole.num_record_batches))
            yield from _in_batches(whole.schema, batches, reading)
        else:
            stream = pyarrow.ipc.open_stream(file)
            yield from _in_batches(stream.schema, stream, reading)


def _in_batches(schema: Any, batches: Iterable[Any], reading: FileReading) -> Records:
    """Give classes by their names, where `datasets` has stored those."""
    reading.has_lines, classes = False, {}
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for column, feature in stored.get("info", {}).get("features", {}).items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, dict) and inner.get("_type") == "ClassLabel" and inner.get("names"):
            classes[column] = dict(enumerate(inner["names"]))
            reading.classes[column] = inner["names"]
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, start=1):
        for column in classes.keys() & row:
            value, name_of = row[column], classes[column].get  # -1 stands for none
            row[column] = list(map(name_of, value)) if isinstance(value, list) else name_of(value)
        yield number, row


READERS: dict[str, Reader] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv", ".tab"), read_delimited),
    **dict.fromkeys((".conll", ".iob", ".bio"), read_conll),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".arrow", ".feather"), read_arrow),
}


def reader_for(path: Path, reading: FileReading) -> Reader:
    """Choose by the suffix of a file's name, or else by how it begins."""
    reader = READERS.get(suffix_of(path))
    may_be_conll = reading.has_tags and suffix_of(path) != ".csv"
    if reader and not (reader is read_delimited and may_be_conll):
        return reader
    head = _head_of(path, reading)
    if head.startswith("PAR1") and "\0" in head:
        return read_parquet
    if re.match(r'\s*(\[\s*)?\{\s*"', head):
        return read_json
    lines = re.split("\r\n|\r|\n", head.replace("\0", ""))
    lines = lines[:-1] or lines  # the last may be cut off
    if may_be_conll and _has_a_word_on_each(lines):
        return read_conll
    is_told = reading.named or reading.header is not None
    if reader or reading.needs_columns or is_told or has_tabbed_header(lines[:TITLE_LINES]):
        return read_delimited
    return read_text


def _has_a_word_on_each(lines: Sequence[str]) -> bool:
    """Say whether all lines have the same few cells, and end in one of few tags."""
    rows = [cells for cells in map(str.split, lines) if cells and cells[0] not in _NO_WORDS]
    is_regular = len(widths := set(map(len, rows))) == 1 and min(widths) > 1
    has_gaps = any(not line.strip() for line in lines[1:])
    has_tags = any(_ENTITY_TAG.fullmatch(cells[-1]) for cells in rows)
    return is_regular and (
        has_tags or (has_gaps and len({row[-1] for row in rows}) < len(rows) / 2)
    )


def _head_of(path: Path, reading: FileReading) -> str:
    with open_text(path, reading.encoding) as text:
        return text.read(_HEAD)
