"""`autopart.load`: a bundle in one process, as a module that stands in for the original.

It has no loop over the stages of its own. It calls the bundle's `pipeline.py`, which cannot use
the engine since it must run without autopart, so that the files on disk are what runs.
"""

import ast
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from autopart.compat import internals
from autopart.errors import AutopartWarning, InputError
from autopart.frontend.checkpoints import Weights
from autopart.ir.interface import Interface
from autopart.ops.dtypes import dtype_name
from autopart.runtime.engine.calls import MatchedCall, check_device, match
from autopart.runtime.engine.output_builder import OutputBuilder
from autopart.runtime.engine.ports import take_totals
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Slot, Tensors, slots_of

# Takes a call's arguments, the mode and a way to warn, and gives the bundle to try the call on.
BundleFor = Callable[[Sequence[Any], Mapping[str, Any], bool, Callable[[str], None]], Bundle]


def loaded_model(
    bundle: Bundle, weights: Weights | None, device: torch.device | str, widen: BundleFor | None
) -> nn.Module:
    """Return a module with the original's signature. `widen` serves calls that the bundle lacks."""

    def forward(self: LoadedModel, *args: Any, **kwargs: Any) -> Any:
        return LoadedModel.forward(self, *args, **kwargs)

    forward.__signature__ = _signature(bundle.interface)  # type: ignore[attr-defined]
    with_signature = type("LoadedModel", (LoadedModel,), {"forward": forward})
    return with_signature(bundle, Tensors(bundle, weights, torch.device(device)), widen)


class LoadedModel(nn.Module):
    """Holds every tensor under its original name. The stages' layers sit in that tree too."""

    def __init__(self, bundle: Bundle, tensors: Tensors, widen: BundleFor | None) -> None:
        super().__init__()
        pipeline, state = bundle.pipeline(), bundle.interface.state
        layers: dict[str, list[nn.Module]] = {}
        slots = []
        for stage in pipeline.children():
            tensors.fill(stage)
            for path, module in stage.named_modules():
                layers.setdefault(path, []).append(module)
            slots += [(slot, tensors.value_named[slot.name]) for slot in slots_of(stage)]

        homes: dict[int, Slot] = {}
        for name in bundle.interface.paths:
            value = tensors.value_named[name]
            *path, key = name.split(".")
            owner = self._owner(path, layers)
            parameters, buffers = internals.own_tensors(owner)
            own = parameters if state[value].kind == "parameter" else buffers
            own.pop(key, None)  # so that the order is the original's
            if own is parameters:
                own[key] = tensors.get(value)
            else:
                owner.register_buffer(key, tensors.get(value), state[value].in_checkpoint)
            homes.setdefault(value, Slot(own, key, name))

        # Kept out of the module tree, and under names that a model is unlikely to use.
        vars(self)["_autopart_pipeline"] = pipeline
        self._autopart_manifest = bundle.manifest
        taken = inspect.signature(pipeline.forward).parameters
        self._autopart_flags = [flag for flag in bundle.manifest.flags if flag in taken]
        self._autopart_outputs = OutputBuilder()
        self._autopart_links = [(slot, homes[v], state[v]) for slot, v in slots if v in homes]
        self._autopart_widen = widen
        self._autopart_wider: dict[Path, LoadedModel] = {}  # by the bundle's folder
        self._autopart_folder = bundle.folder
        self.train(bundle.interface.training)

    def _owner(self, path: list[str], layers: dict[str, list[nn.Module]]) -> nn.Module:
        owner: nn.Module = self
        for length, key in enumerate(path, start=1):
            children = internals.own_modules(owner)
            if key not in children:
                found = layers.get(".".join(path[:length]), [])
                is_layer = len(found) == 1 and not list(found[0].children())
                children[key] = found[0] if is_layer else nn.Module()
            owner = children[key]
        return owner

    def train(self, mode: bool = True) -> Self:
        self._autopart_pipeline.train(mode)  # type: ignore[union-attr]
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._autopart_wider.clear()  # their constants would stay behind
        self._link()
        self._autopart_pipeline._apply(fn, recurse)  # type: ignore[union-attr]  # for its constants
        return self

    def _link(self) -> None:
        """Hand the stages any tensor that was replaced, as moving to a device replaces buffers."""
        for slot, home, _ in self._autopart_links:
            slot.put(home.tensor)

    def _take_totals(self, call: MatchedCall) -> None:
        totals = getattr(self._autopart_pipeline, "totals", None)
        take_totals(totals, self._autopart_manifest, call, next(iter(call.inputs.values())).device)

    def _wider(self, bundle: Bundle) -> "LoadedModel":
        """Return the model of a bundle with one more call, on this one's present tensors."""
        for path, module in self.named_modules():
            if path and (internals.has_forward_hooks(module) or "forward" in vars(module)):
                raise InputError(
                    f"{path} has a hook or a replaced forward, which a call that the stage files "
                    "lack would miss. Remove that, or partition with this call too."
                )
        own = {slot.name: slot.tensor for slot in slots_of(self)}
        device = next(iter(own.values())).device
        if bundle.folder not in self._autopart_wider:
            tensors = Tensors(bundle, {}, device)
            tensors.loaded |= {
                tensors.value_named[name]: own[name] for name in bundle.interface.paths
            }
            self._autopart_wider[bundle.folder] = LoadedModel(bundle, tensors, None)
        wider = self._autopart_wider[bundle.folder]
        for slot in slots_of(wider):
            slot.put(own[slot.name])
        return wider.train(self.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._autopart_widen:
            bundle = self._autopart_widen(args, kwargs, self.training, _warn)
            if bundle.folder != self._autopart_folder:
                return self._wider(bundle)(*args, **kwargs)
        manifest = self._autopart_manifest
        self._link()
        call = match(manifest.interface, args, kwargs, self.training, self._take_totals)
        for slot, _, state in self._autopart_links:
            check_device(manifest.interface, slot.tensor.device)
            if dtype_name(slot.tensor.dtype) != state.dtype:
                raise InputError(
                    f"{state.name} is no longer {state.dtype}. "
                    "Partition again with the --dtype you want."
                )
        flags = {name: bool(manifest.flags[name] & call.bit) for name in self._autopart_flags}
        inputs = {name: tensor.contiguous() for name, tensor in call.inputs.items()}
        results = self._autopart_pipeline(**inputs, **flags)  # type: ignore[operator]
        return self._autopart_outputs.build(
            call.variant.output, lambda value: results[manifest.result_names[value]]
        )


def _warn(message: str) -> None:
    warnings.warn(message, AutopartWarning, stacklevel=3)


def _signature(interface: Interface) -> inspect.Signature:
    formals = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    default: Any = inspect.Parameter.empty
    for name in interface.positional[: interface.named_positional]:
        if name in interface.defaults or default is not inspect.Parameter.empty:
            text = interface.defaults.get(name, "None")
            default = float(text) if text.lstrip("-") in ("inf", "nan") else ast.literal_eval(text)
        formals.append(
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
        )
    return inspect.Signature([*formals, inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)])
