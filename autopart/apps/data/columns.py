"""The usual names of columns, and what a cell may hold."""

import ast
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

Record = dict[str, Any]  # by column. Those of a nested object are named with dots.
Records = Iterator[tuple[int, Record | None]]  # each with its line. None is an empty row.

# Where there are several groups, the first that a file has any of is taken.
INPUTS = ("text", "input", "sentence", "prompt")
FURTHER_INPUTS = (
    *("question", "query", "problem", "article", "document", "dialogue", "review", "tweet"),
    *("inputs", "src", "input_text", "source_text"),
)
SOURCE = ("source",)  # which more often names where a row is from
TARGETS = ("target", "output", "completion", "response")
FURTHER_TARGETS = (
    *("answer", "solution", "summary", "highlights"),
    *("targets", "outputs", "tgt", "target_text"),
)
LABELS = ("label", "labels", "target", "class")
FURTHER_LABELS = ("gold_label", "is_duplicate", "quality", "score", "sentiment", "category")
CHATS = ("messages", "conversations", "conversation", "chat")
SYSTEM = ("system", "system_prompt")
PAIRS = (
    *(("sentence1", "sentence2"), ("question1", "question2"), ("premise", "hypothesis")),
    *(("question", "sentence"), ("text1", "text2"), ("text_a", "text_b")),
    *(("question", "passage"), ("question", "paragraph"), ("query", "passage")),
    ("#1 string", "#2 string"),
)
# A question can hardly be answered without one of these, if a file has it.
BACKGROUND = re.compile(r"(passage|paragraph|context|article|document)s?|history|story|premise")
CHOICES = re.compile(r"(choice|option|ending)(s| ?[\da-d])|[a-d]")
WORDS = ("tokens", "words")
TAGS = ("ner_tags", "tags", "labels", "label", "ner")
MEDIA = ("image", "img", "audio", "file_name")
FURTHER_MEDIA = ("file", "path", "filename", "image_path", "audio_path", "audio_filepath")
TRANSCRIPTS = ("transcription", "transcript", "sentence", "text")
USUAL_NAMES = (
    *(INPUTS + FURTHER_INPUTS + SOURCE + TARGETS + FURTHER_TARGETS + LABELS + FURTHER_LABELS),
    *(CHATS + WORDS + TAGS + MEDIA + FURTHER_MEDIA + TRANSCRIPTS),
    *(name for pair in PAIRS for name in pair),
    *("instruction", "context", "answers", "chosen", "rejected"),
)


class BadRowError(Exception):
    """A fault in one row. Its catcher adds the file's name, and the line unless that is given."""

    def __init__(self, problem: str, line: int = 0) -> None:
        super().__init__(problem)
        self.line = line


class BadFileError(BadRowError):
    """A fault that shows in one row, and that leaving out the row would only hide."""


@dataclasses.dataclass
class FileReading:
    """What a reader is told, and what it tells beside its records."""

    encoding: str | None = None
    named: Collection[str] = ()  # the columns that the user has named
    header: bool | None = None
    quotes: bool | None = None
    needs_columns: bool = False  # so that lines of text will not do
    has_tags: bool = False  # for each word, as in CoNLL's files
    # Drops the records that the file has given, before it is read in another way.
    start_over: Callable[[], None] = lambda: None
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    warnings: dict[str, None] = dataclasses.field(default_factory=dict)
    repeated: set[str] = dataclasses.field(default_factory=set)  # names that a row has twice
    classes: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by column
    header_line: int = 0
    has_lines: bool = True  # or else its rows are counted


@functools.lru_cache(maxsize=2**13)
def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def shared_length(first: str, second: str) -> int:
    """Return the length of the start that two texts have in common."""
    if first.startswith(second) or second.startswith(first):
        return min(len(first), len(second))
    return next(at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value == []  # NaN is no value


def as_text(column: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise BadRowError(f"{column!r} holds a list or an object, and must hold text or a number.")
    if not isinstance(value, str):
        return "" if is_empty(value) else json.dumps(value, default=str).strip('"')
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise BadRowError(f"{column!r} holds half of a character, a lone \\u escape.")
    return value


def unpacked(value: Any) -> Any:
    """Return the list or object that a text spells, as JSON or as pandas writes it into a CSV."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        # NumPy prints no commas between items, and Python would then join two texts into one.
        has_commas = not re.search(r"""['"]\s+['"](?![,\]}])""", value)
        for parse in (json.loads, ast.literal_eval) if has_commas else (json.loads,):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def as_list(column: str, value: Any) -> list[Any]:
    if not isinstance(found := unpacked(value), list):
        raise BadRowError(f"{column!r} must be a list.")
    return found
