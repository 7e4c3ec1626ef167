"""Source for the settings that a module holds: numbers, containers, functions, configs."""

import contextlib
import enum
import functools
import inspect
import math
import re
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopart.capture.model.effects import Unreadable, own_attributes
from autopart.compat.remembering import Remembering
from autopart.ir.opaque import Import, OpaqueCode
from autopart.pysource.names import identifier, is_identifier, quoted, tuple_of, unique

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_DEEPEST = 12
_REMEMBERING = inspect.getsource(Remembering).strip()
_RESTORED = '''def restored(cls: type, fields: dict) -> object:
    """Build an object from its attributes, as unpickling does."""
    instance = cls.__new__(cls)
    vars(instance).update(fields)
    return instance'''


class CannotBeOpaqueError(Exception):
    """Why some code cannot be opaque, as the end of a sentence."""


class Literals:
    """Writes values as source. A model has one, so that a name means the same in all its code."""

    def __init__(self) -> None:
        self._names: dict[Any, str] = {_RESTORED: "restored", _REMEMBERING: "Remembering"}
        self._definitions: dict[str, str] = {}
        self._imports: dict[Import, None] = {}

    def take(self, expression: str, reason: str = "") -> OpaqueCode:
        """Return an expression with what has been defined and imported since the last one."""
        code = OpaqueCode(
            expression, tuple(self._definitions.items()), tuple(self._imports), reason
        )
        self._definitions, self._imports = {}, {}
        return code

    def define(self, stem: str, before: str, after: str) -> str:
        """Add the statement that has a new name between two texts, and return that name."""
        name = self._name((before, stem, after), stem)
        self._definitions[name] = before + name + after
        return name

    def restored(self, cls: type, prefix: str = "") -> str:
        """Return the start of a call that builds an object from a dict of its attributes."""
        self._definitions.setdefault("restored", _RESTORED)
        return f"restored({self.imported(cls, prefix)}, "

    def remembering(self) -> str:
        """Return the name of the base of a module that keeps something between calls."""
        self._definitions.setdefault("Remembering", _REMEMBERING)
        self._imports[Import("typing", "Any", "Any")] = None
        return "Remembering"

    def _name(self, key: Any, stem: str) -> str:
        if key not in self._names:
            stem = identifier(stem)
            if re.fullmatch(r"Stage\d+|Totals|index", stem):  # a stage file's own names
                stem += "_"
            self._names[key] = unique(stem, self._names.values())
        return self._names[key]

    def imported(self, item: Any, prefix: str = "") -> str:
        """Return a name for a class or a function."""
        name = getattr(item, "__name__", "")
        for alias, library in (("F", F), ("nn", nn), ("torch", torch)):
            if getattr(library, name, None) is item:
                return f"{alias}.{name}"
        module = sys.modules.get(getattr(item, "__module__", None) or "")
        outer, *inner = getattr(item, "__qualname__", "?").split(".")
        found: Any = module
        for key in (outer, *inner):
            found = getattr(found, key, None)
        if module is None or found != item or not all(map(is_identifier, (outer, *inner))):
            raise CannotBeOpaqueError(
                f"{name or item!r} cannot be imported. Define it at the top level of a file"
            )
        return ".".join((self.global_of(module, outer, prefix), *inner))

    def global_of(self, module: types.ModuleType, name: str, prefix: str = "") -> str:
        source, file = _import_name(module)
        alias = self._name((source, file, name, prefix), prefix + name)
        self._imports[Import(source, name, alias, file)] = None
        return alias

    def _helper(self, item: nn.Module, owner: nn.Module | None) -> str:
        """Write an unregistered module that holds nothing, by way of a global of its class."""
        holds = [*item.parameters(), *item.buffers(), *item.children(), *own_attributes(item)]
        for module in (sys.modules[base.__module__] for base in type(owner).__mro__):
            for name, other in vars(module).items() if not holds else ():
                if type(other) is type(item):
                    return f"type({self.global_of(module, name)})()"
        raise CannotBeOpaqueError(
            "a module that is not registered cannot be written into a stage file"
        )

    def of(self, item: Any, owner: nn.Module | None = None, depth: int = 0) -> str:
        def inner(child: Any) -> str:
            return self.of(child, owner, depth + 1)

        kind = type(item)
        if kind is Unreadable:
            raise CannotBeOpaqueError("that changes as the model runs")
        if isinstance(item, nn.Module):
            return self._helper(item, owner)
        if depth > _DEEPEST or isinstance(item, Tensor | np.ndarray | torch.device):
            raise CannotBeOpaqueError(f"a {kind.__name__} cannot be written into a stage file")
        if isinstance(item, np.generic):
            return inner(item.item())
        if kind is str:
            return quoted(item)
        if kind is float and not math.isfinite(item):
            return f'float("{item}")'
        if kind in (bool, int, float, complex, bytes, range, types.NoneType, torch.dtype):
            return repr(item)
        if kind is list:
            return f"[{', '.join(map(inner, item))}]"
        if kind in (tuple, torch.Size):
            return tuple_of(map(inner, item))
        if kind in (set, frozenset):
            return f"{kind.__name__}([{', '.join(sorted(map(inner, item)))}])"
        if kind is dict:
            return f"{{{', '.join(f'{inner(k)}: {inner(v)}' for k, v in item.items())}}}"
        if isinstance(item, enum.Enum):
            return f"{self.imported(kind)}[{quoted(item.name)}]"
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return f"{self.imported(kind)}({', '.join(map(inner, item))})"
        if kind is functools.partial:
            arguments = [*map(inner, (item.func, *item.args)), f"**{inner(item.keywords)}"]
            return f"{self.imported(kind)}({', '.join(arguments)})"
        if kind is types.MethodType and getattr(owner, item.__name__, None) == item:
            return f"{self.imported(type(owner), 'Original')}.{item.__name__}.__get__(self)"
        if isinstance(item, type | types.FunctionType | types.BuiltinFunctionType):
            return self.imported(item)
        return self._config(item) or self._object(item, depth)

    def _config(self, config: Any) -> str:
        """Write a Transformers config by what sets it apart, if that gives the same again."""
        if not hasattr(config, "to_diff_dict"):
            return ""
        incidental = ("transformers_version", "_name_or_path", "_commit_hash", "model_type")

        def essence(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: item for key, item in fields.items() if key not in incidental}

        with contextlib.suppress(Exception):
            settings = essence(config.to_diff_dict())
            for kernel in ("attn_implementation", "experts_implementation"):
                if chosen := getattr(config, f"_{kernel}", None):
                    settings[kernel] = chosen
            if essence(vars(type(config)(**settings))) == essence(vars(config)):
                built = f"{self.imported(type(config))}({self.keywords(settings)})"
                return self.define("CONFIG", "", f" = {built}")
        return ""

    def keywords(self, settings: dict[str, Any]) -> str:
        return ", ".join(
            f"{key}={self.of(item)}" if is_identifier(key) else f"**{self.of({key: item})}"
            for key, item in settings.items()
        )

    def _object(self, item: Any, depth: int) -> str:
        kind = type(item)
        if kind is types.SimpleNamespace:
            return f"{self.imported(kind)}({self.keywords(vars(item))})"
        # Anything with a base written in C, or with slots, has state that `vars` does not show.
        bases = [vars(base) for base in kind.__mro__[:-1]]
        hides_state = any(base.get("__slots__") or "__new__" in base for base in bases)
        if hides_state or not hasattr(item, "__dict__"):
            raise CannotBeOpaqueError(f"a {kind.__name__} cannot be written into a stage file")
        built = f"restored({self.imported(kind)}, {self.of(dict(vars(item)), None, depth + 1)})"
        self._definitions.setdefault("restored", _RESTORED)
        return self.define("SETTINGS", "", f" = {built}")


def is_installed(module: types.ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return module is None or (
        module.__name__ != "__main__" and (not file or file.startswith(_INSTALLED))
    )


def _import_name(module: types.ModuleType) -> tuple[str, str]:
    """Return what a module is imported as, and its file unless it is installed."""
    file, name = getattr(module, "__file__", None), module.__name__
    if is_installed(module):
        return name, ""
    if file is None or not Path(file).is_file():
        raise CannotBeOpaqueError("its class is in no file. Move it to one that can be imported")
    path = Path(file).resolve()
    own = path.parent.name if path.name == "__init__.py" else path.stem
    if name.rpartition(".")[2] != own or not all(map(is_identifier, name.split("."))):
        name = own if is_identifier(own) else identifier(own)  # it was run as a script
    return name, str(path)
