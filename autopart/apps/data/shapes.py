"""The usual shapes of data for models that label their input."""

import re
from typing import Any

from autopart.apps.data import columns
from autopart.apps.data.columns import BadRowError, Record, as_list, as_text, folded, is_empty
from autopart.apps.data.lookup import INPUT, TARGET, Lookup, Shape


def as_texts(name: str, inputs: list[str], targets: list[str]) -> Shape:
    used = [*inputs, *targets]
    return Shape(name, inputs, targets, lambda record: [as_text(c, record[c]) for c in used])


def one_input(found: Lookup, target: str = "") -> str:
    """Return the column of text that a model reads."""
    if found.inputs:
        return found.inputs[0]
    if len(numbered := found.numbered()) == 1:
        return numbered[0]
    usual, source = found.all(columns.INPUTS, columns.FURTHER_INPUTS), found.all(columns.SOURCE)
    if source and folded(target) == "target":
        usual = [*found.all(columns.INPUTS), *source]
    chosen = found.one(usual or source, INPUT, columns.INPUTS)
    if chosen in source and folded(target) != "target":
        answers = found.all(columns.TARGETS + columns.FURTHER_TARGETS)
        found.check_no_rival(chosen, [chosen, target, *answers], f"Choose one with {INPUT}.")
    return chosen


def plain_text(found: Lookup) -> Shape:
    return as_texts("plain text", [one_input(found)], [])


def label_in(found: Lookup) -> str:
    if found.target:
        return found.target
    if numbered := found.numbered():
        shortest, *others = sorted(numbered, key=lambda name: found.columns[name].characters)
        if len(others) == (0 if found.inputs else 1):
            return shortest
    return found.required(columns.LABELS, columns.FURTHER_LABELS, flag=TARGET)


def labelled_texts(found: Lookup) -> Shape:
    label = label_in(found) if found.with_target else ""
    unnamed = [name for name in found.numbered() if name != label]
    inputs = found.inputs or found.pair() or (unnamed if len(unnamed) == 1 else [])
    inputs = inputs or [one_input(found, label)]
    name = "pairs of texts" if inputs[1:] else "texts"
    shape = as_texts(f"labelled {name}" if label else name, inputs, [label] if label else [])
    return found.weighed(shape, answers_are_read=True)


def tagged_words(found: Lookup) -> Shape:
    words = next(iter(found.inputs), "") or found.optional(columns.WORDS) or one_input(found)
    if not found.with_target:
        return Shape("words", [words], [], lambda record: [_words_in(words, record[words])])
    tags = found.target or found.required(columns.TAGS[:1], columns.TAGS, flag=TARGET)

    def cells(record: Record) -> list[Any]:
        own, labels = (_words_in(name, record[name]) for name in (words, tags))
        own, labels = (each.split() if isinstance(each, str) else each for each in (own, labels))
        if len(own) != len(labels):
            raise BadRowError(f"{words!r} has {len(own)} words, and {tags!r} has {len(labels)}.")
        return [own, labels]

    return Shape("tagged words", [words], [tags], cells)


def _words_in(column: str, value: Any) -> list[str] | str:
    if isinstance(found := columns.unpacked(value), list):
        return [as_text(column, each) for each in found]
    if re.match(r"""\[['"].*\]$""", text := as_text(column, value), re.DOTALL):
        raise BadRowError(f"{column!r} must be a list with commas. Save the file as JSON Lines.")
    return text


def answer_columns(found: Lookup) -> list[str]:
    """Return SQuAD's `answers`, or its parts, or a plain `answer` with any start."""
    if whole := found.target or next(iter(found.all(["answers", "answers.text"], ["answer"])), ""):
        own = found.parts(whole.removesuffix(".text"))
        return own if own[1:] else own + found.all(["answer_start"])
    return []


def answers_in(names: list[str], record: Record) -> list[tuple[str, int | None]]:
    """Return each answer with its place in the context, if that is given."""
    start = next((name for name in names if folded(name).endswith("start")), "")
    column = next(name for name in sorted(names, key=lambda n: "text" not in n) if name != start)
    given: Any = columns.unpacked(record.get(column))
    starts = columns.unpacked(record.get(start))
    if isinstance(given, dict):
        given, starts = given.get("text"), given.get("answer_start")
    if not isinstance(given, list) or not isinstance(given[:1] and given[0], str | dict | list):
        given = [] if is_empty(given) else [record[column]]
    starts = [] if is_empty(starts) else starts if isinstance(starts, list) else [starts]
    found = []
    each: Any
    for at, each in enumerate(given):
        place = starts[at] if at < len(starts) else None
        if isinstance(each, dict):
            each, place = each.get("text"), each.get("answer_start")
        if place is not None and not str(place).removesuffix(".0").lstrip("-").isdecimal():
            raise BadRowError(f"the answer's start {place!r} is no whole number.")
        if text := as_text(column, each):
            found.append((text, None if place is None else int(float(place))))
    return found


def questions(found: Lookup) -> Shape:
    usual = (["question"], ["query"]), (["context"], ["passage", "paragraph"])
    inputs = found.inputs + [
        found.required(*each, flag=INPUT) for each in usual[len(found.inputs) :]
    ]
    answers = answer_columns(found) if found.with_target else []
    if found.with_target and not answers:
        found.one([], TARGET, ["answers", "answer"])

    def cells(record: Record) -> list[Any]:
        texts: list[Any] = [as_text(name, record[name]) for name in inputs]
        return [*texts, answers_in(answers, record)] if answers else texts

    return Shape("questions with contexts", inputs, answers, cells, optional=answers)


def _media(found: Lookup, name: str, target: str) -> Shape:
    """A cell is a file's path, its bytes, or samples with their rate."""
    groups = [[each + part for each in columns.MEDIA] for part in (".bytes", ".path", ".array")]
    stored = [each.split(".")[0] for each in found.all(*groups)]
    chosen = found.inputs or stored or found.all(columns.MEDIA, columns.FURTHER_MEDIA)
    parts = found.parts(column := found.one(chosen, INPUT, columns.MEDIA))

    def cells(record: Record) -> list[Any]:
        medium = record.get(column) or record.get(f"{column}.bytes")
        if not medium and (samples := record.get(f"{column}.array")):
            medium = as_list(column, samples), record.get(f"{column}.sampling_rate")
        if not isinstance(medium := medium or record.get(f"{column}.path"), str | bytes | tuple):
            raise BadRowError(f"{column!r} must hold a file's name or its bytes.")
        return [medium, as_text(target, record[target])] if target else [medium]

    return Shape(name, parts, [target] if target else [], cells, optional=parts)


def images(found: Lookup) -> Shape:
    return _media(found, "images", label_in(found) if found.with_target else "")


def speech(found: Lookup) -> Shape:
    usual = columns.TRANSCRIPTS
    text = (found.target or found.required(usual, flag=TARGET)) if found.with_target else ""
    return _media(found, "speech", text)
