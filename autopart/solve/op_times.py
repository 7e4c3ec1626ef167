"""How long each op of a profile takes on some device."""

import functools
import itertools

import numpy as np

from autopart.schema.cluster import Device
from autopart.schema.hardware import DATA_SHEETS
from autopart.schema.profile import Profile
from autopart.solve.chain import Chain


def as_run(profile: Profile, compiled: bool, autocast: str) -> Profile:
    """Return the profile for a plan with these settings."""
    return profile


def node_seconds(chain: Chain, blocks: list[int], device: Device, training: bool) -> np.ndarray:
    """Return, for each node of the profile, its forward, input half and deferrable time."""
    profile = chain.profile
    if device.hardware:
        estimate = functools.partial(DATA_SHEETS[device.hardware].seconds, dtype=profile.dtype)
        table = [list(map(estimate, cost.work)) for cost in profile.costs]
        return _by_node(profile, np.array(table), training) / device.speed
    kernels, launches = (
        _by_node(profile, np.array(table, dtype=float), training)
        for table in ([c.seconds for c in profile.costs], [c.launch_seconds for c in profile.costs])
    )
    return _paced_by_host(chain, blocks, kernels, launches) / device.speed


def _by_node(profile: Profile, table: np.ndarray, training: bool) -> np.ndarray:
    undeferrable = np.array([not cost.deferrable for cost in profile.costs])
    table[undeferrable, 1] += table[undeferrable, 2]
    table[undeferrable, 2] = 0
    table[:, 1:] *= training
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
