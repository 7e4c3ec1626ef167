"""Joining traces that took different sides of a branch into one variant with an `if`.

After a decision the traces differ for a stretch, and then run the same ops on different values. The
stretches become the two sides, and each pair of values an `EITHER`.
"""

import dataclasses
from collections.abc import Collection, Hashable, Sequence

from msgspec.structs import replace

from autopart.capture.trace.variant_graph import VariantGraph, with_inputs
from autopart.ir.graph import EITHER, GUARD, Argument, Condition, GraphCall, Op, Ref, atoms_of

_RESULTS = -1  # stands for the position of whatever reads the model's results


class MismatchError(Exception):
    """The traces differ in more than a stretch after each decision."""


@dataclasses.dataclass
class Region:
    """What follows one decision, in the base's values and calls."""

    taken: range  # of the base's ops
    other: list[Op]
    merges: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)
    # Which merge a reader gets instead of a value, by the reader's position and that value.
    uses: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)


def guards_of(variant: VariantGraph) -> list[int]:
    return [at for at, op in enumerate(variant.ops) if op.target == GUARD]


def find_regions(
    base: VariantGraph, other: VariantGraph, flipped: Collection[int]
) -> dict[int, Region]:
    """Return a region for each decision, by number, at which `other` went the other way."""
    return _Comparison(base, other).regions(flipped)


class _Comparison:
    def __init__(self, base: VariantGraph, other: VariantGraph) -> None:
        self._base, self._other = base, other
        self._found: dict[int, Region] = {}
        self._owner: dict[int, Region] = {}
        self._same: dict[int, int] = {}  # the base's value for each of the other's
        known = {described: value for value, described in (base.state | base.inputs).items()}
        for value, described in (other.state | other.inputs).items():
            if described not in known:
                if value not in other.state:
                    raise MismatchError
                known[described] = base.add(other.values[value])
                base.state[known[described]] = other.state[value]
            self._same[value] = known[described]

    def regions(self, flipped: Collection[int]) -> dict[int, Region]:
        base, other = self._base, self._other
        own, theirs = _segments(base), _segments(other)
        if len(own) != len(theirs) or _form(base) != _form(other):
            raise MismatchError
        for number, (here, there) in enumerate(zip(own, theirs, strict=True), start=-1):
            if number in flipped:
                homes = base.ops[here.start - 1].call, other.ops[there.start - 1].call
                common = self._common_ending(here, there, homes)
                self._open(number, here[: len(here) - common], there[: len(there) - common], homes)
                here, there = here[len(here) - common :], there[len(there) - common :]
            if len(here) != len(there):
                raise MismatchError
            for at, op in zip(here, other.ops[there.start : there.stop], strict=True):
                if _signature(base, base.ops[at]) != _signature(other, op):
                    raise MismatchError
                self._pair(at, _operands(base.ops[at]), _operands(op))
                self._same |= zip(op.outputs, base.ops[at].outputs, strict=True)
        self._pair(_RESULTS, base.results(), other.results())
        return self._found

    def _common_ending(self, here: range, there: range, homes: tuple[int, int]) -> int:
        """Count the ops at the end of both stretches that are alike, in whole module calls."""
        base, other = self._base, self._other
        sides = ((base, here, homes[0]), (other, there, homes[1]))
        count = 0
        while count < min(len(here), len(there)):
            own, theirs = base.ops[here[-1 - count]], other.ops[there[-1 - count]]
            if _signature(base, own) != _signature(other, theirs):
                break
            count += 1

        def splits_a_call(variant: VariantGraph, span: range, home: int) -> bool:
            ends = span[max(len(span) - count - 1, 0) : len(span) - count + 1]
            children = [_child(variant, variant.ops[at].call, home) for at in ends]
            is_inside = len(ends) == 2 and count < len(span)
            return is_inside and children[0] == children[1] and children[0] not in (home, None)

        while count and any(splits_a_call(*side) for side in sides):
            count -= 1
        return count

    def _open(self, number: int, here: range, there: range, homes: tuple[int, int]) -> None:
        base, other = self._base, self._other
        for variant, span, home in ((base, here, homes[0]), (other, there, homes[1])):
            for op in variant.ops[span.start : span.stop]:
                if op.target == GUARD or _child(variant, op.call, home) is None:
                    raise MismatchError
        calls = {homes[1]: homes[0]}

        def moved(call: int) -> int:
            if call not in calls:
                parent = moved(other.calls[call].parent or 0)
                base.calls.append(GraphCall(other.calls[call].path, parent, {}))
                calls[call] = len(base.calls) - 1
            return calls[call]

        region = self._found[number] = Region(here, [])
        for op in other.ops[there.start : there.stop]:
            for value in op.outputs:
                described = other.values[value]
                viewed = None if described.view_of is None else self._same.get(described.view_of)
                self._same[value] = base.add(replace(described, view_of=viewed))
            outputs = tuple(self._same[value] for value in op.outputs)
            op = with_inputs(op, self._same.__getitem__)
            region.other.append(replace(op, outputs=outputs, call=moved(op.call)))
        for call in calls.keys() - {homes[1]}:
            names = other.calls[call].argument_names.items()
            base.calls[calls[call]].argument_names.update(
                (self._same[value], name) for value, name in names if value in self._same
            )
        for op in (*base.ops[here.start : here.stop], *region.other):
            self._owner |= dict.fromkeys(op.outputs, region)

    def _pair(self, at: int, own: Sequence[int], theirs: Sequence[int]) -> None:
        values = self._base.values
        for taken, other in zip(own, map(self._same.__getitem__, theirs), strict=True):
            if taken == other:
                continue
            latest = next(reversed(self._found.values()), None)
            region = self._owner.get(taken) or self._owner.get(other) or latest
            if not region or _kind(self._base, taken) != _kind(self._base, other):
                raise MismatchError
            if (taken, other) not in region.merges:
                name = values[taken].name or values[other].name
                merged = replace(values[taken], name=name, view_of=None)
                region.merges[taken, other] = self._base.add(merged)
            region.uses[at, taken] = region.merges[taken, other]


