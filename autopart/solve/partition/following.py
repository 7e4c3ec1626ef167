"""Cuts for another graph of a model whose weights have been placed already."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from autopart.ir.plan import Anchor
from autopart.solve.cost.chain import Chain

_IMMOVABLE = 2**60  # bytes, for a buffer that forward updates and so cannot be copied


class _Way(NamedTuple):
    """A way to deal out the ops so far. Of two, the lesser is the better."""

    copied_bytes: int  # of weights that are read away from their stages
    unlikeness: int  # falls with each cut that lies where its stage started before
    crossing_bytes: int
    starts: tuple[tuple[int, int], ...]  # each stage that has ops, with its first position


def cuts_following(
    chain: Chain, stages_of: Mapping[str, Collection[int]], anchors: Sequence[Anchor | None]
) -> dict[int, int]:
    """Return where each stage starts, so that ops run beside their weights. Some may have no op.

    `stages_of` has the stages that can read each weight without a copy. `anchors` has where each
    stage started before, which decides among the ops that read no weight.
    """
    weights = chain.profile.weights
    read = {value for node in chain.profile.nodes for value in node.inputs}
    ways = [_Way(0, 0, 0, ((stage, 0),)) for stage in range(len(anchors))]
    for position in range(len(chain)):
        if position in chain.possible_cuts:
            here, crossing = chain.anchors[position], chain.crossing_bytes(position)
            earlier = ways[0]
            for stage, anchor in enumerate(anchors[1:], start=1):
                likeness = (anchor == here) + bool(anchor and anchor.module == here.module)
                cut = _Way(
                    earlier.copied_bytes,
                    earlier.unlikeness - likeness,
                    earlier.crossing_bytes + crossing,
                    (*earlier.starts, (stage, position)),
                )
                earlier, ways[stage] = min(earlier, ways[stage]), min(cut, ways[stage])
        for weight in (weights[value] for value in read.intersection(chain.weights_at[position])):
            size = _IMMOVABLE if weight.written else weight.bytes
            for stage, way in enumerate(ways):
                if stage not in stages_of.get(weight.name, (stage,)):
                    ways[stage] = way._replace(copied_bytes=way.copied_bytes + size)
    return dict(min(ways).starts)
