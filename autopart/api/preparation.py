"""A model as the user gives it -> its Graph and its Profile, through the caches."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from typing import TYPE_CHECKING

from msgspec.structs import replace

from autopart.api.options import Capturing, Measuring, Workload
from autopart.errors import AutopartError, AutopartWarning, first_line
from autopart.ir.cluster import Cluster
from autopart.ir.files import StrPath
from autopart.ir.hardware import Link
from autopart.ir.model_source import Source
from autopart.ir.plan import Plan
from autopart.ir.profile import Origin, Profile
from autopart.ir.resizing import with_other_size
from autopart.report.progress import step
from autopart.solve.cost.gathered_stage import cannot_be_exact

if TYPE_CHECKING:
    from torch import nn

    from autopart.capture import Captured
    from autopart.frontend.batches import Batch
    from autopart.frontend.sources import Original

_LINK_TIMEOUT = 60.0


def original_of(
    model: nn.Module | StrPath,
    batch: Batch | None,
    workload: Workload,
    capturing: Capturing,
    progress: bool,
) -> Original:
    """Return the model with its example batch. One given by name is built without weights."""
    from autopart.frontend import checkpoints, sources

    if not isinstance(workload.weights, str | os.PathLike):
        raise AutopartError(
            "`weights` here is a checkpoint's path, to record. "
            "Give a state dict to load or Pipeline."
        )
    settings = workload.as_source()
    checkpoints.check_if_file(workload.weights)
    if isinstance(model, str | os.PathLike):
        with step(f"Building {model}", progress):
            built = sources.build(sources.source_named(os.fspath(model), **settings), weights=False)
        return dataclasses.replace(
            built,
            batch=built.batch if batch is None else batch,
            other_batches=built.other_batches if batch is None else (),
            loss_fn=capturing.loss_fn or built.loss_fn,
            has_given_batch=batch is not None,
        )
    if batch is None:
        raise AutopartError(
            "Give an example batch with the model: a dict of keyword arguments, or a tuple."
        )
    if workload.lora:
        raise AutopartError("lora is for models given by name. Wrap this with peft.get_peft_model.")
    if dataclasses.replace(workload, weights="") != Workload():
        raise AutopartError(
            "task, dtype and the sizes are for models given by name. "
            "Here the model and its batch set them."
        )
    return sources.Original(
        Source("object", type(model).__name__, weights=settings["weights"]),
        model,
        batch,
        capturing.loss_fn,
    )


def captured_from(
    original: Original, capturing: Capturing, is_cached: bool, progress: bool
) -> Captured:
    """Capture the model, or read its graph from the cache, and warn of what capture assumed."""
    from autopart.capture import capture, graph_cache
    from autopart.frontend.call_text import PACKED_CALL

    if capturing.pack and original.task != "causal-lm":
        raise AutopartError("--pack is for Transformers models with the task causal-lm.")
    packed = [PACKED_CALL] if capturing.pack else []
    run = functools.partial(
        capture,
        original.model,
        original.batch,
        loss_fn=original.loss_fn,
        batch_axes=capturing.batch_axes,
        other_batches=[*capturing.other_batches, *original.other_batches, *packed],
        inference=capturing.inference,
        autocast=capturing.autocast,
        device_type=capturing.device_type,
    )
    # What a user's own code depends on cannot be known, so that is always captured again.
    source, path = original.source, None
    is_own = not source.task or source.remote_code or original.loss_fn or capturing.other_batches
    if is_cached and not is_own and not original.has_given_batch:
        path = graph_cache.cache_path(original.model, (source, capturing))
    captured = graph_cache.cached(path) if path else None
    with step("Using the cached graph" if captured else "Capturing", progress):
        captured = captured or (graph_cache.storing(path, run) if path else run())
    primary = captured.graph.interface.variants[0]
    for given in (given for given in primary.inputs if "float" not in given.dtype):
        for axis, size in enumerate(given.shape if given.batch_axis is not None else ()):
            if isinstance(size, int) and size > 1:
                _warn(f"The model fixes axis {axis} of {given.path} at {size}. No other will do.")
    for where in captured.assumed:
        _warn(
            f"Only one side of the branch on data in {where} is captured, since it spans several "
            "layers or holds another branch. A batch that takes the other side is an error. "
            "Join tests with & and |, or move the branch into a module of its own."
        )
    return captured


def warn_about_steps(captured: Captured, capturing: Capturing) -> None:
    """Warn if `Pipeline.step` will not work, or will not give the whole batch's result."""
    primary, coupled = captured.graph.interface.variants[0], captured.graph.interface.coupled
    can_be_exact = captured.graph.gathered_from is not None
    if coupled and capturing.coupled == "exact" and not can_be_exact:
        raise cannot_be_exact(coupled[0])
    if coupled and capturing.coupled != "exact" and not capturing.inference:
        more = f" and {len(coupled) - 1} more modules" if coupled[1:] else ""
        remedy = "For that, give --coupled exact."
        if not can_be_exact:
            remedy = "Layers follow that place, so --coupled exact cannot mend it."
        _warn(
            f"Rows of a batch can affect each other in {coupled[0] or 'the model'}{more}. A step "
            "gives the result of gradient accumulation over its microbatches, not that of one "
            f"large batch. {remedy}"
        )
    if primary.loss is None and not capturing.inference:
        _warn(
            "The model returns no loss, so Pipeline.step will not work. "
            "Give a loss_fn, or plan with --inference."
        )


