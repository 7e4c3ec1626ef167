"""Choosing the calls to trace and each input's batch axis, and putting the Graph together."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn

from autopart.capture import outputs
from autopart.capture.dependence import mark_gradients
from autopart.capture.draft import Draft
from autopart.capture.layers import describe_module
from autopart.capture.loss import split_over_microbatches
from autopart.capture.merging import Merger
from autopart.capture.mutation import version_writes
from autopart.capture.reading import Reader
from autopart.capture.simplify import simplify
from autopart.capture.state import in_mode, state_of
from autopart.capture.tracing import Shapes, trace
from autopart.common.batches import Batch, flatten
from autopart.common.subject import LossFunction, Subject
from autopart.errors import AutopartWarning, CaptureError, InputError, suggestion
from autopart.schema.graph import Graph, Module
from autopart.schema.interface import Interface
from autopart.schema.sizes import BATCH

_MAX_GUESSES = 24


@dataclasses.dataclass(frozen=True)
class Captured:
    graph: Graph
    constants: dict[str, Tensor]  # the tensors that no checkpoint holds, by name
    example: dict[str, Tensor]  # the example's tensors, by their names in the graph


def capture(
    model: nn.Module,
    batch: Batch,
    *,
    loss_fn: LossFunction | None = None,
    batch_axes: Mapping[str, int] | None = None,
    other_batches: Sequence[Batch] = (),
    inference: bool = False,
    on_trace: Callable[[], None] = lambda: None,
) -> Captured:
    """Trace the example's call, the same without labels and any others.

    Each is traced in both modes, or for `inference` in evaluation mode alone.
    """
    subject = Subject(model, loss_fn, batch)
    named = subject.named(batch)
    tensors, _ = flatten(named, subject.defaults)
    tracer = _Tracer(model, (False,) if inference else (True, False), on_trace)
    shapes, first = _find_batch_axes(tracer, subject, named, dict(batch_axes or {}))
    rows = next((tensors[path].shape[axis] for path, axis in shapes.batch_axes.items()), None)
    tracer.sizes |= first.sizes

    drafts = [first, *(tracer.draft(subject, named, shapes, mode) for mode in tracer.modes[1:])]
    for other in other_batches:
        drafts += tracer.other_call(subject, subject.named(other), shapes)
    if unlabelled := _without_labels(subject, named):
        try:
            drafts += tracer.other_call(subject.without_loss(), unlabelled, shapes)
        except CaptureError as error:
            warnings.warn(f"The bundle will need labels. {error}", AutopartWarning, stacklevel=2)

    merger, seen = Merger(), set()
    for draft in drafts:
        paths = frozenset(given.path for given in draft.inputs.values())
        if (call := (draft.training, paths, frozenset(draft.constants.items()))) not in seen:
            seen.add(call)
            merger.add(draft)
    interface = Interface(
        positional=subject.positional,
        named_positional=subject.named_positional,
        defaults=subject.defaults,
        variants=tuple(merger.variants),
        sizes=tracer.sizes | ({BATCH: rows} if rows else {}),
        state=merger.state,
        paths=tuple(tracer.paths),
        training=model.training and not inference,
    )
    ops = merger.ops()
    graph = Graph(
        interface, merger.inputs, merger.values, ops, tuple(merger.calls), _modules(model)
    )
    _name_results(graph)
    example = {given.name: tensors[given.path] for given in interface.variants[0].inputs}
    kept = [tensor.name for tensor in merger.state.values() if tensor.kind == "constant"]
    constants = {name: tracer.constants[name] for name in kept} | _unsaved_buffers(model)
    return Captured(graph, constants, example)


class _Tracer:
    def __init__(
        self, model: nn.Module, modes: Sequence[bool], on_trace: Callable[[], None]
    ) -> None:
        self.modes = modes
        state, self.paths = state_of(model)
        self.constants: dict[str, Tensor] = {}
        self.sizes: dict[str, int] = {}
        self._state = [described for described, _ in state]
        self._on_trace = on_trace

    def draft(
        self, subject: Subject, named: Mapping[str, Any], shapes: Shapes, training: bool
    ) -> Draft:
        tensors, constants = flatten(named, subject.defaults)
        traced = trace(subject, named, shapes, training)
        draft = Draft(training, {}, constants, [], traced.output)
        reader = Reader(traced, self._state, self.constants)
        reader.read(draft, list(tensors), shapes.batch_axes, self.sizes)
        for rewrite in (version_writes, simplify, split_over_microbatches, mark_gradients):
            rewrite(draft)
        self._on_trace()
        return draft

    def other_call(self, subject: Subject, named: Mapping[str, Any], like: Shapes) -> list[Draft]:
        """Trace another call. An input that is new has its rows where a known one has them."""
        tensors, _ = flatten(named, subject.defaults)
        axes = {path: axis for path, axis in like.batch_axes.items() if path in tensors}
        for known, axis in list(axes.items())[:1]:
            rows = tensors[known].shape[axis]
            for path, tensor in tensors.items():
                if path not in like.paths and rows in tensor.shape:
                    same = tensor.shape[axis : axis + 1] == (rows,)
                    axes[path] = axis if same else tensor.shape.index(rows)
        shapes = dataclasses.replace(like, batch_axes=axes)
        drafts = [self.draft(subject, named, shapes, training) for training in self.modes]
        self.sizes = drafts[0].sizes | self.sizes
        return drafts


def _find_batch_axes(
    tracer: _Tracer, subject: Subject, named: Mapping[str, Any], given: dict[str, int]
) -> tuple[Shapes, Draft]:
    """Trace with other sizes along each possible set of axes, until the rows prove independent."""
    tensors, _ = flatten(named, subject.defaults)
    sizes = {size for tensor in tensors.values() for size in tensor.shape}
    if 0 in sizes or not tensors:
        raise InputError("The example batch must hold at least one tensor, and no empty one.")
    rows = next(prime for prime in (5, 7, 11, 13, 17, 19, 23, 29, 31, 37) if prime not in sizes)

    def attempt(axes: dict[str, int]) -> tuple[Shapes, Draft]:
        shapes = Shapes(axes, rows, tuple(tensors))
        try:
            return shapes, tracer.draft(subject, named, shapes, tracer.modes[0])
        except CaptureError:
            shapes = dataclasses.replace(shapes, lengths_vary=False)
            return shapes, tracer.draft(subject, named, shapes, tracer.modes[0])

    found: list[tuple[Shapes, Draft]] = []
    fixed = None
    guesses = list(itertools.islice(_guesses(tensors, given), _MAX_GUESSES))
    for axes in guesses:
        if found and len(axes) < len(found[0][0].batch_axes):
            break
        try:
            found.append(attempt(axes))
        except CaptureError:
            # If the example fails as it stands, that is the error to show, and to show at once.
            fixed = fixed or attempt({})
            if given:
                raise
            continue
        if not found[-1][1].coupled:
            return found[-1]
    # Cutting along an axis that couples rows is only a last resort, and only along the likeliest.
    if not found or found[0][0].batch_axes != guesses[0]:
        warnings.warn(
            "The model runs only at the example's batch size, so a step is one microbatch and "
            "nothing overlaps. Take sizes from the inputs, as in `x.view(x.shape[0], "
            "-1)`, or if the "
            "rows lie along another axis, name it with --batch-axis.",
            AutopartWarning,
            stacklevel=2,
        )
        return fixed or attempt({})
    if all(set(found[0][1].coupled) < set(other.coupled) for _, other in found[1:]):
        return found[0]
    options = "; or ".join(str(shapes.batch_axes) for shapes, _ in found)
    raise CaptureError(
        f"The batch axes could be {options}. Rows affect each other along each of them. "
        'Say which, with batch_axes={"name": axis} or --batch-axis NAME=AXIS.'
    )


def _guesses(tensors: Mapping[str, Tensor], given: dict[str, int]) -> Iterator[dict[str, int]]:
    """Yield axes of one size, first those that cover the most inputs and come first in them."""
    for path, axis in given.items():
        if path not in tensors:
            raise InputError(f"There is no input {path!r}.{suggestion(path, tensors)}")
        if not -tensors[path].dim() <= axis < tensors[path].dim():
            raise InputError(
                f"{path} has no axis {axis}: its shape is {list(tensors[path].shape)}."
            )
        given[path] = axis % tensors[path].dim()
    counts = {tensors[path].shape[axis] for path, axis in given.items()}
    if len(counts) > 1:
        raise InputError(f"The batch axes differ in size: {sorted(counts)}.")
    guesses = []
    for rows in sorted(counts or {size for tensor in tensors.values() for size in tensor.shape}):
        options = [
            [given[path]]
            if path in given
            else [*(a for a, n in enumerate(t.shape) if n == rows), None]
            for path, t in tensors.items()
        ]
        for axes in itertools.islice(itertools.product(*options), 4096):
            guess = {
                path: axis for path, axis in zip(tensors, axes, strict=True) if axis is not None
            }
            guesses += [guess] if guess else []
    yield from sorted(guesses, key=lambda g: (-len(g), len(set(g.values())), sum(g.values())))


def _without_labels(subject: Subject, named: Mapping[str, Any]) -> dict[str, Any] | None:
    kept = {name: value for name, value in named.items() if subject.reaches_model(name)}
    labels = {name: kept.pop(name) for name in list(kept) if subject.is_optional_label(name)}
    has_decoder = getattr(subject.config, "is_encoder_decoder", False)
    if has_decoder and isinstance(targets := labels.get("labels"), Tensor) and targets.dim() == 2:
        kept.setdefault("decoder_input_ids", targets)
    return kept if kept and kept.keys() != named.keys() else None


def _modules(model: nn.Module) -> dict[str, Module]:
    following = set(model.modules())
    for training in (True, False):
        with in_mode(model, training):
            following = {module for module in following if module.training == training}
    named = model.named_modules(remove_duplicate=False)
    return {path: describe_module(module, module in following) for path, module in named}


def _unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    unsaved = {t.name: data for t, data in state_of(model)[0] if t.kind == "unsaved_buffer"}
    if empty := [name for name, data in unsaved.items() if data.is_meta]:
        raise CaptureError(
            f"The buffer {empty[0]} is on the meta device, and no checkpoint holds it. "
            "Build the model under `autopart.without_weights()`, which keeps buffers real."
        )
    return {name: data.detach().cpu() for name, data in unsaved.items()}


def _name_results(graph: Graph) -> None:
    for variant in reversed(graph.interface.variants):
        names = outputs.names(variant.output)
        if variant.loss is not None:
            names[variant.loss] = "loss"
        for value in names.keys() - graph.inputs.keys():
            graph.values[value] = replace(graph.values[value], name=names[value])
