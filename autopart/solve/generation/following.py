"""The cuts of prefill and decode for a model whose weights have been placed already."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from autopart.errors import CaptureError
from autopart.ir.cluster import Cluster
from autopart.ir.plan import Plan
from autopart.ir.profile import Profile
from autopart.solve.generation.passes import Pass, passes_of
from autopart.solve.partition.following import cuts_following

_AMPLE = 2**49  # bytes, since the weights are in place


class Followed(NamedTuple):
    plan: Plan  # with one stage on each device. Its prediction is of no use.
    placement: list[int]  # which device of the given plan each of those is


def following(
    plan: Plan, profile: Profile, devices_of: Mapping[str, Collection[int]]
) -> tuple[Followed, Followed]:
    """Return prefill and decode. `devices_of` has the devices of `plan` that hold each weight."""
    prefill, decode = passes_of(profile)
    first, holders = _followed(plan, prefill, devices_of)
    pinned = {each.name: holders[each.name] for each in profile.weights.values() if each.written}
    return first, _followed(plan, decode, {**devices_of, **pinned})[0]


def _followed(
    plan: Plan, one_pass: Pass, devices_of: Mapping[str, Collection[int]]
) -> tuple[Followed, dict[str, set[int]]]:
    """Also return the devices that then use each weight."""
    chain, order = one_pass.chain, plan.placement
    stages_of = {name: _stages_on(devices, order) for name, devices in devices_of.items()}
    starts = cuts_following(chain, stages_of, [None] * len(order))
    specs = one_pass.specs(list(starts.values()), range(len(starts)))
    placement = [order[stage] for stage in starts]
    read = {value for node in chain.profile.nodes for value in node.inputs}
    users: dict[str, set[int]] = {}
    for spec, device in zip(specs, placement, strict=True):
        for value in read & set().union(*chain.weights_at[spec.start : spec.stop]):
            users.setdefault(name := chain.profile.weights[value].name, set()).add(device)
            if device not in devices_of.get(name, [device]):
                raise CaptureError(f"The plan's cuts leave {name} apart from an op that needs it.")
    ample = replace(plan.cluster.devices[0], memory=_AMPLE, hardware="")
    return Followed(one_pass.plan(1, specs, Cluster((ample,) * len(specs))), placement), users


def _stages_on(devices: Collection[int], placement: Sequence[int]) -> list[int]:
    return [stage for stage, device in enumerate(placement) if device in devices]
