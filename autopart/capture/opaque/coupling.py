"""Finding by trial whether opaque code lets one row affect another."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.capture.opaque.probe_operands import ProbeOperands, Sizes, ValueReadDetector
from autopart.ops.dtypes import dtype_named

Results = Callable[[Sequence[Tensor], Sequence[Any]], dict[str, Tensor]]
_GRADIENT = "gradient "  # and the operand's number, as a key beside those of the results
_SCALE = -64  # a power of two, so that it adds no rounding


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
        if not is_last and not _gradients_stay_apart(run, samples, sizes, tensors, together, apart):
            return False
    return True


def bends_gradients(run: Results, samples: ProbeOperands, sizes: Sizes) -> bool:
    """Say whether code without rows has a backward pass that is not linear, as one that clips.

    The microbatches' gradients would then not add up.
    """
    if samples.operands.rows:
        return False
    tensors, numbers = samples.tensors(sizes), samples.operands.numbers_at(sizes)
    if not any(tensor.is_floating_point() for tensor in tensors):
        return False
    plain, _ = _both_passes(run, tensors, numbers, ())
    scaled, _ = _both_passes(run, tensors, numbers, (), lambda _, seed: _SCALE * seed)
    keys = (key for key in plain.keys() & scaled if key.startswith(_GRADIENT))
    return not all(_agree(_SCALE * plain[k], scaled[k], samples.operands.autocast) for k in keys)


def _gradients_stay_apart(
    run: Results,
    samples: ProbeOperands,
    sizes: Sizes,
    tensors: Sequence[Tensor],
    together: Mapping[str, Tensor],
    alone: Mapping[str, Tensor],
) -> bool:
    """Run backward from the first row only, and then from the others only.

    The other rows must get exactly nothing, which shows a coupling too weak to tell from rounding.
    And for an operand without rows, the microbatches' gradients must add up.
    """
    shared = [key for key in alone.keys() & together if alone[key].shape == together[key].shape]
    has_summary = any(together[key].dim() and not key.startswith(_GRADIENT) for key in shared)

    def from_rows(key: str, seed: Tensor, is_first: bool) -> Tensor:
        if key in shared or key not in alone:
            return torch.zeros_like(seed)
        in_first = torch.zeros_like(seed, dtype=torch.bool)
        _end(in_first, alone[key].shape, is_last=False).fill_(True)
        return seed.where(in_first == is_first, 0)

    def gradients(is_first: bool) -> dict[str, Tensor]:
        seeds = functools.partial(from_rows, is_first=is_first)
        found, _ = _both_passes(run, tensors, samples.operands.numbers_at(sizes), (), seeds)
        return {key: t for key, t in found.items() if key.startswith(_GRADIENT) and key in alone}

    keys = [key for key in alone.keys() & together if key.startswith(_GRADIENT)]
    first = gradients(is_first=True) if keys else {}
    for key in first.keys() - shared:
        leaked = first[key].nan_to_num(0, 0, 0)
        _end(leaked, alone[key].shape, is_last=False).zero_()
        if leaked.any():
            return False
    summed = [] if has_summary else [key for key in shared if key in first]
    others, autocast = gradients(is_first=False) if summed else {}, samples.operands.autocast
    return all(
        _agree(alone[key], first[key], autocast)
        and _agree(together[key], first[key] + others[key], autocast)
        for key in summed
    )


def _end(tensor: Tensor, shape: Sequence[int], is_last: bool) -> Tensor:
    pairs = zip(tensor.shape, shape, strict=True)
    return tensor[tuple(slice(n - part, n) if is_last else slice(part) for n, part in pairs)]


def _both_passes(
    run: Results,
    tensors: Sequence[Tensor],
    numbers: Sequence[Any],
    answers: Sequence[bool],
    narrowed: Callable[[str, Tensor], Tensor] = lambda _, seed: seed,
) -> tuple[dict[str, Tensor], list[bool]]:
    """Return the results and the operands' gradients, and the answer to each branch."""
    leaves = [t.contiguous().clone().requires_grad_(t.is_floating_point()) for t in tensors]
    with torch.enable_grad(), ValueReadDetector(leaves, answers) as reading:
        try:
            results = run(leaves, numbers)
        except RuntimeError:  # as from `.numpy()` of something that needs no gradient in the model
            return run([leaf.detach() for leaf in leaves], numbers), []
    with torch.enable_grad(), contextlib.suppress(RuntimeError):
        own = {key: t for key, t in results.items() if t.requires_grad and t.dim()}
        seeds = [narrowed(key, t.detach().cos() + 2) for key, t in own.items()]
        torch.autograd.backward(list(own.values()), seeds)
    found = enumerate(leaf.grad for leaf in leaves)
    gradients = {f"{_GRADIENT}{i}": t.to_dense() for i, t in found if t is not None}
    return {key: t.detach() for key, t in (results | gradients).items()}, reading.answers


def _agree(first: Tensor, second: Tensor, autocast: str) -> bool:
    if not first.is_floating_point() or not first.numel():
        return first.equal(second)
    dtypes = (first.dtype, dtype_named(autocast)) if autocast else (first.dtype,)
    noise = min(256 * max(torch.finfo(dtype).eps for dtype in dtypes), 0.03)
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return first.double().allclose(second.double(), 0, noise * scale, equal_nan=True)
