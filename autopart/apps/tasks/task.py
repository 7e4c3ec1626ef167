"""What all tasks have in common."""

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from autopart.apps.data.columns import BadRowError
from autopart.apps.data.lookup import Lookup, Shape, looked_up
from autopart.apps.data.rows import Row, Rows
from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.data.sources import DataName
from autopart.apps.tasks.batches import IGNORED, Collator, Example
from autopart.apps.tasks.labels import Labels
from autopart.apps.tasks.model import TaskModel
from autopart.errors import AutopartError
from autopart.runtime.pipeline import Pipeline

Prediction = dict[str, Any]  # has the key `prediction`
Show = Callable[[int], None]  # is told how many rows are finished

_SHOWN = 240  # characters of one stretch of an example


class Task(abc.ABC):
    most_inputs: ClassVar[int] = 1
    writes: ClassVar[bool] = False  # text, after a prompt
    pads_alike: ClassVar[bool] = False  # whether the padding of a row counts in its loss
    labels: Labels | None = None

    def __init__(self, model: TaskModel, decoding: DecodingOptions | None) -> None:
        self.model, self.options, self.collator = model, model.options, Collator(model)
        self.trains, self.decoding = decoding is None, decoding or DecodingOptions()
        planned, given = self.collator.planned, self.options.max_length
        self.longest = given or planned.get("input_ids", 2)
        self.longest_target = given or planned.get("labels", self.longest)
        self.prefix = self.options.prefix or ""
        self.cut_places: dict[str, None] = {}  # of rows that were too long to predict for
        self.rows_at_once = model.bundle.plan.rows

    def read(self, name: DataName) -> Rows:
        """Return a data set's rows, once each is seen to suit the model."""
        found = looked_up(name, self.options, self.model.task, self.trains)
        shape = self.shape(found)
        if self.labels and shape.targets:
            self.labels.declare(found.table.reading.classes.get(shape.targets[0], ()))

        def check(row: Row) -> None:
            for cells in row.cells if shape.is_preference else [row.cells]:
                self.check(row._replace(cells=cells))

        rows = Rows(found.table, shape, check, bool(self.options.skip_bad_rows))
        if self.labels and self.trains:
            self.labels.settle()
        return rows

    @abc.abstractmethod
    def shape(self, found: Lookup) -> Shape: ...

    @abc.abstractmethod
    def check(self, row: Row) -> None:
        """Raise `BadRowError` unless the row can be learned, or else predicted for."""

    @abc.abstractmethod
    def examples(self, row: Row, draw: torch.Generator) -> list[Example]:
        """Return the row with its labels, cut to the lengths for training."""

    @abc.abstractmethod
    def shown(self, example: Example) -> str:
        """Return an example as text, with what is learned in double brackets."""

    @abc.abstractmethod
    def predict(self, pipe: Pipeline, rows: Sequence[Row], show: Show) -> list[Prediction]: ...

    def score_names(self, shape: Shape) -> Sequence[str]:
        """Return what `scores` gives, the usual one first."""
        return ()

    def scores(self, shape: Shape, found: Sequence[Any], right: Sequence[Any]) -> dict[str, float]:
        """Compare the rows' predictions with their `reference`s."""
        return {}

    def reference(self, shape: Shape, row: Row) -> Any:
        return row.cells[-1]

    def tokens(self, *texts: Any, **options: Any) -> Any:
        return self.model.tokenizer(*texts, verbose=False, **options)["input_ids"]

    def check_tokens(self, texts: Sequence[str]) -> None:
        """Raise if a text has a token that the model lacks."""
        if self.model.has_further_tokens:
            highest = max(itertools.chain([0], *self.tokens([self.prefix, *texts])))
            if highest >= self.model.vocabulary:
                raise BadRowError(
                    f"the tokenizer gives the token {highest}, and the model knows "
                    f"{self.model.vocabulary}. Give the model's own with --tokenizer."
                )

    def encoded(self, texts: Sequence[str], longest: int | None) -> Example:
        """Return the tokens of one text, or of a pair."""
        tokenizer, texts = self.model.tokenizer, [self.prefix + texts[0], *texts[1:]]
        found = tokenizer(*texts, verbose=False)
        if is_cut := longest is not None and len(found["input_ids"]) > longest:
            found = tokenizer(*texts, truncation=True, max_length=longest)
        if not found["input_ids"]:
            raise BadRowError("the tokenizer finds no token in this text.")
        inputs = {"input_ids": found["input_ids"]}
        if any(found.get("token_type_ids", ())) and len(texts) > 1 and self.model.reads_segments:
            inputs["token_type_ids"] = found["token_type_ids"]
        return Example(inputs, is_cut)

    @property
    def longest_to_predict(self) -> int | None:
        return self.longest if self.trains else self.options.max_length

    def check_fits(self, row: Row, example: Example) -> None:
        """Note a row that has been cut, and refuse one that should have been."""
        length, positions = len(example.inputs["input_ids"]), self.model.positions
        if positions and length > positions:
            raise BadRowError(
                f"this has {length} tokens, and the model has {positions} positions. "
                "Cut such rows with --max-length."
            )
        if example.is_cut:
            self.cut_places[row.place] = None

    def logits(
        self, pipe: Pipeline, examples: Sequence[Example], key: str, best: bool = False
    ) -> Tensor:
        """Return an output for all examples, or with `best` only each position's best class."""
        batch = self.collator.padded(examples, training=False)
        return pipe.select(batch, key, lambda own, _: own.argmax(-1) if best else own.float()).cpu()

    def marked(self, tokens: Sequence[int], labels: Sequence[int] = ()) -> str:
        pairs = itertools.zip_longest(tokens, labels, fillvalue=IGNORED)
        decode, parts = self.model.tokenizer.decode, []
        for is_learned, stretch in itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORED):
            text = decode([token for token, _ in stretch], clean_up_tokenization_spaces=False)
            if len(text) > _SHOWN:
                text = f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}"
            parts.append(f"[[{text}]]" if is_learned else text)
        return "".join(parts)


def check_has_offsets(model: TaskModel, purpose: str) -> None:
    if not getattr(model.tokenizer, "is_fast", False):
        raise AutopartError(
            f"This tokenizer cannot tell where in a text each token is, which {purpose} needs. "
            "Give one that has a tokenizer.json, with --tokenizer."
        )
