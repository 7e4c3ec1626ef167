"""A function under `torch.compile`, as the runtime and the profiler run it."""

import functools
import itertools
import os
import shutil
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from autopart.compat import compiler_internals, internals
from autopart.errors import AutopartError, AutopartWarning, first_line
from autopart.ops.compiled_gradients import Taps
from autopart.ops.weight_gradients import WeightGradients

_MANY_GRAPHS = 32
_WITHOUT = "or partition without --compile."
# Without it, a fused kernel skips the roundings to 16 bits that the model's own ops make.
_ROUND_AS_EAGER = {"emulate_precision_casts": True}
CPU_OPTIONS = _ROUND_AS_EAGER | {
    "fallback_random": True,  # torch's own generator is the faster, and drops what eager code does
    "layout_optimization": False,  # each call would reorder a convolution's weight
    "cpp.use_two_step_variance_threshold": 2**20,  # two passes beat Welford's one
}
_numbers = itertools.count()


class Compiled:
    """A function under `torch.compile` whose layers work with `WeightGradients`, as eager ones do.

    It compiles for the sizes of its first call. When a size changes, it compiles for any value.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        # Dynamo remembers by name which sizes have changed.
        self._code_name = f"{function.__name__}_{next(_numbers)}"
        self._variants: dict[Hashable, Callable[..., Any]] = {}
        self._graphs = 0
        self._call: Any = torch.compiler.disable(self._run)  # for a caller that is itself compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        modes = compiler_internals.dispatch_modes_allow_compiling()
        if not all(modes):  # one of them must see every op
            return self._function(*args, **kwargs)
        with WeightGradients.stepping_aside() as sink, compiler_internals.tracing_settings():
            settings = sink is not None, bool(modes) and torch.cuda.is_available()
            # Dynamo gives up on a function for good if one call runs no op, so these go apart.
            key = settings, *(item if type(item) is bool else item is None for item in args)
            if key not in self._variants:
                for device in {tensor.device.type for tensor in internals.tensors_in(args)}:
                    check_compiler(device)
                self._variants[key] = self._variant(*settings)
            try:
                with compiler_internals.hiding_wider_gradients(args):
                    return self._variants[key](*args, **kwargs)
            except compiler_internals.CompilerFailure as error:
                cause = getattr(error, "inner_exception", error)
                raise AutopartError(
                    f"torch {torch.__version__} cannot compile {self._name}: "
                    f"{type(cause).__name__}: {first_line(cause)}\nTry another torch, {_WITHOUT}"
                ) from error

    def _variant(self, is_tapped: bool, shows_random_ops: bool) -> Callable[..., Any]:
        """Compile a copy of the function. A dispatch mode may need to see its random ops."""
        original: Any = self._function
        code = original.__code__.replace(co_name=self._code_name)  # which holds the graphs
        copy = types.FunctionType(
            code, original.__globals__, None, original.__defaults__, original.__closure__
        )
        copy.__kwdefaults__ = original.__kwdefaults__

        def backend(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
            self._count_graph()
            is_on_cpu = all(tensor.is_cpu for tensor in internals.tensors_in(examples))
            gpu_options = _ROUND_AS_EAGER | {"fallback_random": shows_random_ops}
            options = CPU_OPTIONS if is_on_cpu else gpu_options
            if not is_tapped:
                return compiler_internals.with_inductor(module, examples, options)
            taps = Taps(module, examples)
            examples = [*examples, *taps.examples]
            run = compiler_internals.with_inductor(taps.module, examples, options)
            return lambda *inputs: run(*inputs, *taps.made_for(inputs, WeightGradients.innermost()))

        return torch.compile(copy, backend=backend)

    def _count_graph(self) -> None:
        self._graphs += 1
        if self._graphs == _MANY_GRAPHS:
            message = (
                f"{self._name} has been compiled {_MANY_GRAPHS} times, and TORCH_LOGS=recompiles "
                f"shows why. Pad the batches to fewer sizes, {_WITHOUT}"
            )
            warnings.warn(message, AutopartWarning, stacklevel=2)


@functools.cache
def check_compiler(device_type: str) -> None:
    """Raise unless this host has what `torch.compile` needs for a kind of device."""
    if device_type == "cpu" and not compiler_internals.has_cpp_compiler():
        raise AutopartError(
            "--compile needs a C++ compiler on a CPU, and none was found. "
            f"Install g++ or name another in CXX, {_WITHOUT}"
        )
    if device_type == "cuda" and not compiler_internals.has_triton():
        raise AutopartError(
            "--compile needs Triton on a GPU, and a GPU that Triton supports. "
            f"Install the `triton` that goes with this torch, {_WITHOUT}"
        )
    if device_type == "cuda" and not any(map(shutil.which, [os.getenv("CC", "gcc"), "clang"])):
        raise AutopartError(
            "--compile needs a C compiler for Triton, and none was found. "
            f"Install gcc or name another in CC, {_WITHOUT}"
        )
