"""Taking a call's arguments apart into named leaves, and putting them back."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from autopart.errors import InputError

Batch = Mapping[str, Any] | Sequence[Any] | Tensor


def as_call(batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a batch as positional and keyword arguments."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, tuple | list):
        return tuple(batch), {}
    if isinstance(batch, Tensor):
        return (batch,), {}
    raise InputError(
        "A batch is a dict of keyword arguments or a tuple of positional ones, "
        f"not a {type(batch).__name__}."
    )


def by_name(
    args: Sequence[Any], kwargs: Mapping[str, Any], positional: Sequence[str]
) -> dict[str, Any]:
    if len(args) > len(positional):
        raise InputError(f"Got {len(args)} positional inputs; the model takes {len(positional)}.")
    named = dict(zip(positional, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise InputError(f"The input {min(twice)!r} was given both by position and by name.")
    return named | dict(kwargs)


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Return a copy of nested containers with `function(path, leaf)` in place of each leaf.

    pytree looks only into registered types, which users' dataclasses and a tokenizer's output are
    not. Registering them would change how torch treats them in the whole process.
    """

    def child(key: object, item: Any) -> Any:
        return map_leaves(function, item, f"{path}.{key}" if path else str(key))

    if isinstance(tree, Mapping):
        items = {key: child(key, item) for key, item in tree.items()}
        if type(tree) is dict or not hasattr(tree, "__setitem__"):
            return items
        mapping: Any = copy.copy(tree)
        for key, item in items.items():
            mapping[key] = item
        return mapping
    if isinstance(tree, tuple | list):
        keys = getattr(tree, "_fields", range(len(tree)))
        children = [child(key, item) for key, item in zip(keys, tree, strict=True)]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        instance = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(instance, field.name, child(field.name, getattr(tree, field.name)))
        return instance
    return function(path, tree)


def flatten(
    named: Mapping[str, Any], defaults: Mapping[str, str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a call's tensors, and the repr of every other leaf, by path."""
    tensors: dict[str, Tensor] = {}
    constants: dict[str, str] = {}

    def collect(path: str, leaf: Any) -> Any:
        if path in tensors or path in constants:
            raise InputError(f"Two inputs are both called {path!r}. Rename one of the keys.")
        if isinstance(leaf, Tensor):
            tensors[path] = leaf
        elif not isinstance(leaf, bool | int | float | str | None):
            raise InputError(
                f"The input {path!r} is a {type(leaf).__name__}. Inputs must be tensors, numbers, "
                "strings or None, or dicts, tuples, lists or dataclasses of those."
            )
        elif defaults.get(path) != repr(leaf):
            constants[path] = repr(leaf)
        return leaf

    map_leaves(collect, dict(named))
    return tensors, constants
