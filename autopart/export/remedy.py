"""The command that makes a bundle again, for a target."""

import os
import shlex
from pathlib import Path
from typing import Any

from autopart.export.request import as_flags
from autopart.ir.manifest import PROFILE_FILE, Manifest
from autopart.ir.plan import Plan
from autopart.ir.targets import Target
from autopart.ir.units import exact_bytes
from autopart.solve.targets.limits import replica_limit


def partition_command(folder: Path, manifest: Manifest, plan: Plan, target: Target) -> str:
    """The workload and the devices stay as they are, and nothing is measured again."""
    source, count = manifest.source, len(plan.cluster.devices)
    options = _options(plan, target)
    if plan.inference and target.runs_inference:
        options["inference"] = True
    if not plan.inference or target.runs_inference:
        options["profile"] = str(folder / PROFILE_FILE)
    if source.kind == "object":
        keywords = "".join(f", {name}={value!r}" for name, value in options.items())
        return (
            f"autopart.partition(model, batch, {count}, {str(folder)!r}, "
            f"target={target.name!r}{keywords})"
        )

    def nearby(typed: str, relative: str) -> str:
        is_there = relative and (folder / relative).exists() and not Path(typed).exists()
        return os.path.normpath(folder / relative) if is_there else typed

    model = nearby(source.location, manifest.source_from_bundle)
    words = [f"{model}:{source.function}" if source.function else model]
    words += ["-n", str(count), "--for", target.name, "-o", str(folder)]
    names = ("task", "seq_len", "target_len", "microbatch_size", "num_labels", "dtype")
    workload = {name: getattr(source, name) for name in names} | {
        "weights": nearby(source.weights, manifest.weights_from_bundle),
        "trust_remote_code": source.remote_code,
    }
    if lora := source.lora:
        workload |= {"lora": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
        workload["lora_target"] = ",".join(lora.targets)
    if plan.profiled_rows:  # the source has the profile's size, and --global-batch gives the plan's
        del workload["microbatch_size"]
    words += [word for flag in as_flags(workload | options) for word in flag]
    # Probing may not have found these.
    for given in () if source.task else manifest.interface.variants[0].inputs:
        if given.batch_axis:
            words += ["--batch-axis", f"{given.path}={given.batch_axis}"]
    return f"autopart partition {shlex.join(words)}"


def _options(plan: Plan, target: Target) -> dict[str, Any]:
    first, options = plan.cluster.devices[0], {}
    if not plan.cluster.has_equal_devices or first.speed != 1:
        options["cluster"] = "YOUR_CLUSTER_FILE"
    else:
        options["memory"] = exact_bytes(first.memory)
        if first.hardware:
            is_named = isinstance(first.hardware, str)
            options["hardware"] = str(first.hardware) if is_named else "YOUR_DATA_SHEET.json"
        if first.link.source == "given":
            options["bandwidth"] = f"{first.link.bandwidth / 1e9:g}GB/s"
    microbatches = plan.schedule.microbatches * plan.replicas
    if (
        target.schedules
        and microbatches != 4 * len(plan.cluster.devices)
        and plan.target != "device-map"
    ):
        options["microbatches"] = str(microbatches)
    if plan.profiled_rows:
        options["global_batch"] = str(plan.rows)
    if plan.replicas > 1 and not replica_limit(target, plan.cluster):
        options["replicas"] = str(plan.replicas)
    if plan.shard in target.shards[1:] and "replicas" in options:
        options["shard"] = plan.shard
    if plan.tensor_parallel > 1 and target.splits_tensors:
        options["tensor_parallel"] = str(plan.tensor_parallel)
    options |= {"optimizer": plan.optimizer} if plan.optimizer != "adamw" else {}
    if plan.autocast:
        options["autocast"] = plan.autocast
    typed: dict[str, Any] = {
        k: int(text) if text.isdecimal() else text for k, text in options.items()
    }
    if plan.compiled:
        typed["compile"] = True
    return typed
