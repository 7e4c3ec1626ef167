"""Finding the helper functions and methods that could be opaque where no module can.

A stack's own `forward` may call one to work out positions or windows from its inputs' values.
"""

import dataclasses
import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn

from autopart.capture.opaque.literals import CannotBeOpaqueError, Literals
from autopart.compat import internals
from autopart.compat.code_origin import is_model_code

_SETTERS = {"setattr", "register_buffer"}


@dataclasses.dataclass(frozen=True)
class Helper:
    """A function at the top level of a file, or a method of a module's class."""

    name: str
    function: Callable[..., Any]
    owner: type[nn.Module] | None
    scopes: tuple[dict[str, Any], ...]  # the globals in which a function is looked up

    @property
    def key(self) -> str:
        """What stands for it among the paths of modules."""
        return f"{self.function.__module__}:{self.function.__qualname__}"

    @property
    def takes_self(self) -> bool:
        return self.owner is not None and inspect.isfunction(
            inspect.getattr_static(self.owner, self.name)
        )

    def expression(self, literals: Literals) -> str:
        if self.owner is None:
            return literals.imported(self.function)
        if any(map(sets_attributes, _reachable(self.owner, self.name))):
            raise CannotBeOpaqueError("it sets an attribute")
        return f"{literals.imported(self.owner, 'Original')}.{self.name}"

    def attributes_read(self, module: nn.Module) -> dict[str, Any]:
        """Return all of a module that the method may need, which is then passed as `self`."""
        codes = list(_reachable(type(module), self.name))
        names = {n for code in codes for n in (*code.co_names, *code.co_consts) if type(n) is str}
        if names & internals.own_modules(module).keys():
            raise CannotBeOpaqueError("it uses a module")
        parameters, buffers = internals.own_tensors(module)
        held = parameters | buffers | vars(module)
        return {
            name: getattr(module, name)
            for name in sorted(names & held.keys())
            if not inspect.isfunction(getattr(type(module), name, None))  # a stand-in
        }


def helpers_among(frames: Iterable[FrameType]) -> list[Helper]:
    """Return the helpers that some frames are running, in the same order."""
    frames = [frame for frame in frames if is_model_code(frame.f_code.co_filename)]
    scopes = {id(frame.f_globals): frame.f_globals for frame in frames}.values()
    found = []
    for frame in frames:
        *outer, name = frame.f_code.co_qualname.split(".")
        owner = frame.f_globals.get(outer[0]) if len(outer) == 1 else None
        is_method = isinstance(owner, type) and issubclass(owner, nn.Module)
        if (outer and not is_method) or name == "forward" or name.startswith("__"):
            continue
        function = getattr(owner, name, None) if outer else frame.f_globals.get(name)
        if inspect.isfunction(function) and _code_of(function) is frame.f_code:
            found.append(Helper(name, function, owner, tuple(scopes)))
    return found


def methods_of(cls: type) -> Iterator[CodeType]:
    """Yield the code of all that a class defines beyond `nn.Module`, apart from `__init__`."""
    for base in cls.__mro__:
        for name, item in vars(base).items() if base not in nn.Module.__mro__ else ():
            if name != "__init__" and (code := _code_of(item)):
                yield code


def sets_attributes(code: CodeType) -> bool:
    stores = any(step.opname == "STORE_ATTR" for step in dis.get_instructions(code))
    return stores or not _SETTERS.isdisjoint(code.co_names)


def _code_of(item: Any) -> CodeType | None:
    function = item.fget if isinstance(item, property) else item
    is_function = inspect.isfunction(function) or isinstance(function, staticmethod)
    return getattr(inspect.unwrap(function), "__code__", None) if is_function else None  # type: ignore[arg-type]


def _reachable(cls: type, name: str) -> Iterator[CodeType]:
    """Yield the code of a method, and of the others of its class that it names."""
    seen, codes = {name}, [_code_of(inspect.getattr_static(cls, name))]
    for code in filter(None, codes):
        yield code
        codes += filter(inspect.iscode, code.co_consts)
        for other in sorted(set(code.co_names) - seen - set(dir(nn.Module))):
            seen.add(other)
            codes.append(_code_of(inspect.getattr_static(cls, other, None)))
