"""Reading the tensors that one process holds."""

import collections
import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from autopart.compat import internals
from autopart.errors import AutopartError, AutopartWarning, FileError
from autopart.frontend import checkpoints, lora, sources
from autopart.frontend.checkpoints import ADAPTER_FILE, Checkpoint, Weights, read_tensor
from autopart.frontend.initialization import Initialised
from autopart.ir.interface import StateTensor
from autopart.ir.manifest import Pretrained
from autopart.ops.dtypes import dtype_named
from autopart.runtime.loading.bundle import Bundle


def has_no_weights(bundle: Bundle) -> bool:
    """Say whether the bundle's source was a config.json without weights, and still is."""
    return bundle.manifest.is_bare and sources.is_bare(bundle.source)


class Slot(NamedTuple):
    """Where a module keeps a parameter or a buffer. Unlike `setattr`, it takes any tensor."""

    holder: dict[str, Any]
    key: str
    name: str  # in full, as in a state dict

    @property
    def tensor(self) -> Tensor:
        return self.holder[self.key]

    def put(self, tensor: Tensor) -> None:
        self.holder[self.key] = tensor


def slots_of(module: nn.Module) -> list[Slot]:
    """Return those of a module and its submodules. A tied tensor is in several."""
    return [
        Slot(holder, key, f"{path}.{key}" if path else key)
        for path, part in module.named_modules(remove_duplicate=False)
        for holder in internals.own_tensors(part)
        for key, tensor in holder.items()
        if tensor is not None
    ]


@contextlib.contextmanager
def holding(replacements: Sequence[tuple[Slot, Tensor]]) -> Iterator[None]:
    """Put other tensors in some slots, for this scope."""
    before = [(slot, slot.tensor) for slot, _ in replacements]
    for slot, tensor in replacements:
        slot.put(tensor)
    try:
        yield
    finally:
        for slot, tensor in before:
            slot.put(tensor)


def home_pp_ranks(bundle: Bundle) -> dict[int, int]:
    """Return for each tensor the device of the first stage that uses it, or else of stage 0."""
    placement, stages = bundle.plan.placement, bundle.manifest.stages
    homes = dict.fromkeys(bundle.interface.state, placement[0])
    for ports, pp_rank in zip(reversed(stages), reversed(placement), strict=True):
        homes |= dict.fromkeys(ports.state.values(), pp_rank)
    return homes


class Tensors:
    """Reads tensors, each once, or draws them from a `seed`. Drop it to close files."""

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
        file = Path(weights, ADAPTER_FILE) if isinstance(weights, str | os.PathLike) else None
        if not (file and file.exists()):
            return self._opened(weights)
        if not names:
            if not checkpoints.has_weights(file.parent):
                raise FileError(
                    f"{weights} holds an adapter, and this bundle has none. Partition with the "
                    "adapter's --lora flags, or train with --merge."
                )
            return self._opened(weights)
        adapter, recorded = Checkpoint(file), self._recorded.adapter_config or {}
        lora.check_same_meaning(config := lora.stored_adapter(weights), recorded, weights)
        for missing in (stored for stored in names.values() if stored not in adapter):
            raise FileError(f"The adapter in {weights} holds no tensor {missing}.")
        for extra in filter(lora.is_factor, sorted(adapter.keys() - names.values())):
            raise FileError(f"The adapter in {weights} has {extra}, which the bundle's lacks.")
        own = {name: adapter[stored] for name, stored in names.items()}
        base = config.get(lora.BASE_KEY) if self._bundle.source.lora else None
        others = self._opened(None if base == recorded.get(lora.BASE_KEY) else base)
        return collections.ChainMap(own, others)  # type: ignore[arg-type]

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
            self.hold(value, self.whole(value), device)
        return self.loaded[value]

    def whole(self, value: int) -> Tensor:
        """Return a tensor as it is stored. Of a mapped file, only what is then used is read."""
        return self._read(self._bundle.interface.state[value]).detach()

    def hold(self, value: int, elements: Tensor, device: torch.device | None = None) -> Tensor:
        """Make a copy of some or all of a tensor's elements the one that the stages get."""
        state = self._bundle.interface.state[value]
        tensor = elements.to(device or self._device, dtype_named(state.dtype), copy=True)
        is_parameter = state.kind == "parameter"
        self.loaded[value] = nn.Parameter(tensor, state.trainable) if is_parameter else tensor
        return self.loaded[value]

    def _read(self, state: StateTensor) -> Tensor:
        if not state.in_checkpoint:
            return read_tensor(self._constants, state, "")
        stored, prefix = self._stored, self._bundle.manifest.checkpoint_prefix
        is_unused = ".original_module." in state.name  # PEFT's copy of a head that it trains
        if self._bundle.source.lora and not any(name in stored for name in state.names):
            if lora.is_factor(state.name):
                return self._new_factor(state)
            state = replace(state, names=tuple(map(lora.plain_name, state.names)))
            stored = stored.maps[-1] if isinstance(stored, collections.ChainMap) else stored
        if isinstance(stored, Initialised):
            return read_tensor(stored, replace(state, names=state.names[:1]), "")
        renamed = self._recorded.renamed
        names = [*state.names, *(renamed[name] for name in state.names if name in renamed)]
        present = checkpoints.stored_names(stored, names, prefix)
        is_missing = not present
        if state.name in self._constants and (
            is_missing or (self._may_resize_head and stored[present[0]].shape != state.shape)
        ):
            head = state.name.rpartition(".")[0] + ("" if is_missing else " of this size")
            if not is_unused:
                message = f"The weights hold no {head}, so it starts from random values."
                warnings.warn(message, AutopartWarning, stacklevel=2)
            return read_tensor(self._constants, state, "")
        # A file may hold another form under the same name, such as the transpose.
        is_foreign = isinstance(stored, Checkpoint) and not stored.is_in_model_form
        needs_rules = is_missing or (is_foreign and state.name in self._recorded.converted)
        if needs_rules and any(name in self._converted for name in state.names):
            return read_tensor(self._converted, state, "")
        return read_tensor(stored, state, prefix, renamed)

    @property
    def _may_resize_head(self) -> bool:
        """`--num-labels` is about the model's own weights. Any others must fit the bundle."""
        return self._weights is None or isinstance(self._stored, collections.ChainMap)

    def _new_factor(self, state: StateTensor) -> Tensor:
        for other in filter(lora.is_factor, self._stored):
            raise FileError(f"The weights hold {other}, and no {state.name}. Check --lora-target.")
        return lora.first_values(state.name, state.shape)

    def fill(self, stage: nn.Module) -> None:
        """Replace a stage's empty tensors with the model's own."""
        for slot in slots_of(stage):
            if slot.name not in self.value_named:
                raise FileError(
                    f"{type(stage).__name__} has a tensor {slot.name}, which the model does not."
                )
            slot.put(self.get(self.value_named[slot.name]))
