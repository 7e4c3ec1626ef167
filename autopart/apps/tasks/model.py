"""What `train` and `run` need to know of a model: its task, and how its inputs are prepared."""

import contextlib
import functools
import inspect
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from autopart.apps.data.run_options import DataOptions
from autopart.errors import AutopartError, first_line
from autopart.frontend import skeleton, tasks
from autopart.ir import files
from autopart.ir.checkpoint import CHECKPOINT_FILE, Saved
from autopart.ir.files import StrPath
from autopart.process.quiet import quietly
from autopart.runtime.loading.bundle import Bundle

# Beside an adapter, which has no config.json, this holds what training has added to the config.
HEAD_FILE = "head_config.json"
MAY_ABSTAIN = "answers_may_be_empty"  # in the config of a model that has learned such questions


class TaskModel:
    """A bundle's model without its tensors. What was saved with `weights` overrules the bundle."""

    def __init__(self, bundle: Bundle, weights: StrPath | None, options: DataOptions) -> None:
        recorded = bundle.manifest.pretrained
        self.bundle, self.options, self.task = bundle, options, _task_of(bundle)
        assert recorded is not None
        self.config = skeleton.config_from(recorded, bundle.source)
        weights = weights or bundle.source.weights
        trained, (saved, generation) = training_record(weights), _saved_settings(weights)
        by_number = saved.get("id2label") or {}
        names = trained.get("classes") or [by_number[key] for key in sorted(by_number, key=int)]
        if names and len(names) == self.config.num_labels:
            self.config.id2label = dict(enumerate(names))
        self.may_abstain = bool((recorded.config | saved | trained).get(MAY_ABSTAIN))
        self.generation = trained.get("generation") or generation or recorded.generation_config
        nearest = trained.get("reading", {}).get("tokenizer") or weights
        source = bundle.source
        own = source.location if source.kind in ("hub", "folder") else recorded.origin
        self._places = [options.tokenizer] if options.tokenizer else [nearest, own]
        self.reads_text = self.task != "image-classification"
        self.processor: Any = None
        self.tokenizer: Any = None
        if self.task in ("image-classification", "speech-seq2seq"):
            kind = "AutoFeatureExtractor" if self.reads_text else "AutoImageProcessor"
            self.processor, self.tokenizer_source = self._found(kind, "preprocessor_config.json")
        if self.reads_text:
            self.tokenizer, self.tokenizer_source = self._found("AutoTokenizer", "tokenizer")
            self.vocabulary: int = self.config.get_text_config().vocab_size
        self.positions = tasks.longest_input(self.config) if self.reads_text else None
        if self.positions and "seq2seq" not in self.task and self.task != "causal-lm":
            # RoBERTa and its like count their positions from 2.
            self.positions = min(self.positions, self.tokenizer.model_max_length)
        if self.positions and (options.max_length or 0) > self.positions:
            raise AutopartError(
                f"--max-length {options.max_length} is more than the model's {self.positions} "
                "positions."
            )

    @functools.cached_property
    def has_further_tokens(self) -> bool:
        return len(self.tokenizer) > self.vocabulary

    @functools.cached_property
    def reads_segments(self) -> bool:
        """Some tokenizers number a pair's texts for a model that has no use for that."""
        kind = getattr(transformers, self.config.architectures[0], None)
        return kind is None or "token_type_ids" in inspect.signature(kind.forward).parameters

    def _found(self, auto_class: str, noun: str) -> tuple[Any, str]:
        """Return a tokenizer or a processor, and where it is from."""
        source, problem = self.bundle.source, "The bundle names none."
        for location in (str(each) for each in self._places if each and not Path(each).is_file()):
            revision = source.revision if location == source.location else None
            try:
                with quietly():
                    found = getattr(transformers, auto_class).from_pretrained(
                        location, revision=revision or None, trust_remote_code=source.remote_code
                    )
            except Exception as error:
                problem = f"{location}: {first_line(error)}"
                continue
            # From a config.json alone it builds a tokenizer that knows no word.
            if noun != "tokenizer" or _knows_words(location, found):
                path = Path(location)
                return found, str(path.resolve()) if path.is_dir() else location
            problem = f"{location} holds none."
        raise AutopartError(f"Found no {noun}. {problem}\nGive one with --tokenizer.")


def training_record(weights: StrPath | None) -> dict[str, Any]:
    """Return `train`'s `RunRecord` by its stored keys, if the weights are its checkpoint."""
    if not weights or not Path(weights, CHECKPOINT_FILE).is_file():
        return {}
    extra = files.read(Saved, Path(weights, CHECKPOINT_FILE)).extra
    return extra if isinstance(extra, dict) and extra.keys() >= {"reading", "classes"} else {}


def _saved_settings(weights: StrPath | None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the config and the generation config in a checkpoint's folder or hub repo."""
    config: dict[str, Any] = {}
    generation = None
    if weights and not Path(weights).is_file():
        with contextlib.suppress(OSError), quietly():
            config = transformers.PretrainedConfig.get_config_dict(weights)[0]
        with contextlib.suppress(OSError, ValueError):
            config = json.loads(Path(weights, HEAD_FILE).read_bytes())
        with contextlib.suppress(OSError), quietly():
            stored = transformers.GenerationConfig.from_pretrained(weights)
            generation = json.loads(stored.to_json_string())
    return config, generation


def _knows_words(location: str, tokenizer: Any) -> bool:
    names = ["tokenizer_config.json", "tokenizer.json", *tokenizer.vocab_files_names.values()]
    return not Path(location).is_dir() or any(Path(location, name).exists() for name in names)


def _task_of(bundle: Bundle) -> str:
    task, recorded = bundle.source.task, bundle.manifest.pretrained
    if recorded and not task:  # the model was given as an object, so its class must tell
        for each in tasks.TASKS:
            classes = getattr(modeling_auto, f"MODEL_FOR_{tasks.TASKS[each][1]}_MAPPING_NAMES")
            if recorded.config["architectures"][0] in classes.values():
                return each
    if task not in tasks.TASKS:
        raise AutopartError(
            f"Data files are read for Transformers models with the tasks {', '.join(tasks.TASKS)}, "
            "and this bundle is of another kind of model. "
            "Feed it with autopart.Pipeline, as examples/prefix_lm.py does."
        )
    return task
