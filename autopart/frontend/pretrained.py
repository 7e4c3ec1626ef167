"""A model given as a hub id or a Transformers folder."""

import collections
import copy
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from autopart.compat.versions import relying_on
from autopart.errors import AutopartError, AutopartWarning, first_line, suggestion
from autopart.frontend import attention_choice, tasks
from autopart.frontend.checkpoints import Checkpoint, are_same, has_weights, stored_names
from autopart.ir.model_source import Source
from autopart.ops.dtypes import dtype_named
from autopart.process.quiet import quietly

_MAX_LAYERS, _MAX_ROWS, _MAX_TOKENS = 4096, 2**14, 2**24


def read_config(source: Source) -> Any:
    if source.kind == "folder" and not Path(source.location, "config.json").is_file():
        raise AutopartError(
            f"{source.location} has no config.json, so it is not a Transformers folder. "
            "Give one that `save_pretrained` wrote, a hub id, or file.py:function."
        )
    where = {"revision": source.revision or None, "trust_remote_code": source.remote_code}
    try:
        with quietly():
            config = transformers.AutoConfig.from_pretrained(source.location, **where)
            typed, _ = transformers.PretrainedConfig.get_config_dict(source.location, **where)
        if attention := attention_choice.requested(typed, config):
            with quietly():
                config = transformers.AutoConfig.from_pretrained(
                    source.location, **where, **attention
                )
        if source.num_labels:
            config.num_labels = source.num_labels
        return config
    except AutopartError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            remedy = "It comes with code of its own. If you trust that, add --trust-remote-code."
        elif source.kind == "hub":
            remedy = (
                "Check the id and the network. MODEL can also be a folder, or file.py:function."
            )
        else:
            remedy = "Check its config.json."
        raise AutopartError(
            f"Cannot read the model {source.location}: {first_line(error)}\n{remedy}"
        ) from error


def completed(source: Source, config: Any) -> Source:
    """Fill in the task and the sizes that the user left out."""
    task = source.task or _task_of(config)
    if task not in tasks.TASKS:
        raise AutopartError(
            f"There is no task {task!r}.{suggestion(task, tasks.TASKS)} Known: "
            f"{', '.join(tasks.TASKS)}."
        )
    for name, count in config.get_text_config().to_dict().items():
        if name.endswith(("layer", "layers")) and isinstance(count, int) and count > _MAX_LAYERS:
            raise AutopartError(
                f"{name} is {count:,}, and the limit is {_MAX_LAYERS:,}. Check config.json."
            )
    tokens = (source.microbatch_size or 1) * max(source.seq_len or 1, source.target_len or 1)
    if tokens > _MAX_TOKENS or (source.microbatch_size or 1) > _MAX_ROWS:
        raise AutopartError(
            f"A microbatch may have {_MAX_ROWS:,} rows and {_MAX_TOKENS:,} tokens. "
            "Give a smaller --microbatch-size or length."
        )
    longest = tasks.longest_input(config)
    has_target, has_text = "seq2seq" in task, task not in ("image-classification", "speech-seq2seq")
    for flag, size, applies in (
        ("--seq-len", source.seq_len, has_text),
        ("--target-len", source.target_len, has_target),
        ("--num-labels", source.num_labels, "classification" in task),
    ):
        if size is not None and not applies:
            raise AutopartError(f"{flag} does not apply to the task {task}. Leave it out.")
        if size and longest and size > longest and flag.endswith("-len"):
            raise AutopartError(
                f"{flag} {size} is more than the model's {longest} positions. Give at most that."
            )
    return replace(
        source,
        task=task,
        revision=source.revision or getattr(config, "_commit_hash", None) or "",
        seq_len=source.seq_len
        or (min(tasks.DEFAULT_LENGTH, longest or 2**30) if has_text else None),
        target_len=source.target_len
        or (min(tasks.DEFAULT_TARGET_LENGTH, longest or 2**30) if has_target else None),
        microbatch_size=source.microbatch_size or 1,
        dtype=source.dtype or "float32",
    )


def ensure_padding(config: Any, task: str) -> None:
    """A decoder classifies by a row's last token, and without a pad token takes one row only."""
    text = config.get_text_config()
    end = getattr(text, "eos_token_id", None)
    if task == "classification" and getattr(text, "pad_token_id", None) is None and end is not None:
        text.pad_token_id = end if isinstance(end, int) else end[0]
        message = f"The model has no pad token, so its end token {text.pad_token_id} serves as one."
        warnings.warn(message, AutopartWarning, stacklevel=2)


