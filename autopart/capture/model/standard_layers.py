"""Recognising the standard layers, which stage files build instead of spelling out."""

import inspect
from typing import Any

from torch import nn

from autopart.compat import internals
from autopart.ir.graph import Module

_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
)


def describe_module(module: nn.Module, in_step_with_model: bool) -> Module:
    """`in_step_with_model` is false where the module's mode does not follow the model's."""
    cls = type(module)
    altered = internals.has_forward_hooks(module) or "forward" in vars(module)
    has_modes = hasattr(module, "running_mean")
    if cls not in _LAYERS or altered or (has_modes and not in_step_with_model):
        return Module(cls.__name__, sizes={k: n for k, n in vars(module).items() if type(n) is int})

    arguments = []
    for formal in _formals(cls):
        setting = _setting(module, formal.name)
        if formal.default is formal.empty:
            arguments.append(repr(setting))
        elif setting != formal.default and not (formal.name == "bias" and module.weight is None):
            arguments.append(f"{formal.name}={setting!r}")
    parameters, buffers = internals.own_tensors(module)
    own = {name: t for name, t in (parameters | buffers).items() if t is not None}
    dtypes = {str(tensor.dtype) for tensor in own.values() if tensor.is_floating_point()}
    arguments += [f"dtype={dtype}" for dtype in dtypes - {"torch.float32"}]
    source = f"nn.{cls.__name__}({', '.join(arguments)})"
    return Module(cls.__name__, source if len(dtypes) <= 1 and _is_as_built(module) else "")


def _formals(cls: type) -> list[inspect.Parameter]:
    formals = inspect.signature(cls).parameters.values()
    return [f for f in formals if not f.name.startswith("_") and f.name not in ("device", "dtype")]


def _setting(module: nn.Module, name: str) -> Any:
    setting = getattr(module, name)
    if name == "bias":
        return setting is not None
    if isinstance(setting, tuple):
        sizes = tuple(map(int, setting))
        one_number = len(set(sizes)) == 1 and (name != "normalized_shape" or len(sizes) == 1)
        return sizes[0] if one_number else sizes
    return setting.item() if hasattr(setting, "item") else setting


def _is_as_built(module: nn.Module) -> bool:
    """Say whether the layer's settings still describe its tensors, which pruning can change."""
    settings = {formal.name: _setting(module, formal.name) for formal in _formals(type(module))}
    rebuilt = type(module)(**settings, device="meta")

    def shapes(layer: nn.Module) -> list[dict[str, Any]]:
        groups = (layer.named_parameters(), layer.named_buffers())
        return [{name: tensor.shape for name, tensor in group} for group in groups]

    return shapes(rebuilt) == shapes(module)
