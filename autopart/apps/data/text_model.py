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
    """A bundle's model without its tensors. What was saved with `weights` overrules the bundle."""

    def __init__(self, bundle: Bundle, weights: StrPath | None, options: DataOptions) -> None:
        recorded = bundle.manifest.pretrained
        self.bundle, self.options, self.task = bundle, options, _task_of(bundle)
        assert recorded is not None
        self.config = skeleton.config_from(recorded, bundle.source)
        weights = weights or bundle.source.weights
        trained, (names, generation) = _training_record(weights), _saved_settings(weights)
        names = trained.get("classes") or names
        if names and len(names) == self.config.num_labels:
            self.config.id2label = dict(enumerate(names))
        self.generation = trained.get("generation") or generation or recorded.generation_config
        nearest = trained.get("reading", {}).get("tokenizer") or weights
        self.tokenizer, self.tokenizer_source = self._find_tokenizer(nearest, recorded.origin)
        self.positions = tasks.longest_input(self.config)
        if self.positions and self.task in (MASKED, CLASSIFICATION):
            # RoBERTa and its like count their positions from 2.
            self.positions = min(self.positions, self.tokenizer.model_max_length)
        if self.positions and (options.max_length or 0) > self.positions:
            raise AutopartError(
                f"--max-length {options.max_length} is more than the model's {self.positions} "
                "positions."
            )
        if self.task == MASKED and self.tokenizer.mask_token_id is None:
            raise AutopartError("The tokenizer has no mask token. Give another with --tokenizer.")

    def _find_tokenizer(self, weights: StrPath | None, origin: str) -> tuple[Any, str]:
        source = self.bundle.source
        own = source.location if source.kind in ("hub", "folder") else origin
        locations = [self.options.tokenizer] if self.options.tokenizer else [weights, own]
        problem = "The bundle names none."
        for location in (str(each) for each in locations if each and not Path(each).is_file()):
            revision = source.revision if location == source.location else None
            try:
                with quietly():
                    tokenizer = transformers.AutoTokenizer.from_pretrained(
                        location, revision=revision or None, trust_remote_code=source.remote_code
                    )
            except Exception as error:
                problem = f"{location}: {first_line(error)}"
                continue
            # From a config.json alone it builds one that knows no word.
            if _knows_words(location, tokenizer):
                path = Path(location)
                return tokenizer, str(path.resolve()) if path.is_dir() else location
            problem = f"{location} holds none."
        raise AutopartError(f"Found no tokenizer. {problem}\nGive one with --tokenizer.")

    def columns(self, with_target: bool) -> list[Column]:
        """Return the columns to look for in a data file: the inputs, and then any target."""
        inputs, target = self.options.input_columns, self.options.target_column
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


def _training_record(weights: StrPath | None) -> dict[str, Any]:
    """Return `train`'s `RunRecord` by its stored keys, if the weights are its checkpoint."""
    if not weights or not Path(weights, CHECKPOINT_FILE).is_file():
        return {}
    extra = files.read(Saved, Path(weights, CHECKPOINT_FILE)).extra
    return extra if isinstance(extra, dict) and extra.keys() >= {"reading", "classes"} else {}


def _saved_settings(weights: StrPath | None) -> tuple[list[str], dict[str, Any] | None]:
    """Return the class names and the generation config in a checkpoint's folder or hub repo."""
    names: dict[Any, str] = {}
    generation = None
    if weights and not Path(weights).is_file():
        with contextlib.suppress(OSError), quietly():
            names = transformers.PretrainedConfig.get_config_dict(weights)[0].get("id2label") or {}
        with contextlib.suppress(OSError), quietly():
            config = transformers.GenerationConfig.from_pretrained(weights)
            generation = json.loads(config.to_json_string())
    return [names[key] for key in sorted(names, key=int)], generation


def _knows_words(location: str, tokenizer: Any) -> bool:
    names = ["tokenizer_config.json", "tokenizer.json", *tokenizer.vocab_files_names.values()]
    return not Path(location).is_dir() or any(Path(location, name).exists() for name in names)


def _task_of(bundle: Bundle) -> str:
    task, recorded = bundle.source.task, bundle.manifest.pretrained
    if recorded and not task:  # the model was given as an object, so its class must tell
        for each in _TASKS:
            classes = getattr(modeling_auto, f"MODEL_FOR_{tasks.TASKS[each][1]}_MAPPING_NAMES")
            if recorded.config["architectures"][0] in classes.values():
                return each
    if task not in _TASKS:
        raise AutopartError(
            f"Data files are read for Transformers models with the tasks {', '.join(_TASKS)}, and "
            f"this bundle is of {f'the task {task}' if task else 'another kind of model'}. "
            "Feed it with autopart.Pipeline, as examples/prefix_lm.py does."
        )
    return task
