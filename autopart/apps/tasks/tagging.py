"""A tag for each word, such as the kind of name that it is part of."""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autopart.apps.data import shapes
from autopart.apps.data.columns import BadRowError
from autopart.apps.data.lookup import Lookup, Shape
from autopart.apps.data.rows import Row
from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.tasks import scores
from autopart.apps.tasks.batches import IGNORED, Example
from autopart.apps.tasks.labels import Labels
from autopart.apps.tasks.model import TaskModel
from autopart.apps.tasks.task import Prediction, Show, Task, check_has_offsets
from autopart.runtime.pipeline import Pipeline


class _Window(NamedTuple):
    tokens: list[int]
    words: dict[int, int]  # by the position of each word's first token, which carries its tag


class Tagging(Task):
    labels: Labels

    def __init__(self, model: TaskModel, decoding: DecodingOptions | None) -> None:
        super().__init__(model, decoding)
        check_has_offsets(model, "tagging")
        self.labels = Labels(model.config, self.trains and bool(model.bundle.source.num_labels))

    def shape(self, found: Lookup) -> Shape:
        return shapes.tagged_words(found)

    def _words(self, row: Row) -> list[str]:
        given = row.cells[0]
        return re.findall(r"\w+|[^\w\s]", given) if isinstance(given, str) else given

    def _windows(self, words: Sequence[str]) -> list[_Window]:
        """A long sentence goes on in further windows, so that no word is lost."""
        starts = list(itertools.accumulate((len(word) + 1 for word in words), initial=0))
        settings = dict.fromkeys(
            ("truncation", "return_overflowing_tokens", "return_offsets_mapping"), True
        )
        found = self.model.tokenizer(" ".join(words), max_length=self.longest, **settings)
        windows, seen = [], set()
        for tokens, offsets in zip(found["input_ids"], found["offset_mapping"], strict=True):
            firsts: dict[int, int] = {}
            for at, (start, stop) in enumerate(offsets):
                word = bisect.bisect(starts, stop - 1) - 1
                if stop > start and word not in seen and stop < starts[word + 1]:
                    seen.add(firsts.setdefault(at, word))
            windows.append(_Window(tokens, firsts))
        if not seen:
            raise BadRowError("the tokenizer finds no token in this text.")
        return [window for window in windows if window.words]

    def check(self, row: Row) -> None:
        self.check_tokens([" ".join(words := self._words(row))])
        self._windows(words)
        for tag in dict.fromkeys(row.cells[1]) if self.trains else ():
            if not tag:
                raise BadRowError("a word has no tag.")
            self.labels.see(tag)

    def examples(self, row: Row, draw: torch.Generator) -> list[Example]:
        tags, found = list(map(self.labels.value, row.cells[1])), []
        for tokens, words in self._windows(row.cells[0]):
            labels = [tags[words[at]] if at in words else IGNORED for at in range(len(tokens))]
            found.append(Example({"input_ids": tokens, "labels": labels}))
        return found

    def shown(self, example: Example) -> str:
        pieces = self.model.tokenizer.convert_ids_to_tokens(example.inputs["input_ids"][:60])
        tags = (
            "" if at == IGNORED else f"[[{self.labels.name(at)}]]"
            for at in example.inputs["labels"]
        )
        return " ".join(map(str.__add__, pieces, tags))

    def predict(self, pipe: Pipeline, rows: Sequence[Row], show: Show) -> list[Prediction]:
        sentences = list(map(self._words, rows))
        windows = [
            (at, each) for at, words in enumerate(sentences) for each in self._windows(words)
        ]
        examples = [Example({"input_ids": window.tokens}) for _, window in windows]
        tags: list[list[Any]] = [[None] * len(words) for words in sentences]
        best = self.logits(pipe, examples, "logits", best=True).tolist()
        for (row, window), own in zip(windows, best, strict=True):
            for at, word in window.words.items():
                tags[row][word] = self.labels.name(own[at])
        return [
            {"prediction": own, "words": words} for own, words in zip(tags, sentences, strict=True)
        ]

    def score_names(self, shape: Shape) -> Sequence[str]:
        has_entities = any(re.match("[BI]-", name) for name in self.labels.names)
        return scores.OF_ENTITIES if has_entities else ("accuracy",)

    def reference(self, shape: Shape, row: Row) -> Any:
        return [self.labels.name(int(self.labels.value(tag))) for tag in row.cells[1]]

    def scores(self, shape: Shape, found: Sequence[Any], right: Sequence[Any]) -> dict[str, float]:
        every = scores.of_tags(found, right)
        return {name: every[name] for name in self.score_names(shape)}
