"""Formulas for the sizes of opaque code's results. The stages check each on every call."""

from collections.abc import Callable, Sequence
from typing import Any

from autopart.capture.opaque.literals import CannotBeOpaqueError

# From the operands' sizes, and then those of the batch's inputs, to a size of a result.
# None stands for one that only the values in a tensor decide.
Rule = Callable[[Sequence[Any]], Any]
_SMALL = 4  # a size up to this is more likely a count of coordinates than a length


def rule_for(sizes: list[list[int]], found: list[int]) -> Rule:
    """Return the simplest formula that gives a result's size in every run."""
    varying = [i for i in range(len(sizes[0])) if len({each[i] for each in sizes}) > 1]
    rules: list[Rule] = [lambda _: found[0]]
    rules += [lambda s, i=i: s[i] for i in varying]
    rules += [lambda s, i=i, j=j: s[i] * s[j] for i in varying for j in varying if i <= j]
    for i in varying:
        times, parts = found[0] // sizes[0][i], round(sizes[0][i] / max(found[0], 1))
        for factor in (1, times):
            rules.append(lambda s, i=i, k=factor: k * s[i] + found[0] - k * sizes[0][i])  # type: ignore[misc]
        for up in (0, parts - 1) if parts > 1 else ():
            rules.append(lambda s, i=i, k=parts, up=up: (s[i] + up) // k)  # type: ignore[misc]
    for rule in rules:
        if all(rule(each) == size for each, size in zip(sizes, found, strict=True)):
            return rule
    raise CannotBeOpaqueError("the size of its result does not follow from those of its inputs")


def rule_from_examples(operands: Sequence[Any], sizes: list[list[int]], found: list[int]) -> Rule:
    """Do the same from copies of the example, in which a length that may vary does not.

    `operands` are the operands' sizes as sympy expressions.
    """
    alike = [i for i in range(len(operands)) if [each[i] for each in sizes] == found]
    is_constant = len(set(found)) == 1
    if (
        alike
        and is_constant
        and found[0] > _SMALL
        and not any(operands[i].is_number for i in alike)
    ):
        return lambda s: s[alike[0]]
    try:
        return rule_for([each[: len(operands)] for each in sizes], found)
    except CannotBeOpaqueError:
        return lambda _: None


def rule_from_inputs(first: int, sizes: list[list[int]], found: list[int]) -> Rule:
    """Return a formula for a size that values decide, as a grid does the number of its patches.

    Another input may have that size or a multiple of it. Those of the inputs begin at `first`.
    """
    for i in sorted(range(first, len(sizes[0])), key=lambda i: -sizes[0][i]):
        parts = sizes[0][i] // max(found[0], 1)
        if len(found) > 1 and [each[i] for each in sizes] == [parts * size for size in found]:
            return lambda s: s[i] // parts
    return lambda _: None
