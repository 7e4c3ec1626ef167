"""The usual scores of each task, from predictions and the right results. All are shares of 1."""

import collections
import math
import re
import statistics
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

# The first of each is the one that says which checkpoint is best.
OF_CLASSES = ("accuracy", "f1", "mcc")
OF_NUMBERS = ("pearson", "spearman")
OF_ANSWERS = ("f1", "exact_match")
OF_ENTITIES = ("f1", "precision", "recall", "accuracy")
OF_TRANSCRIPTS = ("wer",)
LOWER_IS_BETTER = ("loss", "perplexity", "wer")

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def as_number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None


def of_classes(found: Sequence[Hashable], right: Sequence[Hashable]) -> dict[str, float]:
    """F1 is that of class 1 where the classes are 0 and 1, and otherwise the mean over all."""
    hits = collections.Counter(a for a, b in zip(found, right, strict=True) if a == b)
    guessed, true, total = collections.Counter(found), collections.Counter(right), len(right)
    f1 = {each: _share(2 * hits[each], guessed[each] + true[each]) for each in true}
    positive = [f1[each] for each in true if str(each) == "1" and {*map(str, true)} <= {"0", "1"}]
    covariance = hits.total() * total - sum(guessed[each] * true[each] for each in true)
    spreads = (total**2 - sum(n**2 for n in counts.values()) for counts in (guessed, true))
    return {
        "accuracy": hits.total() / total,
        "f1": statistics.fmean(positive or f1.values()),
        "mcc": _share(covariance, math.sqrt(math.prod(spreads))),
    }


def of_numbers(found: Sequence[float], right: Sequence[float]) -> dict[str, float]:
    def correlation(first: Sequence[float], second: Sequence[float]) -> float:
        is_defined = len(set(first)) > 1 and len(set(second)) > 1
        return statistics.correlation(first, second) if is_defined else 0.0

    def ranks(values: Sequence[float]) -> list[float]:
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (counts.cumsum() - (counts - 1) / 2)[places].tolist()  # ties share their mean rank

    return {
        "pearson": correlation(found, right),
        "spearman": correlation(ranks(found), ranks(right)),
    }


def _plain_words(text: str) -> list[str]:
    return text.lower().translate(_NO_PUNCTUATION).split()


def of_answers(
    found: Sequence[str], right: Sequence[Sequence[str]], as_in_squad: bool
) -> dict[str, float]:
    """SQuAD leaves out case, punctuation and articles. Each row counts its nearest right answer."""

    def words(text: str) -> list[str]:
        if not as_in_squad:
            return text.split()
        return [word for word in _plain_words(text) if word not in ("a", "an", "the")]

    def f1(first: list[str], second: list[str]) -> float:
        shared = (collections.Counter(first) & collections.Counter(second)).total()
        return 2 * shared / (len(first) + len(second)) if first or second else 1.0

    pairs = [(words(own), list(map(words, each))) for own, each in zip(found, right, strict=True)]
    return {
        "f1": statistics.fmean(max(f1(own, other) for other in each) for own, each in pairs),
        "exact_match": statistics.fmean(own in each for own, each in pairs),
    }


def entities(tags: Sequence[Any]) -> set[tuple[str, int, int]]:
    """Return each one's kind, first word and last. As for CoNLL, an `I-` may also begin one."""
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for at, tag in enumerate(tags):
        if not (parts := re.fullmatch("([BIESLU])-(.+)", str(tag))):
            open_kind = None
            continue
        mark, kind = parts.groups()
        start = found.pop()[1] if kind == open_kind and mark in "IEL" else at
        found.append((kind, start, at))
        open_kind = kind if mark in "BI" else None
    return set(found)


def of_tags(found: Sequence[Sequence[Any]], right: Sequence[Sequence[Any]]) -> dict[str, float]:
    guessed, true = (
        {(row, *entity) for row, tags in enumerate(each) for entity in entities(tags)}
        for each in (found, right)
    )
    words = (pair for tags in zip(found, right, strict=True) for pair in zip(*tags, strict=True))
    hits = len(guessed & true)
    return {
        "f1": _share(2 * hits, len(guessed) + len(true)),
        "precision": _share(hits, len(guessed)),
        "recall": _share(hits, len(true)),
        "accuracy": statistics.fmean(a == b for a, b in words),
    }


def of_transcripts(found: Sequence[str], right: Sequence[str]) -> dict[str, float]:
    """The word error rate, without regard to case and punctuation."""
    pairs = [tuple(map(_plain_words, pair)) for pair in zip(found, right, strict=True)]
    return {"wer": _share(sum(_edits(*pair) for pair in pairs), sum(len(own) for _, own in pairs))}


def _edits(first: Sequence[str], second: Sequence[str]) -> int:
    costs = list(range(len(second) + 1))
    for row, word in enumerate(first, start=1):
        above, costs = costs, [row]
        for at, other in enumerate(second):
            costs.append(min(above[at] + (word != other), above[at + 1] + 1, costs[at] + 1))
    return costs[-1]
