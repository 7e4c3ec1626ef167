"""Running one op of a Graph."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from autopart.compat import internals
from autopart.ir import graph
from autopart.ir.sizes import evaluate
from autopart.ops import autocast
from autopart.ops.meta_autocast import with_casts
from autopart.ops.opaque_code import run_opaque

FIRST_VARIANT = 1  # as a `VariantSet`: the one that is profiled and planned for
_PYTHON_MODULES = {"operator": operator, "math": math, "torch": torch}


@functools.cache
def resolve(target: str) -> Any:
    namespace, *path = target.split(".")
    root = _PYTHON_MODULES.get(namespace) or getattr(torch.ops, namespace)
    return functools.reduce(getattr, path, root)


def is_python(target: str) -> bool:
    """Say whether a target is arithmetic on Python numbers, whose arguments have no names."""
    return target.partition(".")[0] in _PYTHON_MODULES


def is_custom(target: str) -> bool:
    """Say whether a target is an op from outside torch, of which its name says nothing."""
    return "." in target and not target.startswith("aten.") and not is_python(target)


def written_operand(op: graph.Op) -> int:
    """Return the view that an in-place op writes through. `writes` has the whole storage."""
    names = (formal.name for formal in internals.formals(resolve(op.target)) if formal.written)
    atoms = (atom for name in names for atom in graph.atoms_of(op.arguments[name]))
    return next(atom.value for atom in atoms if isinstance(atom, graph.Ref))


def concrete(
    argument: graph.Argument,
    value_of: Callable[[int], Any],
    sizes: Mapping[str, int],
    device: torch.device,
) -> Any:
    """Return what an argument stands for in the first variant."""
    match argument:
        case graph.Ref(value):
            return value_of(value)
        case graph.Expression(text):
            return evaluate(text, sizes)
        case graph.TorchName(name):
            return getattr(torch, name)
        case graph.RunningDevice():
            return device
        case graph.Choice():
            return concrete(next(graph.atoms_of(argument, FIRST_VARIANT)), value_of, sizes, device)
        case tuple():
            return [concrete(atom, value_of, sizes, device) for atom in argument]
    return argument


def run(
    op: graph.Op, value_of: Callable[[int], Any], sizes: Mapping[str, int], device: torch.device
) -> list[Any]:
    """Run an op as the first variant does, and return what stands for each of its outputs."""
    return bound(op, value_of, sizes, device)()


def bound(
    op: graph.Op, value_of: Callable[[int], Any], sizes: Mapping[str, int], device: torch.device
) -> Callable[[], list[Any]]:
    """Return a function that does what `run` does, with the arguments worked out beforehand."""
    arguments = {name: concrete(a, value_of, sizes, device) for name, a in op.arguments.items()}
    call: Callable[[], Any]
    if op.opaque:
        if op.autocast and device.type == "meta":
            raise NotImplementedError("Autocast does not reach opaque code on the meta device.")
        call = functools.partial(run_opaque, op.opaque, arguments)
        return autocast.around(call, op.autocast, device.type)
    if op.target in (graph.EITHER, graph.GUARD):
        return lambda: list(arguments.values())[: len(op.outputs)]
    if op.target in (graph.SELECT, graph.TOTAL):
        return lambda: list(arguments.values())
    args, kwargs = (arguments.values(), {}) if is_python(op.target) else ((), arguments)
    if op.autocast and device.type == "meta":
        call = with_casts(resolve(op.target), kwargs, op.autocast)
    else:
        call = functools.partial(resolve(op.target), *args, **kwargs)
        call = autocast.around(call, op.autocast, device.type)
    if op.outputs and op.is_in_place:
        return lambda: [call(), value_of(op.writes[0])][1:]
    return (lambda: list(call())) if op.returns_list else (lambda: [call()])
