"""The cost of one distinct op."""

import functools
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.common import internals
from autopart.measure import timing
from autopart.measure.counting import count
from autopart.measure.gpu_kernels import fused_cost
from autopart.measure.trial import Trial
from autopart.schema.graph import Ref
from autopart.schema.hardware import DataSheet, Work
from autopart.schema.profile import Cost

# The ops whose weight gradient the runtime can defer, and the argument that is the weight.
_DEFERRABLE = {"linear": "weight", "addmm": "mat2"} | {f"conv{n}d": "weight" for n in (1, 2, 3)}


class Outcome(NamedTuple):
    cost: Cost
    kept: list[int]  # positions among the operands, then the results
    samples: list[Any]


def cost_of(trial: Trial, sheet: DataSheet | None, dtype: str) -> Outcome:
    """Time the op, or with a data sheet estimate its time."""
    results, kept, saved_bytes = trial.saved_for_backward()
    samples = [_sample(result) for result in results]
    fused = fused_cost(trial, results)
    del results
    if sheet and fused:
        cost, kept = fused
    else:
        cost = replace(_counted(trial, samples, saved_bytes), saved_bytes=saved_bytes)
        cost = replace(cost, work=fused[0].work) if fused else cost

    if sheet:
        seconds = [sheet.seconds(work, dtype) for work in cost.work]
    else:
        seconds = _timed(trial, cost.deferrable)
    forward, input_half, weight_half = (float(f"{each:.4g}") for each in seconds)
    return Outcome(replace(cost, seconds=(forward, input_half, weight_half)), kept, samples)


def _counted(trial: Trial, samples: list[Any], saved_bytes: int) -> Cost:
    forward, forward_peak = count(trial.prepare_forward())
    input_half, _ = count(trial.prepare_backward(inputs=True, weights=False))
    both, backward_peak = count(trial.prepare_backward(inputs=True, weights=True))
    weight_half = Work(
        max(both.flops - input_half.flops, 0),
        max(both.bytes - input_half.bytes, 0),
        max(both.kernels - input_half.kernels, 0),
    )
    produced = sum(tensor.nbytes for tensor in internals.tensors_in(samples))
    return Cost(
        work=(forward, input_half, weight_half),
        forward_temporary=max(forward_peak - produced - saved_bytes, 0),
        backward_temporary=max(backward_peak - sum(leaf.nbytes for leaf in trial.inputs), 0),
        deferrable=_is_deferrable(trial),
    )


def _is_deferrable(trial: Trial) -> bool:
    arguments = trial.op.arguments
    weight = arguments.get(_DEFERRABLE.get(trial.op.name, ""))
    plain = arguments.get("alpha", 1) == arguments.get("beta", 1) == 1
    if not isinstance(weight, Ref) or not plain or isinstance(arguments.get("padding"), str):
        return False
    return any(trial.leaves[weight.value] is leaf for leaf in trial.weights)


def _timed(trial: Trial, deferrable: bool) -> list[float]:
    def backward(inputs: bool, weights: bool) -> float:
        prepare = functools.partial(trial.prepare_backward, inputs, weights)
        seconds = timing.median_seconds(prepare, trial.device)
        return max(seconds - timing.engine_start_seconds(trial.device), 0.0)

    forward = timing.median_seconds(trial.prepare_forward, trial.device)
    input_half = backward(True, False)
    if deferrable or not trial.weights:
        return [forward, input_half, backward(False, True)]
    # Such an op's halves share work, and never run apart.
    return [forward, input_half, max(backward(True, True) - input_half, 0.0)]


def _sample(result: Any) -> Any:
    """Keep the values of indices and masks, since later ops need valid ones."""
    if not isinstance(result, Tensor):
        return result
    if result.is_floating_point() or result.is_complex() or result.is_meta:
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")
    return result.cpu()
