"""Giving a call's results the form in which the original model returns them."""

import collections
import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.ir.interface import Output
from autopart.ir.opaque import PIECES


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate an output's parts. A single one is not copied, and need not have that axis."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


class OutputBuilder:
    """Builds the containers that a manifest describes, and remembers their classes.

    pytree cannot: it rebuilds only classes that are loaded, and registered for the whole process.
    """

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def build(self, output: Output, value_of: Callable[[int], Any]) -> Any:
        if output.kind in ("value", "constant"):
            return value_of(output.value) if output.kind == "value" else output.constant
        items = [self.build(item, value_of) for item in output.items]
        if output.constant == PIECES:
            whole, sizes = items
            items = list(whole.unbind() if sizes is None else whole.split(sizes.tolist()))
        if output.kind in ("tuple", "list"):
            return tuple(items) if output.kind == "tuple" else items
        fields: dict[Any, Any] = dict(zip(output.keys, items, strict=True))
        if not output.type_name:
            return fields
        if output.type_name not in self._classes:
            self._classes[output.type_name] = _find_class(output.type_name) or _stand_in(output)
        cls = self._classes[output.type_name]
        if output.kind == "dataclass":
            # Its `__post_init__` ran when it was traced, and the fields hold the result of that.
            instance = object.__new__(cls)
            for name, item in fields.items():
                object.__setattr__(instance, name, item)
            return instance
        if output.kind == "namedtuple" or dataclasses.is_dataclass(cls):
            return cls(**fields)
        mapping = cls()
        mapping.update(fields)
        return mapping


def _find_class(type_name: str) -> type | None:
    module, _, name = type_name.partition(":")
    if module.partition(".")[0] == "transformers":
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    # A search of what is loaded also finds classes that cannot be imported, such as local ones.
    found, seen, pending = None, set(), [object]
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                if cls.__qualname__ == name and cls.__module__ == module:
                    found = cls
    return found


def _stand_in(output: Output) -> type:
    """Return a class of the same name and fields, where the original is not loaded."""
    name = output.type_name.replace(":", ".").rpartition(".")[2]
    if output.kind == "dataclass":
        return dataclasses.make_dataclass(name, map(str, output.keys))
    if output.kind == "namedtuple":
        return collections.namedtuple(name, map(str, output.keys))

    def field(mapping: dict[str, Any], key: str) -> Any:
        if key not in mapping:
            raise AttributeError(key)
        return mapping[key]

    return type(name, (dict,), {"__getattr__": field})
