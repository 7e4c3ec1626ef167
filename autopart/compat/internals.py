"""Small uses of torch's private API, each for something that nothing public offers."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopart.compat.versions import relying_on

with relying_on("torch"):
    from torch._library.custom_ops import OPDEFS
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.fx.experimental import proxy_tensor
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map
    from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "PythonPrinter",
    "TorchDispatchMode",
    "proxy_tensor",
    "tree_leaves",
    "tree_map",
]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
REQUIRED = object()
# Transformers sets this on a model once it has hooked the layers whose outputs a call may ask for.
HOOKED_BY_TRANSFORMERS = "_output_capturing_hooks_installed"


class Formal(NamedTuple):
    """One argument in an operator's schema."""

    name: str
    default: Any
    keyword_only: bool
    written: bool
    type_name: str


@functools.cache
def formals(operator: Any) -> tuple[Formal, ...]:
    return tuple(
        Formal(
            argument.name,
            argument.default_value if argument.has_default_value() else REQUIRED,
            argument.kwarg_only,
            argument.alias_info is not None and argument.alias_info.is_write,
            str(argument.real_type),
        )
        for argument in operator._schema.arguments
    )


def defining_module(target: str) -> str | None:
    """Return the module whose import registers a custom op, if it was written in Python."""
    namespace, name, *_ = target.split(".")
    definition = OPDEFS.get(f"{namespace}::{name}")
    return definition._init_fn.__module__ if definition else None


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) in (tuple, list, dict):  # as nearly all are, and pytree is slow
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items if type(item) is not int for tensor in tensors_in(item)]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storage_key(tensor: Tensor) -> int:
    """Identify a tensor's storage. `data_ptr` cannot: it is zero on the meta device."""
    return tensor.untyped_storage()._cdata


def version(tensor: Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return tensor._version


def keeping_versions(tensors: Iterable[Tensor]) -> Any:
    """Return a scope whose changes to some tensors autograd does not count."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors))


def count_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it is stepped before its optimizer."""
    optimizer._opt_called = True


def without_function_modes() -> Any:
    """Return a scope in which no `TorchFunctionMode` sees a call."""
    return torch._C.DisableTorchFunction()


def has_no_values(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is None


def has_kernel(operator: Any, backend: str) -> bool:
    explicit = "CompositeExplicitAutograd"
    keys = (backend, explicit, f"{explicit}NonFunctional", "CompositeImplicitAutograd")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in keys)


def is_autocast_op(operator: Any) -> bool:
    """Say whether some device's autocast casts an op's operands."""
    keys = ("AutocastCUDA", "AutocastCPU")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in keys)


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a module's own parameters and buffers, as dicts that can be written to."""
    return module._parameters, module._buffers


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's children, as a dict that can be written to and keeps repeated ones."""
    return module._modules


def is_saved(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(item: torch.nn.Module | Tensor) -> bool:
    return bool(item._backward_hooks or getattr(item, "_backward_pre_hooks", None))


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def is_inside_custom_function() -> bool:
    """`enable_grad` hides that an `autograd.Function` is running, but forward mode stays off."""
    return not torch._C._is_fwd_grad_enabled()


def shares_storage(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and that handle


def allocations(profiler: Any) -> list[int]:
    """Return the CPU allocations that a profiler saw, in order, with frees as negative sizes.

    Its public list of events adds them up by op, and takes longer to build than the step.
    """
    events = (event for event in profiler.kineto_results.events() if event.name() == "[memory]")
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def expression_of(number: Any) -> Any:
    """Return the sympy expression behind a symbolic number."""
    return number.node.expr


def example_value(number: Any) -> int | None:
    """Return what a size was in the traced example, unless it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def recorded_guards(size: Any) -> tuple[list[Any], dict[Any, Any]]:
    """Return the conditions that a trace assumed, and the symbols that it found to be equal."""
    environment = size.node.shape_env
    return [guard.expr for guard in environment.guards], dict(environment.replacements)


def autocast_settings(region: Any) -> tuple[str, torch.dtype, bool]:
    """Return the type of device and the dtype of a `torch.autocast`, and whether it is enabled."""
    return region.device, region.fast_dtype, region._enabled
