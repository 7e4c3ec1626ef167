"""Lists whose length is a symbolic size, such as one tensor for each image.

Python needs a list's length, which would fix that size. But a model often cuts a tensor up only to
join the pieces again or to return them. So the cut is put off until something else looks inside.
"""

import builtins
import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

_LOOKS_INSIDE = (
    *("__len__", "__iter__", "__reversed__", "__getitem__", "__setitem__", "__delitem__"),
    *("__contains__", "__add__", "__iadd__", "__mul__", "__rmul__", "__imul__", "__repr__"),
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__hash__", "__reduce_ex__"),
    *("append", "clear", "copy", "count", "extend", "index", "insert", "pop", "remove"),
    *("reverse", "sort"),
)
_SPLITS = (torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
_JOINS = (torch.cat, torch.concat, torch.concatenate)


class Pieces:
    """Stands for a list or a tuple that is cut from `whole` along its first axis."""

    whole: Tensor
    sizes: Tensor | None  # of each piece. Without them a piece is one index, and has no such axis.
    cut: Callable[[], Any]

    @functools.cached_property
    def items(self) -> Any:
        return self.cut()

    @property
    def is_uncut(self) -> bool:
        return "items" not in vars(self)

    def __radd__(self, other: Any) -> Any:
        return other + self.items


def _delegating(base: type) -> type:
    def method(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self.items, name)(
            *map(resolved, args), **kwargs
        )

    methods = {name: method(name) for name in _LOOKS_INSIDE if getattr(base, name, None)}
    return type(base.__name__, (Pieces, base), methods)


_CLASSES: dict[type, Any] = {base: _delegating(base) for base in (list, tuple)}


def _pieces(base: type, cut: Callable[[], Any], whole: Tensor, sizes: Tensor | None = None) -> Any:
    made = _CLASSES[base]()
    made.whole, made.sizes, made.cut = whole, sizes, cut
    return made


class _Numbers(_CLASSES[list]):  # type: ignore[misc,valid-type,type-arg]
    """The result of `tolist()`."""


def resolved(item: Any) -> Any:
    return item.items if isinstance(item, Pieces) else item


def is_tensors(item: Any) -> bool:
    """Say whether something is a sequence of tensors that nothing has looked into."""
    return isinstance(item, Pieces) and not isinstance(item, _Numbers) and item.is_uncut


def has_symbolic_length(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() > 0 and isinstance(item.shape[0], torch.SymInt)


def stand_in_for(base: type) -> type:
    """Return what a model's code finds under the name `list` or `tuple` during a trace."""

    class Builtin(type):
        def __call__(cls, *args: Any) -> Any:
            if len(args) == 1 and has_symbolic_length(args[0]):
                return _pieces(base, lambda: base(args[0]), args[0])
            return base(*args)

        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, base)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, base)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is base

        def __hash__(cls) -> int:
            return hash(base)

    return Builtin(base.__name__, (base,), {})


def sequences_named(frame: FrameType) -> list[type]:
    """Return those of the builtins `list` and `tuple` that a function uses."""
    used = (name for name in ("list", "tuple") if name in frame.f_code.co_names)
    return [getattr(builtins, name) for name in used if name not in frame.f_globals]


def to_list(caller: FrameType, tensor: Tensor, read: Callable[[Tensor], Any]) -> Any:
    """Answer `tensor.tolist()`, which may be for the sizes of a split."""
    splits = any("split" in name for name in caller.f_code.co_names)
    if not (splits and tensor.dim() == 1 and has_symbolic_length(tensor)):
        return read(tensor)
    numbers = _Numbers()
    numbers.whole = tensor.clone()
    numbers.cut = functools.partial(read, numbers.whole)
    return numbers


def call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function of torch's, and cut up any of its arguments that it needs to look into."""
    if not any(isinstance(item, Pieces) for item in (*args, *kwargs.values())):
        return function(*args, **kwargs)

    def plainly() -> Any:
        return function(*map(resolved, args), **{k: resolved(v) for k, v in kwargs.items()})

    count = 2 if function in _SPLITS else 1
    if len(args) < count or kwargs.keys() - {"dim"} or (*args[count:], kwargs.get("dim", 0))[0]:
        return plainly()
    first = args[0]
    if function in _SPLITS and isinstance(args[1], _Numbers) and args[1].is_uncut:
        return _pieces(tuple, plainly, first, args[1].whole)
    if is_tensors(first) and function in _JOINS:
        return (first.whole.flatten(0, 1) if first.sizes is None else first.whole).clone()
    if is_tensors(first) and function is torch.stack and first.sizes is None:
        return first.whole.clone()
    return plainly()
