"""Transcribing speech, as Whisper does."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from autopart.apps.data import shapes
from autopart.apps.data.columns import BadRowError
from autopart.apps.data.lookup import Lookup, Shape
from autopart.apps.data.rows import Row
from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.tasks import media, scores
from autopart.apps.tasks.batches import Example
from autopart.apps.tasks.model import TaskModel
from autopart.apps.tasks.task import Prediction, Show, Task
from autopart.errors import AutopartError, first_line
from autopart.ir.generation import DECODER_PROMPT
from autopart.ops.dtypes import dtype_named
from autopart.process.quiet import quietly, without_remarks_of
from autopart.runtime.pipeline import Pipeline


class Speech(Task):
    def __init__(self, model: TaskModel, decoding: DecodingOptions | None) -> None:
        super().__init__(model, decoding)
        self._spoken: dict[str, str] = {}
        language, generation = self.options.language, model.generation or {}
        is_multilingual = generation.get("is_multilingual")
        if language and not is_multilingual:
            raise AutopartError("This model knows one language. Leave out --language.")
        if language := language or (generation.get("language") if is_multilingual else None):
            self._spoken = {"language": language, "task": "transcribe"}
            try:
                model.tokenizer.set_prefix_tokens(**self._spoken)
            except ValueError as error:
                raise AutopartError(f"--language: {first_line(error)[:200]}") from None
            model.generation = generation | self._spoken
        elif is_multilingual and self.trains:
            raise AutopartError("This model knows many languages. Name one, as in --language en.")

    def shape(self, found: Lookup) -> Shape:
        return shapes.speech(found)

    def check(self, row: Row) -> None:
        seconds, most = media.seconds_of(row), getattr(self.model.processor, "chunk_length", None)
        if not seconds:
            raise BadRowError("this sound is empty.")
        if most and seconds > most + 0.01:
            raise BadRowError(
                f"this lasts {seconds:.1f} s, and the model hears {most} s. Divide it."
            )
        self.check_tokens(row.cells[1:])

    def _features(self, row: Row) -> Tensor:
        rate = self.model.processor.sampling_rate
        found = self.model.processor(
            media.sound_of(row, rate), sampling_rate=rate, return_tensors="pt"
        )
        return found["input_features"][0].to(dtype_named(self.model.bundle.plan.dtype))

    def examples(self, row: Row, draw: torch.Generator) -> list[Example]:
        labels = self.tokens(row.cells[1])
        if labels[:1] == [self.model.config.decoder_start_token_id]:  # the model adds that itself
            labels = labels[1:]
        inputs = {"input_features": self._features(row), "labels": labels[: self.longest_target]}
        return [Example(inputs, len(labels) > self.longest_target)]

    def shown(self, example: Example) -> str:
        features, labels = example.inputs["input_features"], example.inputs["labels"]
        return f"a sound as {list(features.shape)} -> {self.marked(labels, labels)}"

    def predict(self, pipe: Pipeline, rows: Sequence[Row], show: Show) -> list[Prediction]:
        decoding, planned = self.decoding, pipe.plan.generation
        room = getattr(self.model.config, "max_target_positions", 2**10) - DECODER_PROMPT
        usual = self.longest_target if self.trains else planned.new_tokens if planned else room
        pipe.generation_config = transformers.GenerationConfig.from_dict(
            self.model.generation or {}
        )
        arguments = decoding.as_arguments() | self._spoken
        arguments["max_new_tokens"] = min(decoding.max_new_tokens or usual, room)
        # Whisper remarks on its own generation config, for every batch.
        with torch.random.fork_rng([]), without_remarks_of("transformers"):
            torch.default_generator.manual_seed(
                zlib.crc32(f"{decoding.seed} {rows[0].line}".encode())
            )
            found = pipe.generate(
                input_features=torch.stack(list(map(self._features, rows))), **arguments
            )
        with quietly():
            texts = self.model.tokenizer.batch_decode(found, skip_special_tokens=True)
        return [{"prediction": text.strip()} for text in texts]

    def score_names(self, shape: Shape) -> Sequence[str]:
        return scores.OF_TRANSCRIPTS

    def scores(self, shape: Shape, found: Sequence[Any], right: Sequence[Any]) -> dict[str, float]:
        return scores.of_transcripts(found, right)