def task_of_class(model: Any) -> str:
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    names = {kind.__name__ for kind in type(model).__mro__}
    classes = _classes_by_task(getattr(model, "config", None))
    return next((task for task, name in classes.items() if name in names), "other")


@relying_on("transformers")
def _classes_by_task(config: Any) -> dict[str, Any]:
    model_type = getattr(config, "model_type", "")
    return {
        task: getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(model_type)
        for task, (_, table) in tasks.TASKS.items()
    }


def _task_of(config: Any) -> str:
    classes = _classes_by_task(config)
    remote = getattr(config, "auto_map", {})
    possible = [
        t for t, (head, _) in tasks.TASKS.items() if classes[t] or f"AutoModelFor{head}" in remote
    ]
    named = [task for task in possible if classes[task] in (config.architectures or ())]
    if not possible:
        raise AutopartError(
            f"None of the known tasks suits a {config.model_type} model. "
            "Build it and a batch in a function of your own, and give that as file.py:function."
        )
    return (named or possible)[0]


def build(source: Source, config: Any, checkpoint: str | None) -> nn.Module:
    """Build the model, with random weights if there is no checkpoint."""
    factory = getattr(transformers, f"AutoModelFor{tasks.TASKS[source.task][0]}")
    settings = {"dtype": dtype_named(source.dtype), "trust_remote_code": source.remote_code}
    try:
        with quietly():
            if checkpoint is None:
                return _untied(factory.from_config(config, **settings).eval(), source)
            revision = source.revision if checkpoint == source.location else ""
            return factory.from_pretrained(
                checkpoint,
                config=config,
                revision=revision or None,
                ignore_mismatched_sizes=bool(source.num_labels),
                **settings,
            )
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise AutopartError(
            f"Cannot build {source.label} for the task {source.task}: {first_line(error)}"
        ) from error


def _untied(model: Any, source: Source) -> nn.Module:
    """Part the weights that the class ties and the checkpoint does not, as loading it would."""
    names = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    tied = [group for group in names.values() if len(group) > 1]
    is_local = source.kind == "folder" and has_weights(Path(source.location))
    apart: list[str] = []
    if tied and (source.weights or is_local):
        stored = Checkpoint(source.weights or source.location)
        for group in tied:
            found = {
                n: s for n in group for s in stored_names(stored, [n], model.base_model_prefix)[:1]
            }
            first = stored[next(iter(found.values()))] if found else None
            apart += [
                n for n, s in found.items() if first is not None and not are_same(first, stored[s])
            ]
    elif tied and source.kind != "object":
        # To spare a download, config.json is believed. Loading checks the weights.
        typed = transformers.PretrainedConfig.get_config_dict(
            source.location, revision=source.revision or None
        )[0]
        if typed.get("tie_word_embeddings") is False:
            head = model.get_output_embeddings()
            apart = [f"{n}.weight" for n, module in model.named_modules() if module is head]
    for path, _, key in (name.rpartition(".") for name in apart):
        owner = model.get_submodule(path)
        setattr(owner, key, copy.deepcopy(getattr(owner, key)))
    return model


def head_modules(model: Any, source: Source) -> list[str]:
    """Return the paths of a small head's modules, with any pooler that is new too."""
    if "classification" not in source.task and source.task != "question-answering":
        return []
    # A masked language model is saved without its base model's pooler.
    pooler = None if _has_own_head(model) else getattr(model.base_model, "pooler", None)
    return [
        name
        for name, module in model.named_modules()
        if (module is pooler or (name and "." not in name and module is not model.base_model))
        and list(module.parameters())
    ]


def _has_own_head(model: Any) -> bool:
    return type(model).__name__ in (model.config.architectures or ())


def new_head(model: Any, source: Source) -> dict[str, Tensor]:
    """Return first values for a small head that the checkpoint lacks, or has in another size."""
    values: dict[str, Tensor] = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        is_kept = _has_own_head(model) and not source.num_labels
        for name in () if is_kept else head_modules(model, source):
            head = copy.deepcopy(model.get_submodule(name)).to_empty(device="cpu")
            head.apply(model._init_weights)
            values |= {f"{name}.{key}": p.detach() for key, p in head.named_parameters()}
    if _has_own_head(model):
        return {name: each for name, each in values.items() if source.num_labels in each.shape}
    return values
