"""Choosing what to keep whole."""

import contextlib
import copy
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
from autopart.capture.opaque.probing import Behaviour, Probe
from autopart.errors import CaptureError
from autopart.ir.module_paths import block_index, is_within
from autopart.ir.opaque import OpaqueCode
from autopart.ops import autocast
from autopart.ops.opaque_code import Runnable

Callee = str | type  # a module's path, or an autograd.Function


class Retrace(BaseException):
    """Ends a trace that is to be made again. A model's own `except Exception` lets it through."""


@dataclasses.dataclass
class Offer(Retrace):
    """The trace has met something that keeping one of these nested modules whole would avoid."""

    paths: list[str]
    reason: str
    axis: str = ""


@dataclasses.dataclass
class Request(Retrace):
    """Kept code has been called in a way that has yet to be probed."""

    callee: Callee
    key: Hashable
    code: OpaqueCode
    arguments: str
    operands: Operands
    training: bool
    example: dict[Any, int]


class OpaqueModules:
    def __init__(self, model: nn.Module) -> None:
        self.write_only: set[str] = set()  # attributes that `forward` sets and never reads
        self.kept: dict[str, OpaqueCode] = {}
        self.refused: dict[Callee, str] = {}
        self.for_sizes: dict[str, str] = {}  # the input axis for whose sake a module is kept
        self.fixed_anyway: set[str] = set()
        self.behaviours: dict[Hashable, Behaviour] = {}
        self.literals, self.stacks = Literals(), Stacks(model)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self._following = following_the_mode(model)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        before = copy.deepcopy((self.refused, self.for_sizes, self.fixed_anyway)), dict(self.kept)
        try:
            yield
        except CaptureError:
            (self.refused, self.for_sizes, self.fixed_anyway), self.kept = before
            raise

    def offer(self, paths: Sequence[str], reason: str, axis: str = "") -> None:
        """Raise an `Offer`, unless none of some nested modules could be kept."""
        small = [path for path in paths if not self.stacks.holds_several_layers(path)]
        untried = [
            path
            for path in small
            if path not in self.refused and not any(is_within(path, kept) for kept in self.kept)
        ]
        if untried:
            raise Offer(untried, reason, axis)

    def accept(self, offer: Offer) -> None:
        """Keep the innermost module that can be kept, and the others of its class."""
        path = next(
            (p for p in reversed(offer.paths) if self._keep(p, offer.reason, offer.axis)), None
        )
        cls = type(None if path is None else self.modules[path])
        for other, module in self.modules.items():
            if type(module) is cls and not cls.__module__.startswith("torch."):
                self._keep(other, offer.reason, offer.axis)

    def _keep(self, path: str, reason: str, axis: str) -> bool:
        module = self.modules[path]
        if path in self.refused or self.stacks.holds_several_layers(path):
            return False
        if any(is_within(path, outer) for outer in self.kept):
            return False
        try:
            if not self._following.issuperset(module.modules()):
                raise CannotBeOpaqueError("not all of it follows the model's train() and eval()")
            code = self.literals.take(
                source_to_rebuild(module, block_index(path), self.literals), reason
            )
        except CannotBeOpaqueError as error:
            self.literals.take("")
            self.refused[path] = str(error)
            return False
        self.kept = {inner: c for inner, c in self.kept.items() if not is_within(inner, path)}
        self.kept[path] = code
        self.for_sizes |= {path: axis} if axis else {}
        return True

    def refuse(self, callee: Callee, why: str) -> None:
        if isinstance(callee, str) and callee in self.for_sizes:
            self.give_up_on(self.for_sizes[callee])
            return
        self.refused[callee] = why
        self.kept.pop(str(callee), None)

    def give_up_on(self, axis: str) -> None:
        """Capture the modules that were kept so that an axis could vary, since it cannot."""
        self.fixed_anyway.add(axis)
        for path in [path for path, kept_for in self.for_sizes.items() if kept_for == axis]:
            del self.for_sizes[path]
            self.kept.pop(path, None)

    def why_not(self, paths: Sequence[str], is_on_data: bool) -> str:
        """Return a sentence on why none of some nested modules is kept whole."""
        path = next((path for path in reversed(paths) if path in self.refused), None)
        if path is not None and (is_on_data or "made-up" not in self.refused[path]):
            return f"\n{path} cannot be kept whole: {self.refused[path]}."
        if is_on_data and paths[-1] and self.stacks.holds_several_layers(paths[-1]):
            return f"\n{paths[-1]} is not kept whole, since it holds several layers."
        return ""

    def probe(self, request: Request) -> None:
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
            self.refuse(request.callee, str(error))


def state_within(module: nn.Module) -> dict[str, Tensor]:
    named = (module.named_parameters, module.named_buffers)
    return {name: tensor for each in named for name, tensor in each(remove_duplicate=False)}
