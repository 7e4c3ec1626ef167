"""Every use of torch's private API, each for something that nothing public offers."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from autopart.compat.versions import relying_on
from autopart.ops.autocast import state_on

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
    "tree_leaves",
    "tree_map",
]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
REQUIRED = object()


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
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storage_key(tensor: Tensor) -> int:
    """Identify a tensor's storage. `data_ptr` cannot: it is zero on the meta device."""
    return tensor.untyped_storage()._cdata


def version(tensor: Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return tensor._version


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


def hook_count(module: torch.nn.Module) -> int:
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks)


def drop_forward_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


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


class _FirstCall(TorchFunctionMode):
    """Has another function answer the first call of an operator."""

    def __init__(self, operator: Any, answer: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._operator, self._answer = operator, answer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self._operator:
            return func(*args, **kwargs or {})
        self._operator = None
        return self._answer(args, kwargs or {})


class OpWatcher:
    """Sees each op that `torch.export` records, and remembers the shapes that ops give.

    Working out symbolic shapes is most of an export's time, and a deep model asks the same
    questions in every block.
    """

    def __init__(
        self, on_op: Callable[[fx.Node, list[Tensor], list[int | None]], None], most_nesting: int
    ) -> None:
        """`on_op` gets the node, its tensor operands, and the operand that each result views."""
        self.inside_op = False
        self._on_op, self._most_nesting = on_op, most_nesting
        self._tracer: Any = None
        self._answers: dict[Hashable, tuple[Any, list[int | None]]] = {}

    def node_of(self, tensor: Tensor) -> fx.Node | None:
        tracer = self._tracer
        slot = proxy_tensor.get_proxy_slot(tensor, tracer, None) if tracer else None
        return slot.proxy.node if slot else None

    def watch(self, inputs: list[Any]) -> None:
        """Call this from within a trace. It changes only objects that belong to that trace."""
        mode: Any = proxy_tensor.get_proxy_mode()
        record, self._tracer = mode.__torch_dispatch__, mode.tracer
        # Both cost more than they give here.
        inputs[0].fake_mode.cache_enabled = mode.tracer.record_stack_traces = False

        def watched(_: Any, operator: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
            if self.inside_op or not is_operator(operator) or operator.namespace == "prim":
                return record(operator, kinds, args, kwargs)
            views: list[list[int | None]] = []

            def answer(args: Any, kwargs: Any) -> Any:
                result, viewed = self._answer(operator, args, kwargs)
                views.append(viewed)
                return result

            self.inside_op = True
            try:
                with _FirstCall(operator, answer):
                    result = record(operator, kinds, args, kwargs)
            finally:
                self.inside_op = False
            nodes = (node for node in reversed(mode.tracer.graph.nodes) if node.target is operator)
            if views and (node := next(nodes, None)):  # a constant's `item` leaves none
                self._on_op(node, tensors_in((args, kwargs)), views[0])
            return result

        mode.__torch_dispatch__ = types.MethodType(watched, mode)

    def _answer(self, operator: Any, args: Any, kwargs: Any) -> tuple[Any, list[int | None]]:
        operands = tensors_in((args, kwargs))
        writes = any(formal.written for formal in formals(operator))
        reusable = not writes and all(map(has_no_values, operands))
        modes = torch.is_grad_enabled(), state_on("cpu")
        key = (operator, modes, _describe(args), _describe(kwargs))
        if not reusable or key not in self._answers:
            # Handles are leaves, and autograd would refuse to let one be written to.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not writes):
                result = operator(*args, **kwargs)
            sizes = (size for item in tensors_in(result) for size in item.shape)
            if any(
                _nesting(expression_of(s)) > self._most_nesting
                for s in sizes
                if isinstance(s, SYMBOLIC)
            ):
                raise OverflowError("the symbolic sizes grow too intricate to follow")
            storages = [storage_key(operand) for operand in operands]
            viewed = [
                storages.index(storage_key(item)) if storage_key(item) in storages else None
                for item in tensors_in(result)
            ]
            if not reusable or not all(map(_has_known_shape, tree_leaves(result))):
                return result, viewed
            self._answers[key] = result, viewed
        result, viewed = self._answers[key]
        return tree_map(_new_handle, result), viewed


@functools.lru_cache(maxsize=4096)
def _nesting(expression: Any) -> int:
    """Return how deep the roundings in a size go. The time to simplify it explodes with that."""
    return expression.is_Function + max(map(_nesting, expression.args), default=0)


def _describe(item: Any) -> Hashable:
    if isinstance(item, Tensor):
        layout = _describe((*item.shape, *item.stride(), item.storage_offset()))
        return item.dtype, item.requires_grad, layout
    if isinstance(item, SYMBOLIC):
        return expression_of(item)
    if isinstance(item, dict):
        return _describe(list(item.items()))
    if isinstance(item, list | tuple):
        return tuple(map(_describe, item))
    return item if type(item) is int else repr(item)


def _has_known_shape(item: Any) -> bool:
    if not isinstance(item, FakeTensor) or item.constant is not None:
        return False
    return all(example_value(size) is not None for size in item.shape)


def _new_handle(tensor: FakeTensor) -> Tensor:
    """Return another tensor object of the same description, without any symbolic arithmetic."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        handle = Tensor._make_subclass(
            FakeTensor,
            tensor,
            tensor.requires_grad,
            dispatch_device=True,
            device_for_backend_keys=tensor.device,
        )
        handle.__dict__.update(tensor.__dict__)
    return handle
