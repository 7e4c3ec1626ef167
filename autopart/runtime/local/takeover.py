"""Putting a handler in place of a module's `forward`, and taking it away again for a capture.

All state is in the module's own attributes. So a deep copy of any part of the model has handlers
of its own, and other libraries can wrap the new `forward` as they would a method.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

Handler = Callable[[nn.Module, Sequence[Any], Mapping[str, Any]], Any]

HOMES = "_autopart_homes"  # for each of a module's own tensors, the stages that use it
_HANDLER = "_autopart_handler"
_INSTALLED = "_autopart_installed"  # the function that calls the handler
_OWN_FORWARD = "_autopart_own_forward"  # one that the instance had before, if any
ATTRIBUTES = frozenset({HOMES, _HANDLER, _INSTALLED, _OWN_FORWARD})


def take_over(module: nn.Module, handler: Handler) -> None:
    """Have calls of the module go to a handler. Its signature stays, since trainers read it."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (current := vars(self).get(_HANDLER)) is None:
            return own_forward(self)(*args, **kwargs)
        return current(self, args, kwargs)

    signature = inspect.signature(module.forward)
    first = inspect.Parameter("module_itself", inspect.Parameter.POSITIONAL_ONLY)
    formals = [first, *signature.parameters.values()]
    vars(forward)["__signature__"] = signature.replace(parameters=formals)
    attributes = vars(module)
    if "forward" in attributes:
        attributes[_OWN_FORWARD] = attributes["forward"]
    attributes |= {_HANDLER: handler, _INSTALLED: _Installed(forward)}
    attributes["forward"] = types.MethodType(forward, module)


def handler_of(module: nn.Module) -> Any:
    return vars(module)[_HANDLER]


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """Return the `forward` that a module had before."""
    return vars(module).get(_OWN_FORWARD) or types.MethodType(type(module).forward, module)


def is_wrapped(module: nn.Module) -> bool:
    """Say whether someone has replaced a module's `forward` since it was taken over."""
    installed, forward = vars(module).get(_INSTALLED), vars(module).get("forward")
    return installed is not None and getattr(forward, "__func__", None) is not installed.function


@contextlib.contextmanager
def handed_back(model: nn.Module) -> Iterator[None]:
    """Make a model as it would be without handlers.

    What others have wrapped around its own `forward` is left out, since that runs anyway.
    """
    removed: list[tuple[dict[str, Any], dict[str, Any]]] = []
    try:
        for module in model.modules():
            attributes = vars(module)
            names = ATTRIBUTES - {_OWN_FORWARD}
            if _INSTALLED in attributes and (module is model or not is_wrapped(module)):
                names |= {"forward"}
            own = {name: attributes.pop(name) for name in names if name in attributes}
            removed.append((attributes, own))
            if "forward" in own and _OWN_FORWARD in attributes:
                attributes["forward"] = attributes[_OWN_FORWARD]
        yield
    finally:
        for attributes, own in removed:
            attributes.update(own)


class _Installed:
    """Holds a local function, so that a submodule can still be pickled: as one without handler."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Installed":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Installed, ()
