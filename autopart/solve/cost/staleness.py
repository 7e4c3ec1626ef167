"""What it costs to overlap steps: second versions of weights, their prediction, and the closing."""

import collections
import dataclasses
from collections.abc import Collection, Iterable

from autopart.ir.hardware import Work
from autopart.ir.named_schedules import stages_by_device
from autopart.ir.periods import PREDICTION, PeriodTimes, StaleRule
from autopart.ir.plan import Optimizer
from autopart.ir.profile import Profile
from autopart.solve.cost.costed_pipeline import CostedPipeline, StageCost
from autopart.solve.cost.gradient_sums import Holders, messages
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.update import update_seconds, update_work
from autopart.solve.cost.weights import WeightTable

# Tensors of a weight's size that are read or written. A prediction copies the weight, makes Adam's
# denominator in two steps, moves the weight, and later copies it back.
_COPY_PASSES, _PREDICTION_PASSES, _PREDICTION_KERNELS = 2, 12, 5


@dataclasses.dataclass(frozen=True)
class Staleness:
    profile: Profile
    table: WeightTable
    optimizer: Optimizer
    rule: StaleRule

    @property
    def _predicts(self) -> bool:
        """Of the optimizers that are planned for, only AdamW has a momentum to go by."""
        return self.rule == PREDICTION and self.optimizer == "adamw"

    def _trained(self, values: Iterable[int]) -> list[int]:
        return [value for value in values if self.table.whole[value].gradients]

    def _weight_bytes(self, values: Iterable[int]) -> list[int]:
        return [self.table.whole[value].parameters for value in self._trained(values)]

    def _gradient_bytes(self, values: Iterable[int]) -> list[int]:
        return [self.table.whole[value].gradients for value in self._trained(values)]

    def stage(self, cost: StageCost, shared: Collection[int]) -> StageCost:
        """While a stage runs on predicted weights, it keeps a copy of the true ones.

        Those that are `shared` with other stages are not predicted.
        """
        if not self._predicts:
            return cost
        copy = sum(self._weight_bytes(predicted := cost.weights.difference(shared)))
        scratch = 2 * max(self._gradient_bytes(predicted), default=0)
        peak = copy + max(cost.memory.forward_peak, scratch)
        return dataclasses.replace(cost, memory=dataclasses.replace(cost.memory, forward_peak=peak))

    def pipeline(
        self, pipeline: CostedPipeline, holders: Holders, replicas: Replicas
    ) -> CostedPipeline:
        uses = collections.Counter(value for stage in pipeline.stages for value in stage.weights)
        single = {value for value, count in uses.items() if count == 1}
        predicted = single if self.rule == PREDICTION else set()
        summing = self._summing(holders, replicas)
        resident, copies, closing = [], [], []
        for number, own in enumerate(stages_by_device(pipeline.placement)):
            held = collections.Counter(v for stage in own for v in pipeline.stages[stage].weights)
            versioned, memory = held.keys() - predicted, pipeline.resident[number]
            # One stage may still read the older version while another adds to the later gradient.
            twice = versioned if self.rule == PREDICTION else (v for v in held if held[v] > 1)
            more = memory.second_versions + sum(self._weight_bytes(twice))
            resident.append(memory._replace(second_versions=more))
            copies.append(max(self._weight_bytes(versioned), default=0))
            update = update_work(self.profile, held, self.optimizer)
            copying = _COPY_PASSES * sum(self._weight_bytes(versioned))
            work = (
                Work(0, sum(self._gradient_bytes(held)), 1),
                Work(0, update.bytes + copying, update.kernels + len(self._trained(versioned))),
            )
            device = pipeline.cluster.devices[number]
            norm, updating = (update_seconds(self.profile, each, device) for each in work)
            # A CPU does the summing itself, so nothing hides it.
            closing.append((0.0 if pipeline.is_gpu else summing[number], norm, updating))
        times = PeriodTimes(
            closing=tuple(closing),
            sharing=tuple(device for device, seconds in enumerate(summing) if seconds),
            sum_latency=max(summing) if pipeline.is_gpu else 0.0,
            norm_latency=replicas.all_reduce_seconds(range(pipeline.pp_size), [8]),
            prediction=tuple(self._predicting(pipeline, predicted)),
        )
        return dataclasses.replace(
            pipeline,
            resident=resident,
            update_temporary=[*map(sum, zip(pipeline.update_temporary, copies, strict=True))],
            exchange_temporary=copies,
            exchange_seconds=0.0,
            stale_rule=self.rule,
            period=times,
        )

    def _summing(self, holders: Holders, replicas: Replicas) -> list[float]:
        """Return the seconds of all the sums that each device takes part in."""
        found = [0.0] * replicas.pp_size
        for group, values in holders.items():
            sizes = self._gradient_bytes(values)
            for device in group:
                found[device] += 2 * replicas.ring_seconds(group, sum(sizes), messages(sizes))
        return found

    def _predicting(self, pipeline: CostedPipeline, predicted: set[int]) -> Iterable[float]:
        for stage, home in zip(pipeline.stages, pipeline.placement, strict=True):
            sizes = self._gradient_bytes(stage.weights & predicted if self._predicts else ())
            work = Work(0, _PREDICTION_PASSES * sum(sizes), _PREDICTION_KERNELS * len(sizes))
            yield update_seconds(self.profile, work, pipeline.cluster.devices[home])
