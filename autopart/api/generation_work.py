"""What `profile` and `partition` do under `--generate`."""

from __future__ import annotations

import dataclasses
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from autopart import solve
from autopart.api.options import Capturing, Devices, Measuring, Workload
from autopart.api.preparation import costs_of, local_link, original_of, ranks_on_a_host
from autopart.api.reuse import EarlierWork
from autopart.errors import AutopartError, AutopartWarning, CaptureError
from autopart.ir.files import StrPath, digest
from autopart.ir.generation import DEFAULT_NEW_TOKENS
from autopart.ir.plan import Plan
from autopart.ir.profile import Profile
from autopart.ir.sizes import BATCH
from autopart.report.progress import step
from autopart.solve.generation.passes import decode_plan

if TYPE_CHECKING:
    from torch import nn

    from autopart.capture.generation import CapturedPasses
    from autopart.frontend.batches import Batch
    from autopart.frontend.sources import Original


class Options(NamedTuple):
    workload: Workload
    capturing: Capturing
    measuring: Measuring
    hardware: Devices
    planning: solve.PlanOptions
    tokens: int | None


class Lengths(NamedTuple):
    prompt: int
    new_tokens: int


def original_to_generate(
    model: nn.Module | StrPath,
    batch: Batch | None,
    workload: Workload,
    capturing: Capturing,
    progress: bool,
) -> tuple[Original, int]:
    """Return the model and its prompts' length. A module needs a batch or `seq_len`, not both."""
    from autopart.frontend import tasks
    from autopart.frontend.model_with_loss import ModelWithLoss
    from autopart.runtime.generation.generator import check_generates

    lacking = {
        "--target-len": workload.target_len,
        "--pack": capturing.pack,
        "loss_fn": capturing.loss_fn,
        "--other-batch": capturing.other_batches,
        "--batch-axis": capturing.batch_axes,
    }
    for flag in (flag for flag, given in lacking.items() if given):
        raise AutopartError(f"{flag} cannot be used with --generate. Leave it out.")
    is_named = isinstance(model, str | os.PathLike) and ".py:" not in os.fspath(model)
    own = dataclasses.replace(
        workload, microbatch_size=None, seq_len=workload.seq_len if is_named else None
    )
    is_bare = batch is None and not isinstance(model, str | os.PathLike)
    original = original_of(model, {} if is_bare else batch, own, capturing, progress)
    generating: Any = original.model
    if not (hasattr(generating, "can_generate") and generating.can_generate()):
        raise AutopartError(
            f"--generate is for Transformers models that generate, and a "
            f"{type(original.model).__name__} does not. Check --task, or use --inference."
        )
    check_generates(original.source.label, original.pretrained())
    tokens = (
        ModelWithLoss(original.model, original.loss_fn, original.batch)
        .named(original.batch)
        .get("input_ids")
    )
    length = workload.seq_len or (tasks.DEFAULT_LENGTH if tokens is None else tokens.shape[-1])
    if is_bare:
        task = original.task if original.task in tasks.TASKS else "causal-lm"
        example = tasks.example_batch(
            task, generating.config, 1, length, tasks.DEFAULT_TARGET_LENGTH
        )
        original = dataclasses.replace(original, batch=example)
    return original, max(length, 2)


def passes_from(
    original: Original, lengths: Lengths, capturing: Capturing, progress: bool
) -> CapturedPasses | None:
    """Capture prefill and decode, or else warn and return None."""
    from autopart.capture.generation import capture_passes
    from autopart.frontend.generation_inputs import last_position
    from autopart.profiling.generation import at_one_row
    from autopart.runtime.generation.generator import without_cache

    model: Any = original.model
    longest = (1 if model.config.is_encoder_decoder else lengths.prompt) + lengths.new_tokens - 1
    if longest > (positions := last_position(model) + 1):
        raise AutopartError(
            f"A prompt and {lengths.new_tokens:,} new tokens take {longest:,} positions, and the "
            f"model has {positions:,}. Give a smaller --seq-len or --max-new-tokens."
        )
    try:
        with step("Capturing prefill and decode", progress):
            passes = capture_passes(
                model, lengths.prompt, max(longest, 2), capturing.autocast, capturing.device_type
            )
    except CaptureError as error:
        message = without_cache(original.source.label, f"{error} It is planned as for --inference.")
        warnings.warn(message, AutopartWarning, stacklevel=4)
        return None
    return at_one_row(passes, *lengths)


