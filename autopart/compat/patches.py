"""Every change that capture makes to torch, each where no public hook serves.

A patch lasts for one trace, and other threads see the original. `self_check.py` tries them all.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from autopart.compat import internals
from autopart.compat.code_origin import is_model_code

Patch = contextlib.AbstractContextManager[Any]
Wrap = Callable[[Any], Any]  # from the original to what replaces it


class _ForOneThread:
    """A class attribute that has another value for the thread that set it."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self._original, self._replacement = original, replacement
        self._thread = threading.get_ident()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        chosen = self._replacement if threading.get_ident() == self._thread else self._original
        return chosen.__get__(instance, owner)


def _patched(owner: type, name: str, wrap: Wrap) -> Patch:
    original = inspect.getattr_static(owner, name)
    return mock.patch.object(owner, name, _ForOneThread(original, wrap(original)))


def size_tests(wrap: Wrap) -> Patch:
    """Export keeps no guard for `if length == 1`, and no mode sees a test of a size."""
    return _patched(torch.SymBool, "__bool__", wrap)


def custom_functions(wrap: Wrap) -> Patch:
    """No mode sees an `autograd.Function` begin, and export drops its backward."""

    def as_class_method(original: Any) -> Any:
        return classmethod(wrap(lambda cls: original.__get__(None, cls)))

    return _patched(torch.autograd.Function, "apply", as_class_method)


def module_moves(replacement: Callable[..., nn.Module]) -> Patch:
    """`Module.to` would swap the traced tensors for others."""
    return _patched(nn.Module, "to", lambda original: replacement)


def device_reads(wrap: Wrap) -> Patch:
    """A fake tensor's `device` is a Python property, which passes no mode.

    The replacement takes the reader's frame, and then the tensor.
    """

    def as_property(original: Any) -> property:
        read = wrap(original.__get__)
        return property(lambda tensor: read(sys._getframe(2), tensor))  # past `_ForOneThread`

    return _patched(internals.FakeTensor, "device", as_property)


def list_reads(replacement: Callable[..., Any]) -> Patch:
    """A fake tensor's `tolist` is written in Python, and passes no mode.

    The replacement takes the caller's frame, the tensor and the original.
    """

    def wrap(original: Any) -> Any:
        return lambda tensor: replacement(sys._getframe(1), tensor, original)

    return _patched(internals.FakeTensor, "tolist", wrap)


@contextlib.contextmanager
def autocast_regions(wrap_init: Wrap, enter: Any, leave: Any) -> Iterator[None]:
    """`torch.autocast("cuda")` turns itself off on a host without a GPU, and leaves no sign."""
    with (
        _patched(torch.autocast, "__init__", wrap_init),
        _patched(torch.autocast, "__enter__", lambda original: enter),
        _patched(torch.autocast, "__exit__", lambda original: leave),
    ):
        yield


def autocast_queries(wrap: Wrap) -> Patch:
    """`torch.is_autocast_enabled` passes no mode, and its answer depends on the device's type.

    The replacement takes the caller's frame first.
    """
    original, thread = torch.is_autocast_enabled, threading.get_ident()
    replacement = wrap(original)

    def query(*args: Any, **kwargs: Any) -> bool:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return replacement(sys._getframe(1), *args, **kwargs)

    return mock.patch.object(torch, "is_autocast_enabled", query)


@contextlib.contextmanager
def globals_replaced(replacements: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Give names other values in some files' globals. Each must serve other threads as before."""
    with contextlib.ExitStack() as stack:
        for scope, name, value in replacements:
            if name in scope:
                stack.callback(scope.__setitem__, name, scope[name])
            else:
                stack.callback(scope.pop, name)
            scope[name] = value
        yield


@contextlib.contextmanager
def symbolic_len(model: nn.Module, further: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Python's own `len` returns a plain int, which would fix the size of `len(x)`.

    It is replaced in the files of the model's classes, and in `further` globals.
    """
    thread = threading.get_ident()

    def length(item: Any) -> Any:
        is_traced = isinstance(item, Tensor) and threading.get_ident() == thread
        return item.shape[0] if is_traced and item.dim() else len(item)

    functions = (inspect.unwrap(type(module).forward) for module in model.modules())
    scopes = {
        id(f.__globals__): f.__globals__
        for f in functions
        if hasattr(f, "__globals__") and is_model_code(f.__code__.co_filename)
    }
    scopes |= {id(scope): scope for scope in further}
    shadowed = [scope for scope in scopes.values() if scope.setdefault("len", length) is length]
    try:
        yield
    finally:
        for scope in shadowed:
            del scope["len"]
