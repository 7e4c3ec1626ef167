"""Tensors that Transformers stores in another form than its model holds, such as fused experts.

This applies its own rules, to one tensor at a time.
"""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autopart.compat.versions import relying_on
from autopart.errors import FileError, first_line
from autopart.frontend.empty_weights import empty_state

with relying_on("transformers"):
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping


@relying_on("transformers")
def stored_forms(model: Any) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the stored name of each tensor that is only renamed, and those that are reshaped."""
    empty = empty_state(model)
    stored = loading.revert_weight_conversion(model, dict(empty))
    names = {id(tensor): name for name, tensor in stored.items()}
    renamed = {name: names[id(t)] for name, t in empty.items() if names.get(id(t), name) != name}
    return renamed, tuple(name for name, tensor in empty.items() if id(tensor) not in names)


@relying_on("transformers")
def as_stored(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return what a checkpoint holds for one tensor.

    One that is stored joined with others, which other ranks may hold, keeps the model's own form.
    Transformers reads that too.
    """
    try:
        parts = loading.revert_weight_conversion(model, {name: tensor.to("meta")})
        stands_alone = Converted(model, parts)[name].shape == tensor.shape
    except (FileError, KeyError, IndexError, RuntimeError, ValueError):
        stands_alone = False
    if not stands_alone:
        return {name: tensor}
    return loading.revert_weight_conversion(model, {name: tensor})


class Converted(Mapping[str, Tensor]):
    """A checkpoint under the model's names and in its forms. The model needs no weights."""

    @relying_on("transformers")
    def __init__(self, model: Any, stored: Mapping[str, Tensor]) -> None:
        self._model, self._stored, self._own = model, stored, model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._converter_of = {p: rule for rule in converters for p in rule.source_patterns}
        self._sources: dict[str, list[tuple[str, str | None]]] = {}
        self._first: dict[str, str] = {}  # of the tensors that one conversion makes
        for key in sorted(stored, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, self._own
            )
            if name not in self._own and key in self._own:
                name, pattern = key, None
            self._sources.setdefault(name, []).append((key, pattern))
            self._first[name] = name
            targets = self._converter_of[pattern].target_patterns if pattern else []
            self._first |= {name.replace(targets[0], other): name for other in targets[1:]}

    @relying_on("transformers")
    def __getitem__(self, name: str) -> Tensor:
        first = self._first[name]
        key, pattern = (sources := self._sources[first])[0]
        if pattern is None:
            return self._stored[key]
        converter = copy.deepcopy(self._converter_of[pattern])
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, functools.partial(self._stored.get, key))
        try:
            made = converter.convert(first, model=self._model, config=self._model.config)[name]
            tensor = made[0] if isinstance(made, list) else made
            if tensor.shape != self._own[name].shape:
                raise ValueError(
                    f"it would be {list(tensor.shape)}, and not {list(self._own[name].shape)}"
                )
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            problem = self._faulty_part(name) or first_line(error)
            raise FileError(f"Cannot make {name} from the stored tensors: {problem}.") from error
        return tensor

    def _faulty_part(self, name: str) -> str:
        empty = torch.empty_like(self._own[name], device="meta")
        for key, part in loading.revert_weight_conversion(self._model, {name: empty}).items():
            if key not in self._stored:
                return f"the weights hold no {key}"
            if (found := self._stored[key].shape) != part.shape:
                return f"{key} has the shape {list(found)}, and not {list(part.shape)}"
        return ""

    def __contains__(self, name: object) -> bool:
        return name in self._first

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)
