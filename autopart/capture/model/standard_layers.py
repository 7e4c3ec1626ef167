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
    for formal in inspect.signature(cls).parameters.values():
        if formal.name.startswith("_") or formal.name in ("device", "dtype"):
            continue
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
    formals = inspect.signature(type(module)).parameters
    names = [
        name for name in formals if not name.startswith("_") and name not in ("device", "dtype")
    ]
    rebuilt = type(module)(**{name: _setting(module, name) for name in names}, device="meta")

    def shapes(layer: nn.Module) -> list[dict[str, Any]]:
        groups = (layer.named_parameters(), layer.named_buffers())
        return [{name: tensor.shape for name, tensor in group} for group in groups]

    return shapes(rebuilt) == shapes(module)
