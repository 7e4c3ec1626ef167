"""Every use of the private API behind `torch.compile`, which is slow to import."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, _inductor, fx, nn
from torch._dynamo import config as dynamo_config
from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import ShortenTraceback as CompilerFailure
from torch._functorch import config as autograd_config
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

__all__ = ["CompilerFailure"]

_NO_LIMIT = 2**30


@contextlib.contextmanager
def tracing_settings() -> Iterator[None]:
    """Never fall back to eager code, notice hooks, and always pick the same graph for a call.

    By default the graph that ran last is tried first. A recomputation could then get one for any
    size where its forward pass had one for that size, and the two keep different tensors.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined,unused-ignore]
    with dynamo_config.patch(
        recompile_limit=_NO_LIMIT,
        accumulated_recompile_limit=_NO_LIMIT,
        skip_nnmodule_hook_guards=False,
    ):
        yield


@contextlib.contextmanager
def hiding_wider_gradients(arguments: Sequence[Any]) -> Iterator[None]:
    """Take float32 gradients off 16-bit weights, for as long as dynamo traces.

    It leaves code eager that reads such a weight. `arguments` are modules, tensors and the like.
    """
    hidden: list[tuple[Tensor, Tensor]] = []
    thread = threading.get_ident()

    def hide(_: Any) -> None:
        for item in arguments if threading.get_ident() == thread else ():
            for weight in item.parameters() if isinstance(item, nn.Module) else [item]:
                gradient = weight.grad if isinstance(weight, nn.Parameter) else None
                if gradient is not None and gradient.dtype != weight.dtype:
                    hidden.append((weight, gradient))
                    weight.grad = None

    def restore(_: Any) -> None:
        while hidden:
            weight, gradient = hidden.pop()
            weight.grad = gradient

    callback_handler.register_start_callback(hide)
    callback_handler.register_end_callback(restore)
    try:
        yield
    finally:
        callback_handler.remove_start_callback(hide)
        callback_handler.remove_end_callback(restore)
        restore(None)


def dispatch_modes_allow_compiling() -> list[bool]:
    """Say for each active dispatch mode whether compiled code may run under it."""
    return [mode.ignore_compile_internals() for mode in _get_current_dispatch_mode_stack()]


def example_of(node: fx.Node) -> Any:
    """Return the fake tensor or symbolic number that a node gave when it was traced."""
    return node.meta.get("example_value")


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Return a traced graph to rewrite. Dynamo still needs its own once the backend is done."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node]._dynamo_source = node._dynamo_source
    copy = fx.GraphModule(module, graph)
    # By these the compiler knows which inputs are weights, and can add guards on the others.
    copy.meta.update(module.meta)
    copy._param_name_to_source = module._param_name_to_source
    return copy


def add_input(graph: fx.Graph, shape: Sequence[Any], dtype: torch.dtype, like: Tensor) -> fx.Node:
    """Give a traced graph a last input, which needs a gradient and has one element in memory."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        node = graph.placeholder(f"added_{len(inputs)}")
    node._dynamo_source = None
    fake_mode = detect_fake_mode()
    assert fake_mode is not None
    with fake_mode:
        node.meta["example_value"] = torch.empty_strided(
            shape, [0] * len(shape), dtype=dtype, device=like.device, requires_grad=True
        )
    return node


def known_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of inductor's options that this torch has."""
    known = _inductor.list_options()
    return {name: setting for name, setting in options.items() if name in known}


def with_inductor(
    module: fx.GraphModule, examples: list[Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    # Backward runs outside autocast, also where a block turns it off for some of its ops.
    with autograd_config.patch(backward_pass_autocast="off"):
        return _inductor.compile(module, examples, known_options(options))


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def has_triton() -> bool:
    from torch.utils import _triton

    return _triton.has_triton()
