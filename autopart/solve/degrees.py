"""The layouts that the options leave open, and the ways to share a step's rows in each."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from autopart.errors import AutopartError
from autopart.ir.cluster import Cluster
from autopart.ir.mesh import SHARDS, Shard
from autopart.ir.plan import check_size, is_within_limits
from autopart.ir.profile import Profile
from autopart.ir.resizing import why_not_resizable
from autopart.ir.sizes import BATCH
from autopart.ir.targets import TARGETS
from autopart.solve.cost.divided import why_not_split_vocabulary, why_not_tensor_parallel
from autopart.solve.cost.update import is_timed
from autopart.solve.plan_options import PlanOptions
from autopart.solve.targets.limits import replica_limit

_REACH = 4  # times the largest size that was timed, up to which the search trusts measured times


class Degrees(NamedTuple):
    """All that is settled before cuts and schedules are searched."""

    replicas: int
    microbatch_size: int
    microbatches: int  # in a step, over all replicas
    tp_size: int = 1
    shard: Shard = "none"
    split_vocabulary: bool = False

    @property
    def layout(self) -> "Degrees":
        """The same without the microbatches."""
        return self._replace(microbatch_size=0, microbatches=0)

    @property
    def rows(self) -> int:
        return self.microbatch_size * self.microbatches

    def pp_size(self, cluster: Cluster) -> int:
        return len(cluster.devices) // self.replicas // self.tp_size


def check_request(cluster: Cluster, options: PlanOptions) -> None:
    """Raise for what no model could make right."""
    devices, asked, rows = len(cluster.devices), options.replicas, options.global_batch
    is_open = rows and not options.microbatches
    microbatches = 0 if is_open else options.microbatches_for(devices)
    tp_size = options.tensor_parallel if isinstance(options.tensor_parallel, int) else 1
    if devices % tp_size:
        raise AutopartError(f"--tensor-parallel {tp_size} must divide the {devices} devices.")
    groups = devices // tp_size
    if options.shard not in ("none", "auto") and 1 in (groups, microbatches, rows):
        raise _nothing_to_shard(options)
    if not isinstance(asked, int):
        check_size(1, math.ceil(microbatches / groups))
        return
    if groups % asked or asked > (microbatches or asked):
        most = f", and be at most the {microbatches} microbatches" if microbatches else ""
        whole = f"{groups} tensor-parallel groups" if tp_size > 1 else f"{devices} devices"
        raise AutopartError(f"--replicas {asked} must divide the {whole}{most}.")
    check_size(groups // asked, math.ceil(microbatches / asked))
    target = TARGETS[options.target]
    if asked > 1 and (limit := replica_limit(target, cluster)):
        raise AutopartError(f"{target.title} {limit}. Leave out --replicas.")


def _nothing_to_shard(options: PlanOptions) -> AutopartError:
    return AutopartError(
        f"--shard {options.shard} divides the weights among replicas, and these devices and "
        "microbatches allow only one. Leave it out."
    )


def replica_counts(
    cluster: Cluster, options: PlanOptions, microbatches: int, tp_size: int = 1
) -> list[int]:
    """Return the numbers of replicas that the options allow, from the shallowest pipeline on."""
    groups = len(cluster.devices) // tp_size
    if isinstance(options.replicas, int):
        return [] if groups % options.replicas else [options.replicas]
    if replica_limit(TARGETS[options.target], cluster):
        return [1]
    return [count for count in divisors(groups)[::-1] if count <= microbatches]


def possible_degrees(profile: Profile, cluster: Cluster, options: PlanOptions) -> list[Degrees]:
    """Return at least one. With `--global-batch`, each gives a step exactly those rows."""
    if (rows := options.global_batch) is None:
        size = options.microbatch_size or profile.sizes.get(BATCH, 1)
        counts = {size: options.microbatches_for(len(cluster.devices))}
    else:
        counts = {size: rows // size for size in _sizes(profile, cluster, options, rows)}
    found = [
        Degrees(replicas, size, count, tp_size)
        for tp_size in _tp_sizes(profile, cluster, options)
        for size, count in counts.items()
        for replicas in replica_counts(cluster, options, count, tp_size)
        if rows is None or count % replicas == 0
    ]
    if not found:
        raise _wrong_size(profile, rows or 0, f"{options.replicas} replicas' microbatches")
    shapes = {d: (d.pp_size(cluster), -(-d.microbatches // d.replicas)) for d in found}
    if not (found := [each for each in found if is_within_limits(*shapes[each])]):
        check_size(*min(shapes.values(), key=math.prod))
    if not (found := [each for degrees in found for each in _with_shards(degrees, options)]):
        raise _nothing_to_shard(options)
    return _with_vocabularies(found, profile, cluster, options)


def _tp_sizes(profile: Profile, cluster: Cluster, options: PlanOptions) -> list[int]:
    """Left to itself, the search keeps each group within a host."""
    if isinstance(options.tensor_parallel, int):
        return [options.tensor_parallel]
    is_doubtful = profile.divisions and profile.divisions.opaque_backward and not options.inference
    if is_doubtful or options.why_undivided("--tensor-parallel"):
        return [1]
    on_a_host = math.gcd(*collections.Counter(each.host for each in cluster.devices).values())
    return [
        1,
        *(n for n in divisors(on_a_host)[1:] if not why_not_tensor_parallel(profile.divisions, n)),
    ]


def _with_shards(degrees: Degrees, options: PlanOptions) -> Iterator[Degrees]:
    for shard in (each for each in SHARDS if options.shard in (each, "auto")):
        is_possible = degrees.replicas > 1 and not options.why_undivided(f"--shard {shard}")
        if shard == "none" or is_possible:
            yield degrees._replace(shard=shard)


def _with_vocabularies(
    found: list[Degrees], profile: Profile, cluster: Cluster, options: PlanOptions
) -> list[Degrees]:
    """A pipeline of one device has nothing to split its vocabulary over."""
    split = [each._replace(split_vocabulary=True) for each in found if each.pp_size(cluster) > 1]
    if options.split_vocabulary is True:
        return split or found
    is_free = options.schedule == "auto" and not options.cut_before
    if not options.split_vocabulary or not is_free or options.why_undivided("--split-vocabulary"):
        return found
    return found + [
        d for d in split if not why_not_split_vocabulary(profile.divisions, d.pp_size(cluster))
    ]


def _sizes(profile: Profile, cluster: Cluster, options: PlanOptions, rows: int) -> list[int]:
    if BATCH not in profile.sizes:
        raise fixed_batch_size()
    if given := options.microbatch_size or (options.microbatches and rows // options.microbatches):
        return [given]
    if why_not_resizable(profile):
        if rows % profile.sizes[BATCH]:
            raise _wrong_size(profile, rows, "microbatches")
        return [profile.sizes[BATCH]]
    return [size for size in divisors(rows) if size <= largest_size(profile, cluster)]


def largest_size(profile: Profile, cluster: Cluster) -> float:
    """Return the most rows in a microbatch for which a resizable profile's times can be trusted."""
    if is_timed(profile, cluster.devices) and profile.other_size:
        return _REACH * max(profile.sizes[BATCH], profile.other_size.rows)
    return math.inf


def fixed_batch_size() -> AutopartError:
    return AutopartError(
        "The model runs only at the example's batch size, so that is a step's. "
        "Leave out --global-batch."
    )


def _wrong_size(profile: Profile, rows: int, parts: str) -> AutopartError:
    return AutopartError(
        f"--global-batch {rows} does not divide into {parts} of {profile.sizes[BATCH]} rows, and "
        f"that size cannot change, since {why_not_resizable(profile)}. "
        "Give a multiple, or profile the model with another size."
    )


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
