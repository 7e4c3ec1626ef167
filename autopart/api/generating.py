"""Generation's passes for weights that a plan for other work has placed."""

import tempfile
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from autopart import codegen
from autopart.api.rebuilding import rebuilt_model
from autopart.api.recapture import outline
from autopart.capture.generation import capture_passes
from autopart.compat import suspending
from autopart.errors import AutopartError, CaptureError
from autopart.frontend import tasks
from autopart.ir.generation import DECODE_FOLDER
from autopart.ir.model_source import Source
from autopart.ir.plan import Plan
from autopart.ops import autocast
from autopart.profiling.generation import at_one_row, generation_profile
from autopart.runtime.generation.stages import PassBundles, Passes
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.slices import Slices
from autopart.runtime.local.staged_calls import NewCall
from autopart.solve.generation.following import following

_SHORT = 8  # tokens to cost the passes at, which only shows where cuts can lie
_LONGEST = 2**15  # that padding is tried at, if the model has no limit of its own


def passes_following(
    model: Any,
    plan: Plan,
    devices_of: Mapping[str, Collection[int]],
    autocast_dtype: str,
    device_type: str,
    folder: Path,
) -> PassBundles:
    """Write both passes into a folder. `devices_of` has the `pp_rank`s that hold each tensor."""
    source = Source("object", type(model).__name__)
    longest = min(tasks.longest_input(model.config) or _LONGEST, _LONGEST) - 1
    with warnings.catch_warnings(action="ignore"):  # `partition` has given them
        passes = capture_passes(model, min(longest, _SHORT), longest, autocast_dtype, device_type)
        passes = at_one_row(passes, _SHORT, 1)
        try:
            profile = generation_profile(
                passes, 1, lambda each, _: outline(each, source.label, device_type)
            )
        except AutopartError as error:
            raise CaptureError(str(error)) from error
        prefill, decode = following(plan, profile, devices_of)
        codegen.write_bundle(
            folder,
            passes.prefill.graph,
            passes.prefill.constants,
            profile,
            prefill.plan,
            source,
            decode=codegen.Decode(passes.decode.graph, passes.decode.constants, decode.plan),
        )
    bundles = Bundle(folder), Bundle(folder / DECODE_FOLDER)
    return PassBundles(*bundles, prefill.placement, decode.placement)


def passes_of_bundle(bundle: Bundle, device_type: str, folder: Path) -> PassBundles:
    """Capture the passes from the config that a bundle records."""
    plan, state = bundle.plan, bundle.interface.state
    if flags := [flag for flag in plan.layout_flags if flag != "--shard optimizer"]:
        raise CaptureError(f"Under {flags[0]}, no rank has whole layers.")
    if edited := codegen.edited_files(bundle.folder, bundle.manifest.files):
        raise CaptureError(f"{edited[0]} has been edited, and the cache's passes would not be.")
    holders = Slices(bundle).pp_ranks
    devices_of = {
        n: holders[v] for v, each in state.items() if each.in_checkpoint for n in each.names
    }
    with suspending.outside_callers_modes(), autocast.turned_off(), torch.random.fork_rng([]):
        if (model := rebuilt_model(bundle, with_adapter=True)) is None:
            raise CaptureError("A config alone does not describe it. Partition it with --generate.")
        names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        if names != {n for each in state.values() if each.kind == "parameter" for n in each.names}:
            raise CaptureError(
                "It has other weights than its config. Partition it with --generate."
            )
        return passes_following(model.eval(), plan, devices_of, plan.autocast, device_type, folder)


def passes_for_call(plan: Plan, device_type: str, call: NewCall) -> Passes:
    """Capture the passes of a model under `parallelize`."""
    saved = call.module.state_dict(keep_vars=True)
    devices_of = {
        name: {plan.placement[stage] for stage in stages}
        for name, stages in call.stages_of.items()
        if name in saved
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle")
        bundles = passes_following(
            call.module, plan, devices_of, call.autocast, device_type, folder
        )
        return Passes.of(bundles, range(plan.pp_size))
