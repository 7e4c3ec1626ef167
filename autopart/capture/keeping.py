"""Choosing what to keep whole, and standing in for it during a trace."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, nn

from autopart.capture import markers
from autopart.capture.blueprints import blueprint
from autopart.capture.literals import Literals, NotKeepableError
from autopart.capture.probing import Behaviour, Operands, Probe, tensors_by_accessor
from autopart.capture.stacks import Stacks
from autopart.capture.state import following_the_mode
from autopart.common import internals
from autopart.common.batches import map_leaves
from autopart.common.kept_code import Runnable
from autopart.common.names import is_identifier, is_within, quoted
from autopart.errors import CaptureError
from autopart.schema.kept import KeptCode, Whole, block_index

Callee = str | type  # a module's path, or an autograd.Function
_ANY_COUNT = 4  # stands for a number that depends on the data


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
    code: KeptCode
    arguments: str
    operands: Operands
    training: bool
    example: dict[Any, int]


class Keeper:
    def __init__(self, model: nn.Module) -> None:
        self.kept: dict[str, KeptCode] = {}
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
                raise NotKeepableError("not all of it follows the model's train() and eval()")
            code = self.literals.take(blueprint(module, block_index(path), self.literals), reason)
        except NotKeepableError as error:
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

    def why_not(self, paths: Sequence[str]) -> str:
        """Return a sentence on why none of some nested modules is kept whole."""
        path = next((path for path in reversed(paths) if path in self.refused), None)
        return "" if path is None else f"\n{path} cannot be kept whole: {self.refused[path]}."

    def probe(self, request: Request) -> None:
        path = request.callee if isinstance(request.callee, str) else None
        device = "cuda" if torch.cuda.is_available() else "cpu"
        state = {} if path is None else state_within(self.modules[path])
        with torch.random.fork_rng():
            torch.manual_seed(0)
            real = {name: _with_values(tensor, device) for name, tensor in state.items()}
        try:
            try:
                runnable = Runnable(request.code, path, request.training)
            except Exception as error:
                raise NotKeepableError(f"it cannot be built again: {error}") from error
            module = runnable.callee if isinstance(runnable.callee, nn.Module) else nn.Module()
            run = functools.partial(runnable.call, request.arguments, state=real)
            behaviour = Probe(run, module, real, request.operands).behaviour(request.example)
            if not behaviour.results:
                raise NotKeepableError("it returns no tensor")
            self.behaviours[request.key] = behaviour
        except NotKeepableError as error:
            self.refuse(request.callee, str(error))


def state_within(module: nn.Module) -> dict[str, Tensor]:
    named = (module.named_parameters, module.named_buffers)
    return {name: tensor for each in named for name, tensor in each(remove_duplicate=False)}


def _with_values(tensor: Tensor, device: str) -> Tensor:
    if not tensor.is_meta:
        return tensor.detach().to(device, copy=True)
    empty = torch.zeros_like(tensor, device=device)
    return (
        empty.normal_(std=tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 1)
        if empty.is_floating_point()
        else empty
    )


class StandIns:
    """Within one trace, turns each call of kept code into a marker with the right results."""

    def __init__(self, keeper: Keeper) -> None:
        self.wholes: list[tuple[Whole, frozenset[str]]] = []  # each with the buffers it writes
        self.inputs: list[Any] = []  # the symbolic sizes of the trace's inputs
        self.rows: list[Any] = []  # those of them that count rows
        self._keeper = keeper

    @contextlib.contextmanager
    def standing_in(
        self, current_path: Callable[[], str], is_inside_op: Callable[[], bool]
    ) -> Iterator[None]:
        real_apply = vars(torch.autograd.Function)["apply"].__func__

        def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
            if is_inside_op():  # a custom op's own backward, which stays with the op
                return real_apply(cls, *args, **kwargs)
            try:
                if cls in self._keeper.refused:
                    raise NotKeepableError(self._keeper.refused[cls])
                name = self._keeper.literals.imported(cls)
                code = self._keeper.literals.take(f"{name}.apply", "it has its own backward")
                return self._call(cls, code, args, kwargs)
            except NotKeepableError as error:
                raise CaptureError(
                    f"{cls.__name__} is a torch.autograd.Function, and its own backward would be "
                    f"lost: {error}. If it comes from gradient checkpointing, turn that off."
                ) from error

        def forward(path: str, /, *args: Any, **kwargs: Any) -> Any:
            try:
                if self._keeper.modules[current_path()] is not self._keeper.modules[path]:
                    raise NotKeepableError("it is called from outside the module that holds it")
                return self._call(current_path(), self._keeper.kept[path], args, kwargs)
            except NotKeepableError as error:
                self._keeper.refuse(path, str(error))
                raise Retrace from error

        with contextlib.ExitStack() as stack:
            stack.enter_context(
                mock.patch.object(torch.autograd.Function, "apply", classmethod(apply))
            )
            for path in list(self._keeper.kept):
                module = self._keeper.modules[path]
                stand_in = functools.wraps(module.forward)(functools.partial(forward, path))
                stack.enter_context(mock.patch.dict(vars(module), forward=stand_in))
            yield

    def _call(self, callee: Callee, code: KeptCode, args: Any, kwargs: Mapping[str, Any]) -> Any:
        path = callee if isinstance(callee, str) else None
        module = nn.Module() if path is None else self._keeper.modules[path]
        tensors: list[Tensor] = []
        numbers: list[Any] = []
        try:
            texts = [self._written(item, tensors, numbers) for item in args]
            for name, item in kwargs.items():
                text = self._written(item, tensors, numbers)
                texts.append(
                    f"{name}={text}"
                    if is_identifier(name)
                    else f"**{{{{{_escaped(quoted(name))}: {text}}}}}"
                )
        finally:
            more = self._keeper.literals.take("")
        code = KeptCode(
            code.expression,
            tuple(dict.fromkeys(code.definitions + more.definitions)),
            tuple(dict.fromkeys(code.imports + more.imports)),
            code.reason,
        )
        arguments, (operands, example) = ", ".join(texts), self._described(tensors, numbers)
        formals = inspect.signature(module.forward).parameters
        named = dict(zip(formals, args, strict=False)) | dict(kwargs)
        masks = {id(item) for name, item in named.items() if "mask" in name}
        operands = operands._replace(
            masks=frozenset(i for i, t in enumerate(tensors) if id(t) in masks)
        )
        key = (code, arguments, operands, module.training)
        if (behaviour := self._keeper.behaviours.get(key)) is None:
            raise Request(callee, key, code, arguments, operands, module.training, example)

        for size in self.inputs:
            if internals.expression_of(size) in behaviour.fixed:
                int(size)  # which fixes it in the trace
        for group in behaviour.equal:
            linked = [size for size in self.inputs if internals.expression_of(size) in group]
            for size in linked[1:]:
                bool(size == linked[0])  # likewise
        sizes: list[Any] = [size for tensor in tensors for size in tensor.shape]
        sizes += [number for number in numbers if isinstance(number, torch.SymInt)]
        like = [
            torch.empty([rule(sizes) for rule in rules], dtype=dtype)
            for dtype, rules in behaviour.results.values()
        ]
        state = state_within(module)
        whole = Whole(
            code,
            path,
            arguments,
            tuple(behaviour.results),
            tuple(state),
            behaviour.mixes_rows,
            behaviour.decides,
            behaviour.has_shortcuts,
        )
        self.wholes.append((whole, behaviour.written))
        tracks = torch.is_grad_enabled()
        with torch.enable_grad():  # or the module's tensors would be replaced with detached ones
            made = markers.whole(len(self.wholes) - 1, tensors, numbers, [*state.values()], like)
        results = iter(made if tracks else [tensor.detach() for tensor in made])
        assert len(tensors_by_accessor(behaviour.output)) == len(made)
        return map_leaves(lambda _, leaf: None if leaf is None else next(results), behaviour.output)

    def _written(self, item: Any, tensors: list[Tensor], numbers: list[Any]) -> str:
        """Return an argument as source, with a field for each tensor and symbolic number."""

        def inner(child: Any) -> str:
            return self._written(child, tensors, numbers)

        if isinstance(item, Tensor):
            tensors.append(item)
            return f"{{tensors[{len(tensors) - 1}]}}"
        if isinstance(item, internals.SYMBOLIC):
            numbers.append(item)
            return f"{{numbers[{len(numbers) - 1}]}}"
        if type(item) in (tuple, torch.Size):
            return f"({', '.join(map(inner, item))}{',' * (len(item) == 1)})"
        if type(item) is list:
            return f"[{', '.join(map(inner, item))}]"
        if type(item) is dict:
            return "{{ " + ", ".join(f"{inner(k)}: {inner(v)}" for k, v in item.items()) + " }}"
        try:
            return _escaped(self._keeper.literals.of(item))
        except NotKeepableError as error:
            raise NotKeepableError(f"it takes a {type(item).__name__}, and {error}") from error

    def _described(
        self, tensors: list[Tensor], numbers: list[Any]
    ) -> tuple[Operands, dict[Any, int]]:
        def expression(size: Any) -> Any:
            return sympy.Integer(size) if isinstance(size, int) else internals.expression_of(size)

        known = {internals.expression_of(s): internals.example_value(s) or 1 for s in self.inputs}
        shapes = tuple((t.dtype, tuple(map(expression, t.shape))) for t in tensors)
        stand_ins = {torch.SymBool: True, torch.SymFloat: 0.5}
        described = Operands(
            shapes, tuple(stand_ins.get(type(n)) or expression(n) for n in numbers), frozenset()
        )
        symbols = sorted({s for size in described.sizes for s in size.free_symbols}, key=str)
        rows = {*map(internals.expression_of, self.rows)}
        rows |= {
            s for _, shape in shapes for size in shape for s in size.free_symbols
        } - known.keys()
        example = {symbol: known.get(symbol, _ANY_COUNT) for symbol in symbols}
        return described._replace(rows=frozenset(rows & example.keys())), example


def _escaped(source: str) -> str:
    return source.replace("{", "{{").replace("}", "}}")
