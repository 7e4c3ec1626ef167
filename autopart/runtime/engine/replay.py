"""Running a forward pass again, with the same random numbers and without its side effects."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autopart.compat import internals

# Autograd has a thread for each device, and all of them share the CPU's generator.
_RANDOM_STATE = threading.RLock()


class Snapshot:
    """The random state, and the buffers that a module is about to update."""

    def __init__(
        self, module: nn.Module, written: Collection[Tensor], device: torch.device
    ) -> None:
        self._gpus = [device] if device.type == "cuda" else []
        self._random = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]
        copies = (
            {id(buffer): buffer.clone() for buffer in module.buffers() if buffer in written}
            if written
            else {}
        )
        self._buffers = [
            (buffers, key, copies[id(buffer)])
            for _, buffers in map(internals.own_tensors, module.modules() if copies else ())
            for key, buffer in buffers.items()
            if id(buffer) in copies
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        current = [buffers[key] for buffers, key, _ in self._buffers]
        with _RANDOM_STATE, torch.random.fork_rng(self._gpus):
            torch.set_rng_state(self._random[0])
            for gpu, state in zip(self._gpus, self._random[1:], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            for buffers, key, copy in self._buffers:
                buffers[key] = copy.clone()  # a second backward pass needs it again
            try:
                yield
            finally:
                for (buffers, key, _), buffer in zip(self._buffers, current, strict=True):
                    buffers[key] = buffer


class Reusable:
    """A context that may be entered once for each backward pass."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._make, self._stack = make, contextlib.ExitStack()

    def __enter__(self) -> None:
        self._stack.enter_context(self._make())

    def __exit__(self, *details: Any) -> bool | None:
        return self._stack.__exit__(*details)


def recompute_in_backward(
    block: nn.Module,
    snapshot: Callable[[nn.Module], Snapshot],
    scope: Callable[[], contextlib.AbstractContextManager[Any]],
) -> None:
    """Make a block keep only its inputs. `scope` gives the context that it is being called in."""
    forward = block.forward

    def keeping_inputs(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        before, context = snapshot(block), scope()

        @contextlib.contextmanager
        def again() -> Iterator[None]:
            with before.restored(), context:
                yield

        return checkpoint(
            functools.partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (contextlib.nullcontext(), Reusable(again)),
        )

    block.forward = keeping_inputs
