"""Choosing the calls to trace, and putting the Graph together."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from autopart.capture.batch_axes import find_batch_axes
from autopart.capture.captured import Captured
from autopart.capture.device_types import for_device_type
from autopart.capture.model import outputs
from autopart.capture.model.standard_layers import describe_module
from autopart.capture.model.state import following_the_mode, state_of
from autopart.capture.passes.gathering import with_coupled_ops_last
from autopart.capture.passes.merging import Merger
from autopart.capture.passes.one_row import SEVERAL_ROWS, is_same_for_one_row
from autopart.capture.self_check import check_torch
from autopart.capture.trace.device import TracedDevice
from autopart.capture.trace.exporting import Shapes, TraceRequest
from autopart.capture.trace.observer import TooManyOps
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.capture.tracer import Tracer
from autopart.errors import AutopartError, AutopartWarning, CaptureError
from autopart.frontend.batches import Batch, flatten, map_leaves
from autopart.frontend.call_text import call_from_text
from autopart.frontend.model_with_loss import LossFunction, ModelWithLoss
from autopart.ir.graph import Graph, Module
from autopart.ir.interface import Interface, sizes_of
from autopart.ir.profile import MAX_OPS
from autopart.ir.sizes import BATCH, evaluate, names_in
from autopart.ops.autocast import turned_off
from autopart.process.garbage_collection import rare_collection

_MAX_MODULES = 100_000


@contextlib.contextmanager
def _within_limits() -> Iterator[None]:
    try:
        yield
    except TooManyOps:
        raise AutopartError(
            f"The model runs more than the limit of {MAX_OPS:,} ops. If it loops over time steps, "
            "give a shorter example."
        ) from None


@rare_collection()
@_within_limits()
def capture(
    model: nn.Module,
    batch: Batch,
    *,
    loss_fn: LossFunction | None = None,
    batch_axes: Mapping[str, int] | None = None,
    other_batches: Sequence[Batch | str] = (),
    inference: bool = False,
    autocast: str = "",
    device_type: str = "cpu",
) -> Captured:
    """Trace the example's call, the same without labels and any others.

    Each is traced in both modes, or for `inference` in evaluation mode alone. `autocast` is the
    dtype of `torch.autocast` around the model, and `device_type` what it is to run on. A text
    among `other_batches` describes a call, as in `frontend/call_text.py`.
    """
    original = ModelWithLoss(model, loss_fn, batch)
    if sum(1 for _ in itertools.islice(model.modules(), _MAX_MODULES + 1)) > _MAX_MODULES:
        raise AutopartError(f"The model has more than the limit of {_MAX_MODULES:,} modules.")
    named = original.named(batch)
    others = [each if isinstance(each, str) else original.named(each) for each in other_batches]
    modes = (False,) if inference else (True, False)
    with turned_off():
        check_torch()
        on_device = functools.partial(
            _captured, original, named, others, modes, batch_axes or {}, _Calls.all_variants
        )
        return for_device_type(on_device, device_type, autocast)


@rare_collection()
@_within_limits()
def capture_call(
    model: nn.Module,
    batch: Batch,
    autocast: str,
    device_type: str,
    batch_axes: Mapping[str, int],
    beside: str = "",
) -> Captured:
    """Trace one call, in the mode that the model is in. `beside` describes a second, if any."""
    original = ModelWithLoss(model, None, batch)
    named, others = original.named(batch), [beside] if beside else []
    with turned_off():
        check_torch()
        on_device = functools.partial(
            _captured, original, named, others, (model.training,), batch_axes, _Calls.only_these
        )
        return for_device_type(on_device, device_type, autocast)


@rare_collection()
@_within_limits()
def capture_shaped(
    original: ModelWithLoss,
    named: Mapping[str, Any],
    shapes: Shapes,
    autocast: str,
    device_type: str,
) -> Captured:
    """Trace one call in evaluation mode, whose batch axes and lengths are known."""

    def variants_of(calls: _Calls, *_: object) -> list[VariantGraph]:
        variants = calls.tracer.variants(original, named, shapes, training=False)
        return calls.without_needless_guard(named, variants)

    with turned_off():
        check_torch()
        on_device = functools.partial(_captured, original, named, (), (False,), shapes, variants_of)
        return for_device_type(on_device, device_type, autocast)


def _captured(
    original: ModelWithLoss,
    named: Mapping[str, Any],
    other_calls: Sequence[Mapping[str, Any] | str],
    modes: Sequence[bool],
    batch_axes: Mapping[str, int] | Shapes,
    variants_of: Callable[..., list[VariantGraph]],
    device: TracedDevice,
) -> Captured:
    model = original.model
    tensors, _ = flatten(named, original.defaults)
    tracer = Tracer(model, modes, device)
    if isinstance(batch_axes, Shapes):
        shapes, first = batch_axes, tracer.variants(original, named, batch_axes, modes[0])[0]
    else:
        shapes, first = find_batch_axes(tracer, original, named, dict(batch_axes))
    others = [
        _described(original, each, named, first) if isinstance(each, str) else each
        for each in other_calls
    ]
    # A module that is opaque in one variant must be so in all.
    chosen_before = None
    while chosen_before != tracer.opaque_modules.chosen:
        chosen_before = dict(tracer.opaque_modules.chosen)
        variants = variants_of(_Calls(tracer, original, shapes, device), named, others)

    merger, seen = Merger(), set()
    for variant in variants:
        paths = frozenset(given.path for given in variant.inputs.values())
        call = (variant.training, paths, frozenset(variant.constants.items()), variant.cases)
        if call not in seen:
            seen.add(call)
            merger.add(variant)
    ops = merger.ops()
    interface = Interface(
        positional=original.positional,
        named_positional=original.named_positional,
        defaults=original.defaults,
        variants=tuple(merger.variants),
        sizes=tracer.sizes | merger.variants[0].sizes_of({p: t.shape for p, t in tensors.items()}),
        state=merger.state,
        paths=tuple(tracer.paths),
        training=model.training and True in modes,
        unset=tuple(sorted(tracer.opaque_modules.write_only)),
        autocast=device.outer_autocast,
        inner_autocast=tuple(sorted({op.autocast for op in ops} - {"", device.outer_autocast})),
        caches=original.caches and "position_ids" in merger.inputs.values(),
    )
    if len(ops) > MAX_OPS:
        raise TooManyOps
    if all(op.scope != "placed" for op in ops):
        raise CaptureError(
            "The model's results depend on no parameter, so there is nothing to split."
        )
    graph = Graph(
        interface, merger.inputs, merger.values, ops, tuple(merger.calls), _modules(model)
    )
    graph = with_coupled_ops_last(graph, merger.coupling)
    _name_results(graph)
    example = {given.name: tensors[given.path] for given in interface.variants[0].inputs}
    used = [tensor.name for tensor in merger.state.values() if tensor.kind == "constant"]
    constants = {name: tracer.constants[name] for name in used} | _unsaved_buffers(model)
    assumed = tuple(dict.fromkeys(where for variant in variants for where in variant.assumed))
    return Captured(graph, constants, example, assumed)


def _described(
    original: ModelWithLoss, text: str, named: Mapping[str, Any], first: VariantGraph
) -> dict[str, Any]:
    """Return an example of a call. It has the traced rows, which equal no other size by chance."""
    inputs = {given.path: given for given in first.inputs.values()}

    def grown(path: str, leaf: Any) -> Any:
        if path not in inputs or (axis := inputs[path].batch_axis) is None:
            return leaf
        rows = torch.arange(evaluate(inputs[path].shape[axis], first.sizes), device=leaf.device)
        return leaf.index_select(axis, rows % leaf.shape[axis])

    return original.named(call_from_text(text, map_leaves(grown, dict(named)), first.sizes))


@dataclasses.dataclass(frozen=True)
class _Calls:
    """Traces calls of a model, once the example's batch axes are known."""

    tracer: Tracer
    original: ModelWithLoss
    shapes: Shapes
    device: TracedDevice

    def all_variants(
        self, named: Mapping[str, Any], others: Sequence[Mapping[str, Any]]
    ) -> list[VariantGraph]:
        tensors, _ = flatten(named, self.original.defaults)
        # Showing that one row is served takes two more traces, so only such an example gets them.
        axes = self.shapes.batch_axes
        has_one_row = any(tensors[path].shape[axis] == 1 for path, axis in axes.items())
        variants_of = _Calls._also_for_one_row if has_one_row else _Calls._for_several_rows
        variants = variants_of(self, named)
        for other in others:
            variants += self._of_another_call(other)
        if unlabelled := _without_labels(self.original, named):
            without_loss = dataclasses.replace(self, original=self.original.without_loss())
            try:
                variants += variants_of(without_loss, unlabelled)
            except CaptureError as error:
                message = f"The bundle will need labels. {error}"
                warnings.warn(message, AutopartWarning, stacklevel=2)
        return variants

    def only_these(
        self, named: Mapping[str, Any], others: Sequence[Mapping[str, Any]]
    ) -> list[VariantGraph]:
        (training,), shapes = self.tracer.modes, self.shapes
        variants = self.tracer.variants(self.original, named, shapes, training)
        if others:
            return variants + self._of_another_call(others[0])
        tensors, _ = flatten(named, self.original.defaults)
        sizes = sizes_of(variants[0].inputs.values(), {p: t.shape for p, t in tensors.items()})
        on_rows = (guard for guard in variants[0].guards if names_in(guard) == {BATCH})
        if all(evaluate(guard, sizes) for guard in on_rows):
            return variants
        # The trace has other rows than this call, and the model has branched on their number.
        as_given = Shapes(
            {}, shapes.rows, shapes.paths, shapes.lengths_vary, shapes.any_failure_is_opaque
        )
        return self.tracer.variants(self.original, named, as_given, training)

    def _of_another_call(self, named: Mapping[str, Any]) -> list[VariantGraph]:
        tensors, _ = flatten(named, self.original.defaults)
        shapes = self.shapes
        # Where its rows lie follows from an input that the example has too, if there is one.
        if shapes.batch_axes and shapes.batch_axes.keys().isdisjoint(tensors):
            shapes = find_batch_axes(self.tracer, self.original, named, {})[0]
        return dataclasses.replace(self, shapes=shapes)._also_for_one_row(named)

    def _for_several_rows(self, named: Mapping[str, Any]) -> list[VariantGraph]:
        return self.tracer.call(self.original, named, self.shapes)

    def _also_for_one_row(self, named: Mapping[str, Any]) -> list[VariantGraph]:
        return self.without_needless_guard(named, self._for_several_rows(named))

    def without_needless_guard(
        self, named: Mapping[str, Any], variants: list[VariantGraph]
    ) -> list[VariantGraph]:
        """Return a call's variants, without a guard against one row where that changes nothing."""
        opaque_modules = self.tracer.opaque_modules
        for index, variant in enumerate(variants):
            if SEVERAL_ROWS in variant.guards and not variant.cases:
                inputs = (each for each in variant.inputs.values() if each.batch_axis is not None)
                axes = {given.path: given.batch_axis or 0 for given in inputs}
                shapes = dataclasses.replace(self.shapes, batch_axes=axes)
                request = TraceRequest(
                    self.original, named, shapes, variant.training, opaque_modules, self.device
                )
                if is_same_for_one_row(request):
                    guards = [guard for guard in variant.guards if guard != SEVERAL_ROWS]
                    variants[index] = dataclasses.replace(variant, guards=guards)
        return variants


def _without_labels(original: ModelWithLoss, named: Mapping[str, Any]) -> dict[str, Any] | None:
    kept = {name: value for name, value in named.items() if original.reaches_model(name)}
    labels = {name: kept.pop(name) for name in list(kept) if original.is_optional_label(name)}
    has_decoder = getattr(original.config, "is_encoder_decoder", False)
    if has_decoder and isinstance(targets := labels.get("labels"), Tensor) and targets.dim() == 2:
        kept.setdefault("decoder_input_ids", targets)
    return kept if kept and kept.keys() != named.keys() else None


def _modules(model: nn.Module) -> dict[str, Module]:
    following = following_the_mode(model)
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
