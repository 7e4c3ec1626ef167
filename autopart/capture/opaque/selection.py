"""Choosing the modules that are opaque: called as they are, and never cut."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopart.capture.model.stacks import Stacks
from autopart.capture.model.state import following_the_mode
from autopart.capture.opaque.literals import CannotBeOpaqueError, Literals
from autopart.capture.opaque.module_source import source_to_rebuild
from autopart.capture.opaque.probe_operands import Operands, probing_device, with_values
from autopart.capture.opaque.probing import Behaviour, Probe, ProbeError
from autopart.errors import CaptureError
from autopart.ir.module_paths import block_index, is_within
from autopart.ir.opaque import OpaqueCode
from autopart.ops import autocast
from autopart.ops.opaque_code import Runnable

Callee = str | type  # a module's path, or an autograd.Function


class Retrace(BaseException):
    """Ends a trace that is to be made again. A model's own `except Exception` lets it through."""


@dataclasses.dataclass
class OpaqueNeeded(Retrace):
    """The trace has met something that it would avoid if one of these modules were opaque."""

    paths: list[str]  # each inside the one before
    reason: str
    axis: str = ""


@dataclasses.dataclass
class ProbeNeeded(Retrace):
    """Opaque code has been called in a way that has yet to be probed."""

    callee: Callee
    key: Hashable
    code: OpaqueCode
    arguments: str
    operands: Operands
    training: bool
    example: dict[Any, int]


class OpaqueModules:
    """Which of a model's modules are opaque, and what probing has shown. It outlives a trace."""

    def __init__(self, model: nn.Module) -> None:
        self.write_only: set[str] = set()  # attributes that `forward` sets and never reads
        self.chosen: dict[str, OpaqueCode] = {}  # by path
        self.refused: dict[Callee, CannotBeOpaqueError] = {}
        self.for_sizes: dict[str, str] = {}  # the input axis for whose sake a module is opaque
        self.fixed_anyway: set[str] = set()  # the axes that no opaque module would let vary
        # Where the model's code makes a list of a tensor: the file's globals, and the builtin.
        self.listing: list[tuple[dict[str, Any], type]] = []
        self.behaviours: dict[Hashable, Behaviour] = {}
        self.literals, self.stacks = Literals(), Stacks(model)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self._following = following_the_mode(model)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        before = dict(self.refused), dict(self.for_sizes), set(self.fixed_anyway), dict(self.chosen)
        try:
            yield
        except CaptureError:
            self.refused, self.for_sizes, self.fixed_anyway, self.chosen = before
            raise

    def offer(self, paths: Sequence[str], reason: str, axis: str = "") -> None:
        """Raise `OpaqueNeeded`, unless none of some nested modules could be opaque."""
        if untried := list(filter(self._is_candidate, paths)):
            raise OpaqueNeeded(untried, reason, axis)

    def _is_candidate(self, path: str) -> bool:
        is_covered = any(is_within(path, outer) for outer in self.chosen)
        return not (path in self.refused or self.stacks.holds_several_layers(path) or is_covered)

    def accept(self, needed: OpaqueNeeded) -> None:
        """Make the innermost module opaque that can be, and the others of its class."""
        path = next((p for p in reversed(needed.paths) if self._make_opaque(p, needed)), None)
        cls = type(None if path is None else self.modules[path])
        for other, module in self.modules.items():
            if type(module) is cls and not cls.__module__.startswith("torch."):
                self._make_opaque(other, needed)

    def _make_opaque(self, path: str, needed: OpaqueNeeded) -> bool:
        module = self.modules[path]
        if not self._is_candidate(path):
            return False
        try:
            if not self._following.issuperset(module.modules()):
                raise CannotBeOpaqueError("not all of it follows the model's train() and eval()")
            source = source_to_rebuild(module, block_index(path), self.literals)
        except CannotBeOpaqueError as error:
            self.literals.take("")
            self.refused[path] = error
            return False
        self.chosen = {inner: c for inner, c in self.chosen.items() if not is_within(inner, path)}
        self.chosen[path] = self.literals.take(source, needed.reason)
        if needed.axis:
            self.for_sizes[path] = needed.axis
        return True

    def refuse(self, callee: Callee, why: CannotBeOpaqueError) -> None:
        if isinstance(callee, str) and callee in self.for_sizes:
            self.give_up_on(self.for_sizes[callee])
            return
        self.refused[callee] = why
        self.chosen.pop(str(callee), None)

    def give_up_on(self, axis: str) -> None:
        """Capture the modules that were made opaque so that an axis could vary, since it cannot."""
        self.fixed_anyway.add(axis)
        for path in [path for path, own in self.for_sizes.items() if own == axis]:
            del self.for_sizes[path]
            self.chosen.pop(path, None)

    def why_not(self, paths: Sequence[str], is_on_data: bool) -> str:
        """Return a sentence on why none of some nested modules is opaque."""
        path = next((path for path in reversed(paths) if path in self.refused), None)
        if path is not None and (is_on_data or not isinstance(self.refused[path], ProbeError)):
            return f"\nAs an opaque module, {path} cannot be kept whole: {self.refused[path]}."
        if is_on_data and paths[-1] and self.stacks.holds_several_layers(paths[-1]):
            return f"\n{paths[-1]} is not kept whole, since it holds several layers."
        return ""

    def probe(self, request: ProbeNeeded) -> None:
        """Build the code again and run it, and note how it behaves or why it is refused."""
        path = request.callee if isinstance(request.callee, str) else None
        state = {} if path is None else state_within(self.modules[path])
        with torch.random.fork_rng():
            torch.manual_seed(0)
            real = {name: with_values(tensor) for name, tensor in state.items()}
        try:
            try:
                runnable = Runnable(request.code, path, request.training)
            except Exception as error:
                raise CannotBeOpaqueError(f"it cannot be built again: {error}") from error
            module = runnable.callee if isinstance(runnable.callee, nn.Module) else nn.Module()

            def run(tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
                with autocast.Autocast(request.operands.autocast, probing_device()):
                    return runnable.call(request.arguments, tensors, numbers, real)

            behaviour = Probe(run, module, real, request.operands).behaviour(request.example)
            if not behaviour.results:
                raise CannotBeOpaqueError("it returns no tensor")
            self.behaviours[request.key] = behaviour
        except CannotBeOpaqueError as error:
            self.refuse(request.callee, error)


def state_within(module: nn.Module) -> dict[str, Tensor]:
    named = (module.named_parameters, module.named_buffers)
    return {name: tensor for each in named for name, tensor in each(remove_duplicate=False)}
