"""How long each op of a profile takes on some device."""

import itertools
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from autopart.errors import AutopartError
from autopart.ir import fusion
from autopart.ir.cluster import Device
from autopart.ir.hardware import DataSheet, sheet_of
from autopart.ir.plan import UncheckedPlan
from autopart.ir.profile import Cost, Profile
from autopart.solve.cost.chain import Chain


def as_run(
    profile: Profile, compiled: bool, autocast: str, devices: Sequence[Device] = ()
) -> Profile:
    """Return the profile with `--compile` and `--autocast` applied, or raise if it cannot be."""
    if autocast and autocast != profile.autocast:
        made = f"with --autocast {profile.autocast}" if profile.autocast else "without --autocast"
        raise AutopartError(
            f"That profile was made {made}, which changes its ops and their sizes. "
            f"Profile the model again with --autocast {autocast}."
        )
    if profile.compiled or not compiled:
        return profile
    uses_data_sheets = bool(devices) and all(device.hardware for device in devices)
    if profile.origin.kind == "measured" and not uses_data_sheets:
        raise AutopartError(
            "That profile has the times of eager code. Profile the model again with --compile."
        )
    return fusion.compiled(profile)


def as_planned(profile: Profile, plan: UncheckedPlan) -> Profile:
    """As `as_run` for a stored plan, but also refuse a flag that only the profile has."""
    found = as_run(profile, plan.compiled, plan.autocast, plan.cluster.devices)
    for flag, is_on, is_planned in (
        ("--compile", found.compiled, plan.compiled),
        ("--autocast", found.autocast, plan.autocast),
    ):
        if is_on and not is_planned:
            raise AutopartError(
                f"That profile was made with {flag}, and the plan is without it. "
                f"Profile the model again without {flag}."
            )
    return replace(found, gathers=plan.gathers)


def node_seconds(chain: Chain, blocks: list[int], device: Device, training: bool) -> np.ndarray:
    """Return a row for each node: forward, input gradient, and weight gradient if deferrable."""
    profile = chain.profile
    costs = _estimated(profile, sheet_of(device.hardware)) if device.hardware else profile.costs
    kernels, launches = (
        _by_node(profile, np.array(table, dtype=float), training)
        for table in ([cost.seconds for cost in costs], [cost.launch_seconds for cost in costs])
    )
    if profile.tp_size > 1:  # a GPU's host also queues more while a collective runs
        kernels += link_seconds(profile, training) * device.speed
    return _paced_by_host(chain, blocks, kernels, launches) / device.speed


def link_seconds(profile: Profile, training: bool) -> np.ndarray:
    """Return the part of `node_seconds` that tensor parallelism's collectives take."""
    return _by_node(profile, np.array([(*c.link_seconds, 0.0) for c in profile.costs]), training)


def _estimated(profile: Profile, sheet: DataSheet) -> Sequence[Cost]:
    for precision in (c.precision or profile.dtype for c in profile.costs if c.is_attention):
        if not sheet.has_fused_attention(precision):
            raise AutopartError(
                f"The {sheet} has no fused attention in {precision}, so it needs more memory "
                f"than that profile says. Profile the model again with --hardware {sheet}."
            )
    return [cost.estimated(sheet, profile.dtype) for cost in profile.costs]


def _by_node(profile: Profile, table: np.ndarray, training: bool) -> np.ndarray:
    undeferrable = np.array([not cost.deferrable for cost in profile.costs])
    table[undeferrable, 1] += table[undeferrable, 2]
    table[undeferrable, 2] = 0
    if not training:
        table[:, 1:] = 0
    return table[[node.cost for node in profile.nodes]]


def _paced_by_host(
    chain: Chain, blocks: list[int], kernels: np.ndarray, launches: np.ndarray
) -> np.ndarray:
    """A GPU works while its host queues more, so in each block the slower sets the pace."""
    spans = [chain.spans[block] for block in blocks]
    ends = {end for s in spans for end in (chain.indices[s.start], chain.indices[s[-1]] + 1)}
    for start, stop in itertools.pairwise(sorted({0, *ends, len(kernels)})):
        for part in (np.s_[start:stop, :1], np.s_[start:stop, 1:]):
            if launches[part].sum() > kernels[part].sum():
                kernels[part] = launches[part]
    return kernels
