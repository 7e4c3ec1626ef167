"""Finding by trial whether opaque code lets one row affect another."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.capture.opaque.probe_operands import ProbeOperands, Sizes, ValueReadDetector
from autopart.ops.dtypes import dtype_named

Results = Callable[[Sequence[Tensor], Sequence[Any]], dict[str, Tensor]]


def needs_true_flags(run: Results, samples: ProbeOperands, sizes: Sizes) -> bool:
    """Say whether it fails if its flags promise work that its masks do not have."""
    if not any(number is True for number in samples.operands.numbers):
        return False
    tensors = [t & False if t.dtype == torch.bool else t for t in samples.tensors(sizes)]
    try:
        run(tensors, samples.operands.numbers_at(sizes))
    except Exception:
        return True
    return False


def keeps_rows_apart(
    run: Results, samples: ProbeOperands, sizes: Sizes, has_shortcuts: bool
) -> bool:
    """Compare a batch's first or last row with that row alone, which takes the same branches."""
    operands = samples.operands
    alone = {**sizes, **dict.fromkeys(operands.rows, 1)}
    trials = [(False, True, True), (True, False, True)]
    if has_shortcuts:
        trials.append((True, False, False))
    for varied, is_last, flags in trials if operands.rows else ():
        tensors = samples.tensors(sizes, varied)
        pairs = zip(tensors, operands.shapes_at(alone), strict=True)
        parts = [_end(tensor, shape, is_last) for tensor, shape in pairs]
        for part in (part for part in parts if part.dtype == torch.bool and not flags):
            part.fill_(False)
        try:
            together, answers = _both_passes(run, tensors, operands.numbers_at(sizes), ())
            given = answers if flags else ()
            apart, _ = _both_passes(run, parts, operands.numbers_at(alone, flags), given)
        except Exception:
            return False
        with_rows = [k for k in apart.keys() & together if apart[k].shape != together[k].shape]
        for key in with_rows:
            part = _end(together[key], apart[key].shape, is_last)
            if not _agree(part, apart[key], operands.autocast):
                return False
    return True


def _end(tensor: Tensor, shape: Sequence[int], is_last: bool) -> Tensor:
    pairs = zip(tensor.shape, shape, strict=True)
    return tensor[tuple(slice(n - part, n) if is_last else slice(part) for n, part in pairs)]


def _both_passes(
    run: Results, tensors: Sequence[Tensor], numbers: Sequence[Any], answers: Sequence[bool]
) -> tuple[dict[str, Tensor], list[bool]]:
    """Return the results and the operands' gradients, and the answer to each branch."""
    leaves = [t.contiguous().clone().requires_grad_(t.is_floating_point()) for t in tensors]
    with torch.enable_grad(), ValueReadDetector(leaves, answers) as reading:
        try:
            results = run(leaves, numbers)
        except RuntimeError:  # as from `.numpy()` of something that needs no gradient in the model
            return run([leaf.detach() for leaf in leaves], numbers), []
    with torch.enable_grad(), contextlib.suppress(RuntimeError):
        own = [t for t in results.values() if t.requires_grad and t.dim()]
        torch.autograd.backward(own, [t.detach().cos() + 2 for t in own])
    gradients = {f"gradient {i}": t.grad for i, t in enumerate(leaves) if t.grad is not None}
    return {key: t.detach() for key, t in (results | gradients).items()}, reading.answers


def _agree(first: Tensor, second: Tensor, autocast: str) -> bool:
    if not first.is_floating_point() or not first.numel():
        return first.equal(second)
    dtypes = (first.dtype, dtype_named(autocast)) if autocast else (first.dtype,)
    noise = min(256 * max(torch.finfo(dtype).eps for dtype in dtypes), 0.03)
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return first.double().allclose(second.double(), 0, noise * scale, equal_nan=True)
