"""Rewriting a variant so that its microbatches add up to the whole batch.

Whatever is counted over the inputs, such as the labels that are not ignored, becomes a *total*: it
is taken once over the whole batch and handed to each microbatch. A mean then becomes this
microbatch's sum over that total, and the loss of a step is the plain sum of its microbatches'.
"""

from msgspec.structs import replace

from autopart.capture.passes.combination import Combiner
from autopart.capture.passes.dependence import mark_local
from autopart.capture.passes.means import MeanSplitter
from autopart.capture.passes.ragged import find_ragged_inputs, mark_places
from autopart.capture.passes.totals import TotalTaker
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.ir.graph import EITHER, Condition
from autopart.ir.interface import Splitting
from autopart.ir.sizes import BATCH


def split_over_microbatches(variant: VariantGraph) -> None:
    """Rewrite the loss, and note in `variant.coupled` where microbatches cannot add up."""
    if BATCH in variant.sizes:
        variant.splitting, variant.coupling = Splitting({}), {}
        MeanSplitter(variant).run()
        _inherit_conditions(variant)
        mark_local(variant)
        bridges = find_ragged_inputs(variant)
        TotalTaker(variant).run()
        Combiner(variant, bridges).run()
        _inherit_conditions(variant)
        variant.remove_dead_ops()
        mark_places(variant, bridges)
    mark_local(variant)


def _inherit_conditions(variant: VariantGraph) -> None:
    """Put the ops that have been added for one side of a branch on that side."""
    under: dict[int, tuple[Condition, ...]] = {}
    for at, op in enumerate(variant.ops):
        if op.target != EITHER:
            when = op.when or next((under[v] for v in op.inputs() if v in under), ())
            variant.ops[at] = replace(op, when=when)
            under |= dict.fromkeys(op.outputs if when else (), when)
