"""The passes again, for a call that a model under `parallelize` has not met before."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from autopart import codegen, profiling
from autopart.capture import Captured, variants
from autopart.errors import AutopartError, CaptureError
from autopart.frontend.batches import by_name, flatten, map_leaves
from autopart.frontend.model_with_loss import ModelWithLoss
from autopart.ir.interface import Input
from autopart.ir.model_source import Source
from autopart.ir.plan import Plan
from autopart.ir.profile import Profile
from autopart.profiling.coupled_ops import with_coupled_ops
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.local.staged_calls import NewCall
from autopart.solve.carrying import carried_over

_ANY_DATA_SHEET = "t4"


@contextlib.contextmanager
def bundle_for_call(
    plan: Plan, example: Sequence[Input], device_type: str, call: NewCall
) -> Iterator[tuple[Bundle, Sequence[int]]]:
    """Yield a bundle whose cuts follow the weights, and which of the plan's devices it runs on.

    `example` are the inputs that the plan was made for.
    """
    source = Source("object", type(call.module).__name__)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle")
        with warnings.catch_warnings(action="ignore"):  # they have been given once
            captured = _captured(call, example, device_type)
            profile = with_coupled_ops(outline(captured, source.label, device_type), captured.graph)
            own, pp_ranks = carried_over(
                plan, profile, call.path, call.stages_of, call.checkpointed
            )
            codegen.write_bundle(folder, captured.graph, captured.constants, profile, own, source)
        yield Bundle(folder), pp_ranks


def _captured(call: NewCall, example: Sequence[Input], device_type: str) -> Captured:
    original = ModelWithLoss(call.module, None, {})
    named = map_leaves(_as_example, by_name(call.args, call.kwargs, original.positional))
    tensors, _ = flatten(named, original.defaults)
    capture = functools.partial(
        variants.capture_call, call.module, named, call.autocast, device_type
    )
    # The rows likely lie where the example's do, even if more inputs share some other size.
    for given in example:
        is_alike = given.path in tensors and tensors[given.path].dim() == len(given.shape)
        if is_alike and given.batch_axis is not None:
            with contextlib.suppress(CaptureError):
                return capture({given.path: given.batch_axis})
            break
    return capture({})


def _as_example(path: str, leaf: Any) -> Any:
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf


def outline(captured: Captured, model: str, device_type: str) -> Profile:
    """Return a profile that says where cuts can lie. The weights decide them, and no time does."""
    graph, tensors = captured.graph, captured.example | captured.constants
    try:
        return profiling.profile(graph, tensors, profiling.origin(_ANY_DATA_SHEET, None), model)
    except AutopartError:
        if device_type != "cpu":
            raise
    # An op that only the CPU has can only be measured.
    return profiling.profile(graph, tensors, profiling.origin(None, None), model)
