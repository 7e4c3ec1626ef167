"""Cuts of prefill for which decode has one that leaves each weight and cache on the same side."""

import collections
from collections.abc import Hashable, Iterable

from autopart.solve.cost.chain import Chain


def paired_cuts(prefill: Chain, decode: Chain, cuts: Iterable[int]) -> dict[int, int]:
    """Return decode's position for each cut that has one. It is 0 for a cut in an encoder."""
    before, after = _uses(prefill), _uses(decode)
    shared = [(before[use], after[use]) for use in after if use in before]
    found: dict[int, int] = {}
    for cut in cuts:
        first = max((own[-1] + 1 for uses, own in shared if uses[0] < cut), default=0)
        last = min((own[0] for uses, own in shared if uses[-1] >= cut), default=-1)
        earliest = max([first, *found.values()])
        if first == 0:
            found[cut] = 0
        elif possible := decode.possible_cuts.intersection(range(earliest, last + 1)):
            anchor = prefill.anchors[cut]
            found[cut] = min(
                possible,
                key=lambda at: (decode.crossing_bytes(at), decode.anchors[at] != anchor, at),
            )
    return found


def _uses(chain: Chain) -> dict[Hashable, list[int]]:
    """Return the positions that use each cache, and each parameter in each module that has it."""
    profile, found = chain.profile, collections.defaultdict[Hashable, list[int]](list)
    for at, values in enumerate(chain.weights_at):
        for value in values:
            weight, node = profile.weights[value], chain.nodes[at]
            if weight.written:
                found[weight.name].append(at)
            elif weight.is_parameter and value in node.inputs:
                found[weight.name, profile.calls[node.call].path].append(at)
    return found