def joined(base: VariantGraph, regions: dict[int, Region]) -> VariantGraph:
    """Return the base with its regions. Their guards stay, for `check_agreement` to count."""
    variant = dataclasses.replace(base, ops=[], guards=list(base.guards))
    uses = {use: merge for region in regions.values() for use, merge in region.uses.items()}
    beyond: dict[int, int | None] = {}  # what stands for a side's value once the side has ended

    def visible(at: int | None, value: int) -> int:
        found = uses.get((at, value)) if at is not None else None
        found = beyond.get(value, value) if found is None else found
        if found is None:
            raise MismatchError
        return found

    def renamed(at: int | None, op: Op) -> Op:
        return with_inputs(op, lambda value: visible(at, value))

    following = {region.taken.start - 1: region for region in regions.values()}
    inside = {at for region in regions.values() for at in region.taken}
    for at, op in enumerate(base.ops):
        if at in inside:
            continue
        variant.ops.append(op := renamed(at, op))
        if (region := following.get(at)) is None:
            continue
        when = Condition(op.inputs()[0], bool(op.arguments["expected"]))
        sides = [replace(renamed(i, base.ops[i]), when=(when,)) for i in region.taken]
        opposite = replace(when, outcome=not when.outcome)
        sides += [replace(renamed(None, each), when=(opposite,)) for each in region.other]
        variant.ops += sides
        for (taken, other), merge in region.merges.items():
            options: dict[str, Argument] = {
                "taken": Ref(visible(None, taken)),
                "otherwise": Ref(visible(None, other)),
            }
            variant.ops.append(Op(EITHER, options, (merge,), op.call, when=(when,)))
        for value in (value for each in sides for value in each.outputs):
            beyond[value] = next((m for pair, m in region.merges.items() if value in pair), None)
    variant.rename_results({value: visible(_RESULTS, value) for value in base.results()})
    return variant


def check_agreement(variant: VariantGraph, other: VariantGraph) -> None:
    """Raise unless a joined variant runs just what `other` does, given the same decisions."""
    outcomes = (other.ops[at].arguments["expected"] for at in guards_of(other))
    chosen: dict[int, int] = {}
    decided: dict[int, object] = {}
    plain = dataclasses.replace(variant, ops=[])
    for op in variant.ops:
        holds = all(decided[when.value] == when.outcome for when in op.when)
        if op.target == GUARD:
            decided[op.inputs()[0]] = next(outcomes, None)
        op = with_inputs(replace(op, when=()), lambda value: chosen.get(value, value))
        if op.target == EITHER:
            chosen[op.outputs[0]] = _operands(op)[0 if holds else 1]
        elif holds:
            plain.ops.append(op)
    plain.rename_results(chosen)
    find_regions(plain, other, ())


def _segments(variant: VariantGraph) -> list[range]:
    """Return the stretches of ops that each end with a guard, and the last one."""
    bounds = [0, *(at + 1 for at in guards_of(variant)), len(variant.ops)]
    return [range(bounds[at], bounds[at + 1]) for at in range(len(bounds) - 1)]


def _child(variant: VariantGraph, call: int, home: int) -> int | None:
    """Return the call directly below `home` that holds another. None if it lies outside."""
    while call != home and (parent := variant.calls[call].parent) != home:
        if parent is None:
            return None
        call = parent
    return call


def _operands(op: Op) -> list[int]:
    return [*op.operands(), *op.writes]


def _kind(variant: VariantGraph, value: int) -> Hashable:
    return variant.values[value].dtype, variant.values[value].shape


def _signature(variant: VariantGraph, op: Op) -> Hashable:
    arguments = [
        (name, [_kind(variant, a.value) if isinstance(a, Ref) else a for a in atoms_of(argument)])
        for name, argument in op.arguments.items()
        if op.target != GUARD or name == "condition"
    ]
    results = [_kind(variant, value) for value in op.outputs]
    operands = repr((arguments, results, len(op.writes)))
    return op.target, variant.calls[op.call].path, op.opaque, op.autocast, operands


def _form(variant: VariantGraph) -> Hashable:
    """Return the structure of the results, without their values."""
    nameless = dataclasses.replace(variant)
    nameless.rename_results(dict.fromkeys(variant.results(), 0))
    return nameless.output, nameless.loss
