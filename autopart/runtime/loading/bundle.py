"""Opening a bundle: its files and its modules."""

import contextlib
import functools
import sys
import types
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from autopart.errors import FileError, InputError, first_line
from autopart.frontend import sources
from autopart.frontend.checkpoints import Checkpoint
from autopart.ir import files, manifest
from autopart.ir.files import StrPath
from autopart.ir.generation import DECODE_FOLDER
from autopart.ir.model_source import Source
from autopart.kernels.standalone_calls import TENSOR_PARALLEL
from autopart.ops.opaque_code import importable, module_in
from autopart.ops.recomputed_ops import recompute_marked_ops
from autopart.pysource.module_lines import UNLOADED
from autopart.solve.stored import read_bundle

if TYPE_CHECKING:
    from autopart.runtime.compiler.stage_compiler import StageCompiler


class Bundle:
    """A folder that `partition` wrote. It builds the stages, with tensors on the meta device."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        self.manifest, self.plan = read_bundle(self.folder)
        self.interface = self.manifest.interface
        self.tensor_mesh: Any = None  # the DeviceMesh that stage files get as they are imported

    @property
    def source(self) -> Source:
        found = self.manifest
        return sources.located(
            found.source, self.folder, found.source_from_bundle, found.weights_from_bundle
        )

    @functools.cached_property
    def skeleton(self) -> Any:
        """The Transformers model without weights or `--lora`, or None for one of another kind."""
        if (recorded := self.manifest.pretrained) is None:
            return None
        from autopart.frontend import skeleton

        plain = replace(recorded, adapter_config=None) if self.source.lora else recorded
        return skeleton.build(plain, self.source)

    def check_runs_forward(self) -> None:
        if self.plan.generation:
            raise InputError(
                "This bundle was made with --generate, and serves only `generate`, `autopart run`, "
                "`verify` and `bench`. For anything else, partition without that flag."
            )

    def constants(self) -> Mapping[str, Tensor]:
        """Return the tensors that no checkpoint holds, and the first values of a new head."""
        path = self.folder / manifest.CONSTANTS_FILE
        is_needed = not all(tensor.in_checkpoint for tensor in self.interface.state.values())
        return Checkpoint(path) if is_needed or path.exists() else {}

    def fingerprint(self) -> bytes:
        """Return what ranks compare. An edit to a stage file counts, but not its white space."""
        paths = [self.folder / name for name in self.manifest.files]
        paths += sorted(self.folder.glob(f"{DECODE_FOLDER}/*.py"))
        code = [path.read_bytes().split() for path in paths if path.exists()]
        return files.digest([self.plan, self.interface, code]).encode()

    def stage(self, index: int) -> nn.Module:
        stage = self._build(manifest.stage_file(index), f"Stage{index}")
        self._as_planned(stage, index)
        return stage

    def totals(self) -> nn.Module | None:
        exists = manifest.TOTALS_FILE in self.manifest.files
        return self._build(manifest.TOTALS_FILE, "Totals") if exists else None

    def pipeline(self) -> nn.Module:
        parts = [name for name in self.manifest.files if name != manifest.PIPELINE_FILE]
        modules = {Path(name).stem: self._import(name) for name in parts}
        # It imports its stages by their bare names, which every other bundle uses too.
        with importable(modules):
            pipeline = self._build(manifest.PIPELINE_FILE, "Pipeline")
        numbers = {f"Stage{index}": index for index in range(len(self.plan.stages))}
        for child in pipeline.children():
            if type(child).__name__ in numbers:
                self._as_planned(child, numbers[type(child).__name__])
        return pipeline

    @functools.cached_property
    def _compiler(self) -> "StageCompiler":
        from autopart.runtime.compiler.stage_compiler import StageCompiler

        return StageCompiler()

    def _as_planned(self, stage: nn.Module, index: int) -> None:
        if self.plan.stages[index].recomputed_ops:
            recompute_marked_ops(stage)
        if self.plan.compiled:
            planned = self.plan.stages[index]
            apart = {*planned.recomputed_blocks, *planned.sharded_blocks}
            self._compiler.compile(stage, self.manifest.stages[index].opaque_modules, apart)

    def _users_modules(self) -> dict[str, types.ModuleType]:
        """Return the modules that opaque code imports. `import` finds any whose file is gone."""
        found = {}
        for name, (relative, absolute) in self.manifest.imports.items():
            candidates = (self.folder.resolve() / relative, Path(absolute))
            if file := next((file for file in candidates if file.is_file()), None):
                found[name] = module_in(file, name)
        return found

    def _import(self, name: str) -> types.ModuleType:
        path = self.folder / name
        module = types.ModuleType(f"autopart_{path.stem}_{uuid.uuid4().hex[:8]}")
        module.__file__ = str(path.resolve())
        sys.modules[module.__name__] = module
        # Not through the import system, whose cache can miss an edit made within a second.
        with self._blaming(name), importable(self._users_modules()):
            text = path.read_bytes()
            exec(compile(text, module.__file__, "exec"), vars(module))
        if self.plan.tensor_parallel > 1 and TENSOR_PARALLEL in vars(module):
            vars(module)[TENSOR_PARALLEL].mesh = self.tensor_mesh
        if self.plan.compiled:
            self._compiler.definitions.add(module, text)
        return module

    def _build(self, name: str, class_name: str) -> nn.Module:
        module = self._import(name)
        with self._blaming(name), torch.device("meta"):
            built = getattr(module, class_name)()
        # The runtime puts each tensor in its place itself. Older stage files keep no such set.
        for part in (built, *built.children()):
            vars(part).get(UNLOADED, set()).clear()
        return built

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise FileError(
                f"Cannot load {self.folder / name}: {type(error).__name__}: {first_line(error)}\n"
                "Mend the file, or write the bundle again with `autopart partition --force`."
            ) from error
