"""Rows -> the predictions of the model's task."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from autopart.apps.data.chat import Conversation, chat_tokens
from autopart.apps.data.columns import BadRowError, Column
from autopart.apps.data.encoding import Encoder, Tokens
from autopart.apps.data.rows import Row
from autopart.apps.data.run_options import DecodingOptions
from autopart.apps.data.text_model import CAUSAL, CLASSIFICATION, MASKED, SEQ2SEQ, TextModel
from autopart.apps.generate.answers import Answerer
from autopart.errors import AutopartError
from autopart.runtime.generation.session import FINISHED, streaming_to
from autopart.runtime.pipeline import Pipeline


class Predictor:
    def __init__(
        self, model: TextModel, decoding: DecodingOptions, is_single: bool = False
    ) -> None:
        """`is_single` is for one typed prompt, which a chat model takes as a user's message."""
        self._model, self._encoder, self._decoding = model, Encoder(model), decoding
        self.cut_lines: set[int] = set()  # of rows that are too long
        if model.task == CAUSAL:
            model.tokenizer.truncation_side = "left"  # a prompt goes on from its end
        generates = model.task in (CAUSAL, SEQ2SEQ)
        if not generates and (decoding.samples or decoding.beams > 1 or decoding.chat):
            raise AutopartError(f"The task {model.task} generates no text. Leave out those flags.")
        self._answerer = Answerer(model, decoding) if generates else None
        self.rows_at_once = (
            self._answerer.prompts_at_once if self._answerer else model.bundle.plan.rows
        )
        by_default = generates and is_single and bool(model.tokenizer.chat_template)
        self._wraps_text = by_default if decoding.chat is None else decoding.chat

    def columns(self) -> list[Column]:
        columns, chat = self._model.columns(with_target=False), self._decoding.chat
        if not self._answerer or chat is False:
            return columns
        return [column._replace(chat="first" if chat else "last") for column in columns]

    def _tokens(self, row: Row) -> Tokens:
        options, text = self._model.options, row.cells[0]
        if self._wraps_text or isinstance(text, Conversation):
            alone = [{"role": "user", "content": text}]
            *earlier, last = text.messages if isinstance(text, Conversation) else alone
            last = last | {"content": (options.prefix or "") + last["content"]}
            ids = chat_tokens(self._model.tokenizer, [*earlier, last])
            tokens = {"input_ids": ids[-(options.max_length or len(ids)) :]}
            is_cut = tokens["input_ids"] != ids
        else:
            tokens, is_cut = self._encoder.inputs_of(row.cells, options.max_length)
        if is_cut:
            self.cut_lines.add(row.line)
        return tokens

    def check(self, row: Row) -> None:
        ids, model = self._tokens(row)["input_ids"], self._model
        self._encoder.check(row.cells, ids)
        if model.positions and len(ids) > model.positions:
            raise BadRowError(
                f"this has {len(ids)} tokens, and the model has {model.positions} positions. "
                "Cut such rows with --max-length."
            )
        if self._answerer and (problem := self._answerer.why_too_long(ids)):
            raise BadRowError(f"this {problem}")
        if model.task == MASKED and model.tokenizer.mask_token_id not in ids:
            raise BadRowError(f"there is no {model.tokenizer.mask_token} to fill.")

    def predict(
        self, pipe: Pipeline, rows: Sequence[Row], show: Callable[[int], None] = lambda _: None
    ) -> list[dict[str, Any]]:
        """`show` is told how many of the rows are finished, as their answers end."""
        model, each, finished = self._model, [self._tokens(row) for row in rows], 0
        prompts = [tokens["input_ids"] for tokens in each]

        def listen(event: str, count: int) -> None:
            nonlocal finished
            if event == FINISHED:
                show(finished := min(finished + count, len(rows)))

        if self._answerer:
            by_line = {row.line: prompt for row, prompt in zip(rows, prompts, strict=True)}
            texts = self._answerer.answers(pipe, by_line, listen)
        elif model.task == CLASSIFICATION:
            batch = self._encoder.padded(each, training=False)
            logits = pipe.select(batch, "logits", lambda own, _: own)
            return [self._classified(own.float()) for own in logits]
        else:
            batch = self._encoder.padded(each, training=False)
            best = pipe.select(batch, "logits", lambda own, _: own.argmax(-1)).cpu()
            is_masked = batch["input_ids"] == model.tokenizer.mask_token_id
            filled = torch.where(is_masked, best, batch["input_ids"]).tolist()
            texts = [ids[: len(prompt)] for ids, prompt in zip(filled, prompts, strict=True)]
        return [{"prediction": model.tokenizer.decode(t, skip_special_tokens=True)} for t in texts]

    def print_answer(self, pipe: Pipeline, row: Row, is_first: bool) -> None:
        """Print it word by word. Beams have no best one before their end."""
        if is_first and self._wraps_text and self._decoding.chat is None:
            print("The prompt is a user's message. For plain text, add --no-chat.", file=sys.stderr)
        if self._answerer and self._decoding.beams == 1:
            tokenizer = self._model.tokenizer
            printer = transformers.TextStreamer(
                tokenizer, skip_prompt=True, skip_special_tokens=True
            )
            prompt = {row.line: self._tokens(row)["input_ids"]}
            self._answerer.answers(pipe, prompt, streaming_to(printer if is_first else None), True)
            if is_first:
                printer.end()
        elif (found := self.predict(pipe, [row])[0]) and is_first:
            print(json.dumps(found) if found.keys() != {"prediction"} else found["prediction"])

    def _classified(self, logits: Tensor) -> dict[str, Any]:
        if len(logits) == 1:
            return {"prediction": logits.item()}
        score, index = logits.softmax(0).max(0)
        name = self._model.config.id2label[int(index)]
        # A head that was trained on numbers has no names for them.
        label = int(index) if name == f"LABEL_{int(index)}" else name
        return {"prediction": label, "score": round(score.item(), 6)}
