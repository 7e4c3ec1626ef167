"""Values that repeat themselves along the rows' axis, and so suit more than one layout.

`zeros(2 * batch)` may be added to two groups of rows or to pairs. Each reader takes it as it needs.
Independent draws are as good in one place as in another, but their first reader settles it for all.
"""

from autopart.capture.passes.rows import rules
from autopart.capture.passes.rows.layouts import Layout, Operand, RowOp
from autopart.capture.passes.rows.size_algebra import SizeAlgebra, product
from autopart.ir.sizes import Size


def readings(operand: Operand, others: list[Layout], algebra: SizeAlgebra) -> list[Operand]:
    """Return an operand with each layout that it can be taken to have, first those of others."""
    rows = operand.rows
    if rows.period is None or rows.layout.per_row == 1:
        return [operand]
    inners = [*(other.inner for other in others), rows.layout.per_row, rows.period]
    return [
        operand._replace(rows=rows._replace(layout=Layout(repeats, inner)))
        for inner in dict.fromkeys(inners)
        if (repeats := algebra.quotient(rows.layout.per_row, inner))
        and algebra.quotient(inner, rows.period)
    ]


def period_after(call: RowOp, layouts: list[Layout]) -> Size | None:
    """Return after how many places the results of an op that keeps rows apart are the same."""
    name, result = call.name, call.results[0]
    periods = {operand.rows.period for operand in call.operands}
    if None in periods or len(periods) > 1 or not rules.rule_for(call.op):
        return None
    if call.op.random and periods - {1}:
        return None
    if name in rules.TILINGS and not call.operands:
        return ((1,) * len(result.shape) + call.shape("self"))[result.axis - len(result.shape)]
    if not call.operands:
        return 1 if call.op.random or name in rules.FILLS | rules.EXPANSIONS else None
    source = call.operands[0]
    if name in rules.TAKING_ROW_NUMBERS and any(each.rows.is_numbers for each in call.operands):
        return None
    if name not in rules.RESHAPES:
        return source.rows.period if set(layouts) == {source.rows.layout} else None
    before, after = source.shape[: source.rows.axis], result.shape[: result.axis]
    if source.rows.period is None or not call.algebra.equal(product(*before), product(*after)):
        return None
    elements = product(source.rows.period, *source.shape[source.rows.axis + 1 :])
    return call.algebra.quotient(elements, product(*result.shape[result.axis + 1 :]))
