"""Saying in code which variants something applies to."""

import itertools
from collections.abc import Callable

from autopart.codegen import loading, recomputed_regions
from autopart.ir.graph import SELECT, Expression, Graph, Op
from autopart.ir.interface import VariantSet
from autopart.ir.manifest import LOSS_ONLY
from autopart.ir.sizes import names_in
from autopart.kernels.standalone_calls import TENSOR_PARALLEL, definitions
from autopart.pysource.names import unique

TRAINING = "training"


def flag_test(flag: str, sense: bool, given: str | None) -> str:
    """Return the test of a flag. `given` is the variable of the input that it stands for."""
    if given:
        return f"{given} is not None" if sense else f"{given} is None"
    name = "self.training" if flag == TRAINING else flag
    return name if sense else f"not {name}"


def _tests_loss_only(op: Op) -> bool:
    test = op.arguments.get("option") if op.target == SELECT else None
    return isinstance(test, Expression) and LOSS_ONLY in names_in(test.text)


class Flags:
    """The facts that tell variants apart: the mode, and which optional inputs are given."""

    def __init__(self, graph: Graph) -> None:
        variants = graph.interface.variants
        self.everything = (1 << len(variants)) - 1
        self.sets = {TRAINING: sum(v.training << index for index, v in enumerate(variants))}
        self.inputs: dict[str, int] = {}  # the value behind each flag that stands for an input
        self.given: dict[int, VariantSet] = {}
        taken = {*graph.inputs.values(), *graph.interface.sizes}
        for value, name in graph.inputs.items():
            given = [any(item.name == name for item in variant.inputs) for variant in variants]
            self.given[value] = sum(is_given << index for index, is_given in enumerate(given))
            if not all(given):
                flag = unique(f"has_{name}", taken)
                self.sets[flag], self.inputs[flag] = self.given[value], value
        # Other variants of the same inputs are told apart by flags that the caller passes.
        self.size_tests: dict[str, str] = {}  # for those of them that follow from the sizes
        for case in dict.fromkeys(case for variant in variants for case in variant.cases):
            line = case.rpartition(":")[2]
            flag = unique(
                f"branch_at_{line}" if line.isdigit() else "other_sizes", {*taken, *self.sets}
            )
            self.sets[flag] = sum((case in v.cases) << i for i, v in enumerate(variants))
            self.size_tests |= {} if line.isdigit() else {flag: case}
        for index, variant in enumerate(variants):
            if any(self._facts(earlier) == self._facts(index) for earlier in range(index)):
                alike = sum((v.constants == variant.constants) << i for i, v in enumerate(variants))
                self.sets[unique("other_call", {*taken, *self.sets})] = alike
        if any(_tests_loss_only(op) for op in graph.ops):
            self.sets[LOSS_ONLY] = 0

        self.presence = self.given | {v: op.variants for op in graph.ops for v in op.outputs}
        self.reserved = {*graph.interface.sizes, *self.sets, "device", "block", "index"}
        self.reserved.update(definitions(graph.ops), loading.RESERVED)
        self.reserved.update([TENSOR_PARALLEL, "own_features"] if graph.parts else [])
        if any(op.recomputed for op in graph.ops):
            self.reserved.add(recomputed_regions.NAME)
        for code in (call.code for call in graph.opaque_calls):
            self.reserved |= {"outputs", *dict(code.definitions), *(i.alias for i in code.imports)}

    def _facts(self, variant: int) -> list[int]:
        return [members >> variant & 1 for members in self.sets.values()]

    def condition(
        self, wanted: VariantSet, among: VariantSet, spell: Callable[[str, bool], str]
    ) -> str:
        """Return the shortest test that picks `wanted` out of `among`."""
        facts = [flag for flag in self.sets if flag != LOSS_ONLY]
        literals = [(flag, sense) for flag in facts for sense in (True, False)]
        terms, left = [], wanted & among
        while left:
            best: tuple[int, tuple[tuple[str, bool], ...]] = (0, ())
            for size in range(1, len(self.sets) + 1):
                for term in itertools.combinations(literals, size):
                    picked = among
                    for flag, sense in term:
                        picked &= self.sets[flag] if sense else ~self.sets[flag]
                    if not picked & ~wanted and (picked & left).bit_count() > best[0].bit_count():
                        best = (picked & left, term)
                if best[0]:
                    break
            terms.append(" and ".join(spell(flag, sense) for flag, sense in best[1]))
            left &= ~best[0]
        return " or ".join(terms)
