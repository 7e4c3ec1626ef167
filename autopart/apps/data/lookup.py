"""Finding columns by their usual names, and asking where that leaves a choice."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from autopart.apps.data import columns
from autopart.apps.data.columns import FileReading, Record, folded
from autopart.apps.data.run_options import DataOptions
from autopart.apps.data.sources import DataName
from autopart.apps.data.table import SAMPLED, Table
from autopart.errors import FileError, suggestion

INPUT, TARGET = "--input-column", "--target-column"
NAME_EACH_INPUT = f"Name each that the model is to read with {INPUT}."


@dataclasses.dataclass(frozen=True)
class Shape:
    """How a table's records become cells: first the inputs, and then any target."""

    name: str
    inputs: Sequence[str]
    targets: Sequence[str]
    cells: Callable[[Record], list[Any]]
    optional: Sequence[str] = ()  # of those columns, the ones that may be empty
    is_preference: bool = False  # the cells are then those of the better and of the worse row
    has_classes: bool = False  # for a model that writes its labels as text
    answers: Callable[[Record], list[str]] | None = None  # all that are right, if there are several
    warning: str = ""

    @property
    def used(self) -> list[str]:
        return [*self.inputs, *self.targets]


class Lookup:
    """A table's columns, and what the user has said about them."""

    def __init__(self, table: Table, options: DataOptions, with_target: bool) -> None:
        self.table, self.options, self.columns = table, options, table.columns
        self.with_target = with_target and not options.no_target
        self.inputs = [self.named(name, INPUT) for name in options.input_columns]
        self.target = options.target_column and self.named(options.target_column, TARGET)
        self._taken = [*self.inputs, *filter(None, [self.target])]
        if len(set(self._taken)) < len(self._taken):
            raise table.mistake("one column cannot serve twice. Name each with its own flag.")

    def named(self, name: str, flag: str) -> str:
        """Return a column that the user has named. It may be an object, for its parts."""
        if name in self.columns:
            return name
        wholes = dict.fromkeys(part for key in self.columns for part in (key, key.split(".")[0]))
        return self.one([key for key in wholes if folded(key) == folded(name)], flag, [name])

    def all(self, *groups: Sequence[str]) -> list[str]:
        """Return the free columns from the first of these groups that has any."""
        free = [name for name in self.columns if name not in self._taken]
        for group in groups:
            if found := [name for name in free if folded(name) in map(folded, group)]:
                return found
        return []

    def optional(self, *groups: Sequence[str], flag: str = INPUT) -> str:
        return self.one(found, flag, groups[0]) if (found := self.all(*groups)) else ""

    def required(self, *groups: Sequence[str], flag: str) -> str:
        return self.one(self.all(*groups), flag, groups[0])

    def one(self, found: Sequence[str], flag: str, usual: Sequence[str]) -> str:
        if len(found) == 1:
            return found[0]
        if found:
            raise self.ask(found, f"Choose one with {flag}.")
        listed = ", ".join(repr(name[:40]) for name in list(self.columns)[:20])
        remedy = " If this line is no header, add --no-header." if self.has_unusual_header else ""
        raise self.table.mistake(
            f"there is no column {' or '.join(map(repr, usual[:3]))}, only {listed}."
            f"{suggestion(usual[0], self.columns)} Name one with {flag}.{remedy}"
        )

    def ask(self, found: Sequence[str], remedy: str) -> FileError:
        return self.table.mistake(f"there are columns {' and '.join(map(repr, found))}. {remedy}")

    @property
    def has_unusual_header(self) -> bool:
        usual = set(map(folded, columns.USUAL_NAMES))
        return self.table.reading.header_line == 1 and usual.isdisjoint(map(folded, self.columns))

    def pair(self) -> list[str]:
        """Return the two sentences of GLUE and its like, if there are such."""
        found = ([self.optional([name]) for name in pair] for pair in columns.PAIRS)
        return next(filter(all, found), [])

    def numbered(self) -> list[str]:
        """Return the free columns of a file without a header."""
        is_numbered = list(self.columns) == [str(at + 1) for at in range(len(self.columns))]
        return [name for name in self.columns if name not in self._taken] if is_numbered else []

    def parts(self, name: str) -> list[str]:
        return [key for key in self.columns if key == name or key.startswith(f"{name}.")]

    def _is_prose(self, name: str) -> bool:
        return self.columns[name].spaces >= min(len(self.table), SAMPLED) / 2

    def _is_background(self, name: str, shape: Shape) -> bool:
        whole = folded(name).split(".")[0]
        if columns.CHOICES.fullmatch(whole):
            return "question" in map(folded, shape.inputs)
        has_text = self._is_prose(name) or isinstance(self.columns[name].sample, list)
        return has_text and bool(columns.BACKGROUND.fullmatch(whole))

    def check_no_rival(self, chosen: str, used: Sequence[str], remedy: str) -> None:
        """Ask if a column of prose would be ignored, beside one whose name is weak evidence."""
        for name, column in self.columns.items():
            is_longer = column.characters > self.columns[chosen].characters
            is_rival = self._is_prose(name) and (is_longer or folded(chosen) != "source")
            if is_rival and name not in used:
                raise self.ask([chosen, name], remedy)

    def weighed(self, shape: Shape, answers_are_read: bool = False) -> Shape:
        """Ask about an ignored column that the target may depend on, or else warn of a long one."""
        if self.inputs or not shape.inputs:
            return shape
        filled = (name for name, column in self.columns.items() if column.sample is not None)
        ignored = [name for name in filled if name not in shape.used]
        answers = set(self.all(columns.TARGETS + columns.FURTHER_TARGETS)).intersection(ignored)
        if not {"text", "sentence"}.intersection(map(folded, shape.inputs)):
            needed = [name for name in ignored if self._is_background(name, shape)]
            needed += sorted(filter(self._is_prose, answers)) if answers_are_read else ()
            if needed:
                raise self.ask([*shape.inputs, *needed], NAME_EACH_INPUT)
        read = sum(self.columns[name].characters for name in shape.inputs)
        for name in ignored if self.with_target and not shape.warning else ():
            is_long = self._is_prose(name) and self.columns[name].characters > read / 2
            if is_long and folded(name) not in ("text", "source", "title"):
                doubt = f"{name!r} is ignored. If it matters, name it with {INPUT} or {TARGET}."
                return dataclasses.replace(shape, warning=doubt)
        return shape


def looked_up(name: DataName, options: DataOptions, task: str, with_target: bool) -> Lookup:
    """Read a data set for a task, and return its columns."""
    named = [*options.input_columns, *filter(None, [options.target_column])]
    reading = FileReading(options.encoding, named, options.header, options.quotes)
    reading.needs_columns = with_target and task not in ("causal-lm", "masked-lm")
    reading.has_tags = task == "token-classification"
    return Lookup(Table(name, reading), options, with_target)
