"""A VariantGraph -> the same, rewritten so that it can be cut anywhere and split into microbatches.

They run in this order: `mutation`, `simplify`, `loss`, `dependence`, `routing`. `merging` then
joins the variants. The rules on which ops keep rows apart are in `row_tracking.py`.
"""
