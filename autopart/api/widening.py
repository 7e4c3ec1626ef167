"""A Transformers bundle -> one with the same cuts that also takes a call which it lacks.

The model is built again from the config that the bundle records. That is trusted only if it gives
the very stage files that are on disk, which an edit, a hook or a loss function of the user's would
not.
"""

from __future__ import annotations

import bisect
import collections
import functools
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace
from torch import nn

from autopart.api.reading import read_profile
from autopart.api.rebuilding import rebuilt_model
from autopart.compat import suspending
from autopart.errors import AutopartError, UncapturedCall
from autopart.frontend.call_text import PACKED_CALL, call_from_text, variant_as_text
from autopart.ir.graph import SELECT, Graph
from autopart.ir.interface import Variant
from autopart.ir.plan import Anchor, Plan
from autopart.ir.sizes import UNKNOWN
from autopart.ops import autocast
from autopart.ops.modes import in_mode
from autopart.runtime.engine.calls import lacking_call, match
from autopart.runtime.loading.bundle import Bundle

if TYPE_CHECKING:
    from autopart.capture import Captured

MOST_CALLS = 8


class Widening:
    """The bundles that have been made from one, each for one more call in one mode."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._made: list[tuple[bool, Bundle]] = []  # each with its mode

    def bundle_for(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        training: bool,
        warn: Callable[[str], None],
    ) -> Bundle:
        """Return the bundle to try a call on. Raise `UncapturedCall` if none can be made."""
        base = self._bundle
        if not base.manifest.pretrained:
            return base
        if (text := lacking_call(base.interface, args, kwargs, training)) is None:
            return base
        for bundle in (made for mode, made in self._made if mode == training):
            try:
                match(bundle.interface, args, kwargs, training)
            except UncapturedCall:
                continue
            return bundle
        remedy = f"partition with --other-batch {text!r}, or in Python other_batches=[{text!r}]"
        remedy += ", or with --pack" if text == PACKED_CALL else ""
        try:
            if len(self._made) == MOST_CALLS:
                raise AutopartError(f"{MOST_CALLS} other calls have been, which is the limit.")
            with (
                suspending.outside_callers_modes(),
                autocast.turned_off(),
                torch.random.fork_rng([]),
                warnings.catch_warnings(action="ignore"),  # `partition` has given them
            ):
                bundle = self._with_call(text, training)
            match(bundle.interface, args, kwargs, training)
        except AutopartError as error:
            raise UncapturedCall(
                f"The bundle has no graph for the call ({text}). To add it, {remedy}.\n"
                f"It cannot be captured now. {error}"
            ) from error
        self._made.append((training, bundle))
        warn(
            f"The stage files lack the call ({text}), so it has been captured now, and the plan "
            f"has left no memory for it. To have it in the files, {remedy}."
        )
        return bundle

    def __deepcopy__(self, memo: dict[int, Any]) -> Widening:
        return self

    def _with_call(self, text: str, training: bool) -> Bundle:
        from autopart.capture.variants import capture_call  # slow to import, and seldom needed

        base, narrow = self._bundle, self._as_recorded
        if base.plan.gathers:
            raise AutopartError("The plan has a gathered stage.")
        if flags := base.plan.layout_flags:
            raise AutopartError(f"The plan has {flags[0]}.")
        # The example's call is traced beside it, since that shows where the cuts lie.
        with in_mode(self._model, training):
            wide = capture_call(self._model, self._example, *self._conditions, {}, text)
        coupled = {path for variant in wide.graph.interface.variants for path in variant.coupled}
        if new := coupled.difference(*(variant.coupled for variant in base.interface.variants)):
            raise AutopartError(f"Its rows affect each other in {min(new) or 'the model'}.")
        bundle = self._written(wide, _with_same_cuts(base.plan, narrow, wide.graph))
        _check_same_traffic(base, bundle)
        return bundle

    @functools.cached_property
    def _as_recorded(self) -> Graph:
        """The bundle's own graph, captured again and found to give the same files."""
        from autopart.capture import capture

        base, (state, device_type) = self._bundle, self._conditions
        calls: dict[object, Variant] = {}
        for variant in base.interface.variants:
            paths = frozenset(given.path for given in variant.inputs)
            calls.setdefault((paths, *variant.constants.items()), variant)
        first, *others = calls.values()
        if others and first.loss is not None and others[-1].loss is None:
            others.pop()  # capture adds the call without labels by itself
        captured = capture(
            self._model,
            self._example,
            loss_fn=None,
            other_batches=list(map(variant_as_text, others)),
            inference=not first.training,
            autocast=state,
            device_type=device_type,
        )
        constants = base.constants()
        is_same = (
            captured.graph.interface == base.interface
            and all(name in constants for name in captured.constants)
            and all(tensor.equal(constants[name]) for name, tensor in captured.constants.items())
            and self._written(captured, base.plan).fingerprint() == base.fingerprint()
        )
        if not is_same:
            raise AutopartError(
                "The recorded config does not give these stage files: they or the model were "
                "changed, or another version of autopart, torch or Transformers wrote them."
            )
        return captured.graph

    @property
    def _conditions(self) -> tuple[str, str]:
        """The autocast and the type of device that the bundle was captured for."""
        return self._bundle.interface.autocast, self._bundle.interface.device_type or "cpu"

    @property
    def _example(self) -> dict[str, Any]:
        interface = self._bundle.interface
        return call_from_text(variant_as_text(interface.variants[0]), {}, interface.sizes)

    @functools.cached_property
    def _model(self) -> nn.Module:
        if (model := rebuilt_model(self._bundle, bool(self._bundle.source.lora))) is None:
            raise AutopartError("A config alone does not describe this model.")
        return model

    def _written(self, captured: Captured, plan: Plan) -> Bundle:
        from autopart import codegen

        base, folder = self._bundle, Path(tempfile.mkdtemp(prefix="autopart-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        # Of the profile, writing reads only which buffers are updated.
        graph, costs = captured.graph, read_profile(base.folder)
        codegen.write_bundle(folder / "bundle", graph, captured.constants, costs, plan, base.source)
        return Bundle(folder / "bundle")


def _with_same_cuts(plan: Plan, narrow: Graph, wide: Graph) -> Plan:
    """Find each cut again, by the ops of the example's call, which both graphs hold."""
    from autopart.codegen.division import stage_starts

    modes = [variant.training for variant in narrow.interface.variants]
    bit = 1 << modes.index(wide.interface.variants[0].training)
    old = [at for at, op in enumerate(narrow.ops) if op.variants & bit and op.target != SELECT]
    new = [at for at, op in enumerate(wide.ops) if op.variants & 1 and op.target != SELECT]
    if len(old) != len(new):
        raise AutopartError("The plan's cuts cannot be found in its graph.")
    paths, stages = [wide.calls[op.call].path for op in wide.ops], []
    for stage, start in zip(plan.stages, stage_starts(narrow, plan), strict=True):
        at = new[min(bisect.bisect_left(old, start), len(new) - 1)]
        stages.append(replace(stage, start=Anchor(paths[at], paths[:at].count(paths[at]))))
    return replace(plan, stages=tuple(stages)).sealed()


def _check_same_traffic(base: Bundle, wide: Bundle) -> None:
    """Raise unless the ranks' weights and the schedule's transfers suffice for the new stages."""
    plan = base.plan
    held: dict[int, set[str]] = collections.defaultdict(set)
    for ports, pp_rank in zip(base.manifest.stages, plan.placement, strict=True):
        held[pp_rank] |= {base.interface.state[value].name for value in ports.state.values()}
    used = set().union(*held.values())
    # The first stage's device holds the tensors that no stage reads.
    held[plan.placement[0]] |= {state.name for state in base.interface.state.values()} - used
    for index, ports in enumerate(wide.manifest.stages):
        for state in (wide.interface.state[value] for value in ports.state.values()):
            if state.kind != "constant" and state.name not in held[plan.placement[index]]:
                raise AutopartError(f"It needs {state.name} on another device.")
        for port, reader in ((each, at) for each in ports.results for at in each.readers):
            edges = {(index, reader)}
            if port.needs_grad and not plan.inference:
                edges.add((reader, index))
            if port.shape is None or UNKNOWN in port.shape or not edges.issubset(plan.edges):
                raise AutopartError(f"The plan cannot send {port.name} to stage {reader}.")
