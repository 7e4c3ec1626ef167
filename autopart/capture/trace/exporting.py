"""One run of torch.export, refused where the graph would silently differ from the model."""

import contextlib
import dataclasses
import functools
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from autopart.capture.model import effects, outputs, pieces
from autopart.capture.model.state import idle_conversion, on_fake_tensors
from autopart.capture.opaque.functions import helpers_among
from autopart.capture.opaque.selection import OpaqueModules, OpaqueNeeded, ProbeNeeded, Retrace
from autopart.capture.opaque.stand_ins import StandIns
from autopart.capture.trace.decisions import Decisions, Outcomes, Site
from autopart.capture.trace.device import TracedDevice
from autopart.capture.trace.graph_equality import same_ops
from autopart.capture.trace.hooks import Hooks
from autopart.capture.trace.observer import Observer
from autopart.capture.trace.padding import as_rounding, has_fixed_rounding
from autopart.capture.trace.plain_forms import PLAIN_FORMS
from autopart.compat import internals, patches, versions
from autopart.compat.code_origin import is_model_code, is_transformers
from autopart.compat.recording import LostTensorError, NewState, Recording, record
from autopart.compat.transformers_masks import broadcasting_masks
from autopart.errors import AutopartError, CaptureError, first_line
from autopart.frontend.batches import flatten, map_leaves
from autopart.frontend.model_with_loss import ModelWithLoss
from autopart.ir.interface import Output
from autopart.ir.opaque import OpaqueCall
from autopart.ops.modes import in_mode
from autopart.process.garbage_collection import without_collection
from autopart.process.quiet import quietly

_ON_DATA = "it depends on the values in a tensor"
_WRAPPERS = ("contextlib.py", "functools.py")


class TraceError(CaptureError):
    last_site: Site | None = None  # of the last decision on data before it
    is_raised_by_model: bool = False  # with `raise` or `assert`


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The sizes to trace at, and which of them stay symbolic."""

    batch_axes: dict[str, int]
    rows: int
    paths: tuple[str, ...]  # of the inputs that these axes were found for
    lengths_vary: bool = True
    any_failure_is_opaque: bool = False  # and not only those that are about data
    resized: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    groups: Mapping[str, int] = dataclasses.field(default_factory=dict)  # of rows, where several
    is_interleaved: bool = False  # whether the groups' rows take turns, and do not follow
    # Where the lengths are known beforehand: each input's, as a name by axis. No other axis varies.
    lengths: Mapping[str, Mapping[int, str]] | None = None

    def varies(self, path: str, axis: int, size: int) -> bool:
        if axis == self.batch_axes.get(path):
            return True
        if self.lengths is not None:
            return axis in self.lengths.get(path, ())
        return size > 1 and self.lengths_vary

    def of(self, path: str, tensor: Tensor) -> list[int]:
        axis, shape = self.batch_axes.get(path), self.resized.get(path, tensor.shape)
        rows = self.rows * self.groups.get(path, 1)
        return [rows if index == axis else size for index, size in enumerate(shape)]


@dataclasses.dataclass
class Trace:
    """torch.export's result, and all that was noticed beside it."""

    recording: Recording
    model: nn.Module
    observer: Observer
    decisions: list[tuple[Site, bool]]
    opaque_calls: list[tuple[OpaqueCall, frozenset[str]]]
    output: Output  # its values index the graph's outputs
    loss: int | None
    changed: list[effects.Attribute]
    roundings: Mapping[Any, Any]  # each amount of padding that was written anew, as sympy's
    unread: Sequence[effects.Attribute] = ()  # those that it sets, and does not read before


@dataclasses.dataclass(frozen=True)
class TraceRequest:
    """One call of the model, and how to trace it."""

    original: ModelWithLoss
    named: Mapping[str, Any]  # the call's arguments
    shapes: Shapes
    training: bool
    opaque_modules: OpaqueModules
    device: TracedDevice
    earlier: Mapping[str, tuple[int, ...]] | None = None  # the shapes of a call to make first


def export(request: TraceRequest, outcomes: Outcomes, twice: bool = False) -> Trace:
    """Export a call, starting again whenever a module has to be made opaque or probed."""
    opaque_modules = request.opaque_modules
    while True:
        try:
            return _Export(request, outcomes).run(twice)
        except OpaqueNeeded as needed:
            opaque_modules.accept(needed)
        except ProbeNeeded as needed:
            opaque_modules.probe(needed)
        except Retrace:
            pass


