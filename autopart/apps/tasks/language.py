"""Models that write text after a prompt: causal ones, and encoder-decoders."""

import abc
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from autopart.apps.data.chat import Conversation, said
from autopart.apps.data.columns import BadRowError
from autopart.apps.data.lookup import Lookup, Shape
from autopart.apps.data.prompts import prompts
from autopart.apps.data.rows import Row
from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.tasks import chat_template, scores
from autopart.apps.tasks.answers import Answerer
from autopart.apps.tasks.batches import IGNORED, Example
from autopart.apps.tasks.model import TaskModel
from autopart.apps.tasks.task import Prediction, Show, Task, check_has_offsets
from autopart.runtime.generation.session import FINISHED, streaming_to
from autopart.runtime.pipeline import Pipeline

_LONGEST_SCORED = 64  # new tokens of a causal model's answer, in evaluation


class Writing(Task, abc.ABC):
    most_inputs, writes = 64, True

    def __init__(self, model: TaskModel, decoding: DecodingOptions | None) -> None:
        super().__init__(model, decoding)
        self._is_causal, self._has_numbers = model.task == "causal-lm", True
        self.rows_at_once = self._answerer.prompts_at_once

    @property
    def _answerer(self) -> Answerer:
        if not self.trains:
            return Answerer(self.model, self.decoding)
        most = _LONGEST_SCORED if self._is_causal else self.longest_target
        return Answerer(self.model, DecodingOptions(max_new_tokens=most))

    def shape(self, found: Lookup) -> Shape:
        shape = prompts(found, self._is_causal, bool(self.model.tokenizer.chat_template))
        if shape.has_classes:
            sampled = map(found.table.record, range(min(len(found.table), 1000)))
            numbers = [scores.as_number(record.get(shape.targets[0])) for record in sampled]
            self._has_numbers = any(number is not None and number % 1 for number in numbers)
        return shape

    def as_chat(self, text: str) -> Conversation:
        return Conversation([said("user", self.prefix + text)])

    def _prompt(self, row: Row) -> Example:
        given, longest = row.cells[0], self.longest_to_predict
        if isinstance(given, Conversation):
            tokens = chat_template.prompt_tokens(self.model.tokenizer, given)
            return Example(
                {"input_ids": tokens[-(longest or len(tokens)) :]},
                len(tokens) > (longest or len(tokens)),
            )
        tokenizer, side = self.model.tokenizer, self.model.tokenizer.truncation_side
        try:
            tokenizer.truncation_side = (
                "left" if self._is_causal else side
            )  # it goes on from its end
            return self.encoded([given], longest)
        finally:
            tokenizer.truncation_side = side

    def check(self, row: Row) -> None:
        first, texts = row.cells[0], row.cells
        if isinstance(first, Conversation):
            if self.trains and not first.learned:
                raise BadRowError("this has no turn of the assistant to learn.")
            texts = [chat_template.rendered(self.model.tokenizer, first)]
        self.check_tokens(texts)
        if not self.trains:
            self.check_fits(row, prompt := self._prompt(row))
            if problem := self._answerer.why_too_long(prompt.inputs["input_ids"]):
                raise BadRowError(f"this {problem}")

    def predict(self, pipe: Pipeline, rows: Sequence[Row], show: Show) -> list[Prediction]:
        finished = 0

        def listen(event: str, count: int) -> None:
            nonlocal finished
            if event == FINISHED:
                show(finished := min(finished + count, len(rows)))

        each = [self._prompt(row).inputs["input_ids"] for row in rows]
        answers = self._answerer.answers(pipe, each, list(map(self._seed_of, rows)), listen)
        decode = self.model.tokenizer.decode
        return [{"prediction": decode(tokens, skip_special_tokens=True)} for tokens in answers]

    def _seed_of(self, row: Row) -> int:
        return zlib.crc32(f"{self.decoding.seed} {row.line}".encode())

    def stream(self, pipe: Pipeline, row: Row, prints: bool) -> None:
        """Print one answer word by word."""
        tokenizer = self.model.tokenizer
        printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        prompt, listen = (
            self._prompt(row).inputs["input_ids"],
            streaming_to(printer if prints else None),
        )
        self._answerer.answers(pipe, [prompt], [self._seed_of(row)], listen, streams=True)
        if prints:
            printer.end()

    def score_names(self, shape: Shape) -> Sequence[str]:
        if shape.has_classes:
            return scores.OF_NUMBERS if self._has_numbers else scores.OF_CLASSES
        has_short_answers = shape.answers or shape.name.startswith("questions with contexts")
        is_scored = has_short_answers or not (self._is_causal or shape.is_preference)
        return scores.OF_ANSWERS if is_scored else ()

    def reference(self, shape: Shape, row: Row) -> Any:
        if shape.answers and row.record:
            return shape.answers(row.record)
        last = row.cells[-1]
        return [last.messages[-1]["content"] if isinstance(last, Conversation) else last]

    def scores(self, shape: Shape, found: Sequence[Any], right: Sequence[Any]) -> dict[str, float]:
        if not shape.has_classes:
            return scores.of_answers(found, right, as_in_squad=bool(shape.answers))
        if self._has_numbers:
            numbers = (
                [scores.as_number(each) or 0.0 for each in own]
                for own in (found, [r[0] for r in right])
            )
            return scores.of_numbers(*numbers)
        names = [own[0].strip().casefold() for own in right]
        return scores.of_classes([each.strip().casefold() for each in found], names)


