"""Running a bundle on real ranks, to set the clock beside the prediction."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from autopart.apps.bench.bench_options import BenchOptions
from autopart.apps.bench.bench_rank import measure
from autopart.apps.bench.synthetic import RandomWeights, whole_batch
from autopart.errors import AutopartError, FileError
from autopart.frontend.batches import Batch
from autopart.frontend.checkpoints import Weights, check_if_file
from autopart.ir import files
from autopart.ir.manifest import PROFILE_FILE
from autopart.ir.measurement import Measurement
from autopart.ir.profile import Profile
from autopart.ir.sizes import BATCH
from autopart.ir.units import counted
from autopart.process.threads import cores
from autopart.runtime.engine.calls import match
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.start import start
from autopart.runtime.loading.bundle import Bundle


def bench(
    bundle: Bundle,
    example: Batch | None,
    options: BenchOptions,
    step: Callable[[str], contextlib.AbstractContextManager[Any]],
) -> Measurement:
    """Time a bundle's steps on `example`, or on a synthetic batch. `step` shows the progress."""
    plan, source, notes = bundle.plan, bundle.source, []
    if not plan.inference and bundle.interface.variants[0].loss is None:
        raise AutopartError(
            "This model returns no loss, so it has no step to time. "
            "Partition it with --inference, or with a loss."
        )
    if not (bundle.folder / PROFILE_FILE).exists():
        raise FileError(f"{bundle.folder} has no {PROFILE_FILE}. Run `autopart partition` again.")
    check_if_file(options.weights)
    profile = files.read(Profile, bundle.folder / PROFILE_FILE)
    profiled = profile.origin
    bundle.pipeline()  # a damaged stage file is reported before any long work
    batch: dict[str, Any] = {}
    if not plan.generation:
        with step("Making a batch"):
            batch = whole_batch(bundle, example)
            notes += _other_sizes(bundle, batch)
    weights: Weights | None = options.weights
    if weights is None and source.kind == "object" and not source.weights:
        weights = RandomWeights(bundle.interface)
        notes.append("The weights are random, since the bundle names none.")

    count = len(plan.cluster.devices)
    device = options.device or (None if profiled.is_gpu else "cpu")
    work = functools.partial(measure, bundle.folder.resolve(), weights, batch, options.steps)
    with step(f"Timing {counted(options.steps, 'step')}"):
        job = Job(work, count, device, options.timeout, options.threads or profiled.threads or None)
        origin, links, ranks = start(job)
    setting = f"{origin.device}, torch {origin.torch_version}"
    setting += "" if origin.is_gpu else f", {counted(origin.threads, 'thread')} each"
    is_adjusted = any(device.hardware or device.speed != 1 for device in plan.cluster.devices)
    is_alike = (profiled.device, profiled.threads) == (origin.device, origin.threads)
    if is_adjusted or not is_alike or not plan.has_costs_from(profiled):
        notes.append(f"The prediction is from costs {plan.origin}.")
    if len({device.host for device in plan.cluster.devices}) != len(links.hosts):
        notes.append("The ranks are not spread over hosts as in the plan.")
    if (busy := int(os.environ.get("LOCAL_WORLD_SIZE", count)) * origin.threads) > cores():
        notes.append(
            f"{busy} threads share {cores()} cores here, so the ranks slow each other down."
        )
    return Measurement(plan, setting, links, ranks, profile.pace if is_alike else 0.0, tuple(notes))


def _other_sizes(bundle: Bundle, batch: dict[str, Any]) -> list[str]:
    plan = bundle.plan
    call = match(bundle.interface, (), batch, not plan.inference)
    ragged = call.variant.splitting.ragged if call.variant.splitting else ()
    growing = {BATCH, *(given.shape[0] for given in call.variant.inputs if given.name in ragged)}
    return [
        f"{name} is {size} here, and was planned as {plan.sizes.get(name)}."
        for name, size in call.sizes.items()
        if name not in growing and size != plan.sizes.get(name)
    ]