def trace(request: TraceRequest, outcomes: Outcomes) -> Trace:
    """Export a call after which a second one like it changes nothing more.

    The result's `changed` is what the call sets up for later ones, which may have other inputs.
    """
    opaque_modules = request.opaque_modules

    def settles() -> bool:
        with contextlib.suppress(CaptureError), opaque_modules.undone_on_error():
            return not export(request, outcomes, twice=True).changed
        return False

    with opaque_modules.undone_on_error():
        while (traced := export(request, outcomes)).changed:
            changed = traced.changed
            is_plain = all(map(effects.is_plain, changed))
            if is_plain and not reads_any(request, outcomes, changed, traced):
                opaque_modules.write_only.update(p for _, name, p in changed if name[0] != "_")
                return dataclasses.replace(traced, changed=[], unread=changed)
            if settles():
                break
            if not opaque_modules.remember(changed):
                raise state_error(changed, opaque_modules)
    return traced


def reads_any(
    request: TraceRequest,
    outcomes: Outcomes,
    attributes: Sequence[effects.Attribute],
    usual: Trace | None = None,
) -> bool:
    """Say whether a call depends on what some attributes hold before it."""
    undo = request.opaque_modules.checkpoint()
    try:
        usual = usual or export(request, outcomes)
        with effects.unreadable(attributes):
            # `if self.previous is None` reads an attribute too, and shows only in the ops.
            return not same_ops(export(request, outcomes).recording.graph, usual.recording.graph)
    except CaptureError:
        return True
    finally:
        undo()


def state_error(changed: list[effects.Attribute], opaque_modules: OpaqueModules) -> CaptureError:
    paths = ", ".join(path for _, _, path in changed[:3])
    why_not = opaque_modules.why_not([changed[0][2].rpartition(".")[0]], True)
    return CaptureError(
        f"The model reads and changes its attribute {paths} as it runs, and one value would be "
        "frozen into the stages. Keep it in a buffer and update that in place, or set it before "
        f"the call. If it follows from a length, keep it in a module of its own.{why_not}"
    )


def keeps_rows_apart(request: TraceRequest, path: str, lengths: Mapping[int, int]) -> bool:
    """Try a module on real tensors, as it is first called, and leave it traceable.

    `lengths` are the sizes to try it at, by those of the trace.
    """
    modules = request.opaque_modules
    undo = modules.checkpoint()
    try:
        if modules.make_opaque(path, OpaqueNeeded([path], "")):
            _Export(request, Outcomes()).run()
    except ProbeNeeded as needed:
        sizes = {symbol: lengths.get(size, size) for symbol, size in needed.example.items()}
        modules.probe(dataclasses.replace(needed, example=sizes))
        found = modules.behaviours.pop(needed.key, None)
        is_it = needed.callee == path and path in modules.chosen
        return is_it and found is not None and not found.mixes_rows and not found.decides
    except (Retrace, CaptureError):
        pass
    finally:
        undo()
    return False


