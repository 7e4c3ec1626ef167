"""All that a capture takes as given about a model, in a form that can be compared at each call."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import numbers
import pathlib
import types
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from autopart.compat import internals, suspending
from autopart.runtime.local import takeover

Configuration = dict[str, dict[str, Any]]  # by each module's path, a mark for each thing in it

_SWITCHES = ("gradient_checkpointing", "grad_checkpointing")  # the second is timm's
_NO_SETTINGS = frozenset(
    {
        *vars(nn.Module()).keys() - {"training"},
        *takeover.ATTRIBUTES,
        *_SWITCHES,
        "_gradient_checkpointing_func",
        *("_require_grads_hook", "_require_grads_hooks"),  # handles
        *("generation_config", "hf_device_map", "autopart_plan"),
    }
)
# Trainer writes these into a config. Calls always have the cache off, and the rest is for saving.
_NO_CONFIG = frozenset({"use_cache", "architectures", "transformers_version"})
_PLAIN = (
    *(numbers.Number, np.generic, str, bytes, type(None), enum.Enum),
    *(torch.dtype, torch.device, range, slice, pathlib.PurePath),
)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type, functools.partial)
_DEEPEST = 8  # which also ends a cycle


def configuration_of(model: nn.Module, ignored: Collection[str] = ()) -> Configuration:
    """Describe a model's modules, modes, settings, configs, hooks and kinds of tensors.

    The model's own hooks and `forward` are left out, and so are its `ignored` attributes.
    """
    modules = list(model.named_modules(remove_duplicate=False))
    first_names: dict[int, str] = {id(module): path for path, module in reversed(modules)}
    found: Configuration = {}
    for path, module in modules:
        found[path] = marks = {"its class": type(module), "its sharing": first_names[id(module)]}
        for tensors in internals.own_tensors(module):
            for key, tensor in tensors.items():
                if tensor is not None:
                    tie = first_names.setdefault(id(tensor), f"{path}.{key}")
                    marks[key] = tensor.shape, tensor.dtype, tensor.requires_grad, tie
        if path:
            marks["its hooks"] = list(map(_Identity, suspending.hooks_of(module)))
    marker, ignored = _Marker(first_names), {*ignored, "forward"}
    for path, module in modules:
        for name, item in vars(module).items():
            if name not in _NO_SETTINGS and (path or name not in ignored):
                found[path][name] = marker.mark(item, looks_inside=not name.startswith("_"))
    return found


def difference(old: Configuration, new: Configuration) -> str:
    """Name one thing in which two configurations differ, or nothing if they are equal."""
    for path in (*new, *old):
        if path not in old or path not in new:
            return f"the module {path}"
        for name in (*new[path], *old[path]):
            if old[path].get(name) != new[path].get(name):
                if name.startswith("its "):
                    return f"the {name.removeprefix('its ')} of {path or 'the model'}"
                return f"{path}.{name}".lstrip(".")
    return ""


def checkpointed_modules(model: nn.Module) -> frozenset[str]:
    """Return the paths of the innermost modules that have gradient checkpointing switched on."""
    switches = {
        path: getattr(module, name) for path, module, name in _switches(model.named_modules())
    }
    parts = (path.split(".") for path in switches if path)
    outer = {".".join(own[:length]) for own in parts for length in range(len(own))}
    return frozenset(path for path, is_on in switches.items() if is_on and path not in outer)


@contextlib.contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """Switch gradient checkpointing off for a capture. The stages recompute in their own way."""
    with contextlib.ExitStack() as stack:
        for _, module, name in _switches(model.named_modules()):
            if getattr(module, name):
                stack.enter_context(mock.patch.dict(vars(module), {name: False}))
        stack.enter_context(suspending.without_input_gradient_hooks(model))
        yield


def _switches(modules: Iterator[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in modules:
        for name in _SWITCHES:
            # Not `getattr`, which a wrapper may answer for the module inside it.
            if isinstance(vars(module).get(name, getattr(type(module), name, None)), bool):
                yield path, module, name


@dataclasses.dataclass(eq=False)
class _Identity:
    """Equal where it holds the same object. Unlike an `id`, it follows a deep copy of the model."""

    item: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item


class _Marker:
    """Turns an attribute into something that differs once the attribute has been changed."""

    def __init__(self, registered: Mapping[int, str]) -> None:
        self._registered = registered  # the names of the model's modules and tensors, by id
        self._configs: dict[int, Any] = {}  # most modules hold the same one

    def mark(self, item: Any, looks_inside: bool, depth: int = 0) -> Any:
        """With `looks_inside`, an object of any class is taken to hold settings."""
        if isinstance(item, _PLAIN):
            return repr(item)
        if id(item) in self._registered or depth == _DEEPEST:
            return self._registered.get(id(item))
        if isinstance(item, Tensor):
            return _Identity(item), None if item.is_inference() else internals.version(item)
        if isinstance(item, np.ndarray):
            return item.shape, item.dtype, zlib.crc32(item.tobytes())
        if isinstance(item, types.MethodType):
            return _Identity(item.__func__)
        if isinstance(item, _FUNCTIONS):
            return _Identity(item)
        if isinstance(item, list | tuple | collections.deque):
            return [self.mark(each, looks_inside, depth + 1) for each in item]
        if isinstance(item, set | frozenset):
            return {repr(each) for each in item if isinstance(each, _PLAIN)}
        if isinstance(item, Mapping):
            return [(repr(k), self.mark(each, looks_inside, depth + 1)) for k, each in item.items()]
        if _is_config(item):
            if id(item) not in self._configs:
                self._configs[id(item)] = self._fields(item, looks_inside, depth)
            return self._configs[id(item)]
        # Only one level of any other object, which may lead to a whole trainer and its counters.
        is_open = looks_inside and not isinstance(item, types.ModuleType)
        return type(item), self._fields(item, False, depth) if is_open else None

    def _fields(self, item: Any, looks_inside: bool, depth: int) -> dict[str, Any]:
        fields = dict(getattr(item, "__dict__", {}))
        fields |= {name: getattr(item, name, None) for name in _slots(item.__class__)}
        ignored = _NO_CONFIG if hasattr(item, "model_type") else ()
        return {
            name: self.mark(each, looks_inside, depth + 1)
            for name, each in fields.items()
            if name not in ignored
        }


@functools.cache
def _slots(cls: type) -> list[str]:
    members = inspect.getmembers_static(cls, inspect.ismemberdescriptor)
    return [name for name, _ in members if not name.startswith("__")]


def _is_config(item: Any) -> bool:
    is_namespace = isinstance(item, types.SimpleNamespace | argparse.Namespace)
    return is_namespace or dataclasses.is_dataclass(item) or hasattr(type(item), "to_json_string")
