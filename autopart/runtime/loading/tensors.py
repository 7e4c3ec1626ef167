"""Reading the tensors that one process holds."""

import collections
import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from autopart.compat import internals
from autopart.errors import AutopartError, AutopartWarning, FileError
from autopart.frontend import sources
from autopart.frontend.checkpoints import (
    ADAPTER_FILE,
    Checkpoint,
    Weights,
    read_tensor,
    stored_names,
)
from autopart.frontend.initialization import Initialised
from autopart.ir.interface import StateTensor
from autopart.ir.manifest import Pretrained
from autopart.ops.dtypes import dtype_named
from autopart.runtime.loading.bundle import Bundle


def has_no_weights(bundle: Bundle) -> bool:
    """Say whether the bundle was made from a config.json alone, which still is so."""
    return bundle.manifest.is_bare and sources.is_bare(bundle.source)


def slots_of(module: nn.Module) -> list[tuple[dict[str, Any], str, str]]:
    """Return for each parameter and buffer the dict that holds it, its key there, and its name."""
    return [
        (own, key, f"{path}.{key}" if path else key)
        for path, part in module.named_modules(remove_duplicate=False)
        for own in internals.own_tensors(part)
        for key, tensor in own.items()
        if tensor is not None
    ]


def home_places(bundle: Bundle) -> dict[int, int]:
    """Return for each tensor the device of the first stage that uses it, or else of stage 0."""
    homes = dict.fromkeys(bundle.interface.state, bundle.plan.stages[0].device)
    for ports, stage in reversed(
        list(zip(bundle.manifest.stages, bundle.plan.stages, strict=True))
    ):
        homes |= dict.fromkeys(ports.state.values(), stage.device)
    return homes


class Tensors:
    """Parameters and buffers, each read once. With a `seed` they are drawn instead."""

    def __init__(
        self, bundle: Bundle, weights: Weights | None, device: torch.device, seed: int | None = None
    ) -> None:
        self.loaded: dict[int, Tensor] = {}
        self._bundle, self._weights, self._device, self._seed = bundle, weights, device, seed
        self._recorded = bundle.manifest.pretrained or Pretrained({})
        self.value_named = {
            name: v for v, tensor in bundle.interface.state.items() for name in tensor.names
        }

    @functools.cached_property
    def _stored(self) -> Mapping[str, Tensor]:
        weights, names = self._weights, self._recorded.adapter_names
        if (
            names
            and isinstance(weights, str | os.PathLike)
            and Path(weights, ADAPTER_FILE).exists()
        ):
            adapter = Checkpoint(Path(weights, ADAPTER_FILE))
            for missing in (stored for stored in names.values() if stored not in adapter):
                raise FileError(f"The adapter in {weights} holds no tensor {missing}.")
            own = {name: adapter[stored] for name, stored in names.items()}
            return collections.ChainMap(own, self._opened(None))  # type: ignore[arg-type]
        return self._opened(weights)

    def _opened(self, weights: Weights | None) -> Mapping[str, Tensor]:
        source = self._bundle.source
        if self._seed is not None and self._bundle.skeleton:
            return Initialised(self._bundle.skeleton, self._seed)
        if isinstance(weights, nn.Module):
            return weights.state_dict()
        if isinstance(weights, Mapping):
            return weights
        if (weights or source.weights) and self._seed is None:
            return Checkpoint(weights or source.weights)
        if source.kind == "object":
            raise AutopartError(
                "This bundle was made from a model in memory, so pass weights=model.state_dict()."
            )
        if source.kind == "function":
            return sources.build(source, weights=True, seed=self._seed or 0).model.state_dict()
        return Checkpoint(source.location, source.revision)

    @functools.cached_property
    def _converted(self) -> Mapping[str, Tensor]:
        if not self._bundle.skeleton:
            return {}
        from autopart.frontend.conversions import Converted

        return Converted(self._bundle.skeleton, self._stored)

    @functools.cached_property
    def _constants(self) -> Mapping[str, Tensor]:
        return self._bundle.constants()

    def get(self, value: int, device: torch.device | None = None) -> Tensor:
        if value not in self.loaded:
            state = self._bundle.interface.state[value]
            tensor = (
                self._read(state)
                .detach()
                .to(device or self._device, dtype_named(state.dtype), copy=True)
            )
            self.loaded[value] = (
                nn.Parameter(tensor, state.trainable) if state.kind == "parameter" else tensor
            )
        return self.loaded[value]

    def _read(self, state: StateTensor) -> Tensor:
        if not state.in_checkpoint:
            return read_tensor(self._constants, state, "")
        stored, prefix = self._stored, self._bundle.manifest.checkpoint_prefix
        if isinstance(stored, Initialised):
            return read_tensor(stored, replace(state, names=state.names[:1]), "")
        renamed = self._recorded.renamed
        names = [*state.names, *(renamed[name] for name in state.names if name in renamed)]
        is_missing = not stored_names(stored, names, prefix)
        if is_missing and state.name in self._constants:
            head = state.name.rpartition(".")[0]
            message = f"The weights hold no {head}, so it starts from random values."
            warnings.warn(message, AutopartWarning, stacklevel=2)
            return read_tensor(self._constants, state, "")
        # A file may hold another form under the same name, such as the transpose.
        is_foreign = isinstance(stored, Checkpoint) and not stored.is_in_model_form
        needs_rules = is_missing or (is_foreign and state.name in self._recorded.converted)
        if needs_rules and any(name in self._converted for name in state.names):
            return read_tensor(self._converted, state, "")
        return read_tensor(stored, state, prefix, renamed)

    def fill(self, stage: nn.Module) -> None:
        """Replace a stage's empty tensors with the model's own."""
        for own, key, name in slots_of(stage):
            if name not in self.value_named:
                raise FileError(
                    f"{type(stage).__name__} has a tensor {name}, which the model does not."
                )
            own[key] = self.get(self.value_named[name])

    def release_checkpoint(self) -> None:
        self._weights = None
        for name in ("_stored", "_converted", "_constants"):
            vars(self).pop(name, None)
