"""One class, or one number, for a text, a pair of texts or an image."""

import abc
from collections.abc import Sequence
from typing import Any

import torch

from autopart.apps.data import shapes
from autopart.apps.data.lookup import Lookup, Shape
from autopart.apps.data.rows import Row
from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.tasks import media, scores
from autopart.apps.tasks.batches import Example
from autopart.apps.tasks.labels import Labels
from autopart.apps.tasks.model import TaskModel
from autopart.apps.tasks.task import Prediction, Show, Task
from autopart.runtime.pipeline import Pipeline


class _Classification(Task, abc.ABC):
    labels: Labels

    def __init__(self, model: TaskModel, decoding: DecodingOptions | None) -> None:
        super().__init__(model, decoding)
        self.labels = Labels(model.config, self.trains and bool(model.bundle.source.num_labels))

    @abc.abstractmethod
    def _unlabelled(self, row: Row) -> Example: ...

    def examples(self, row: Row, draw: torch.Generator) -> list[Example]:
        inputs, is_cut = self._unlabelled(row)
        return [
            Example(inputs | {"labels": torch.tensor(self.labels.value(row.cells[-1]))}, is_cut)
        ]

    def _shown_label(self, example: Example) -> str:
        value = example.inputs["labels"].item()
        return f" -> [[{f'{value:g}' if self.labels.is_regression else self.labels.name(value)}]]"

    def predict(self, pipe: Pipeline, rows: Sequence[Row], show: Show) -> list[Prediction]:
        logits = self.logits(pipe, list(map(self._unlabelled, rows)), "logits")
        if self.labels.is_regression:
            return [{"prediction": number} for number in logits.flatten().tolist()]
        best = zip(*(each.tolist() for each in logits.softmax(-1).max(-1)), strict=True)
        return [{"prediction": self.labels.name(at), "score": round(own, 6)} for own, at in best]

    def score_names(self, shape: Shape) -> Sequence[str]:
        return scores.OF_NUMBERS if self.labels.is_regression else scores.OF_CLASSES

    def scores(self, shape: Shape, found: Sequence[Any], right: Sequence[Any]) -> dict[str, float]:
        values = list(map(self.labels.value, right))
        if self.labels.is_regression:
            return scores.of_numbers(found, values)
        return scores.of_classes([self.labels.value(str(each)) for each in found], values)


class TextClassification(_Classification):
    most_inputs = 2

    def shape(self, found: Lookup) -> Shape:
        return shapes.labelled_texts(found)

    def _unlabelled(self, row: Row) -> Example:
        return self.encoded(row.cells[:-1] if self.trains else row.cells, self.longest_to_predict)

    def check(self, row: Row) -> None:
        self.check_tokens(row.cells[:-1] if self.trains else row.cells)
        if self.trains:
            self.labels.see(row.cells[-1])
        else:
            self.check_fits(row, self._unlabelled(row))

    def shown(self, example: Example) -> str:
        return self.marked(example.inputs["input_ids"]) + self._shown_label(example)


class ImageClassification(_Classification):
    def shape(self, found: Lookup) -> Shape:
        return shapes.images(found)

    def _unlabelled(self, row: Row) -> Example:
        image = media.image_of(row, getattr(self.model.config, "num_channels", 3))
        return Example(
            {"pixel_values": self.model.processor(image, return_tensors="pt")["pixel_values"][0]}
        )

    def check(self, row: Row) -> None:
        media.check_image(row)
        if self.trains:
            self.labels.see(row.cells[-1])

    def shown(self, example: Example) -> str:
        return (
            f"an image as {list(example.inputs['pixel_values'].shape)}{self._shown_label(example)}"
        )
