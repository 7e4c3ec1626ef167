"""Serving calls that run as ordinary code: their tensors go to where they are needed, and back."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopart.frontend.batches import map_leaves
from autopart.ops import autocast
from autopart.runtime.engine.calls import moved
from autopart.runtime.local import takeover

_RETURNS_OUTPUTS = "_autopart_returns_outputs"  # marks a `forward` that needs no further wrapper


@dataclasses.dataclass(frozen=True)
class DirectCalls:
    """The handler of a submodule that lies on one device, for callers such as `lm_head(hidden)`."""

    autocast: str  # that the whole model was planned for

    def __call__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        forward = takeover.own_forward(module)
        own = next(itertools.chain(module.parameters(), module.buffers()), None)
        if own is None:
            return forward(*args, **kwargs)
        there, named = _on(own.device, (tuple(args), dict(kwargs)))
        state = "" if autocast.callers_state(own.device.type) else self.autocast
        output = autocast.around(lambda: forward(*there, **named), state, own.device.type)()
        return _to_callers_device(module, args, kwargs, output)


def keep_outputs_with_caller(model: nn.Module) -> None:
    """Have outputs come back even if a trainer replaces `forward`, and ends where the head is."""
    model.register_forward_hook(_to_callers_device, with_kwargs=True)
    # PEFT calls `forward` and not the module, which skips hooks. Nothing tells a module that its
    # `forward` has been replaced, but every loop sets the mode before it starts.
    vars(model).setdefault("train", types.MethodType(_train, model))


def is_own_hook(hook: object) -> bool:
    return hook is _to_callers_device


def _train(model: nn.Module, mode: bool = True) -> nn.Module:
    inner = getattr(model.forward, "__func__", None)
    if inner and takeover.is_wrapped(model) and not hasattr(inner, _RETURNS_OUTPUTS):

        @functools.wraps(inner)
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _to_callers_device(self, args, kwargs, inner(self, *args, **kwargs))

        setattr(forward, _RETURNS_OUTPUTS, True)
        vars(model)["forward"] = types.MethodType(forward, model)
    return type(model).train(model, mode)


def _to_callers_device(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any
) -> Any:
    """Return an output on the device of the call's first tensor."""
    given = _tensors_in((tuple(args), dict(kwargs)))
    return _on(given[0].device, output) if given else output


def _on(device: torch.device, tree: Any) -> Any:
    if all(tensor.device == device for tensor in _tensors_in(tree)):
        return tree
    return map_leaves(lambda _, leaf: moved(leaf, device), tree)


def _tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
    items = tree if isinstance(tree, list | tuple) else ()
    return [tensor for item in items for tensor in _tensors_in(item)]
