"""The lines with which a stage refuses sizes that capture did not cover."""

from collections.abc import Callable, Collection

from autopart.codegen.code import parsed
from autopart.ir.graph import Graph
from autopart.ir.interface import VariantSet
from autopart.ir.sizes import BATCH, names_in
from autopart.pysource.module_lines import indented
from autopart.pysource.names import quoted


def size_checks(
    graph: Graph, known: Collection[str], test_for: Callable[[VariantSet], str | None]
) -> tuple[list[str], set[str]]:
    """Return the lines, and the sizes that they name, which are among those `known`.

    `test_for` picks some variants out: "" for all, or None if the stage cannot tell them apart.
    """
    holds_in: dict[str, VariantSet] = {}
    for index, variant in enumerate(graph.interface.variants):
        for guard in variant.guards:
            # One on the rows is about the whole batch, of which a stage sees a part.
            sizes = names_in(guard)
            if sizes and BATCH not in sizes and sizes.issubset(known):
                holds_in[guard] = holds_in.get(guard, 0) | 1 << index
    lines: list[str] = []
    named: set[str] = set()
    for variants in dict.fromkeys(holds_in.values()):
        if (test := test_for(variants)) is None:
            continue
        guards = [guard for guard, own in holds_in.items() if own == variants]
        named.update(*map(names_in, guards))
        holds = " and ".join(f"({parsed(g)})" if " or " in g or " if " in g else g for g in guards)
        fails = f"({test}) and not ({holds})" if " or " in test else f"{test} and not ({holds})"
        shown = holds if len(holds) <= 40 else "the test above"
        refusal = quoted(f"The model was captured only for sizes that meet {shown}.")
        lines += [f"if {fails.removeprefix(' and ')}:", *indented([f"raise ValueError({refusal})"])]
    return lines, named
