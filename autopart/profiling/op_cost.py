"""The work and the memory of one distinct op."""

from typing import Any, NamedTuple

import torch
from msgspec.structs import astuple, replace
from torch import Tensor

from autopart.compat import internals
from autopart.ir.hardware import DataSheet, Work
from autopart.ir.profile import Cost
from autopart.profiling.counting import count
from autopart.profiling.gpu_kernels import ATTENTION, fused_cost, precision_of
from autopart.profiling.op_trial import OpTrial


class OpOutcome(NamedTuple):
    cost: Cost
    saved: list[int]  # for backward: positions among the operands, and then the results
    samples: list[Any]  # of the results, for the ops that read them


def cost_of(trial: OpTrial, sheet: DataSheet | None, dtype: str) -> OpOutcome:
    """Count the op's work and memory, and with a data sheet estimate its time."""
    results, saved, saved_bytes = trial.saved_for_backward()
    samples = [_sample(result) for result in results]
    precision = precision_of(trial, results)
    fused = fused_cost(trial, results, precision, sheet)
    is_unfused = trial.op.name == ATTENTION and not fused
    del results
    if sheet and fused:
        cost, saved = fused
    else:
        cost = replace(_counted(trial, samples, saved_bytes), saved_bytes=saved_bytes)
        if fused:
            cost = replace(cost, work=fused[0].work, is_attention=fused[0].is_attention)
    if is_unfused and precision in ("float16", "bfloat16"):
        precision = "float32"  # to which it widens its operands
    if precision != dtype and any(work.flops for work in cost.work):
        cost = replace(cost, precision=precision)
    return OpOutcome(cost.estimated(sheet, dtype) if sheet else cost, saved, samples)


def _counted(trial: OpTrial, samples: list[Any], saved_bytes: int) -> Cost:
    def backward(weights: bool, defer: bool) -> tuple[Work, int]:
        return count(trial.prepare_backward(trial.prepare_forward(defer)(), weights))

    forward, forward_peak = count(trial.prepare_forward())
    both, backward_peak = backward(weights=True, defer=False)
    of_inputs = backward(weights=True, defer=True)[0] if trial.weights else both
    is_deferrable = bool(trial.gradients.pending)
    if trial.weights and not is_deferrable:
        of_inputs, _ = backward(weights=False, defer=False)
    figures = zip(astuple(both), astuple(of_inputs), strict=True)
    of_weights = Work(*(max(total - part, 0) for total, part in figures))
    produced = sum(tensor.nbytes for tensor in internals.tensors_in(samples))
    return Cost(
        work=(forward, of_inputs, of_weights),
        forward_temporary=max(forward_peak - produced - saved_bytes, 0),
        backward_temporary=max(backward_peak - sum(leaf.nbytes for leaf in trial.inputs), 0),
        deferrable=is_deferrable,
    )


def _sample(result: Any) -> Any:
    """Keep the values of indices and masks, since later ops need valid ones."""
    if not isinstance(result, Tensor):
        return result
    if result.is_floating_point() or result.is_complex() or result.is_meta:
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")
    return result.cpu()
