"""How far the pipeline's tensors are from the original's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.ir.verdict import Check
from autopart.ops.dtypes import is_narrow
from autopart.ops.sparse_gradients import elements_of

# The largest relative error that a different order of summing can explain.
TOLERANCES = {"float64": 1e-8, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def compare(
    label: str,
    expected: Mapping[str, Any],
    ranks: Sequence[Mapping[str, Any]],
    dtype: str,
    are_gradients: bool,
    in_float32: Callable[[], Mapping[str, Any]] = dict,
) -> Check:
    """Compare each rank's copy of each tensor with the original's. One that no rank has is wrong.

    `in_float32` gives the results of a 16-bit original without its rounding. A tensor beyond the
    tolerance is excused if it is no further from those than the original's own.
    """
    tolerance = TOLERANCES.get(dtype, TOLERANCES["float32"])
    # A gradient that is zero in theory is rounding noise in practice, so it needs a scale.
    norms = (_norm(item) for item in expected.values() if isinstance(item, Tensor))
    floor = 0.1 * tolerance * max(norms, default=0.0) if are_gradients else 0.0
    errors = {
        name: max(
            (relative_error(rank[name], item, floor) for rank in ranks if name in rank),
            default=math.inf,
        )
        for name, item in expected.items()
    }
    errors |= {name: math.inf for rank in ranks for name in rank if name not in expected}
    beyond = [name for name, error in errors.items() if error > tolerance]
    exact, rounded = in_float32() if beyond else {}, {}
    for name in (name for name in beyond if name in exact and math.isfinite(errors[name])):
        copies = [expected[name], *(rank[name] for rank in ranks if name in rank)]
        own, *found = (relative_error(copy.float(), exact[name], floor) for copy in copies)
        if max(found) <= own < 1:
            rounded[name] = own
    wrong = [name for name in beyond if name not in rounded]
    worst = max(wrong or errors, key=errors.__getitem__, default="")
    error, rounding = errors.get(worst, 0.0), max(rounded.values(), default=0.0)
    return Check(label, len(errors), len(wrong), worst, error, tolerance, len(rounded), rounding)


def widened(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Cast 16-bit tensors to float32, since a CPU's and a GPU's autocast narrow different ones."""
    return {
        name: item.float() if isinstance(item, Tensor) and is_narrow(item.dtype) else item
        for name, item in tensors.items()
    }


def relative_error(found: Any, expected: Any, floor: float = 0.0) -> float:
    """Return |found - expected| / (|expected| + floor), or infinity if they differ in kind."""
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        return 0.0 if type(found) is type(expected) and found == expected else math.inf
    if (found.shape, found.dtype, found.layout) != (
        expected.shape,
        expected.dtype,
        expected.layout,
    ):
        return math.inf
    found, expected = found.to_dense(), expected.to_dense()
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(found, expected) else math.inf
    # A NaN matches nothing, not even a NaN. Masks' huge values must be equal, and set no scale.
    ordinary = expected.abs() < torch.finfo(expected.dtype).max / 4
    is_finite_alike = torch.equal(found.isfinite(), expected.isfinite())
    if not is_finite_alike or not torch.equal(found[~ordinary], expected[~ordinary]):
        return math.inf
    difference = _norm((found - expected).where(ordinary, 0))
    return difference / max(_norm(expected.where(ordinary, 0)) + floor, 1e-30)


def _norm(tensor: Tensor) -> float:
    magnitudes = elements_of(tensor).abs().nan_to_num(0, 0, 0)
    return float(torch.linalg.vector_norm(magnitudes, dtype=torch.float64))
