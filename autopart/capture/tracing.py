"""One run of torch.export, refused where the graph would silently differ from the model."""

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from autopart.capture import effects, outputs
from autopart.capture.observer import Observer, is_model_code
from autopart.capture.state import in_mode, on_fake_tensors
from autopart.collector import without_collection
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
    changed: list[effects.Attribute]


class _FlatCall(nn.Module):
    """The model as a function from tensors to tensors, which is all that export need know."""

    def __init__(self, subject: Subject, named: Mapping[str, Any], paths: list[str]) -> None:
        super().__init__()
        self.model = subject.model
        found: dict[str, Any] = {}

        def forward(tensors: list[Tensor]) -> list[Tensor]:
            given = dict(zip(paths, tensors, strict=True))
            with effects.watching_python_state(subject.model) as found["changed"]:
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
    traced = _export(subject, named, shapes, training)
    if traced.changed:
        try:
            with effects.unreadable(traced.changed):
                _export(subject, named, shapes, training)
        except CaptureError as error:
            paths = ", ".join(path for _, _, path in traced.changed[:3])
            raise CaptureError(
                f"The model reads and changes its attribute {paths} as it runs, and one "
                "value would be "
                "frozen into the stages. Keep it in a buffer and update that in place, or "
                "set it before the call."
            ) from error
    return traced


def _export(subject: Subject, named: Mapping[str, Any], shapes: Shapes, training: bool) -> Trace:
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
            effects.refusing_hidden_gradients(subject.model),
            _symbolic_len(subject.model),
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
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """Python's own `len` returns a plain int, which would fix the size of `len(x)`."""

    def length(item: Any) -> Any:
        return item.shape[0] if isinstance(item, Tensor) and item.dim() else len(item)

    functions = (inspect.unwrap(type(module).forward) for module in model.modules())
    scopes = {
        id(f.__globals__): f.__globals__
        for f in functions
        if hasattr(f, "__globals__") and is_model_code(f.__code__.co_filename)
    }
    shadowed = [scope for scope in scopes.values() if scope.setdefault("len", length) is length]
    try:
        yield
    finally:
        for scope in shadowed:
            del scope["len"]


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
    elif "must be Tensor, not" in str(error) and not frames:
        cause = (
            f"{first_line(error)}\nloss_fn is called as loss_fn(output, batch), with "
            "the whole batch."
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
