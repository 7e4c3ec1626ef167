"""Deciding what becomes of the state that a call leaves in the model's Python objects.

It is dropped if no later call depends on it. Otherwise its module becomes opaque and keeps it. If
none can, and the model only switches for good, a flag makes the calls raise that would then differ.
"""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from autopart.capture.control_flow import history
from autopart.capture.control_flow.scratch_buffers import bypass_scratch_buffers
from autopart.capture.model.effects import Attribute
from autopart.capture.trace import exporting
from autopart.capture.trace.decisions import Outcomes
from autopart.capture.trace.exporting import Shapes, Trace, TraceRequest
from autopart.capture.trace.fx_reader import SWITCH
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.errors import CaptureError
from autopart.ir.graph import GUARD, Op, Ref, Value
from autopart.ir.interface import StateTensor
from autopart.ir.sizes import evaluate

Reader = Callable[[TraceRequest, Trace, dict[str, Tensor]], VariantGraph]


class _Effect(enum.Enum):
    NONE = enum.auto()
    ON_OTHER_VARIANTS = enum.auto()
    ON_ANY_CALL = enum.auto()


@dataclasses.dataclass
class Leftovers:
    """What the traces of one call, in one mode and at one set of sizes, leave in the model."""

    request: TraceRequest
    unread: dict[str, Attribute] = dataclasses.field(default_factory=dict)  # by those traces
    switches: set[str] = dataclasses.field(default_factory=set)  # what other variants depend on
    tried: set[str] = dataclasses.field(default_factory=set)  # others' attributes
    outcomes: Outcomes | None = None  # of the first trace
    changed: list[Attribute] = dataclasses.field(default_factory=list)  # likewise


class EarlierCalls:
    """Holds what is known of one model. Give it each trace, each variant, and each whole call."""

    def __init__(
        self, read: Reader, state: Mapping[StateTensor, Tensor], constants: dict[str, Tensor]
    ) -> None:
        self._read, self._state, self._constants = read, state, constants
        self._effects: dict[Hashable, _Effect] = {}
        self._left: list[tuple[list[Value], Leftovers]] = []  # by a variant's values
        self._scratch: set[str] = set()  # the buffers whose writes have been left out
        self._flags: dict[str, str] = {}  # by attribute

    def admits(
        self, left: Leftovers, outcomes: Outcomes, traced: Trace, variant: VariantGraph
    ) -> bool:
        """Say whether a trace can stay. If not, a module has been made opaque."""
        request, changed = left.request, traced.changed
        left.unread |= {attribute[2]: attribute for attribute in traced.unread}
        if left.outcomes is None:
            left.outcomes, left.changed = outcomes, changed
        paths, first = ([path for _, _, path in each] for each in (changed, left.changed))
        if paths != first:  # the values in a tensor decide what it leaves
            raise exporting.state_error(changed or left.changed, request.opaque_modules)
        if not changed:
            return True
        case = tuple(paths), tuple(request.shapes.resized.values())[:1]
        if case not in self._effects:
            self._effects[case] = self._effect(request, outcomes, variant)
        if self._effects[case] is _Effect.NONE:
            return True
        if request.opaque_modules.remember(changed):
            left.outcomes = None
            return False
        if self._effects[case] is _Effect.ON_ANY_CALL:
            raise exporting.state_error(changed, request.opaque_modules)
        left.switches.add(changed[0][2])
        return True

    def _effect(self, request: TraceRequest, outcomes: Outcomes, variant: VariantGraph) -> _Effect:
        def fold(shapes: history.ShapeOf, earlier: history.ShapeOf | None) -> history.Folded:
            fixed = Shapes({}, 1, request.shapes.paths, lengths_vary=False, resized=shapes)
            own = dataclasses.replace(request, shapes=fixed, earlier=earlier)
            constants: dict[str, Tensor] = {}
            undo = request.opaque_modules.checkpoint()
            try:
                other = self._read(own, exporting.export(own, Outcomes(outcomes.usual)), constants)
            finally:
                undo()
            named = {s: constants[s.name] for s in other.state.values() if s.kind == "constant"}
            bypass_scratch_buffers(other)
            return history.folded(other, {**self._state, **named}, len(variant.sites))

        trials = list(history.compare_calls(variant, fold))
        if all(agrees for *_, agrees in trials):
            return _Effect.NONE
        within = [
            agrees
            for *calls, agrees in trials
            if all(evaluate(guard, sizes) for guard in variant.size_branches for sizes in calls)
        ]
        # The first trial is at one size, which alone says nothing of the others that it serves.
        is_shown = len(within) > 1 and all(within)
        return _Effect.ON_OTHER_VARIANTS if is_shown else _Effect.ON_ANY_CALL

    def add(self, variant: VariantGraph, left: Leftovers) -> None:
        """Call this before the passes."""
        self._scratch |= bypass_scratch_buffers(variant)
        self._left.append((variant.values, left))

    def finish(self, variants: Sequence[VariantGraph]) -> None:
        """Deal with what one of a call's variants leaves for another."""
        each = [next(left for own, left in self._left if own is v.values) for v in variants]
        unread = {path: attribute for left in each for path, attribute in left.unread.items()}
        for left in each:
            paths = unread.keys() - left.unread.keys() - left.tried
            left.tried |= paths
            others = [unread[path] for path in sorted(paths)]
            if others and exporting.reads_any(left.request, left.outcomes or Outcomes(), others):
                for writer in each:
                    writer.switches |= paths & writer.unread.keys()
        for path in sorted({path for left in each for path in left.switches}):
            name = self._flags.setdefault(path, f"{SWITCH}_{len(self._flags)}")
            self._constants[name] = torch.tensor(False)
            for variant, left in zip(variants, each, strict=True):
                _add_flag(variant, name, path, is_set=path in left.switches)
        for variant in variants:
            read = {value for op in variant.ops for value in op.inputs()} & variant.state.keys()
            for name in self._scratch & {variant.state[value].name for value in read}:
                raise CaptureError(
                    f"One kind of call fills the buffer {name}, and another reads what it left. "
                    "Register that buffer with persistent=True."
                )


def _add_flag(variant: VariantGraph, name: str, attribute: str, is_set: bool) -> None:
    """Have a variant set a flag, or else raise if that has been set."""
    flag = StateTensor((name,), "constant", "bool", ())
    if flag not in variant.state.values():
        variant.state[variant.add(Value("", flag.dtype, ()))] = flag
    value = next(value for value, state in variant.state.items() if state == flag)
    message = (
        f"An earlier call changed the model's {attribute}, which this call depends on, and the "
        "stages hold only its first value. If a length decides it, pad the batches alike."
    )
    if is_set:
        op = Op("aten.fill_.Scalar", {"self": Ref(value), "value": True}, (), 0, writes=(value,))
    else:
        test = {"condition": Ref(value), "expected": False, "message": message, "is_check": True}
        op = Op(GUARD, test, (), 0)  # type: ignore[arg-type]
    if op not in variant.ops:
        variant.ops = [op, *variant.ops]
