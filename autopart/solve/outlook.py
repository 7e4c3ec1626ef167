"""A guess at a layout's time, from sums over the whole model. It only says what to search first."""

import math
from typing import NamedTuple

from autopart.ir.divisions import VocabularySplit
from autopart.solve.cost.activations import memory_by_op
from autopart.solve.cost.cost_model import ACTION_SECONDS, CostModel
from autopart.solve.cost.gradient_sums import GradientSums
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.update import update_seconds, update_work
from autopart.solve.cost.vocabulary import head_costs
from autopart.solve.cost.weights import Sharding, WeightTable
from autopart.solve.degrees import Degrees
from autopart.solve.planners import Planners

_LEAN = 0.7  # of 1F1B's activations, which a pipeline with virtual stages gets by with
_FOR_SLICES = 1.04  # what a split vocabulary's many small stages cost
_HEAVY_HEAD = 0.7  # of a device's share of the work, from which splitting it is worth a try


class _Sums(NamedTuple):
    """Of one microbatch in the whole model."""

    seconds: float
    forward: float
    head: float  # the seconds that no cut divides
    saved: float  # bytes
    least_saved: float  # with all blocks recomputed
    working: float
    update: float


def _sums(model: CostModel, replicas: Replicas) -> _Sums:
    chain, profile, device = model.chain, model.chain.profile, replicas.cluster.devices[0]
    seconds, head = model.seconds(device), 0.0
    if profile.divisions and isinstance(split := profile.divisions.vocabulary, VocabularySplit):
        head = float(seconds[head_costs(profile, split)[0]].sum())
    saved, working = memory_by_op(profile, chain.nodes, model.training)
    entering = sum(chain.crossing_bytes(chain.spans[block].start) for block in model.blocks[-1:])
    one_block = max((saved[chain.spans[block]].sum() for block in model.blocks), default=0.0)
    work = update_work(profile, profile.weights, model.optimizer) if model.optimizer else None
    return _Sums(
        float(seconds.sum()),
        float(seconds[:, 0].sum()),
        head,
        float(saved.sum()),
        min(float(saved.sum()), entering * len(model.blocks) / 2),
        float(working.max() + one_block),
        update_seconds(profile, work, device) if work else 0.0,
    )


class Outlooks:
    def __init__(self, planners: Planners) -> None:
        self._planners, self._known = planners, dict[tuple[int, int], _Sums]()

    def guess(self, degrees: Degrees, other_devices: Replicas | None = None) -> float:
        """Return the seconds of a step and its update, which are infinite if it cannot fit."""
        planner, own = self._planners.prepared(
            degrees._replace(shard="none", split_vocabulary=False)
        )
        replicas = other_devices or own
        model, profile, pp_size = planner.model, planner.profile, replicas.pp_size
        if (key := (degrees.microbatch_size, degrees.tp_size)) not in self._known:
            self._known[key] = _sums(model, replicas)
        sums, count, devices = self._known[key], replicas.microbatches, replicas.cluster.devices
        sharding = Sharding.of(profile, degrees.shard, degrees.replicas)
        table = WeightTable(
            profile.weights, model.optimizer, model.target, sharding, model.stale_rule
        )

        # Room is counted over all devices, and each has about `pp_size` microbatches in flight.
        room = float(sum(device.usable_memory for device in devices) - table.total)
        held = min(count, _LEAN * pp_size if pp_size > 1 else 1)
        if room <= held * sums.least_saved / pp_size:
            return math.inf
        room -= pp_size * sums.working
        recomputed = min(max(1 - room / (held * sums.saved or 1), 0), 1)
        # Cheap ops free about half the memory, where they can be recomputed by themselves.
        is_cheap = model.recomputes_ops and degrees.shard != "full"
        again = sums.forward * (recomputed**2 if is_cheap else recomputed)

        speed = (
            sum(sums.seconds / model.total_seconds(each) for each in devices) if sums.seconds else 1
        )
        period = (sums.seconds + again) / speed + 2 * ACTION_SECONDS
        if degrees.split_vocabulary:
            if planner.options.split_vocabulary == "auto" and sums.head < _HEAVY_HEAD * period:
                return math.inf
            period *= _FOR_SLICES
        else:
            period = max(period, sums.head)
        gathered = [table.whole[value] for value in sharding.gathered]
        traffic = sum(2 * each.parameters + each.gradients for each in gathered) / pp_size
        gathering = replicas.ring_seconds([0], traffic, 3 * len(model.blocks) // pp_size)
        if gathered:
            hidden = min(gathering, period) if model.is_gpu(devices[0]) else 0.0
            period += gathering - 0.8 * hidden
        # Without deferred weight gradients, a pipeline also drains.
        is_split = model.target.splits_backward and degrees.shard != "full"
        filling = (sums.forward if is_split else sums.seconds) * (pp_size - 1) / pp_size / 2
        summing = self._summing(
            model, GradientSums(profile, table, sharding, replicas), degrees, pp_size
        )
        if model.stale_rule:  # it neither fills nor drains, but a step has only two periods
            busy = count * period + sums.update / pp_size
            busy += 0.0 if model.is_gpu(devices[0]) else summing
            return max(busy, (sums.seconds + summing) / 2)
        return count * period + filling + summing + sums.update / pp_size / sharding.replicas

    def _summing(
        self, model: CostModel, sums: GradientSums, degrees: Degrees, pp_size: int
    ) -> float:
        trained = [value for value, size in model.weights.whole.items() if size.gradients]
        holders: dict[tuple[int, ...], list[int]] = {
            (d,): trained[d::pp_size] for d in range(pp_size)
        }
        if pp_size > 1 and not degrees.split_vocabulary:
            users = model.chain.weight_users
            holders |= {(0, pp_size - 1): [value for value in trained if len(users[value]) > 1]}
        own = self._known[degrees.microbatch_size, degrees.tp_size]
        window = (own.seconds - own.forward) / (2 * pp_size if pp_size > 1 else 1)
        return sums.seconds(holders, [window] * pp_size) if model.training else 0.0
