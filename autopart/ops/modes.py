"""A model's training and evaluation modes."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Switch modes. Submodules that were set apart, such as frozen norms, stay as they were."""
    before = {module: module.training for module in model.modules()}
    try:
        if model.training != training:
            model.train(training)
        yield
    finally:
        if model.training != before[model]:
            model.train(before[model])
        for module, was_training in before.items():
            module.training = was_training