def _warn(message: str) -> None:
    warnings.warn(message, AutopartWarning, stacklevel=4)


def profile_of(
    original: Original,
    captured: Captured,
    measuring: Measuring,
    ranks: int | None,
    progress: bool,
    needs_link: bool = True,
    two_sizes: bool = False,
) -> Profile:
    """Measure or estimate a graph's costs, or read them from the cache.

    `ranks` is how many will share a host, if that is known. With `two_sizes` the costs of a second
    microbatch size are added, where the graph allows that.
    """
    from autopart import profiling
    from autopart.profiling import other_size

    origin = profiling.origin(measuring.hardware, measuring.threads, ranks)
    graph, label = captured.graph, original.source.label
    if origin.kind == "estimated" and original.source.task and not original.has_given_batch:
        captured = _without_padding(captured)
    costs = costs_of(captured, origin, label, measuring, progress)
    if two_sizes and (rows := other_size.other_rows(graph, costs)):
        resized = dataclasses.replace(
            captured,
            graph=other_size.graph_with_rows(graph, rows),
            example=other_size.example_with_rows(graph, captured.example, rows),
        )
        try:
            other = costs_of(resized, origin, label, measuring, progress, f", at batch {rows}")
            costs = with_other_size(costs, other_size.at_pace(other, costs.pace))
        except AutopartError as error:
            _warn(
                f"The profile serves only its own microbatch size. At {rows}: {first_line(error)}"
            )
    needs_link &= origin.kind == "measured" and ranks != 1
    link = local_link(origin, measuring.cache, progress) if needs_link else None
    return replace(costs, model=label, task=original.task, origin=replace(origin, link=link))


def ranks_on_a_host(cluster: Cluster, plan: Plan | None, measuring: Measuring) -> int | None:
    """Return how many ranks to measure beside, or None for as many as `profile` assumes."""
    from autopart import profiling

    ranks = sum(device.host == cluster.devices[0].host for device in cluster.devices)
    origin = profiling.origin(measuring.hardware, measuring.threads, ranks)
    return None if plan and not plan.has_costs_from(origin) else ranks


def _without_padding(captured: Captured) -> Captured:
    """A made-up batch is padded only to test capture. That would rule out flash attention."""
    inputs = captured.graph.interface.variants[0].inputs
    masks = (given.name for given in inputs if given.path == "attention_mask")
    full = {name: captured.example[name].clone().fill_(1) for name in masks}
    return dataclasses.replace(captured, example=captured.example | full)


def costs_of(
    captured: Captured,
    origin: Origin,
    label: str,
    measuring: Measuring,
    progress: bool,
    detail: str = "",
) -> Profile:
    from autopart import profiling
    from autopart.ops import autocast
    from autopart.profiling import profile_cache

    is_measured = origin.kind == "measured"
    path = profile_cache.profile_path(captured.graph, origin, measuring.compile)
    costs = profile_cache.cached(Profile, path) if measuring.cache and is_measured else None
    doing = f"{'Measuring on' if is_measured else 'Estimating for'} {origin.device}"
    with (
        step(("Using the cached profile" if costs else doing) + detail, progress) as advance,
        autocast.turned_off(),
    ):
        if not costs:
            tensors = captured.example | captured.constants
            costs = profiling.profile(
                captured.graph, tensors, origin, label, advance, measuring.compile
            )
            if is_measured:
                profile_cache.store(path, costs)
    return costs


def local_link(origin: Origin, uses_cache: bool, progress: bool) -> Link | None:
    import torch

    from autopart.profiling import profile_cache
    from autopart.profiling.links import survey
    from autopart.runtime.launch.job import Job
    from autopart.runtime.launch.local_ranks import run_locally

    if origin.is_gpu and torch.cuda.device_count() < 2:
        return None
    path = profile_cache.link_path(origin)
    if uses_cache and (known := profile_cache.cached(profile_cache.KnownLink, path)):
        return known.link
    try:
        with step("Measuring the link between two ranks", progress):
            job = Job(survey, 2, "cuda" if origin.is_gpu else "cpu", _LINK_TIMEOUT, threads=1)
            link: Link = run_locally(job).within[0]
    except (AutopartError, OSError) as error:
        _warn(f"The link's speed is assumed, since it could not be measured: {first_line(error)}")
        return None
    profile_cache.store(path, profile_cache.KnownLink(link))
    return link
