"""A VariantGraph -> the same, rewritten so that it can be cut anywhere and split into microbatches.

They run in this order: `mutation`, `simplify`, `loss`, `dependence`, `routing`. `merging` then
joins the variants, and `gathering` moves the coupled ops to the end. `loss` is made of `means`,
`ragged`, `totals` and `combination`. `row_tracking.py` follows the rows, by the rules in `rows/`.
"""