class _Export:
    def __init__(self, request: TraceRequest, outcomes: Outcomes) -> None:
        original, opaque_modules = request.original, request.opaque_modules
        self._original, self._opaque = original, opaque_modules
        self._request, self._shapes, self._device = request, request.shapes, request.device
        self._tensors, _ = flatten(request.named, original.defaults)
        # Every strided layer rounds an image's sides again, so following them far is of no use.
        has_images = any(t.is_floating_point() and t.dim() > 3 for t in self._tensors.values())
        opaque, most_nesting = list(opaque_modules.chosen), 2 if has_images else 3
        self._observer = Observer(
            original.model, opaque, self._decide, self._watch_sizes, most_nesting
        )
        self._decisions = Decisions(outcomes, most=len(opaque_modules.modules) + 32)
        self._stand_ins = StandIns(opaque_modules)
        self._lengths: dict[str, Any] = {}  # the sizes that are worth making a module opaque for
        self._found: dict[str, Any] = {"roundings": {}}
        self._has_padded = False  # by a symbolic amount

    def run(self, twice: bool = False) -> Trace:
        """With `twice` the graph holds two calls in a row, and `changed` is of the second."""
        model, shapes, observer = self._original.model, self._shapes, self._observer
        examples = [torch.empty(shapes.of(p, t), dtype=t.dtype) for p, t in self._tensors.items()]
        dynamic = [
            {
                axis: Dim.AUTO
                for axis, size in enumerate(example.shape)
                if shapes.varies(path, axis, size)
            }
            for path, example in zip(self._tensors, examples, strict=True)
        ]

        def call(tensors: list[Tensor], new_state: NewState) -> list[Tensor]:
            with on_fake_tensors(model, new_state):
                return self._call(tensors, twice)

        try:
            effects.refuse_backward_hooks(model)
            with (
                quietly(),
                without_collection(),
                torch.enable_grad(),
                in_mode(model, self._request.training),
                self._stand_ins.for_modules(lambda: observer.current_path),
                observer.observing(),
            ):
                recording = record(call, examples, dynamic)
        except Exception as error:
            raise self._failure(error) from error
        finally:
            self._device.check_answered()
        decisions, opaque_calls = self._decisions.made, self._stand_ins.opaque_calls
        return Trace(recording, model, observer, decisions, opaque_calls, **self._found)

    def _call(self, tensors: list[Tensor], twice: bool) -> list[Tensor]:
        given = dict(zip(self._tensors, tensors, strict=True))
        for path, tensor in given.items():
            is_features = tensor.is_floating_point()
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt):
                    is_rows = axis == self._shapes.batch_axes.get(path)
                    self._stand_ins.inputs.append(size)
                    if is_rows:
                        self._stand_ins.rows.append(size)
                    if is_rows or not is_features or (tensor.dim() == 3 and axis < 2):
                        self._lengths[f"axis {axis} of {path}"] = size
        axes, model = self._shapes.batch_axes, self._original.model
        inputs = [(given[path], real, axes.get(path, 0)) for path, real in self._tensors.items()]
        self._stand_ins.example = self._observer.example(inputs)
        sources = [*tensors, *model.parameters()]
        watching = functools.partial(
            effects.watching_python_state,
            model,
            self._observer.is_unconverted,
            lambda table: not self._observer.reads_values(table, sources),
        )
        with (
            effects.refusing_other_generators(),
            watching() as self._found["changed"],
            self._intercepting(tensors),
        ):
            if (earlier := self._request.earlier) is not None:
                self._results({p: torch.empty(earlier[p], dtype=t.dtype) for p, t in given.items()})
                self._stand_ins.start_call()
            results = self._results(given)
            if twice:
                with watching() as self._found["changed"]:
                    return results + self._results(given)
        return results + self._decisions.tokens

    @contextlib.contextmanager
    def _intercepting(self, inputs: list[Tensor]) -> Iterator[None]:
        observer, device = self._observer, self._device
        handlers: dict[Any, Any] = device.handlers | {
            **PLAIN_FORMS,
            Tensor.__len__: self._length,
            Tensor.__bool__: observer.truth_of,
            Tensor.register_hook: effects.refuse_gradient_hook,
            Tensor.unbind: self._unbind,
            nn.functional.pad: self._pad,
        }
        sequences = (
            (scope, base.__name__, pieces.stand_in_for(base))
            for scope, base in self._opaque.listing
        )
        with (
            observer.watching(inputs),
            self._stand_ins.for_functions(observer.is_inside_op),
            patches.module_moves(idle_conversion),
            patches.symbolic_len(self._original.model, self._opaque.measuring),
            broadcasting_masks(),
            patches.list_reads(pieces.to_list),
            patches.globals_replaced(sequences),
            device.showing(),
            Hooks(handlers, device.translate, observer.with_shortcuts(pieces.call)),
        ):
            yield

    def _length(self, caller: FrameType, tensor: Tensor) -> int:
        """Trace again with a stand-in for `len`, if a file without one is about to fix a size."""
        frame = caller.f_back if caller.f_code is Tensor.__len__.__code__ else caller
        if frame and "len" in frame.f_code.co_names and "len" not in frame.f_globals:
            is_own = is_model_code(frame.f_code.co_filename)
            is_new = all(scope is not frame.f_globals for scope in self._opaque.measuring)
            if is_own and is_new and pieces.has_symbolic_length(tensor):
                self._opaque.measuring.append(frame.f_globals)
                raise Retrace
        return len(tensor)

    def _unbind(self, caller: FrameType, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Trace again with stand-ins for `list` and `tuple`, if one may be about to fix a size."""
        frame = caller.f_back if caller.f_code is Tensor.__iter__.__code__ else None
        if frame and is_model_code(frame.f_code.co_filename) and pieces.has_symbolic_length(tensor):
            for base in pieces.sequences_named(frame):
                self._opaque.listing.append((frame.f_globals, base))
                raise Retrace
        return tensor.unbind(*args, **kwargs)

    def _pad(self, caller: FrameType, tensor: Tensor, pad: Any, *args: Any, **kwargs: Any) -> Any:
        self._has_padded |= any(isinstance(amount, torch.SymInt) for amount in pad)
        if self._opaque.rounds_padding:
            sizes = self._stand_ins.inputs
            given = pad
            pad = [as_rounding(n, tensor.shape[-1 - i // 2], sizes) for i, n in enumerate(given)]
            for pair in (pair for pair in zip(given, pad, strict=True) if pair[0] is not pair[1]):
                old, new = map(internals.expression_of, pair)
                self._found["roundings"][old] = new
        return nn.functional.pad(tensor, pad, *args, **kwargs)

    def _results(self, given: dict[str, Tensor]) -> list[Tensor]:
        output, loss = self._original.call(map_leaves(given.get, dict(self._request.named)))
        self._watch_sizes()
        flat: list[Tensor] = []
        self._found["output"] = outputs.describe(output, flat)
        self._found["loss"] = None if loss is None else len(flat)
        return flat if loss is None else [*flat, loss]

    def _decide(self, condition: Any, frame: FrameType) -> bool:
        site = Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)
        self._opaque.offer(self._observer.current_paths, f"{_ON_DATA} at {site}")
        return self._decisions.decide(condition, site)

    def _watch_sizes(self) -> None:
        """Make a module opaque if it fixes a length, as a loop over tokens does."""
        self._device.check_answered()
        opaque_modules = self._opaque
        for axis in [axis for axis, size in self._lengths.items() if self._is_fixed(size)]:
            del self._lengths[axis]
            paths = self._observer.current_paths
            if axis in opaque_modules.fixed_anyway:
                continue
            if not any(path in opaque_modules.chosen for path in paths):
                helpers = helpers_among(_running_frames())
                opaque_modules.offer(paths, f"a trace would fix {axis}", axis, helpers)
            if axis in opaque_modules.for_sizes.values():
                opaque_modules.give_up_on(axis)
                raise Retrace

    def _is_fixed(self, size: Any) -> bool:
        if internals.expression_of(size).is_number:
            return True
        return self._opaque.rounds_padding and has_fixed_rounding(size)

    def _failure(self, error: Exception) -> TraceError:
        """Make the failing module opaque and trace again, or else return the error to show."""
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_model_code(f.filename)]
        frames = [f for f in frames if Path(f.filename).name not in _WRAPPERS]
        paths, last = self._observer.current_paths, next(reversed(frames), None)
        line = f" at {Path(last.filename).name}:{last.lineno}" if last else ""
        is_on_data = _is_on_data(error) or isinstance(error, AutopartError)
        if is_on_data or (
            self._shapes.any_failure_is_opaque and not isinstance(error, OverflowError)
        ):
            reason = _ON_DATA if _is_on_data(error) else "it cannot be traced"
            running = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            helpers = helpers_among(running if _is_on_data(error) else ())
            self._opaque.offer(paths, reason + line, helpers=helpers)
        if (
            isinstance(error, OverflowError)
            and self._has_padded
            and not self._opaque.rounds_padding
        ):
            self._opaque.rounds_padding = True
            raise Retrace
        rows = {f"axis {axis} of {path}" for path, axis in self._shapes.batch_axes.items()}
        lengths = [a for a in self._lengths if a not in rows | self._opaque.fixed_anyway]
        if isinstance(error, OverflowError) and lengths:
            self._opaque.offer(paths, f"a trace would fix {lengths[0]}", lengths[0])
        place = f"\n  {last.filename}:{last.lineno}: {last.line}" if last else ""
        why_not = self._opaque.why_not(paths, is_on_data)
        cause = _cause(error, last.filename if last else "")
        failure = TraceError(f"Cannot capture {paths[-1] or 'the model'}.{place}\n{cause}{why_not}")
        failure.last_site = next((site for site, _ in reversed(self._decisions.made)), None)
        statement = last.line or "" if last else ""
        failure.is_raised_by_model = statement.startswith(("raise", "assert")) and not is_on_data
        return failure


def _running_frames() -> list[FrameType]:
    """Return the frames within the model's call, the outermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
    call = ModelWithLoss.call.__code__
    return list(itertools.dropwhile(lambda frame: frame.f_code is not call, frames))


def _is_on_data(error: Exception) -> bool:
    """torch raises plain RuntimeErrors for some of these, so only its words can tell."""
    signs = ("DataDependent", "data-dependent", ".numpy()", "data pointer")
    return any(sign in f"{type(error).__name__} {error}" for sign in signs)


def _cause(error: Exception, filename: str) -> str:
    """`filename` is that of the innermost line of the model, if the error arose in one."""
    if isinstance(error, AutopartError):
        return str(error)
    if isinstance(error, LostTensorError):
        return (
            "It reads `.data` of a tensor, or keeps one between calls. Use `.detach()` or a buffer."
        )
    if effects.Unreadable.__name__ in str(error):
        return "It reads an attribute that an opaque module changes. Have that module return it."
    if "must be Tensor, not" in str(error) and not filename:
        return f"{first_line(error)}\nloss_fn is called as loss_fn(output, batch)."
    if _is_on_data(error):
        return (
            "It needs the values in a tensor. Move those lines into a module of their own, which "
            "is then kept whole, or write them with tensor ops such as torch.where."
        )
    remedy = "Check that the model runs on the example batch."
    working = versions.WORKING["transformers"]
    if is_transformers(filename) and (found := versions.installed("transformers")) != working:
        remedy = (
            f"That code is of transformers {found}, and autopart is known to work with {working}. "
            f"If the model runs on the example batch, try: pip install transformers=={working}."
        )
    return f"{type(error).__name__}: {first_line(error)}\n{remedy} --debug shows the full trace."
