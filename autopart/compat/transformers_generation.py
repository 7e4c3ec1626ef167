"""Running Transformers' `generate` with another loop in place of its own.

`generate` reads the generation config, and builds the logits processors and stopping criteria. Its
public `custom_generate` would hand those over too, but drops the tokenizer that stop strings need.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from autopart.compat.versions import relying_on

_LOOPS = ("_sample", "_beam_search")


def with_loop(model: Any, loop: Callable[..., Any], device: torch.device, **methods: Any) -> Any:
    """Return a model that shares all attributes with another, but for its loop and some methods.

    `loop` gets the model and `input_ids`, and by keyword `logits_processor`, `stopping_criteria`,
    `generation_config`, any `streamer` and the model's other inputs.
    """
    kind = type(model)
    with relying_on("transformers"):
        own: dict[str, Any] = {name: loop for name in _LOOPS if getattr(kind, name)}
    own |= {"device": device, "__module__": kind.__module__, **methods}
    stand_in = copy.copy(model)
    stand_in.__class__ = type(kind.__name__, (kind,), own)
    for name in ("generate", *methods):
        vars(stand_in).pop(name, None)
    return stand_in
