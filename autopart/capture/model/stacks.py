"""Telling the stacks of layers in a model from what lies within one layer."""

import collections
from collections.abc import Iterable

from torch import nn

from autopart.ir.module_paths import is_within

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


class Stacks:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._size = model, _size(model)
        self._members: set[str] = set()
        self._visit(model, "", False)
        self._holders = {""} | {
            path[:at] for path in self._members for at, sign in enumerate(path) if sign == "."
        }

    def _visit(self, module: nn.Module, path: str, in_layer: bool) -> None:
        alike = collections.defaultdict(list)
        children = {f"{path}.{key}".lstrip("."): child for key, child in module.named_children()}
        for child_path, child in children.items():
            if _size(child) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
                alike[type(child)].append(child_path)
        for paths in alike.values():
            if len(paths) > 1 and self._is_stack(
                module, path, [children[p] for p in paths], in_layer
            ):
                self._members.update(paths)
        for child_path, child in children.items():
            self._visit(child, child_path, in_layer or child_path in self._members)

    def _is_stack(
        self, parent: nn.Module, path: str, alike: list[nn.Module], in_layer: bool
    ) -> bool:
        holder, _, name = path.rpartition(".")
        beside = [key.lower() for key, _ in self._model.get_submodule(holder).named_children()]
        if "expert" in name.lower() or (in_layer and {"gate", "router"}.intersection(beside)):
            return False
        is_list, parts = isinstance(parent, _LISTS), list(alike[0].modules())[1:]
        if in_layer:  # a group of layers, as in Swin, and not a layer's heads or projections
            return is_list and any("norm" in type(part).__name__.lower() for part in parts)
        return bool(parts) or (is_list and 2 * sum(map(_size, alike)) > self._size)

    def holds_several_layers(self, path: str) -> bool:
        return path in self._holders

    def count_layers(self, paths: Iterable[str], below: str) -> int:
        """Count the layers among some modules, leaving out `below` and those around it."""
        layers = self._members - self._holders
        return sum(path in layers and not is_within(below, path) for path in set(paths))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
