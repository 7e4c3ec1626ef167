"""Moving out of the first block what it computes for all, such as T5's position bias.

The first block then shares its classes with the others.
"""

import collections
import itertools

from autopart.ir.graph import Graph, Op
from autopart.ir.module_paths import is_list_member

Located = tuple[Op, list[int]]  # with the calls that it is written in


def hoisted(graph: Graph, ops: list[Op]) -> list[Located]:
    chains = [graph.call_chain(call) for call in range(len(graph.calls))]
    blocks = [
        next((c for c in chain if is_list_member(graph.calls[c].path)), None) for chain in chains
    ]
    readers = collections.defaultdict(set)
    for op in graph.ops:
        for value in op.inputs():
            readers[value].add(blocks[op.call])

    located: list[Located] = []
    for block, group in itertools.groupby(ops, key=lambda op: blocks[op.call]):
        own = list(group)
        cheap = (value for op in own if op.scope != "placed" for value in op.outputs)
        shared = [value for value in cheap if readers[value] - {block, None}]
        has_own_work = block is not None and any(op.scope == "placed" for op in own)
        moved = _movable(graph, own, shared) if has_own_work else set()
        for op in (own[at] for at in sorted(moved)):
            assert block is not None
            outside = chains[block][:-1]
            located.append((op, [*outside, op.call] if _is_layer(graph, op) else outside))
        located += [(op, chains[op.call]) for at, op in enumerate(own) if at not in moved]
        for value in shared if moved else ():
            _name_as_in_other_blocks(graph, value, block, blocks)
    return located


def _is_layer(graph: Graph, op: Op) -> bool:
    return bool(graph.modules[graph.calls[op.call].path].layer)


def _movable(graph: Graph, ops: list[Op], shared: list[int]) -> set[int]:
    """Return the positions of the ops that make some values, if all of them can go."""
    needed, moved = set(shared), set()
    for at in reversed(range(len(ops))):
        if needed.intersection(ops[at].outputs):
            needed.update(ops[at].inputs())
            moved.add(at)
    made = {value for at in moved for value in ops[at].outputs}
    state = needed & graph.interface.state.keys()
    for at, op in enumerate(ops):
        if at in moved:
            has_loose_state = state.intersection(op.inputs()) and not _is_layer(graph, op)
            if op.when or op.scope == "placed" or has_loose_state or not made.issuperset(op.writes):
                return set()
        elif state.intersection(op.inputs()) or _sees_a_write(graph, op, [ops[m] for m in moved]):
            return set()
    return moved


def _sees_a_write(graph: Graph, op: Op, moved: list[Op]) -> bool:
    written = {graph.root(value) for other in moved for value in other.writes}
    return bool(op.writes) or any(graph.root(value) in written for value in op.inputs())


def _name_as_in_other_blocks(
    graph: Graph, value: int, block: int | None, blocks: list[int | None]
) -> None:
    def place(call: int) -> str:
        return graph.calls[call].path.removeprefix(graph.calls[blocks[call] or 0].path)

    names = {
        place(number): call.argument_names[value]
        for number, call in enumerate(graph.calls)
        if value in call.argument_names and blocks[number] not in (block, None)
    }
    for number in (number for number, own in enumerate(blocks) if own == block):
        if place(number) in names:
            graph.calls[number].argument_names[value] = names[place(number)]
