"""Setting aside, for one capture, what a training loop has put on a model or around its call."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from autopart.compat.versions import relying_on

with relying_on("torch"):
    from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
    from torch.utils._python_dispatch import _disable_current_modes

Hook = Callable[..., Any]
# The local functions that Transformers and PEFT register, for the sake of reentrant checkpointing.
_INPUT_GRADIENT_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")


def hooks_of(module: nn.Module) -> list[Hook]:
    """Return a module's hooks of every kind, except those that change no result."""
    return [
        hook
        for hooks in _hook_tables(module)
        for hook in hooks.values()
        if not _only_asks_for_gradient(hook)
    ]


def _hook_tables(module: nn.Module) -> tuple[dict[int, Hook], ...]:
    forward = module._forward_pre_hooks, module._forward_hooks
    return *forward, module._backward_pre_hooks, module._backward_hooks


def _only_asks_for_gradient(hook: Hook) -> bool:
    library = (getattr(hook, "__module__", None) or "").partition(".")[0]
    is_known = getattr(hook, "__name__", "") in _INPUT_GRADIENT_HOOKS
    return is_known and library in ("transformers", "peft", "trl")


def without_own_hooks(
    model: nn.Module, but: Container[Hook] = ()
) -> contextlib.AbstractContextManager[None]:
    """Remove the hooks that run even if `forward` is replaced: the model's, and its parameters'."""
    of_parameters = (parameter._backward_hooks or {} for parameter in model.parameters())
    return _without([*_hook_tables(model), *of_parameters], lambda hook: hook not in but)


def without_input_gradient_hooks(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Remove those of `enable_input_require_grads`, which the stages have no need of."""
    return _without((each._forward_hooks for each in model.modules()), _only_asks_for_gradient)


@contextlib.contextmanager
def _without(tables: Iterable[Any], is_unwanted: Callable[[Hook], bool]) -> Iterator[None]:
    before = [(table, dict(table)) for table in tables if table]
    try:
        for table, hooks in before:
            for key in (key for key, hook in hooks.items() if is_unwanted(hook)):
                del table[key]
        yield
    finally:
        for table, hooks in before:
            table.clear()
            table.update(hooks)


@contextlib.contextmanager
def outside_callers_modes() -> Iterator[None]:
    """Leave this thread's modes, such as a FLOP counter's, which a trace would take in for good."""
    with contextlib.ExitStack() as stack:
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # A checkpoint or an offloader around the call must not see what a capture's trials save.
        saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        stack.enter_context(saving)
        yield
