"""Clearing mixture-of-experts layers, which sort tokens across rows and then sort them back."""

from collections.abc import Callable

from autopart.capture.trace.variant_graph import VariantGraph, is_float
from autopart.ir.module_paths import is_within

# A layer that drops tokens beyond some capacity needs one of these, and does couple its rows.
_LIMITING = ("lt", "le", "gt", "ge", "clamp", "clamp_", "minimum", "topk", "slice", "narrow")


def clear_routing(draft: VariantGraph, keeps_rows_apart: Callable[[str], bool]) -> None:
    """`keeps_rows_apart` tries a module on real tensors."""
    for path in [path for path in draft.coupled if path]:
        ops = [op for op in draft.ops if is_within(draft.calls[op.call].path, path)]
        on_indices = {
            op.name for op in ops if not any(is_float(draft.values[v]) for v in op.inputs())
        }
        only_sorts = on_indices & {"sort", "argsort"} and on_indices.isdisjoint(_LIMITING)
        if only_sorts and keeps_rows_apart(path):
            draft.coupled = [other for other in draft.coupled if not is_within(other, path)]
    draft.mixing.intersection_update(draft.coupled)
