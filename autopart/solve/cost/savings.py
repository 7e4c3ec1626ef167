"""Which single ops free the most memory for the time that recomputing them takes.

An op frees its result only if backward needs that, and it makes backward need its operands. So ops
pay in groups. At a given price of a byte in seconds, the cheapest group is a minimum cut. Raising
the price gives ever larger groups. That is done once for all the blocks that are alike.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopart.ir.divisions import EXCHANGES, SLICE_OPS
from autopart.ir.graph import EITHER, GUARD, OPAQUE, SELECT, TOTAL
from autopart.solve.cost.activations import Lifetimes, OpMemory
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.min_cut import SINK, SOURCE, source_side

# On a GPU, the recurrent layers draw their dropout from a state of cuDNN's own.
_NEVER = {OPAQUE, SELECT, EITHER, TOTAL, GUARD, "lstm", "gru", "rnn_tanh", "rnn_relu"}
_MOST_OPS = 256  # of a stretch that is no block
_FINEST_STEP = 0.02  # between two choices, as a share of the stretch's saved bytes
_TICK = 1e-12  # seconds
_TIE_BREAK = 1e-7  # ops of equal value, such as three projections, then make a step each
_GOOD_VALUE = 0.5  # of the time for each byte that recomputing the whole stretch takes


class SingleOps:
    """The ops of a chain that can be recomputed by themselves."""

    def __init__(self, chain: Chain, lifetimes: Lifetimes) -> None:
        safe = _safe_ops(chain, lifetimes)
        self._ops, self._indices = lifetimes.ops, chain.indices
        pipelined = enumerate(chain.indices[: chain.gathered_from])
        self.positions = frozenset(at for at, index in pipelined if index in safe)
        self._expanding = {
            storage: index
            for index in safe.difference(chain.indices)
            for storage in self._ops[index].makes
            if lifetimes.size[storage]
            > 2 * sum(lifetimes.size.get(s, 0) for s in self._ops[index].reads)
        }

    def unplaced_behind(self, positions: Collection[int]) -> set[int]:
        """Return the indices of the unplaced ops that are recomputed along with some others.

        They make an operand of those from far less, as T5's position bias is made. The stage would
        otherwise hold that for each microbatch.
        """
        reads = (storage for at in positions for storage in self._ops[self._indices[at]].reads)
        return {self._expanding[storage] for storage in reads if storage in self._expanding}


def _safe_ops(chain: Chain, lifetimes: Lifetimes) -> set[int]:
    """Return the indices of the ops that give the same tensors whenever they are run again."""
    profile, storage = chain.profile, lifetimes.storage
    last_write = {v: len(profile.nodes) for v, weight in profile.weights.items() if weight.written}
    for index, node in enumerate(profile.nodes):
        for value in node.outputs if node.op.endswith("_") else ():
            if storage[value] != value:
                last_write[storage[value]] = max(index, last_write.get(storage[value], 0))
    in_losses = {index for loss in profile.chunked_losses for index in loss.nodes}

    def is_safe(index: int) -> bool:
        node, op = profile.nodes[index], lifetimes.ops[index]
        if node.op in (*_NEVER, *EXCHANGES, *SLICE_OPS) or index in in_losses:
            return False
        # Those that cannot be sent are in a branch on data, or have a size that depends on it.
        if not (node.inputs and all(profile.activations[v].sendable for v in node.outputs)):
            return False
        # The profile counts a copy of the keys for each head, which a stage file seldom makes.
        makers = (chain.nodes[chain.producer[v]].op for v in node.inputs if v in chain.producer)
        if node.op == "reshape" and "expand" in makers:
            return False
        is_written = any(last_write.get(v, -1) >= index for v in (*node.inputs, *op.touches))
        return op.made_bytes > 0 and not is_written

    return set(filter(is_safe, range(len(profile.nodes))))


class _Op(NamedTuple):
    seconds: float | None  # to recompute it, if it can be
    inner_bytes: int  # that recomputing it frees, beside its results
    makes: tuple[int, ...]  # storages, by their numbers in the stretch
    reads: tuple[int, ...]
    saves: tuple[int, ...]


class Choice(NamedTuple):
    ops: tuple[int, ...]  # that are recomputed, counted from the start of their stretch
    seconds: float
    bytes: int  # that are still saved


@dataclasses.dataclass(frozen=True)
class Stretch:
    """The ops of a block, or some between two blocks. Equal ones have the same choices."""

    ops: tuple[_Op, ...]
    sizes: tuple[int, ...]  # of the storages

    def outcome(self, wanted: Collection[int], start: int = 0, stop: int | None = None) -> Choice:
        """Recompute those wanted ops that backward needs, in a stage with a part of the stretch."""
        needed: set[int] = set()
        chosen, seconds, kept = [], 0.0, 0
        for at in reversed(range(len(self.ops))[start:stop]):
            op = self.ops[at]
            needed.update(op.saves)
            own = op.inner_bytes + sum(self.sizes[each] for each in op.makes if each in needed)
            if own and at in wanted and op.seconds is not None:
                chosen.append(at)
                seconds += op.seconds
                needed.update(op.reads)
            else:
                kept += own
        return Choice(tuple(chosen[::-1]), seconds, kept)

    def cheapest(self, price: float) -> Choice:
        """Return the choice with the least sum of its seconds and its bytes at this price."""
        # By the source lie the ops that are recomputed, and the storages that backward needs.
        first_storage, edges = 2 + len(self.ops), []
        endless, ticks_per_byte = 1 << 200, price / _TICK
        for at, op in enumerate(self.ops):
            node = SINK if op.seconds is None else 2 + at
            for each in op.makes:
                edges.append((first_storage + each, node, int(ticks_per_byte * self.sizes[each])))
            edges += [(SOURCE, first_storage + each, endless) for each in op.saves]
            if op.seconds is not None:
                edges.append((node, SINK, int(op.seconds * (1 + _TIE_BREAK * at) / _TICK)))
                edges.append((SOURCE, node, int(ticks_per_byte * op.inner_bytes)))
                edges += [(node, first_storage + each, endless) for each in op.reads]
        side = source_side(first_storage + len(self.sizes), edges)
        return self.outcome({at for at in range(len(self.ops)) if side[2 + at]})

    @functools.cached_property
    def choices(self) -> list[Choice]:
        """The cheapest choices at all prices, from recomputing nothing to saving the least."""

        def weighted(choice: Choice) -> float:
            return sum((self.ops[at].seconds or 0) * (1 + _TIE_BREAK * at) for at in choice.ops)

        found = [self.outcome(())]
        further = [self.cheapest(sum(op.seconds or 0 for op in self.ops) + 1)]
        while further:
            low, high = found[-1], further[-1]
            if low.bytes - high.bytes > _FINEST_STEP * found[0].bytes:
                between = self.cheapest((weighted(high) - weighted(low)) / (low.bytes - high.bytes))
                if high.bytes < between.bytes < low.bytes:
                    further.append(between)
                    continue
            if further.pop().bytes < low.bytes:
                found.append(high)
        return found

    def least_sums(self, prices: np.ndarray) -> np.ndarray:
        """Return for each price a sum of seconds and priced bytes that no choice is below.

        The least sum is concave in the price, so it lies above its chords between known prices.
        """
        known, sums = [0.0], [0.0]
        for low, high in itertools.pairwise(self.choices):
            if (price := (high.seconds - low.seconds) / (low.bytes - high.bytes)) > known[-1]:
                best = self.cheapest(price)
                known.append(price)
                sums.append(best.seconds + price * best.bytes)
        return np.interp(prices, known, sums) * (1 - _TIE_BREAK * len(self.ops))


def stretch_spans(chain: Chain, blocks: Sequence[int]) -> list[range]:
    """Divide the chain into its blocks and what lies between them."""
    of_blocks = {chain.spans[block] for block in blocks}
    ends = sorted({0, len(chain), *(end for span in of_blocks for end in (span.start, span.stop))})
    spans = []
    for span in itertools.starmap(range, itertools.pairwise(ends)):
        most = len(span) if span in of_blocks else _MOST_OPS
        spans += [span[at : at + most] for at in range(0, len(span), most)]
    return spans


class Savings:
    """The choices of single ops, all along a chain."""

    def __init__(
        self,
        chain: Chain,
        lifetimes: Lifetimes,
        blocks: Sequence[int],
        offered: Mapping[int, float],
    ) -> None:
        """`offered` has the seconds to recompute each op that can be, by its position."""
        self.offered, self._length = offered, len(chain)
        self._spans = stretch_spans(chain, blocks)
        self._starts = [span.start for span in self._spans]
        ops = [lifetimes.ops[index] for index in chain.indices]
        # What an earlier stretch has made is free to read, unless it would be held for this alone.
        readers = collections.Counter(
            each for span in self._spans for each in {s for at in span for s in ops[at].reads}
        )
        free = {each for op in ops for each in op.saves} | {s for s, n in readers.items() if n > 2}
        distinct: dict[Stretch, Stretch] = {}
        self._stretches = []
        for span in self._spans:
            own = [ops[at] for at in span]
            at_hand = free.union(*(op.makes for op in own))
            seconds = [
                offered.get(at) if at_hand.issuperset(ops[at].reads) else None for at in span
            ]
            stretch = stretch_of(own, seconds, [op.droppable_bytes for op in own], lifetimes.size)
            self._stretches.append(distinct.setdefault(stretch, stretch))
        self._parts: dict[tuple[int, int, int], list[Choice]] = {}

    def within(self, start: int, stop: int) -> Iterator[tuple[range, list[Choice]]]:
        """Yield each stretch of a stage, with the choices that save less and less."""
        for at in range(
            bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            span, stretch = self._spans[at], self._stretches[at]
            ends = max(start - span.start, 0), min(stop - span.start, len(span))
            if (key := (id(stretch), *ends)) not in self._parts:
                found = self._parts.setdefault(key, [])
                for choice in (stretch.outcome(set(each.ops), *ends) for each in stretch.choices):
                    if not found or choice.bytes < found[-1].bytes:
                        found.append(choice)
            yield span, self._parts[key]

    def cheaper_than(self, forward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return by position the bytes and seconds of what is far cheaper than a whole stretch."""
        freed, seconds = np.zeros(self._length), np.zeros(self._length)
        for span, stretch in zip(self._spans, self._stretches, strict=True):
            saved = stretch.choices[0].bytes
            price = _GOOD_VALUE * forward[span.start : span.stop].sum() / max(saved, 1)
            best = min(stretch.choices, key=lambda choice: choice.seconds + price * choice.bytes)
            made = [sum(stretch.sizes[each] for each in stretch.ops[at].makes) for at in best.ops]
            for at, size in zip(best.ops, made, strict=True):
                freed[span[at]] = (saved - best.bytes) * size / sum(made)
                seconds[span[at]] = self.offered[span[at]]
        return freed, seconds


def stretch_of(
    ops: Sequence[OpMemory],
    seconds: Sequence[float | None],
    inner_bytes: Sequence[int],
    sizes: Mapping[int, int],
) -> Stretch:
    """Return some consecutive ops as a stretch, in which only the storages that they make count."""
    numbers = {storage: n for n, storage in enumerate(s for op in ops for s in op.makes)}

    def own(storages: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([numbers[storage] for storage in storages if storage in numbers])

    described = (
        _Op(again, inner, own(op.makes), own(op.reads), own(op.saves))
        for op, again, inner in zip(ops, seconds, inner_bytes, strict=True)
    )
    return Stretch(tuple(described), tuple(sizes[storage] for storage in numbers))
