"""Writing the trained model, with all that it takes to use it."""

import contextlib
import json
from pathlib import Path
from typing import Any

from autopart.apps.tasks.model import HEAD_FILE, MAY_ABSTAIN, training_record
from autopart.apps.tasks.task import Task
from autopart.apps.train.evaluation import Evaluation
from autopart.apps.train.output_folder import ADAPTER_FOLDER
from autopart.apps.train.resuming import located
from autopart.frontend.checkpoints import ADAPTER_FILE
from autopart.frontend.lora import ADAPTER_CONFIG, BASE_KEY, stored_adapter
from autopart.ir import files
from autopart.ir.files import StrPath
from autopart.runtime.checkpoint.merging import save_merged
from autopart.runtime.comm.collectives import on_first
from autopart.runtime.pipeline import Pipeline

_SCORE_FILE = "score.json"


def base_of(weights: StrPath | None) -> str:
    """Return the model that an adapter adapts if it starts from these weights."""
    if not weights:
        return ""
    if adapter := stored_adapter(weights):
        return adapter.get(BASE_KEY) or ""
    record = training_record(weights)
    return record.get("base", "") if record.get("adapts") else located(weights)


class Writer:
    """Every rank makes the same calls on it."""

    def __init__(self, pipe: Pipeline, task: Task, base: str, merges: bool) -> None:
        self._pipe, self._task, self._base, self._merges = pipe, task, base, merges

    def write(self, folder: Path) -> None:
        pipe, first = self._pipe, folder / ADAPTER_FOLDER if self._merges else folder
        pipe.save_pretrained(first)
        on_first(pipe.transport, f"writing to {first}", lambda: self._complete(first))
        if self._merges:
            on_first(pipe.transport, f"writing to {folder}", lambda: _remove_adapter(folder))
            save_merged(pipe, first, folder)
            on_first(pipe.transport, f"writing to {folder}", lambda: self._complete(folder))

    def keep_if_best(self, folder: Path, evaluation: Evaluation, record: dict[str, Any]) -> bool:
        """The best score is kept in the folder, so that a resumed run knows it."""
        key, transport = f"eval_{evaluation.best_by}", self._pipe.transport

        def is_best() -> bool:
            earlier: dict[str, Any] = {}
            with contextlib.suppress(FileNotFoundError):
                earlier = json.loads((folder / _SCORE_FILE).read_bytes())
            # A run that starts again may not take the steps that a later score came from.
            is_past = earlier.get("step", record["step"]) < record["step"]
            return evaluation.is_better(record[key], earlier.get(key) if is_past else None)

        if not on_first(transport, f"reading {folder}", is_best):
            return False
        self.write(folder)
        score = {"step": record["step"], key: record[key]}
        on_first(
            transport, f"writing to {folder}", lambda: files.write_json(score, folder / _SCORE_FILE)
        )
        return True

    def _complete(self, folder: Path) -> None:
        """Add the tokenizer, the weights' own way of generating, and what the head has learned."""
        model, labels = self._task.model, self._task.labels
        for part in (model.tokenizer, model.processor):
            if part is not None:
                part.save_pretrained(folder)
        if model.generation:
            files.write_json(model.generation, folder / "generation_config.json")
        head: dict[str, Any] = {MAY_ABSTAIN: True} if model.may_abstain else {}
        if labels:
            names = dict(enumerate(labels.names))
            head |= {"id2label": names, "label2id": {name: at for at, name in names.items()}}
        if not (folder / ADAPTER_CONFIG).exists():
            _update(folder / "config.json", head)
            return
        _update(
            folder / ADAPTER_CONFIG, {BASE_KEY: self._base, "revision": None} if self._base else {}
        )
        if head:
            files.write_json(head, folder / HEAD_FILE)


def _remove_adapter(folder: Path) -> None:
    """A run without `--merge` has left it, and Transformers would add it to the merged weights."""
    for name in (ADAPTER_CONFIG, ADAPTER_FILE, HEAD_FILE):
        (folder / name).unlink(missing_ok=True)


def _update(path: Path, fields: dict[str, Any]) -> None:
    if fields:
        files.write_json(json.loads(path.read_bytes()) | fields, path)
