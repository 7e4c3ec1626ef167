"""What `train` and `run` need to know of a text model: its task, tokenizer and columns."""

import contextlib
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from autopart.apps.data.columns import Column
from autopart.apps.data.run_options import DataOptions
from autopart.errors import AutopartError, first_line
from autopart.frontend import skeleton, tasks
from autopart.ir import files
from autopart.ir.checkpoint import CHECKPOINT_FILE, Saved
from autopart.ir.files import StrPath
from autopart.process.quiet import quietly
from autopart.runtime.loading.bundle import Bundle

SEQ2SEQ, CAUSAL, MASKED, CLASSIFICATION = "seq2seq-lm", "causal-lm", "masked-lm", "classification"
_TASKS = (SEQ2SEQ, CAUSAL, MASKED, CLASSIFICATION)
_INPUTS = ("text", "source", "input", "sentence", "prompt")
_TARGETS = ("target", "output", "completion", "response")
_LABELS = ("label", "labels", "target", "class")


class TextModel:
    def __init__(self, bundle: Bundle, weights: StrPath | None, reading: DataOptions) -> None:
        recorded = bundle.manifest.pretrained
        self.bundle, self.reading, self.task = bundle, reading, _task_of(bundle)
        assert recorded is not None
        self.config = skeleton.config_from(recorded, bundle.source)
        weights = weights or bundle.source.weights
        trained = _run_behind(weights)
        if names := trained.get("classes") or _class_names(weights):
            is_apt = len(names) == self.config.num_labels
            self.config.id2label = dict(enumerate(names)) if is_apt else self.config.id2label
        self.generation = (
            trained.get("generation") or _generation_of(weights) or recorded.generation_config
        )
        nearest = trained.get("reading", {}).get("tokenizer") or weights
        self.tokenizer, self.tokenizer_source = self._find_tokenizer(nearest)
        self.positions = tasks.longest_input(self.config)
        if self.positions and self.task in (MASKED, CLASSIFICATION):
            # RoBERTa and its like count their positions from 2.
            self.positions = min(self.positions, self.tokenizer.model_max_length)
        if self.positions and (reading.max_length or 0) > self.positions:
            raise AutopartError(
                f"--max-length {reading.max_length} is more than the model's {self.positions} "
                "positions."
            )
        if self.task == MASKED and self.tokenizer.mask_token_id is None:
            raise AutopartError("The tokenizer has no mask token. Give another with --tokenizer.")

    def _find_tokenizer(self, weights: StrPath | None) -> tuple[Any, str]:
        source, recorded = self.bundle.source, self.bundle.manifest.pretrained
        assert recorded is not None
        own = source.location if source.kind in ("hub", "folder") else recorded.origin
        places = [self.reading.tokenizer] if self.reading.tokenizer else [weights, own]
        problem = "The bundle names none."
        for place in (str(place) for place in places if place and not Path(place).is_file()):
            try:
                with quietly():
                    tokenizer = transformers.AutoTokenizer.from_pretrained(
                        place,
                        revision=(source.revision or None) if place == source.location else None,
                        trust_remote_code=source.remote_code,
                    )
            except Exception as error:
                problem = f"{place}: {first_line(error)}"
                continue
            # From a config.json alone it builds one that knows no word.
            if _knows_words(place, tokenizer):
                return tokenizer, str(Path(place).resolve()) if Path(place).is_dir() else place
            problem = f"{place} holds none."
        raise AutopartError(f"Found no tokenizer. {problem}\nGive one with --tokenizer.")

    def columns(self, with_target: bool) -> list[Column]:
        inputs, target = self.reading.input_columns, self.reading.target_column
        most = 2 if self.task == CLASSIFICATION else 1
        if len(inputs) > most:
            raise AutopartError(f"The task {self.task} takes --input-column at most {most} times.")
        if target and (self.task == MASKED or not with_target):
            raise AutopartError("There is no use for a target column here. Leave it out.")
        columns = [Column("--input-column", [name]) for name in inputs]
        columns = columns or [Column("--input-column", _INPUTS)]
        if with_target and self.task != MASKED:
            usual = _LABELS if self.task == CLASSIFICATION else _TARGETS
            is_required = bool(target) or self.task != CAUSAL
            columns.append(Column("--target-column", [target] if target else usual, is_required))
        return columns


def _run_behind(weights: StrPath | None) -> dict[str, Any]:
    """Return what `train` recorded, if the weights are one of its checkpoints."""
    if not weights or not Path(weights, CHECKPOINT_FILE).is_file():
        return {}
    extra = files.read(Saved, Path(weights, CHECKPOINT_FILE)).extra
    return extra if isinstance(extra, dict) and extra.keys() >= {"reading", "classes"} else {}


def _class_names(weights: StrPath | None) -> list[str]:
    stored: dict[Any, str] = {}
    with contextlib.suppress(OSError), quietly():
        if weights and not Path(weights).is_file():
            stored = transformers.PretrainedConfig.get_config_dict(weights)[0].get("id2label") or {}
    return [stored[key] for key in sorted(stored, key=int)]


def _generation_of(weights: StrPath | None) -> dict[str, Any] | None:
    with contextlib.suppress(OSError), quietly():
        if weights and not Path(weights).is_file():
            return json.loads(
                transformers.GenerationConfig.from_pretrained(weights).to_json_string()
            )
    return None


def _knows_words(place: str, tokenizer: Any) -> bool:
    names = ["tokenizer_config.json", "tokenizer.json", *tokenizer.vocab_files_names.values()]
    return not Path(place).is_dir() or any(Path(place, name).exists() for name in names)


def _task_of(bundle: Bundle) -> str:
    task, recorded = bundle.source.task, bundle.manifest.pretrained
    for each in _TASKS if recorded and not task else ():
        classes = getattr(modeling_auto, f"MODEL_FOR_{tasks.TASKS[each][1]}_MAPPING_NAMES")
        if recorded and recorded.config["architectures"][0] in classes.values():
            return each
    if task not in _TASKS:
        raise AutopartError(
            f"Data files are read for Transformers models with the tasks {', '.join(_TASKS)}, and "
            f"this bundle is of {f'the task {task}' if task else 'another kind of model'}. "
            "Feed it with autopart.Pipeline, as examples/prefix_lm.py does."
        )
    return task
