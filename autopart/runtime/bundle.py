"""Opening a bundle: its files, its modules and their tensors."""

import functools
import sys
import types
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from autopart.common import internals
from autopart.common.kept_code import importable, module_in
from autopart.common.names import dtype_named
from autopart.errors import AutopartError, AutopartWarning, FileError, first_line
from autopart.models import sources
from autopart.models.checkpoints import Checkpoint, Weights, read_tensor, stored_names
from autopart.schema import files, manifest
from autopart.schema.files import StrPath
from autopart.schema.interface import StateTensor
from autopart.schema.manifest import Manifest
from autopart.schema.plan import Plan
from autopart.schema.source import Source


class Bundle:
    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        if not (self.folder / manifest.MANIFEST_FILE).exists():
            raise FileError(
                f"{folder} is not a bundle. `autopart partition MODEL -n N -o {folder}` writes one."
            )
        self.manifest = files.read(Manifest, self.folder / manifest.MANIFEST_FILE)
        self.plan = files.read(Plan, self.folder / manifest.PLAN_FILE)
        self.interface = self.manifest.interface
        if self.plan.layout != self.manifest.layout:
            raise FileError(
                f"The cuts in {self.folder / manifest.PLAN_FILE} are not those of the stage files. "
                "Write them again, with `autopart partition MODEL --plan FILE`."
            )

    @property
    def source(self) -> Source:
        found = self.manifest
        return sources.located(
            found.source, self.folder, found.source_from_bundle, found.weights_from_bundle
        )

    def constants(self) -> Mapping[str, Tensor]:
        """Return the tensors that no checkpoint holds, and the first values of a new head."""
        path = self.folder / manifest.CONSTANTS_FILE
        is_needed = not all(tensor.in_checkpoint for tensor in self.interface.state.values())
        return Checkpoint(path) if is_needed or path.exists() else {}

    def stage(self, index: int) -> nn.Module:
        return self._build(manifest.stage_file(index), f"Stage{index}")

    def totals(self) -> nn.Module | None:
        exists = manifest.TOTALS_FILE in self.manifest.files
        return self._build(manifest.TOTALS_FILE, "Totals") if exists else None

    def pipeline(self) -> nn.Module:
        parts = [name for name in self.manifest.files if name != manifest.PIPELINE_FILE]
        modules = {Path(name).stem: self._import(name) for name in parts}
        # It imports its stages by their bare names, which every other bundle uses too.
        with importable(modules):
            return self._build(manifest.PIPELINE_FILE, "Pipeline")

    def _users_modules(self) -> dict[str, types.ModuleType]:
        """Return those that kept code needs. Where a file is gone, `import` looks as usual."""
        found = {}
        for name, (relative, absolute) in self.manifest.imports.items():
            places = (self.folder.resolve() / relative, Path(absolute))
            if file := next((file for file in places if file.is_file()), None):
                found[name] = module_in(file, name)
        return found

    def _import(self, name: str) -> types.ModuleType:
        path = self.folder / name
        module = types.ModuleType(f"autopart_{path.stem}_{uuid.uuid4().hex[:8]}")
        module.__file__ = str(path.resolve())
        sys.modules[module.__name__] = module
        try:
            # Not through the import system, whose cache can miss an edit made within a second.
            with importable(self._users_modules()):
                exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
        except Exception as error:
            raise self._broken(name, error) from error
        return module

    def _build(self, name: str, class_name: str) -> nn.Module:
        module = self._import(name)
        try:
            with torch.device("meta"):
                return getattr(module, class_name)()
        except Exception as error:
            raise self._broken(name, error) from error

    def _broken(self, name: str, error: Exception) -> FileError:
        return FileError(
            f"Cannot load {self.folder / name}: {type(error).__name__}: {first_line(error)}\n"
            "Mend the file, or write the bundle again with `autopart partition --force`."
        )


class Tensors:
    """The parameters and buffers that one process holds, each read once."""

    def __init__(self, bundle: Bundle, weights: Weights | None, device: torch.device) -> None:
        self.loaded: dict[int, Tensor] = {}
        self._bundle, self._weights, self._device = bundle, weights, device
        self.value_named = {
            name: v for v, tensor in bundle.interface.state.items() for name in tensor.names
        }

    @functools.cached_property
    def _stored(self) -> Mapping[str, Tensor]:
        source, weights = self._bundle.source, self._weights
        if isinstance(weights, nn.Module):
            return weights.state_dict()
        if isinstance(weights, Mapping):
            return weights
        if weights or source.weights:
            return Checkpoint(weights or source.weights)
        if source.kind == "object":
            raise AutopartError(
                "This bundle was made from a model in memory, so pass weights=model.state_dict()."
            )
        if source.kind == "function":
            return sources.build(source, weights=True).model.state_dict()
        return Checkpoint(source.location, source.revision)

    @functools.cached_property
    def _constants(self) -> Mapping[str, Tensor]:
        return self._bundle.constants()

    def get(self, value: int) -> Tensor:
        if value not in self.loaded:
            state = self._bundle.interface.state[value]
            tensor = (
                self._read(state).detach().to(self._device, dtype_named(state.dtype), copy=True)
            )
            self.loaded[value] = (
                nn.Parameter(tensor, state.trainable) if state.kind == "parameter" else tensor
            )
        return self.loaded[value]

    def _read(self, state: StateTensor) -> Tensor:
        prefix, stored = self._bundle.manifest.checkpoint_prefix, self._constants
        if state.in_checkpoint:
            if state.name in stored and not stored_names(self._stored, state.names, prefix):
                head = state.name.partition(".")[0]
                message = f"The weights hold no {head}, so it starts from random values."
                warnings.warn(message, AutopartWarning, stacklevel=2)
            else:
                stored = self._stored
        return read_tensor(stored, state, prefix, self._bundle.manifest.checkpoint_names)

    def fill(self, stage: nn.Module) -> None:
        """Replace a stage's empty tensors with the model's own."""
        for path, module in stage.named_modules():
            for tensors in internals.own_tensors(module):
                for key, empty in tensors.items():
                    name = f"{path}.{key}" if path else key
                    if empty is None:
                        continue
                    if name not in self.value_named:
                        raise FileError(
                            f"{type(stage).__name__} has a tensor {name}, which the model does not."
                        )
                    tensors[key] = self.get(self.value_named[name])

    def release_checkpoint(self) -> None:
        self._weights = None
        for name in ("_stored", "_constants"):
            vars(self).pop(name, None)
