"""What FSDP adds to a stage: it gathers each block's weights, and scatters their gradients."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from autopart.ir.hardware import Work
from autopart.solve.cost.activations import ActivationMemory
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.costed_pipeline import StageCost, StageSpec
from autopart.solve.cost.nccl import exposed_seconds
from autopart.solve.cost.replicas import Replicas
from autopart.solve.cost.update import update_seconds
from autopart.solve.cost.weights import Sharding, WeightTable


class Unit(NamedTuple):
    """The bytes of the weights that are gathered together."""

    weights: int = 0
    trained: int = 0  # of those, the ones that get a gradient
    summed: int = 0  # the same in the dtype in which replicas sum gradients


class FullSharding:
    def __init__(
        self, chain: Chain, blocks: Sequence[int], table: WeightTable, sharding: Sharding
    ) -> None:
        """`blocks` are those that the runtime can find by their paths."""
        self._chain, self._table, self._sharding = chain, table, sharding
        by_path = {chain.profile.calls[block].path: block for block in blocks}
        named: dict[int, list[int]] = collections.defaultdict(list)
        for value, weight in chain.profile.weights.items():
            names = weight.name.split(".")
            paths = (".".join(names[:length]) for length in range(1, len(names)))
            for block in (by_path[path] for path in paths if path in by_path):
                named[block].append(value)
        self._weights = {b: own for b, own in named.items() if self._is_self_contained(b, own)}
        self._units = {block: self._unit(own) for block, own in self._weights.items()}

    def _is_self_contained(self, block: int, weights: list[int]) -> bool:
        """Outside a block's call its weights are gone. Stage files may also move cheap ops out."""
        chain, span = self._chain, self._chain.spans[block]
        cheap = (
            v for at in span if chain.nodes[at].scope != "placed" for v in chain.nodes[at].outputs
        )
        users = [*(chain.weight_users[value] for value in weights), *map(chain.readers.get, cheap)]
        return all(at in span for own in users for at in own or ())

    def _unit(self, values: Sequence[int] | frozenset[int]) -> Unit:
        sizes = [self._table.whole[value] for value in values if value in self._sharding.gathered]
        return Unit(
            sum(each.parameters for each in sizes),
            sum(each.parameters for each in sizes if each.gradients),
            sum(each.gradients for each in sizes),
        )

    def blocks_in(self, spec: StageSpec) -> list[int]:
        """Return the blocks that are gathered by themselves. All else goes with the stage."""
        spans = self._chain.spans
        inside = (
            b for b in self._units if spec.start <= spans[b].start < spans[b].stop <= spec.stop
        )
        return sorted(block for block in inside if self._units[block].weights)

    def _units_of(self, spec: StageSpec, weights: frozenset[int]) -> tuple[Unit, list[Unit]]:
        blocks = self.blocks_in(spec)
        rest = weights.difference(*(self._weights[block] for block in blocks))
        return self._unit(rest), [self._units[block] for block in blocks]

    def of_blocks(self, spec: StageSpec) -> StageSpec:
        """Return a stage without the ops before its first gathered block and after its last."""
        if not (spans := [self._chain.spans[block] for block in self.blocks_in(spec)]):
            return spec
        start, stop = min(span.start for span in spans), max(span.stop for span in spans)
        inside = (b for b in spec.recomputed_blocks if start <= self._chain.spans[b].start < stop)
        return spec._replace(start=start, stop=stop, recomputed_blocks=tuple(inside))

    def with_memory(
        self, spec: StageSpec, cost: StageCost, in_blocks: ActivationMemory, is_gpu: bool
    ) -> StageCost:
        """Add the gathered weights, and the gradients on their way to being scattered.

        A gather's buffer is copied out into the weights, and the next block's is already on its
        way. Gradients are copied into one buffer, which is kept until the next block's is made.
        """
        own, blocks = self._units_of(spec, cost.weights)
        block, memory = max(blocks, default=Unit()), cost.memory
        copies = 1 if is_gpu else 2  # gloo copies what it is to scatter
        ahead = block.weights if blocks[1:] else 0
        gathering = 2 * own.weights
        forward = max(gathering, own.weights + 2 * block.weights + ahead + memory.forward_peak)
        # By then, a block's backward has freed what it kept.
        freed = 0 if spec.recomputed_blocks else in_blocks.saved // max(len(blocks), 1)
        standing = own.weights + own.trained + ahead
        before_blocks = standing + max(memory.backward_peak, 0)
        standing += max(block.summed - freed, 0)
        in_block = block.weights + block.trained + max(in_blocks.backward_peak, 0)
        scattering = block.trained + copies * block.summed - freed
        at_end = own.trained + copies * own.summed + block.summed - memory.saved
        backward = max(gathering, before_blocks, standing + max(in_block, scattering), at_end)
        # FSDP scatters a block's gradients as its backward ends, so none can wait for later.
        memory = ActivationMemory(memory.saved, forward, backward, backward)
        return dataclasses.replace(cost, memory=memory, weight_gradient=0.0)

    def with_waits(
        self, spec: StageSpec, cost: StageCost, replicas: Replicas, is_gpu: bool
    ) -> StageCost:
        """On a GPU only the first gather and the last scatter cannot hide behind the work."""
        own, blocks = self._units_of(spec, cost.weights)
        device, units = replicas.cluster.devices[spec.device], [own, *blocks]

        def ring(size: int) -> float:
            return replicas.ring_seconds([spec.device], size) if size else 0.0

        def waiting(each: list[float], work: float, moved: int) -> float:
            copying = update_seconds(self._chain.profile, Work(0, moved, len(units)), device)
            later = sum(each[2:])
            if is_gpu:
                later = exposed_seconds(later, work, device, self._chain.profile.origin)
            return copying + sum(each[:2]) + later

        gathers = [ring(unit.weights) for unit in units]
        both = [ring(u.weights) + ring(u.summed) * (1 if is_gpu else 2) for u in units]
        weights, trained, summed = map(sum, zip(*units, strict=True))
        forward = waiting(gathers, cost.forward, 2 * weights)
        backward = (
            waiting(both, cost.backward, 2 * weights + trained + summed) if cost.backward else 0
        )
        return dataclasses.replace(
            cost,
            forward_copying=forward,
            backward_copying=backward + (forward if cost.recompute else 0.0),
        )
