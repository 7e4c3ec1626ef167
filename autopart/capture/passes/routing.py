"""Clearing mixture-of-experts layers, which sort tokens across rows and then sort them back."""

from collections.abc import Callable

from autopart.capture.trace.variant_graph import VariantGraph, is_float
from autopart.ir.module_paths import is_within

# A layer that drops tokens beyond some capacity needs one of these, and does couple its rows.
_LIMITING = ("lt", "le", "gt", "ge", "clamp", "clamp_", "minimum", "topk", "slice", "narrow")


def clear_routing(variant: VariantGraph, keeps_rows_apart: Callable[[str], bool]) -> None:
    """`keeps_rows_apart` tries a module on real tensors."""
    for path in [path for path in variant.coupled if path]:
        ops = [op for op in variant.ops if is_within(variant.calls[op.call].path, path)]
        on_indices = {
            op.name for op in ops if not any(is_float(variant.values[v]) for v in op.inputs())
        }
        only_sorts = on_indices & {"sort", "argsort"} and on_indices.isdisjoint(_LIMITING)
        if only_sorts and keeps_rows_apart(path):
            variant.coupled = [other for other in variant.coupled if not is_within(other, path)]
    variant.mixing.intersection_update(variant.coupled)
