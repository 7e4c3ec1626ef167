"""Whether a target can express a plan."""

import collections

from autopart.errors import AutopartError
from autopart.ir.cluster import Cluster
from autopart.ir.named_schedules import ONE_F_ONE_B, SEARCHED
from autopart.ir.targets import OWN_RUNTIME, Target
from autopart.solve.cost.replicas import Replicas
from autopart.solve.partition.cuts import between_layers
from autopart.solve.schedule.fitting import Candidate
from autopart.solve.schedule.orders import classic_name
from autopart.solve.schedule.recomputation import first_blocks
from autopart.solve.targets import module_hooks


def broken_limit(target: Target, candidate: Candidate) -> str:
    """Say why a target cannot run a candidate, in words that follow its title, or nothing."""
    if target == OWN_RUNTIME:
        return ""
    if not candidate.pipeline.training and not target.runs_inference:
        return "is for training, and this plan is for inference"
    if candidate.replicas.count > 1 and (limit := replica_limit(target, candidate.replicas.whole)):
        return limit
    profile, shard = candidate.model.chain.profile, candidate.model.sharding.kind
    if shard not in target.shards:
        return f"has no --shard {shard}"
    if profile.tp_size > 1 and not target.splits_tensors:
        return "has no tensor parallelism"
    if profile.vocabulary_slices:
        return "cannot split the vocabulary over a pipeline's devices"
    if candidate.model.chain.gathered_from is not None:
        # Such a plan has GPipe's order, and one more stage on its last device.
        return "" if target.gathers_rows else "cannot run a stage once for all microbatches"
    checks = (_cut_limit, _order_limit, _recomputation_limit)
    return next(filter(None, (check(target, candidate) for check in checks)), "")


def replica_limit(target: Target, cluster: Cluster) -> str:
    if target.replicas == "none":
        return "has no replicas"
    if target.replicas == "on one host" and not cluster.has_equal_devices:
        return "numbers its replicas' ranks in another order, so it needs equal devices on one host"
    return ""


def check_virtual_stages(target: Target, replicas: Replicas, forced_cuts: int) -> None:
    """Raise if options that need virtual stages leave `broken_limit` no candidate to judge."""
    pp_size = replicas.pp_size
    if not target.has_virtual_stages:
        raise AutopartError(
            f"--cut-before makes {forced_cuts + 1} stages for {pp_size} devices, and "
            f"{target.title} gives each device one. Cut less, or use more devices."
        )
    if SEARCHED not in target.schedules and replicas.microbatches % pp_size:
        raise AutopartError(
            f"For several stages on a device, {target.title} needs a multiple of {pp_size} "
            "microbatches in each replica. Change --microbatches."
        )


def divided_calls(candidate: Candidate) -> set[int]:
    """Return the model's own call, and those that have ops on several devices."""
    homes, spans = devices_of_ops(candidate), candidate.model.chain.spans
    return {0} | {call for call, span in spans.items() if len({homes[at] for at in span}) > 1}


def devices_of_ops(candidate: Candidate) -> list[int]:
    return [spec.device for spec in candidate.specs for _ in range(spec.start, spec.stop)]


def _cut_limit(target: Target, candidate: Candidate) -> str:
    chain = candidate.model.chain
    if target.cuts == "anywhere":
        return ""
    if chain.repeat_small_layers:
        return "runs each layer once, and this plan repeats a small one in several stages"
    if target.cuts == "between layers":
        allowed = between_layers(chain, candidate.model.blocks)
        for index, spec in enumerate(candidate.specs):
            if index and spec.start not in allowed:
                module = chain.anchors[spec.start].module or "the model's own code"
                return f"cuts only between whole layers, and stage {index} starts in {module}"
        return ""
    homes = devices_of_ops(candidate)
    for first, second, reason in module_hooks.bonds(chain, divided_calls(candidate)):
        if homes[first] != homes[second]:
            return (
                f"{reason}; this plan crosses from device {homes[first]} to {homes[second]} there"
            )
    return ""


def _order_limit(target: Target, candidate: Candidate) -> str:
    pipeline = candidate.pipeline
    if not target.schedules or not pipeline.training:
        return ""
    device, held = collections.Counter(pipeline.placement).most_common(1)[0]
    if held > 1 and not target.has_virtual_stages:
        return f"gives each device one stage, and device {device} has {held}"
    if candidate.splits_backward and not target.splits_backward:
        return "runs each backward pass whole, and this plan splits them in two"
    name = classic_name(pipeline, candidate.actions)
    is_1f1b = name == ONE_F_ONE_B
    is_trivial = is_1f1b and pipeline.microbatches == 1  # and so GPipe too
    if target.needs_full_1f1b and is_1f1b and 1 < pipeline.microbatches < pipeline.pp_size:
        return f"needs at least {pipeline.pp_size} microbatches for 1F1B on that many devices"
    if held > 1 and pipeline.pp_size == 1 and SEARCHED not in target.schedules:
        return "cannot interleave stages on a single device"
    if name not in target.schedules and not is_trivial:
        return (
            "deals its stages out in turn and runs the schedule "
            f"{' or '.join(target.schedules)}, and this plan has another order"
        )
    return ""


def _recomputation_limit(target: Target, candidate: Candidate) -> str:
    model, specs = candidate.model, candidate.specs
    count = max(len(spec.recomputed_blocks) for spec in specs)
    has_others = any(spec.recompute or spec.recomputed_ops for spec in specs)
    if target.recomputes == "anything" or not (count or has_others):
        return ""
    if target.recomputes == "nothing":
        return "cannot say what to recompute, and this plan recomputes"
    count = len(model.blocks) if target.recomputes == "all layers" else count
    is_alike = all({*p.recomputed_blocks} == {*first_blocks(model, p, count)} for p in specs)
    if is_alike and not has_others:
        return ""
    if target.recomputes == "all layers":
        return "recomputes every layer or none, and this plan does neither"
    return "recomputes the same number of first layers in every stage, and this plan does not"
