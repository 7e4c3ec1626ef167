"""One run of torch.export, refused where the graph would silently differ from the model."""

import contextlib
import dataclasses
import pickle
import random
import traceback
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from autopart.capture import outputs
from autopart.capture.observer import Observer, is_model_code
from autopart.capture.state import in_mode, on_fake_tensors
from autopart.collector import without_collection
from autopart.common import internals
from autopart.common.batches import flatten, map_leaves
from autopart.common.quiet import quietly
from autopart.common.subject import Subject
from autopart.errors import AutopartError, CaptureError, first_line
from autopart.schema.interface import Output

MODEL_PREFIX = "model."


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The sizes to trace at, and which of them stay symbolic."""

    batch_axes: dict[str, int]
    rows: int
    paths: tuple[str, ...]  # of the inputs that these axes were found for
    lengths_vary: bool = True

    def of(self, path: str, tensor: Tensor) -> list[int]:
        axis = self.batch_axes.get(path)
        return [self.rows if index == axis else size for index, size in enumerate(tensor.shape)]


@dataclasses.dataclass
class Trace:
    program: ExportedProgram
    observer: Observer
    output: Output  # its values index the program's outputs
    loss: int | None


class _FlatCall(nn.Module):
    """The model as a function from tensors to tensors, which is all that export need know."""

    def __init__(self, subject: Subject, named: Mapping[str, Any], paths: list[str]) -> None:
        super().__init__()
        self.model = subject.model
        found: dict[str, Any] = {}

        def forward(tensors: list[Tensor]) -> list[Tensor]:
            given = dict(zip(paths, tensors, strict=True))
            output, loss = subject.call(map_leaves(given.get, dict(named)))
            flat: list[Tensor] = []
            found["output"] = outputs.describe(output, flat)
            found["loss"] = None if loss is None else len(flat)
            return flat if loss is None else [*flat, loss]

        # Closures, because export restores a module's attributes after it has run.
        self.run, self.found = forward, lambda: found

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.run(tensors)


def trace(subject: Subject, named: Mapping[str, Any], shapes: Shapes, training: bool) -> Trace:
    tensors, _ = flatten(named, subject.defaults)
    examples = [torch.empty(shapes.of(path, t), dtype=t.dtype) for path, t in tensors.items()]
    dynamic = [
        {
            axis: Dim.AUTO
            for axis, size in enumerate(example.shape)
            if axis == shapes.batch_axes.get(path) or (size > 1 and shapes.lengths_vary)
        }
        for path, example in zip(tensors, examples, strict=True)
    ]
    flat = _FlatCall(subject, named, list(tensors))
    observer = Observer(subject.model)
    try:
        with (
            quietly(),
            without_collection(),
            torch.enable_grad(),
            in_mode(subject.model, training),
            _refusing_hidden_effects(subject.model),
            on_fake_tensors(subject.model),
            observer.observing(),
        ):
            program = torch.export.export(
                flat, (examples,), dynamic_shapes=(dynamic,), strict=False
            )
    except Exception as error:
        raise _explain(error, observer.current_path) from error
    return Trace(program, observer, **flat.found())


@contextlib.contextmanager
def _refusing_hidden_effects(model: nn.Module) -> Iterator[None]:
    """Raise on what export would drop or freeze without a word."""
    for path, module in model.named_modules():
        if internals.has_backward_hooks(module):
            raise CaptureError(
                f"{path or 'The model'} has a backward hook, which stage files cannot carry. "
                "Remove it before partitioning."
            )

    def refuse_function(cls: type, *args: Any, **kwargs: Any) -> None:
        raise CaptureError(
            f"{cls.__name__} is a torch.autograd.Function, and its own backward would be lost. "
            "Write it with ordinary ops (`detach` can reroute a gradient). "
            "If it comes from gradient checkpointing, turn that off."
        )

    def refuse_hook(*args: Any, **kwargs: Any) -> None:
        raise CaptureError("A gradient hook on a tensor would be lost. Remove it from `forward`.")

    def generators() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    def settings() -> dict[str, Any]:
        return {
            f"{path}.{name}".lstrip("."): item
            for path, module in model.named_modules()
            for name, item in vars(module).items()
            if isinstance(item, bool | int | float)
        }

    def check_effects(*_: Any) -> None:
        draws, attributes = before[-1]
        if generators() != draws:
            raise CaptureError(
                "The model draws from Python's or NumPy's random numbers, and one draw would be "
                "frozen into the stages. Draw with torch instead."
            )
        for name, number in settings().items():
            if repr(attributes.get(name)) != repr(number):
                raise CaptureError(
                    f"The model changes its attribute {name} as it runs, and one value would be "
                    "frozen into the stages. Keep it in a buffer, or set it before the call."
                )

    before: list[tuple[bytes, dict[str, Any]]] = []
    with (
        mock.patch.object(torch.autograd.Function, "apply", classmethod(refuse_function)),
        mock.patch.object(Tensor, "register_hook", refuse_hook),
        model.register_forward_pre_hook(lambda *_: before.append((generators(), settings()))),
        model.register_forward_hook(check_effects),
    ):
        yield


def _explain(error: Exception, module: str) -> CaptureError:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_model_code(f.filename)]
    frames = [f for f in frames if not f.filename.endswith("contextlib.py")]
    place = f"\n  {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    if isinstance(error, AutopartError):
        cause = str(error)
    elif "fake tensor in the exported program constant" in str(error):
        cause = (
            "It reads `.data` of a tensor, or keeps one between calls. Use `.detach()` or a buffer."
        )
    elif "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        cause = (
            "Its control flow depends on the values in a tensor. "
            "Express the branch with torch.where, or decide it outside the model."
        )
    else:
        cause = (
            f"{type(error).__name__}: {first_line(error)}\n"
            "Check that the model runs on the example batch. --debug shows the full trace."
        )
    return CaptureError(f"Cannot capture {module or 'the model'}.{place}\n{cause}")
