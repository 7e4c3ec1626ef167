"""Running a forward pass again, with the same random numbers and without its side effects."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autopart.runtime.loading.tensors import holding, slots_of

# Autograd has a thread for each device, and all of them share the CPU's generator.
_RANDOM_STATE = threading.RLock()


class Snapshot:
    """The random state, and those of a module's buffers that forward is about to update."""

    def __init__(
        self, module: nn.Module, written: Collection[Tensor], device: torch.device
    ) -> None:
        self._gpus = [device] if device.type == "cuda" else []
        self._random = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]
        slots = [slot for slot in slots_of(module) if slot.tensor in written] if written else []
        copies = {buffer: buffer.clone() for buffer in {slot.tensor for slot in slots}}
        self._buffers = [(slot, copies[slot.tensor]) for slot in slots]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        copies = [(slot, copy.clone()) for slot, copy in self._buffers]  # it may be restored again
        with _RANDOM_STATE, torch.random.fork_rng(self._gpus), holding(copies):
            torch.set_rng_state(self._random[0])
            for gpu, state in zip(self._gpus, self._random[1:], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            yield


def recompute_in_backward(
    block: nn.Module,
    snapshot: Callable[[nn.Module], Snapshot],
    scope: Callable[[], contextlib.AbstractContextManager[Any]],
) -> None:
    """Make a block keep only its inputs, and run again in each backward pass, inside `scope()`."""
    forward = block.forward

    def keeping_inputs(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        before, has_run = snapshot(block), False

        def run(*inputs: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*inputs, **kwargs)
            with scope(), before.restored():
                return forward(*inputs, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    block.forward = keeping_inputs