class Seq2Seq(Writing):
    def examples(self, row: Row, draw: torch.Generator) -> list[Example]:
        inputs, is_cut = self.encoded(row.cells[:1], self.longest)
        labels = self.tokens(text_target=row.cells[1])
        if len(labels) > self.longest_target:
            settings = {"truncation": True, "max_length": self.longest_target}
            labels, is_cut = self.tokens(text_target=row.cells[1], **settings), True
        return [Example(inputs | {"labels": labels}, is_cut)]

    def shown(self, example: Example) -> str:
        source, target = example.inputs["input_ids"], example.inputs["labels"]
        return f"{self.marked(source)} -> {self.marked(target, target)}"


class Causal(Writing):
    def examples(self, row: Row, draw: torch.Generator) -> list[Example]:
        first = row.cells[0]
        return [
            self._of_chat(first) if isinstance(first, Conversation) else self._of_texts(row.cells)
        ]

    def _of_chat(self, talk: Conversation) -> Example:
        """A long chat loses its end. If nothing would then be learned, it loses its start too."""
        check_has_offsets(self.model, "a chat")
        tokens, is_learned = chat_template.learned_tokens(self.model.tokenizer, talk)
        if not any(is_learned[1:]):
            raise BadRowError("the chat template gives the assistant's turns no token.")
        first = is_learned.index(True, 1)
        end = [*is_learned, False].index(False, first)
        start = 0 if first < self.longest else min(end - self.longest, first - 1)
        labels = [token if own else IGNORED for token, own in zip(tokens, is_learned, strict=True)]
        kept = slice(start, start + self.longest)
        return Example(
            {"input_ids": tokens[kept], "labels": labels[kept]}, len(tokens) > self.longest
        )

    def _of_texts(self, cells: Sequence[str]) -> Example:
        """Learn the whole text, or only the target if it has one. A long prompt loses its start."""
        prompt, learned = [], self.encoded(cells[:1], None).inputs["input_ids"]
        if len(cells) > 1:
            text, target = cells
            if not text[-1].isspace() and not target[0].isspace():
                target = f" {target}"
            # Some tokenizers start any text with a space, so the target is read in its context.
            prompt, joined = learned, self.tokens(self.prefix + text + target)
            learned = joined[len(prompt) :]
            if joined[: len(prompt)] != prompt:
                learned = self.tokens(target, add_special_tokens=False)
        if (end := self.model.tokenizer.eos_token_id) is not None and learned[-1:] != [end]:
            learned = [*learned, end]
        is_cut = len(prompt) + len(learned) > self.longest
        learned = learned[: self.longest - 1 if prompt else self.longest]
        prompt = prompt[max(len(prompt) + len(learned) - self.longest, 0) :]
        labels = [IGNORED] * len(prompt) + learned
        return Example({"input_ids": prompt + learned, "labels": labels}, is_cut)

    def shown(self, example: Example) -> str:
        return self.marked(example.inputs["input_ids"], example.inputs["labels"])
