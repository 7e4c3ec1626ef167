"""Finding by trial whether what a module keeps between calls allows microbatches.

A step calls it once for each microbatch, where the original is called once. So a second call must
change nothing, and what it keeps may follow from sizes and positions but not from activations.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from autopart.capture.opaque.literals import CannotBeOpaqueError
from autopart.capture.opaque.probe_operands import ProbeOperands, Sizes, ValueReadDetector
from autopart.compat import internals

Results = Callable[[Sequence[Tensor], Sequence[Any]], dict[str, Tensor]]
# The whole numbers of each call lie below 2 to these powers: up, part of the way down, and back.
_POWERS = (2, 4, 6, 8, 10, 12, 14, 16, 18, 13, 7, 5, 1, 5)


@dataclasses.dataclass(frozen=True)
class Widening:
    """How a microbatch is shown the whole batch's length: as one more position in each row."""

    operands: tuple[int, ...]  # those that get their largest element appended along the last axis
    axes: Mapping[str, tuple[int, ...]]  # of each result, those that grow by it


def widened(tensor: Tensor, largest: Tensor) -> Tensor:
    return torch.cat([tensor, largest.expand(*tensor.shape[:-1], 1)], -1)


def narrowed(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        tensor = tensor.narrow(axis, 0, tensor.shape[axis] - 1)
    return tensor


class MemoryTrial:
    """Takes a `Remembering` module through calls that grow and shrink."""

    def __init__(
        self, run: Results, module: Any, state: Mapping[str, Tensor], samples: ProbeOperands
    ) -> None:
        self.changed: set[str] = set()  # the attributes and buffers that some call has set
        self._run, self._module, self._samples = run, module, samples
        self._weights = [state[name] for name, _ in module.named_parameters()]
        self._operands = samples.operands
        # Each call that ran: its sizes, what was remembered before it, its operands and results.
        self._calls: list[tuple[Sizes, Any, list[Tensor], dict[str, Tensor]]] = []

    def check(self, base: Sizes, fixed: Set[Any]) -> None:
        """Raise a `CannotBeOpaqueError` unless it serves microbatches as it serves a batch."""
        lengths = base.keys() - self._operands.rows - fixed
        longer = {**base, **{symbol: 2 * base[symbol] + 1 for symbol in lengths}}
        try:
            for sizes, power in [(base, 0), (longer, 0), *((base, power) for power in _POWERS)]:
                self._check_call(sizes, self._drawn(sizes, power))
        finally:
            self._module.remembered = None

    def _drawn(self, sizes: Sizes, power: int) -> list[Tensor]:
        """Return operands whose first row has far smaller whole numbers than the others."""
        tensors = self._samples.tensors(sizes)
        for index, tensor in enumerate(tensors):
            if power and self._is_positions(index):
                tensor.copy_(self._samples.whole_numbers(tensor.shape, 2**power))
                self._row(sizes, index, tensor, is_last=False).floor_divide_(8)
        return tensors

    def _is_positions(self, index: int) -> bool:
        is_whole = self._operands.tensors[index][0] in (torch.int32, torch.int64)
        return is_whole and index not in self._samples.given.keys() | self._operands.masks

    def _row(self, sizes: Sizes, index: int, tensor: Tensor, is_last: bool) -> Tensor:
        return _end(tensor, self._operands.shapes_at(self._alone(sizes))[index], is_last)

    def _alone(self, sizes: Sizes) -> Sizes:
        return {**sizes, **dict.fromkeys(self._operands.rows, 1)}

    def _check_call(self, sizes: Sizes, tensors: list[Tensor]) -> None:
        module, numbers = self._module, self._operands.numbers_at(sizes)
        before = module.remembered
        try:
            results = self._run(tensors, numbers)
        except Exception:  # a size or an index that it does not take
            return
        after = module.remembered
        self.changed.update(f"{path}.{name}".lstrip(".") for path, name, _ in after)
        if not _same(self._run(tensors, numbers), results) or not _same(module.remembered, after):
            raise CannotBeOpaqueError("a second call like the first changes it again")
        module.remembered = before
        pairs = zip(tensors, self._samples.tensors(sizes), strict=True)
        with self._other_weights():
            self._run([new if old.is_floating_point() else old for old, new in pairs], numbers)
        if not _same(module.remembered, after):
            raise CannotBeOpaqueError("what it keeps depends on its weights or its input's values")
        self._calls.append((sizes, before, tensors, results))

    @contextlib.contextmanager
    def _other_weights(self) -> Iterator[None]:
        for weight in self._weights:
            weight.neg_()
        try:
            yield
        finally:
            for weight in self._weights:
                weight.neg_()

    def ignores_rows(self) -> bool:
        """Say whether it takes only the dtype, device and lengths of the operands with rows."""
        try:
            for sizes, before, tensors, expected in self._calls:
                self._module.remembered = before
                parts = [self._row(sizes, i, tensor, False) for i, tensor in enumerate(tensors)]
                with_rows = self._operands.with_rows(parts)
                blank = [
                    t.new_zeros(t.shape) if any(t is r for r in with_rows) else t for t in parts
                ]
                results = self._run(blank, self._operands.numbers_at(self._alone(sizes)))
                if not _same(results, expected):
                    return False
        except Exception:
            return False
        finally:
            self._module.remembered = None
        return bool(self._calls)

    def keeps_rows_apart(self) -> bool:
        return not self._operands.rows or self._suits(Widening((), {}))

    def _suits(self, widening: Widening) -> bool:
        try:
            return all(self._is_exact(widening, *call) for call in self._calls)
        except Exception:
            return False
        finally:
            self._module.remembered = None

    def widening(self) -> Widening | None:
        """Return a widening under which each row alone gets what it gets in its batch."""
        rows = self._operands.rows
        operands = tuple(
            index
            for index, (_, shape) in enumerate(self._operands.tensors)
            if self._is_positions(index)
            and any(size.free_symbols & rows for size in shape)
            and not shape[-1].free_symbols & rows
        )
        if not operands or not self.changed:
            return None
        try:
            found = Widening(operands, self._growing_axes(operands))
        except Exception:  # as where it needs a position for each token and no more
            return None
        return found if self._suits(found) else None

    def _growing_axes(self, operands: Sequence[int]) -> dict[str, tuple[int, ...]]:
        sizes, _, tensors, usual = self._calls[0]
        wider = [widened(t, t.max()) if i in operands else t for i, t in enumerate(tensors)]
        return {
            key: tuple(axis for axis, n in enumerate(result.shape) if n != usual[key].shape[axis])
            for key, result in self._run(wider, self._operands.numbers_at(sizes)).items()
        }

    def _is_exact(
        self,
        widening: Widening,
        sizes: Sizes,
        before: Any,
        tensors: list[Tensor],
        expected: dict[str, Tensor],
    ) -> bool:
        self._module.remembered = before
        for is_last in (False, True):
            parts = [self._row(sizes, i, tensor, is_last) for i, tensor in enumerate(tensors)]
            for index in widening.operands:
                parts[index] = widened(parts[index], tensors[index].max())
            with_rows = self._operands.with_rows(parts)
            with ValueReadDetector([t for t in with_rows if t.is_floating_point()]) as reading:
                results = self._run(parts, self._operands.numbers_at(self._alone(sizes)))
            for key, result in results.items():
                own = narrowed(result, widening.axes.get(key, ()))
                if reading.happened or not _same(own, _end(expected[key], own.shape, is_last)):
                    return False
        return True


def _end(tensor: Tensor, shape: Sequence[int], is_last: bool) -> Tensor:
    pairs = zip(tensor.shape, shape, strict=True)
    return tensor[tuple(slice(n - part, n) if is_last else slice(part) for n, part in pairs)]


def _same(first: Any, second: Any) -> bool:
    leaves = [internals.tree_leaves(each) for each in (first, second)]
    return len(leaves[0]) == len(leaves[1]) and all(map(_same_leaf, *leaves))


def _same_leaf(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return type(first) is type(second) and bool(first == second)
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.is_floating_point():
        return first.equal(second)
    noise = 16 * torch.finfo(first.dtype).eps
    return first.allclose(second, noise, noise, equal_nan=True)
