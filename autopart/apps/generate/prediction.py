"""One rank of `autopart run`."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from autopart.apps.data.columns import BadRowError
from autopart.apps.data.encoding import Encoder, Tokens
from autopart.apps.data.rows import Row, Rows
from autopart.apps.data.run_options import DataOptions, DecodingOptions, RunOptions
from autopart.apps.data.text_model import CAUSAL, CLASSIFICATION, MASKED, TextModel
from autopart.apps.generate.decoding import greedy
from autopart.errors import AutopartError, AutopartWarning, FileError
from autopart.ir import files
from autopart.report.progress import step
from autopart.runtime.comm.collectives import anywhere, on_first
from autopart.runtime.comm.transport import Transport
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import has_no_weights
from autopart.runtime.pipeline import Pipeline


def run(
    folder: Path,
    data: Path,
    out: Path | None,
    data_options: DataOptions,
    run_options: RunOptions,
    decoding: DecodingOptions,
    transport: Transport,
) -> None:
    """Predict each row of `data`. Rank 0 writes the results to `out`, or else to stdout."""
    bundle, is_first, weights = Bundle(folder), transport.rank == 0, run_options.weights
    if weights is None and has_no_weights(bundle):
        raise AutopartError(f"{bundle.plan.model} holds no weights. Give some with --weights.")
    if out is not None:
        on_first(transport, f"checking {out}", lambda: _check_replaceable(out))
    transport.note(f"reading {data}")
    model = TextModel(bundle, weights, data_options)
    predictor = Predictor(model, decoding)
    with step(f"Reading {data}", is_first):
        rows = Rows(data, model.columns(with_target=False), data_options.encoding, predictor.check)
    if (cut := predictor.cut_lines) and is_first:
        message = f"Rows cut to --max-length: {len(cut):,}, from line {min(cut)}."
        warnings.warn(message, AutopartWarning, stacklevel=2)
    with step("Loading the weights", is_first):
        pipe = Pipeline(folder, weights, transport=transport).eval()
    # A bar would mix with predictions on the same terminal.
    has_bar = is_first and (out is not None or not sys.stdout.isatty())
    with _output(out, is_first) as file, step(f"Predicting {len(rows):,} rows", has_bar) as advance:
        done = 0
        for batch in rows.in_batches(data_options.batch_size or bundle.plan.rows):
            pairs = zip(batch, predictor.predict(pipe, batch), strict=True)
            records = [{"line": row.line, **found} for row, found in pairs]
            if anywhere(transport, file is not None and not _written(records, file)):
                return
            advance(done := done + len(batch), len(rows))
    if out is not None and is_first:
        print(f"Wrote {len(rows):,} predictions to {out}.")


def _written(records: Sequence[dict[str, Any]], file: TextIO) -> bool:
    """Write the records. Return False if the reader has gone, as after `| head`."""
    lines = (json.dumps(r, ensure_ascii=file.encoding.lower() != "utf-8") for r in records)
    try:
        print(*lines, sep="\n", file=file, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())  # closing it would raise again
        return False
    return True


def _check_replaceable(out: Path) -> None:
    if out.is_dir():
        raise FileError(f"{out} is a folder. Give a file name for the predictions.")
    if out.is_file():
        with out.open("rb") as file:
            start = file.readline(2**20)
        if start and not (start.startswith(b'{"line": ') and b', "prediction": ' in start):
            raise FileError(f"{out} exists and holds no predictions. Give another name.")


def _output(out: Path | None, is_first: bool) -> contextlib.AbstractContextManager[TextIO | None]:
    if is_first and out is not None:
        return files.replacing(out)
    return contextlib.nullcontext(sys.stdout if is_first else None)


class Predictor:
    """Turns rows into the predictions of the model's task."""

    def __init__(self, model: TextModel, decoding: DecodingOptions) -> None:
        self._model, self._encoder, self._decoding = model, Encoder(model), decoding
        self.cut_lines: set[int] = set()  # of rows that are too long
        if model.task == CAUSAL:
            model.tokenizer.truncation_side = "left"  # a prompt goes on from its end

    def _tokens(self, row: Row) -> Tokens:
        tokens, is_cut = self._encoder.inputs_of(row.cells, self._model.options.max_length)
        if is_cut:
            self.cut_lines.add(row.line)
        return tokens

    def check(self, row: Row) -> None:
        self._encoder.check(row.cells)
        ids, model = self._tokens(row)["input_ids"], self._model
        if model.positions and len(ids) > model.positions:
            raise BadRowError(
                f"this has {len(ids)} tokens, and the model has {model.positions} positions. "
                "Cut such rows with --max-length."
            )
        if model.task == MASKED and model.tokenizer.mask_token_id not in ids:
            raise BadRowError(f"there is no {model.tokenizer.mask_token} to fill.")

    def predict(self, pipe: Pipeline, rows: Sequence[Row]) -> list[dict[str, Any]]:
        model, each = self._model, [self._tokens(row) for row in rows]
        if model.task == CLASSIFICATION:
            batch = self._encoder.padded(each, training=False)
            logits = pipe.select(batch, "logits", lambda own, _: own)
            return [self._classified(own.float()) for own in logits]
        prompts = [tokens["input_ids"] for tokens in each]
        if model.task == MASKED:
            batch = self._encoder.padded(each, training=False)
            best = pipe.select(batch, "logits", lambda own, _: own.argmax(-1)).cpu()
            is_masked = batch["input_ids"] == model.tokenizer.mask_token_id
            filled = torch.where(is_masked, best, batch["input_ids"]).tolist()
            texts = [ids[: len(prompt)] for ids, prompt in zip(filled, prompts, strict=True)]
        else:
            texts = greedy(pipe, model, self._encoder, prompts, self._decoding.max_new_tokens)
        return [{"prediction": model.tokenizer.decode(t, skip_special_tokens=True)} for t in texts]

    def _classified(self, logits: Tensor) -> dict[str, Any]:
        if len(logits) == 1:
            return {"prediction": logits.item()}
        score, index = logits.softmax(0).max(0)
        name = self._model.config.id2label[int(index)]
        # A head that was trained on numbers has no names for them.
        label = int(index) if name == f"LABEL_{int(index)}" else name
        return {"prediction": label, "score": round(score.item(), 6)}
