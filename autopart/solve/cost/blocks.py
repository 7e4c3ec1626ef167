"""The planner's one definition of a *block*: a repeated module that feeds the next of its class.

It goes by data flow, and not by names as the list members of `ir/module_paths.py` do.
"""

import collections
import itertools

from autopart.solve.cost.chain import Chain

_MOSTLY = 0.75


def find_blocks(chain: Chain) -> list[int]:
    """Return the calls of the outermost such modules that are not mere lists of further ones."""
    calls = chain.profile.calls
    found = _repeated_below(chain, 0, composite=True) or _repeated_below(chain, 0, composite=False)
    classes = {calls[call].class_name for call in found if chain.children[call]}
    blocks, pending = [], list(chain.children[0])
    while pending:
        call = pending.pop()
        holds_one = any(_is_below(chain, block, call) for block in found)
        if call in found or (calls[call].class_name in classes and not holds_one):
            blocks.append(call)
        else:
            pending += chain.children[call]
    return sorted(blocks, key=lambda call: chain.spans[call].start)


def _is_below(chain: Chain, call: int, ancestor: int) -> bool:
    parent = chain.profile.calls[call].parent
    return parent is not None and (parent == ancestor or _is_below(chain, parent, ancestor))


def _repeated_below(chain: Chain, parent: int, composite: bool) -> list[int]:
    by_class = collections.defaultdict(list)
    for call in chain.children[parent]:
        span = chain.spans[call]
        has_weights = any(chain.profile.weights.keys() & chain.nodes[at].inputs for at in span)
        if has_weights and (bool(chain.children[call]) or not composite):
            by_class[chain.profile.calls[call].class_name].append(call)
    repeated = {
        call
        for siblings in by_class.values()
        if len(siblings) > 1 and _feeds(chain, siblings[0], siblings[1])
        for call in siblings
    }
    found = []
    for call in chain.children[parent]:
        inner = _repeated_below(chain, call, composite)
        covered = sum(len(chain.spans[block]) for block in inner)
        is_list = covered >= _MOSTLY * len(chain.spans[call])
        found += [call] if call in repeated and not is_list else inner
    return found


def _feeds(chain: Chain, first: int, second: int) -> bool:
    """Tell layers in a stack from ones side by side, such as experts."""
    reached = {value for at in chain.spans[first] for value in chain.nodes[at].outputs}
    for at in range(chain.spans[first].stop, chain.spans[second].stop):
        if reached.intersection(chain.nodes[at].inputs):
            if at in chain.spans[second]:
                return True
            reached.update(chain.nodes[at].outputs)
    return False


def outer_modules(chain: Chain, blocks: list[int]) -> list[str]:
    """Return for each op its block, or else its outermost module that holds no block."""
    calls, around = chain.profile.calls, {0}
    for block in blocks:
        call: int | None = block
        while call is not None and (call := calls[call].parent) is not None:
            around.add(call)
    owners = [calls[node.call].path for node in chain.nodes]
    for call in (child for parent in around for child in chain.children[parent]):
        if call not in around:
            span = chain.spans[call]
            owners[span.start : span.stop] = [calls[call].path] * len(span)
    return owners


def describe(chain: Chain, blocks: list[int], start: int, stop: int) -> str:
    """Name what lies between two positions, as in `embed, layers.0 to layers.3 (part)`."""
    calls = chain.profile.calls

    def parts(parent: int) -> list[tuple[str, str]]:
        found = []
        for call in chain.children[parent]:
            span, path = chain.spans[call], calls[call].path
            if span.stop <= start or stop <= span.start:
                continue
            whole = start <= span.start and span.stop <= stop
            if not whole or call in blocks or any(_is_below(chain, b, call) for b in blocks):
                inner = [] if call in blocks else parts(call)
                found += inner or [(path, "" if whole else " (part)")]
            elif any(chain.weights_at[at] for at in span):
                found.append((path, ""))
        return found

    names = []
    for _, run in itertools.groupby(parts(0), key=lambda part: part[0].rstrip("0123456789")):
        labels = list(dict.fromkeys(path + suffix for path, suffix in run))
        names.append(labels[0] if len(labels) == 1 else f"{labels[0]} to {labels[-1]}")
    ops = dict.fromkeys(node.op for node in chain.nodes[start:stop])
    return ", ".join(names) or f"ops: {', '.join(itertools.islice(ops, 4))}"
