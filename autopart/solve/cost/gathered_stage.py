"""What the gathered stage costs. It runs once, on the values of all microbatches of all replicas.

Its forwards and backwards follow each other on one device, between the other stages' forwards and
their backwards. So charging each an equal share of the whole gives the pause that it causes.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from autopart.errors import AutopartError
from autopart.ir.profile import Profile
from autopart.solve.cost.activations import ActivationMemory
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.costed_pipeline import StageCost
from autopart.solve.cost.replicas import Replicas


class GatheredCost(NamedTuple):
    stage: StageCost  # for each microbatch
    bytes: int  # that its device needs for the whole batch
    exchange_seconds: float  # to bring the other replicas' values, and return their gradients


def cannot_be_exact(module: str, more: str = "") -> AutopartError:
    return AutopartError(
        f"--coupled exact cannot be done: rows affect each other in {module or 'the model'}, and "
        "layers follow that, as with BatchNorm between layers. It serves a loss with at most a "
        f"small head. Use a norm that keeps rows apart, or --coupled accumulate.{more}"
    )


def gathering(profile: Profile, coupled: str) -> bool:
    """Say whether a plan has a gathered stage, or raise if it needs one and can have none."""
    is_exact = coupled == "exact" or (not coupled and profile.gathers)
    if is_exact and profile.coupled and profile.gathered is None:
        raise cannot_be_exact(
            profile.coupled[0], " If an earlier autopart made this profile, make it again."
        )
    return is_exact and profile.gathered is not None


def gathered_cost(
    chain: Chain, seconds: np.ndarray, for_one: StageCost, replicas: Replicas
) -> GatheredCost:
    """Scale one microbatch's cost. An op on [rows, rows] grows with the square of their number."""
    profile, start = chain.profile, chain.gathered_from
    assert profile.gathered is not None and start is not None
    count, row_axes = replicas.microbatches * replicas.count, profile.gathered.row_axes

    def growth(*values: int) -> int:
        return count ** max((row_axes.get(value, 0) for value in values), default=0)

    indices = sorted(chain.nodes_run_by(start, len(chain)))
    nodes = [profile.nodes[index] for index in indices]
    more = np.array([growth(*node.inputs, *node.outputs) - 1 for node in nodes], dtype=float)
    added = more @ _seconds_of_work(profile, seconds)[indices]
    forward, backward = (
        np.array([for_one.forward, for_one.backward]) + np.array([added[0], added[1:].sum()])
    ) / replicas.microbatches

    taken = chain.live[start]
    made = [v for node in nodes for v in node.outputs if profile.activations[v].view_of is None]
    size = {v: profile.activations[v].bytes * growth(v) for v in (*taken, *made)}
    sent = [profile.activations[value].bytes * replicas.microbatches for value in taken]
    exchange = replicas.all_reduce_seconds(range(replicas.pp_size), sent * (replicas.count - 1))
    share = dataclasses.replace(
        for_one,
        forward=float(forward),
        backward=float(backward),
        weight_gradient=0.0,
        memory=ActivationMemory(),
    )
    return GatheredCost(share, 2 * sum(size.values()), exchange)  # each with its gradient


def _seconds_of_work(profile: Profile, seconds: np.ndarray) -> np.ndarray:
    """Return each op's times at the best rates of any. A small op's own time is mostly overhead."""
    costs = [profile.costs[node.cost] for node in profile.nodes]
    work = np.array([[(phase.flops, phase.bytes) for phase in cost.work] for cost in costs], float)
    timed = seconds[:, 0] > 0
    rates = (work[timed, 0] / seconds[timed, :1]).max(axis=0, initial=1.0)
    if not seconds[:, 1:].any():  # inference
        work[:, 1:] = 0
    return (work / rates).max(axis=2)
