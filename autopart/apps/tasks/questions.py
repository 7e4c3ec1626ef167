"""Finding the answer to a question in a context, which may take several windows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopart.apps.data import shapes
from autopart.apps.data.columns import BadRowError
from autopart.apps.data.lookup import Lookup, Shape
from autopart.apps.data.rows import Row
from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.tasks import scores
from autopart.apps.tasks.batches import IGNORED, Example
from autopart.apps.tasks.model import TaskModel
from autopart.apps.tasks.task import Prediction, Show, Task, check_has_offsets
from autopart.errors import AutopartError
from autopart.runtime.pipeline import Pipeline

_STRIDE = 128
_LONGEST_ANSWER = 30  # tokens


class _Window(NamedTuple):
    inputs: dict[str, list[int]]
    offsets: dict[int, tuple[int, int]]  # in the context, by the position of each of its tokens


class QuestionAnswering(Task):
    most_inputs, pads_alike = 2, True  # the softmax is over all positions

    def __init__(self, model: TaskModel, decoding: DecodingOptions | None) -> None:
        super().__init__(model, decoding)
        check_has_offsets(model, "answering questions")
        model.tokenizer.truncation_side = "right"
        if (self.options.stride or 0) > self._most_stride:
            raise AutopartError(f"--stride must be at most {self._most_stride}, a third of a row.")

    @property
    def _most_stride(self) -> int:
        return self.longest // 3

    def shape(self, found: Lookup) -> Shape:
        return shapes.questions(found)

    def _windows(self, row: Row) -> tuple[list[_Window], bool]:
        """Also say whether the question was cut, to leave half of each row for the context."""
        tokenizer, question = self.model.tokenizer, self.prefix + row.cells[0].strip()
        most = max(self.longest // 2 - tokenizer.num_special_tokens_to_add(pair=True), 1)
        own = tokenizer(
            question, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if is_cut := len(own["input_ids"]) > most:
            question = question[: own["offset_mapping"][most - 1][1]]
        stride = (
            min(_STRIDE, self._most_stride) if self.options.stride is None else self.options.stride
        )
        settings = {
            "return_overflowing_tokens": True,
            "return_offsets_mapping": True,
            "stride": stride,
        }
        found = tokenizer(
            question, row.cells[1], truncation="only_second", max_length=self.longest, **settings
        )
        windows, has_segments = [], "token_type_ids" in found and self.model.reads_segments
        for at, tokens in enumerate(found["input_ids"]):
            inputs = {"input_ids": tokens}
            if has_segments and any(found["token_type_ids"][at]):
                inputs["token_type_ids"] = found["token_type_ids"][at]
            places = enumerate(
                zip(found.sequence_ids(at), found["offset_mapping"][at], strict=True)
            )
            windows.append(_Window(inputs, {n: span for n, (part, span) in places if part == 1}))
        if not windows[0].offsets:
            raise BadRowError("the tokenizer finds no token in the context.")
        return windows, is_cut

    def _answer_in(self, row: Row) -> tuple[int, int] | None:
        """Return the characters of the first answer. Without a start it is the first match."""
        if not row.cells[2]:
            return None
        context, (text, start) = row.cells[1], row.cells[2][0]
        if start is None or not context.startswith(text, start):
            # Saving a file may strip spaces or change line ends, which moves the answer a little.
            if start is not None and context.count(text.strip()) > 1:
                raise BadRowError(f"the context does not have {text[:40]!r} at {start}.")
            text = text.strip()
            if (start := context.find(text)) < 0:
                raise BadRowError(f"the context does not have the answer {text[:40]!r}.")
        return start + len(text) - len(text.lstrip()), start + len(text.rstrip())

    def check(self, row: Row) -> None:
        self.check_tokens(row.cells[:2])
        if not self.trains:
            self.check_fits(row, Example({"input_ids": []}, self._windows(row)[1]))
        elif self._answer_in(row) is None:
            self.model.may_abstain = True

    def examples(self, row: Row, draw: torch.Generator) -> list[Example]:
        """A window without the whole answer points to its first token."""
        (windows, is_cut), answer, found = self._windows(row), self._answer_in(row), []
        for inputs, offsets in windows:
            start = end = 0
            spans = list(offsets.values())
            if answer and spans[0][0] <= answer[0] and answer[1] <= spans[-1][1]:
                inside = [at for at, (a, b) in offsets.items() if b > answer[0] and a < answer[1]]
                start, end = (inside[0], inside[-1]) if inside else (0, 0)
            targets = {"start_positions": torch.tensor(start), "end_positions": torch.tensor(end)}
            found.append(Example({**inputs, **targets}, is_cut))
        return found

    def shown(self, example: Example) -> str:
        tokens = example.inputs["input_ids"]
        start, end = (int(example.inputs[name]) for name in ("start_positions", "end_positions"))
        return self.marked(
            tokens, [0 if start <= at <= end else IGNORED for at in range(len(tokens))]
        )

    def predict(self, pipe: Pipeline, rows: Sequence[Row], show: Show) -> list[Prediction]:
        by_row = [self._windows(row)[0] for row in rows]
        examples = [Example(window.inputs) for windows in by_row for window in windows]
        starts, ends = (self.logits(pipe, examples, key) for key in ("start_logits", "end_logits"))
        counts = list(map(len, by_row))
        parts = zip(rows, by_row, starts.split(counts), ends.split(counts), strict=True)
        return [self._best(row.cells[1], windows, *own) for row, windows, *own in parts]

    def _best(
        self, context: str, windows: Sequence[_Window], starts: Tensor, ends: Tensor
    ) -> Prediction:
        best, span = -math.inf, (0, 0)
        for window, start, end in zip(windows, starts, ends, strict=True):
            inside = list(window.offsets)
            sums = start[inside, None] + end[None, inside]
            is_span = torch.ones_like(sums, dtype=torch.bool).triu().tril(_LONGEST_ANSWER - 1)
            value, at = sums.masked_fill(~is_span, -math.inf).flatten().max(0)
            if value > best:
                first, last = (window.offsets[inside[n]] for n in divmod(int(at), len(inside)))
                best, span = float(value), (first[0], last[1])
        if self.model.may_abstain and (starts[:, 0] + ends[:, 0]).min() > best:
            return {"prediction": "", "start": None, "end": None}
        text = context[span[0] : span[1]]
        begin = span[0] + len(text) - len(text.lstrip())  # a token may take in the space before it
        return {"prediction": context[begin : span[1]], "start": begin, "end": span[1]}

    def score_names(self, shape: Shape) -> Sequence[str]:
        return scores.OF_ANSWERS

    def reference(self, shape: Shape, row: Row) -> Any:
        return [text for text, _ in row.cells[2]] or [""]

    def scores(self, shape: Shape, found: Sequence[Any], right: Sequence[Any]) -> dict[str, float]:
        return scores.of_answers(found, right, as_in_squad=True)