def fingerprint_of(passes: CapturedPasses, new_tokens: int) -> str:
    from autopart import profiling

    graphs = passes.prefill.graph, passes.decode.graph
    return digest([*map(profiling.fingerprint, graphs), new_tokens])


def generation_profile_of(
    original: Original,
    passes: CapturedPasses,
    lengths: Lengths,
    measuring: Measuring,
    ranks: int | None,
    group_size: int | None,
    progress: bool,
    needs_link: bool = True,
) -> Profile:
    """Measure or estimate both passes. `group_size` is the largest that needs to be, if known."""
    from autopart import profiling
    from autopart.profiling.generation import generation_profile, usual_rows

    origin, label = (
        profiling.origin(measuring.hardware, measuring.threads, ranks),
        original.source.label,
    )
    prefill_rows, decode_rows = usual_rows(passes, lengths.prompt, origin.is_gpu)
    if group_size:
        decode_rows = [*(rows for rows in decode_rows if rows < group_size), group_size]
    costs = generation_profile(
        passes,
        lengths.new_tokens,
        lambda captured, detail: costs_of(captured, origin, label, measuring, progress, detail),
        prefill_rows,
        decode_rows,
    )
    needs_link &= origin.kind == "measured" and ranks != 1
    link = local_link(origin, measuring.cache, progress) if needs_link else None
    return replace(
        costs,
        model=label,
        task=original.task,
        graph=fingerprint_of(passes, lengths.new_tokens),
        origin=replace(origin, link=link),
    )


def partition_to_generate(
    model: nn.Module | StrPath,
    batch: Batch | None,
    devices: int | None,
    folder: Path,
    options: Options,
    earlier: EarlierWork,
    force: bool,
    progress: bool,
) -> Plan | Original:
    """Write the bundle and return its plan. If there can be no cache, return the model instead."""
    from autopart import codegen, profiling
    from autopart.profiling.other_size import graph_with_rows

    workload, capturing, measuring, hardware, planning, tokens = options
    planning = dataclasses.replace(
        planning, generate=True, microbatch_size=workload.microbatch_size
    )
    earlier.check_options(devices, hardware, planning, capturing.autocast)
    codegen.check_destination(folder, force)
    origin = earlier.origin or profiling.origin(measuring.hardware, measuring.threads)
    cluster = earlier.plan.cluster if earlier.plan else hardware.resolve(devices, origin)
    capturing = capturing.aimed_at(cluster.has_gpus(origin))

    workload = dataclasses.replace(workload, seq_len=workload.seq_len or earlier.seq)
    original, prompt = original_to_generate(model, batch, workload, capturing, progress)
    modules = original.model.named_modules(remove_duplicate=False)
    solve.check_names(planning, {path: type(module).__name__ for path, module in modules})
    lengths = Lengths(prompt, planning.max_new_tokens or earlier.new_tokens or DEFAULT_NEW_TOKENS)
    if (passes := passes_from(original, lengths, capturing, progress)) is None:
        return original

    costs = earlier.profile_for(fingerprint_of(passes, lengths.new_tokens))
    if not earlier.plan:
        solve.check_weights_fit(profiling.weights_of(passes.prefill.graph), cluster, planning)
    if not costs:
        ranks = ranks_on_a_host(cluster, earlier.plan, measuring)
        needs_link = not earlier.plan and hardware.bandwidth is None
        costs = generation_profile_of(
            original,
            passes,
            lengths,
            measuring,
            ranks,
            planning.microbatch_size,
            progress,
            needs_link,
        )
    if not (chosen := earlier.plan):
        with step("Solving", progress):
            chosen = solve.plan(costs, hardware.resolve(devices, costs.origin), planning)

    chosen = chosen.for_tokens(tokens)
    of_decode = decode_plan(costs, chosen)
    decode = graph_with_rows(passes.decode.graph, of_decode.sizes[BATCH])
    with step(f"Writing {folder}", progress):
        codegen.write_bundle(
            folder,
            graph_with_rows(passes.prefill.graph, chosen.sizes[BATCH]),
            passes.prefill.constants,
            costs,
            chosen,
            original.source,
            getattr(original.model, "base_model_prefix", ""),
            original.pretrained(),
            force,
            codegen.Decode(decode, passes.decode.constants, of_decode),
        )
    return chosen
