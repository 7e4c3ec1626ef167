"""Importing and running opaque code, which capture calls as it is and does not look into."""

import contextlib
import functools
import importlib
import importlib.util
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from autopart.ir.module_paths import block_index
from autopart.ir.opaque import ATTRIBUTE, INDEX, OpaqueCall, OpaqueCode

_IMPORTING = threading.RLock()


@contextlib.contextmanager
def importable(modules: Mapping[str, types.ModuleType]) -> Iterator[None]:
    """Let `import` find these modules by these names, whatever else has them."""
    with _IMPORTING:
        hidden = {name: sys.modules[name] for name in modules if name in sys.modules}
        sys.modules.update(modules)
        try:
            yield
        finally:
            for name in modules:
                del sys.modules[name]
            sys.modules.update(hidden)


def module_in(file: Path, name: str) -> types.ModuleType:
    """Return the module that a file holds, and run the file only if that has not been done."""
    file = file.resolve()
    with _IMPORTING:
        for module in reversed(list(sys.modules.values())):
            loaded = vars(module).get("__file__") if type(module) is types.ModuleType else None
            if loaded and Path(loaded).name == file.name and Path(loaded).resolve() == file:
                return module
        root = str(file.parents[name.count(".") + (file.name == "__init__.py")])
        sys.path.insert(0, root)
        try:
            if "." in name or file.name == "__init__.py":
                return importlib.import_module(name)
            spec = importlib.util.spec_from_file_location(f"{name}_of_autopart", file)
            assert spec is not None and spec.loader is not None
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[spec.name]
                raise
            return module
        finally:
            sys.path.remove(root)


class ArgumentChangedError(Exception):
    """Opaque code has changed an argument, which its caller on another rank would not see."""


class Runnable:
    """Opaque code, built from the same source as the stage files will hold."""

    def __init__(self, code: OpaqueCode, path: str | None, training: bool) -> None:
        self._scope: dict[str, Any] = {"torch": torch, "nn": nn, "F": nn.functional}
        own = {i.module: module_in(Path(i.file), i.module) for i in code.imports if i.file}
        source = "\n".join([*map(str, code.imports), *(text for _, text in code.definitions)])
        with importable(own):
            exec(source, self._scope)
        with torch.device("meta"):
            expression = code.expression.replace(INDEX, str(block_index(path or "")))
            self.callee: Callable[..., Any] = eval(expression, self._scope)
        if isinstance(self.callee, nn.Module):
            self.callee.train(training)

    def call(
        self,
        arguments: str,
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
        state: Mapping[str, Tensor],
    ) -> Any:
        """Call it with `arguments`, a template as in `OpaqueCall`, and `state` as its tensors."""
        given = {"tensors": tensors, "numbers": numbers}
        names = {f"{k}_{i}": item for k, items in given.items() for i, item in enumerate(items)}
        text = arguments.format(**{k: [f"{k}_{i}" for i in range(len(given[k]))] for k in given})
        args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({text})", self._scope, names)
        before = _contents((args, kwargs))
        if isinstance(self.callee, nn.Module):
            output = functional_call(self.callee, dict(state), args, kwargs, tie_weights=False)
        else:
            output = self.callee(*args, **kwargs)
        if _contents((args, kwargs)) != before:
            raise ArgumentChangedError("it changes a list, a dict or an object that it is given")
        return output


def _contents(item: Any, depth: int = 8) -> Any:
    """Describe an argument. pytree would not look into sets or objects, nor stop in a cycle."""
    if isinstance(item, Tensor) or callable(item) or not depth:
        return id(item)
    if isinstance(item, list | tuple | set):
        return [_contents(each, depth - 1) for each in item]
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", None)
    return repr(item) if fields is None else _contents(list(fields.items()), depth - 1)


_built = functools.lru_cache(maxsize=8)(Runnable)


def run_opaque(call: OpaqueCall, arguments: Mapping[str, Any]) -> list[Tensor]:
    runnable = _built(call.code, call.module, arguments["training"])
    state = dict(zip(call.state, arguments["state"], strict=True))
    output = runnable.call(call.arguments, arguments["tensors"], arguments["numbers"], state)
    return [
        operator.attrgetter(key[1:])(runnable.callee)
        if key.startswith(ATTRIBUTE)
        else eval(f"output{key}", {"output": output})
        for key in call.results
    ]
