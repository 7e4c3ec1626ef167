"""Ops that a GPU runs as fused kernels, so that counting their steps elsewhere would mislead."""

import math
from typing import Any

from torch import Tensor

from autopart.common import internals
from autopart.measure.counting import dense_bytes
from autopart.measure.trial import Trial
from autopart.schema.graph import Ref, atoms_of
from autopart.schema.hardware import Work
from autopart.schema.profile import Cost


def fused_cost(trial: Trial, results: list[Any]) -> tuple[Cost, list[int]] | None:
    """Return the cost without times, and the positions of the operands and results it keeps."""
    if trial.op.name == "scaled_dot_product_attention":
        return _attention(trial, results[0])
    if trial.op.name == "dropout" and _argument(trial, "train") and _argument(trial, "p"):
        elements = results[0].numel()
        work = Work(0, 2 * results[0].nbytes + elements, 1)  # the mask takes a byte an element
        backward = work if trial.inputs else Work()
        return Cost(work=(work, backward, Work()), saved_bytes=elements * bool(trial.inputs)), []
    return None


def _argument(trial: Trial, name: str) -> Any:
    atom = next(atoms_of(trial.op.arguments[name], 1))
    return trial.leaves[atom.value] if isinstance(atom, Ref) else atom


def _attention(trial: Trial, output: Tensor) -> tuple[Cost, list[int]]:
    """Memory-efficient attention keeps no scores, and computes them again in backward."""
    query, key, value, mask = (_argument(trial, n) for n in ("query", "key", "value", "attn_mask"))
    rows = math.prod(output.shape[:-1])
    scores = rows * key.shape[-2] // (2 if _argument(trial, "is_causal") else 1)
    moved = sum(map(dense_bytes, internals.tensors_in([query, key, value, mask, output])))
    forward = Work(2 * scores * (query.shape[-1] + value.shape[-1]), moved, 1)
    # A bool mask is turned into one that is added to the scores.
    converted = 0
    if mask is not None and not mask.is_floating_point():
        converted = mask.numel() * query.element_size()
    if not trial.inputs and not trial.weights:
        return Cost(work=(forward, Work(), Work()), forward_temporary=converted), []
    backward = Work(2 * scores * (3 * query.shape[-1] + 2 * value.shape[-1]), 2 * moved, 2)
    cost = Cost(work=(forward, backward, Work()), saved_bytes=4 * rows + converted)
    kept = [i for i, leaf in enumerate(trial.leaves.values()) if not (converted and leaf is mask)]
    return cost, [*kept, len(trial.leaves)]
