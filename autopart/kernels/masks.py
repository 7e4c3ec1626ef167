"""Finding a cheap test for whether an attention mask is merely causal, or hides nothing.

Transformers leaves such a mask out, but not while it is traced. The test reads the tokens'
positions and padding, and never makes the dense mask.
"""

from typing import NamedTuple

from msgspec.structs import replace

from autopart.ir.graph import SELECT, TOTAL, Argument, Choice, Op, Ref, Value
from autopart.ir.interface import VariantSet
from autopart.kernels import standalone_calls
from autopart.kernels.mask_terms import MaskReader, Rule, Term, UnknownMaskError, has_causal_term
from autopart.kernels.rewrite import Rewrite, each_variant, narrowed


class MaskDecision(NamedTuple):
    needs_mask: int  # a value: a Python bool, taken over the whole batch
    is_causal: bool  # what stands in for the mask where it is not needed
    variants: VariantSet  # in which a batch may do without it


class MaskTests:
    """Adds the ops that test masks to the start of a graph, each op only once."""

    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._values = rewrite, rewrite.graph.values
        self._emitted: dict[str, tuple[int, ...]] = {}

    def decision(self, mask: int) -> MaskDecision | None:
        """Add the ops that decide whether a batch needs the mask, if that can be known."""
        maker = self._rewrite.producer(Ref(mask))
        if maker is None or maker.scope != "local" or maker.when:
            return None
        known: dict[tuple[Term, ...], VariantSet] = {}
        for bit in each_variant(maker.variants):
            try:
                terms = tuple(MaskReader(self._rewrite, bit).terms(mask))
            except UnknownMaskError:
                continue
            known[terms] = known.get(terms, 0) | bit
        if not known:
            return None
        is_causal = has_causal_term(next(iter(known)))
        options = [
            (variants, self._test(terms, variants))
            for terms, variants in known.items()
            if has_causal_term(terms) == is_causal
        ]
        decided = sum(variants for variants, _ in options)
        if undecided := maker.variants & ~decided:
            never = self._emit(SELECT, Value("never", "bool", None), undecided, option=False)
            options.append((undecided, never))
        holds = options[0][1]
        if len(options) > 1:
            choice = Choice(tuple(options))
            holds = self._emit(SELECT, Value("", "bool", None), maker.variants, option=choice)
        needs_mask = Value("needs_mask", "bool", None)
        negation = self._emit("operator.not_", needs_mask, maker.variants, holds)
        total = self._emit(TOTAL, needs_mask, maker.variants, of=negation)
        return MaskDecision(total.value, is_causal, decided)

    def _test(self, terms: tuple[Term, ...], variants: VariantSet) -> Ref:
        tests = [test for term in terms for test in self._term_tests(term, variants)]
        return self._emit(standalone_calls.ALL_HOLD, Value("", "bool", None), variants, *tests)

    def _term_tests(self, term: Term, variants: VariantSet) -> list[Ref]:
        operands = [self._copy(value, variants) for value in term.operands]
        truth, position = Value("", "bool", ()), Value("", "int64", ())

        def below(name: str, low: Ref, high: Ref) -> Ref:
            most = self._emit("aten.max.default", position, variants, self=low)
            least = self._emit("aten.min.default", position, variants, self=high)
            if term.distance:
                least = self._emit("operator.add", position, variants, least, term.distance)
            return self._emit(f"operator.{name}", truth, variants, most, least)

        match term.rule:
            case Rule.ALL_TRUE:
                return operands
            case Rule.CAUSAL:
                return [self._emit(standalone_calls.IS_CAUSAL_ORDER, truth, variants, *operands)]
            case Rule.EQ:
                return [below("le", *operands), below("le", *operands[::-1])]
        return [below(term.rule.name.lower(), *operands)]

    def _copy(self, value: int, variants: VariantSet) -> Ref:
        """Make a value again, since the stages make their own only where they need the mask."""
        copies: dict[int, int] = {}
        for op in self._rewrite.ancestors(value, variants):
            copy = narrowed(op, variants, copies)
            if op.target == SELECT and isinstance(only := copy.arguments["option"], Ref):
                copies[op.outputs[0]] = only.value
                continue
            made = [replace(self._values[output], view_of=None) for output in op.outputs]
            copies |= zip(op.outputs, self._once(copy, made), strict=True)
        return Ref(copies.get(value, value))

    def _emit(
        self, target: str, made: Value, variants: VariantSet, /, *args: Argument, **named: Argument
    ) -> Ref:
        arguments = {str(at): argument for at, argument in enumerate(args)} | named
        return Ref(self._once(Op(target, arguments, (), 0, variants, "local"), [made])[0])

    def _once(self, op: Op, made: list[Value]) -> tuple[int, ...]:
        key = repr(op := replace(op, call=0, outputs=()))
        if key not in self._emitted:
            self._emitted[key] = tuple(map(self._rewrite.add, made))
            self._rewrite.first.append(replace(op, outputs=self._emitted[key]))
        return self._emitted[key]
