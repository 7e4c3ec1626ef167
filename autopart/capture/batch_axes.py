"""Finding each input's batch axis."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
from torch import Tensor

from autopart.capture.passes.ragged import scattered_inputs
from autopart.capture.passes.row_tracking import has_rows
from autopart.capture.trace.exporting import Shapes
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.capture.tracer import Tracer
from autopart.errors import AutopartWarning, CaptureError, InputError, suggestion
from autopart.frontend.batches import flatten
from autopart.frontend.model_with_loss import ModelWithLoss
from autopart.ir.graph import Ref

_MAX_GUESSES = 24
_MOST_GROUPS = 8

Found = tuple[Shapes, VariantGraph]


def find_batch_axes(
    tracer: Tracer, original: ModelWithLoss, named: Mapping[str, Any], given: dict[str, int]
) -> Found:
    """Trace with other sizes along each possible set of axes, until the rows prove independent."""
    tensors, _ = flatten(named, original.defaults)
    if not tensors or not all(tensor.numel() for tensor in tensors.values()):
        raise InputError("The example batch must hold at least one tensor, and no empty one.")
    guesses = list(itertools.islice(_guesses(tensors, given), _MAX_GUESSES))

    def traced(shapes: Shapes) -> Found:
        return shapes, tracer.variants(original, named, shapes, tracer.modes[0])[0]

    attempts = _Attempts(traced, tensors, guesses[0] if guesses else {})
    found: list[Found] = []
    fixed = likeliest = None
    for axes in guesses:
        if found and len(axes) < len(found[0][0].batch_axes):
            # What lines up with the most inputs may be the nodes of graphs, and not the graphs.
            if found[0][0].batch_axes.keys().isdisjoint(axes) and (
                own := attempts.ragged(axes, found[0])
            ):
                return own
            continue
        try:
            found.append(attempts.along(axes))
        except CaptureError:
            # If the example fails as it stands, that is the error to show, and to show at once.
            fixed = fixed or attempts.along({})
            if given:
                raise
            continue
        if not _reads_rows(found[-1][1]):
            found.pop()
            continue
        if not found[-1][1].mixing:
            return found[-1]
        if axes == guesses[0]:
            likeliest = found[0]
    # Cutting along an axis that couples rows is only a last resort, and only along the likeliest.
    if likeliest is None:
        warnings.warn(
            "The model runs only at the example's batch size, so a step is one microbatch and "
            "nothing overlaps. Take sizes from the inputs, as in `x.view(x.shape[0], -1)`, or if "
            "the rows lie along another axis, name it with --batch-axis.",
            AutopartWarning,
            stacklevel=2,
        )
        return fixed or attempts.along({})
    if all(_couples_less(likeliest[1], other) for _, other in found[1:]):
        return likeliest
    options = "; or ".join(str(shapes.batch_axes) for shapes, _ in found)
    raise CaptureError(
        f"The batch axes could be {options}. Rows affect each other along each of them. "
        'Say which, with batch_axes={"name": axis} or --batch-axis NAME=AXIS.'
    )


class _Attempts:
    """Traces the example with some axes as its rows, at sizes that the example has nowhere."""

    def __init__(
        self,
        traced: Callable[[Shapes], Found],
        tensors: Mapping[str, Tensor],
        likeliest: dict[str, int],
    ) -> None:
        self._traced, self._tensors, self._likeliest = traced, tensors, likeliest
        sizes = {size for tensor in tensors.values() for size in tensor.shape}
        unused = (prime for prime in sympy.primerange(5, 10_000) if prime not in sizes)
        self._rows, self._items = itertools.islice(unused, 2)

    def along(self, axes: dict[str, int]) -> Found:
        """Fix the lengths, and then make whatever fails opaque, only as far as is needed."""
        is_likeliest = axes == self._likeliest
        keeping = (False, True) if is_likeliest or not axes else (False,)
        for number, (keeps, lengths_vary) in enumerate(itertools.product(keeping, (True, False))):
            is_first = is_likeliest and not number
            shapes = Shapes(axes, self._rows, tuple(self._tensors), lengths_vary, keeps)
            try:
                found = self._traced(shapes)
            except CaptureError as error:
                failure = error
                if is_first and (other := self._with_offsets(shapes) or self._in_groups()):
                    return other
                continue
            if is_first and found[1].mixing and _divides_rows(found[1]):
                found = self._in_groups() or found
            return self._with_free_items(found)
        raise failure

    def ragged(self, axes: dict[str, int], coupled: Found) -> Found | None:
        """Return the trace along these axes, if the inputs of the coupled one are then ragged."""
        with contextlib.suppress(CaptureError):
            shapes, variant = self._traced(Shapes(axes, self._rows, tuple(self._tensors)))
            paths = {g.path for g in variant.inputs.values() if g.name in variant.splitting.ragged}
            if not variant.coupled and paths >= coupled[0].batch_axes.keys():
                return shapes, variant
        return None

    def _with_offsets(self, shapes: Shapes) -> Found | None:
        """Let an input that has one number more than there are rows grow with them."""
        rows = {self._tensors[path].shape[axis] for path, axis in shapes.batch_axes.items()}
        resized = {
            path: (self._rows + 1,)
            for path, tensor in self._tensors.items()
            if tensor.dim() == 1 and len(tensor) - 1 in rows and not tensor.is_floating_point()
        }
        with contextlib.suppress(CaptureError):
            return self._traced(dataclasses.replace(shapes, resized=resized)) if resized else None
        return None

    def _in_groups(self) -> Found | None:
        """Try the rows as equal groups, such as chosen and rejected ones.

        Groups that stay apart are best. Failing that, the first that run at any size will do.
        """
        coupled = None
        for axes, groups in _groupings(self._tensors, self._likeliest):
            plain = Shapes(axes, self._rows, tuple(self._tensors), groups=groups)
            with contextlib.suppress(CaptureError):
                for is_interleaved in (False, True):
                    found = self._traced(dataclasses.replace(plain, is_interleaved=is_interleaved))
                    if not found[1].mixing:
                        return found
                    if coupled is None or _coupled_values(found) < _coupled_values(coupled):
                        coupled = found
        return coupled

    def _with_free_items(self, found: Found) -> Found:
        """Let the number of images differ from that of the rows, whatever the example has."""
        shapes, variant = found
        scattered = (variant.inputs[value] for value in scattered_inputs(variant))
        tied = [each.path for each in scattered if each.batch_axis == 0 or each.shape[:1] == (1,)]
        axes = {path: axis for path, axis in shapes.batch_axes.items() if path not in tied}
        if tied and axes:
            resized = {path: (self._items, *self._tensors[path].shape[1:]) for path in tied}
            with contextlib.suppress(CaptureError):
                return self._traced(dataclasses.replace(shapes, batch_axes=axes, resized=resized))
        return found


def _reads_rows(variant: VariantGraph) -> bool:
    """Say whether the results follow from the rows. An unused input keeps any axis apart."""
    used = variant.ancestors(variant.results())
    return any(has_rows(size) for value in used for size in variant.shape(Ref(value)))


def _divides_rows(variant: VariantGraph) -> bool:
    """Say whether the model takes a fraction of its rows, as in `x[: len(x) // 2]`."""
    sizes = {size for value in variant.values for size in value.shape or ()}
    return any("//" in str(size) and has_rows(size) for size in sizes)


def _couples_less(variant: VariantGraph, other: VariantGraph) -> bool:
    """Say whether rows meet in fewer modules, or in the same ones but only later, as in a loss."""

    def first_meeting(of: VariantGraph) -> int:
        own = (op for op in of.ops if op.target.startswith("aten.") and op.scope != "local")
        return sum(
            1
            for _ in itertools.takewhile(lambda op: of.coupling.keys().isdisjoint(op.outputs), own)
        )

    if variant.mixing == other.mixing:
        return first_meeting(variant) > first_meeting(other)
    return variant.mixing < other.mixing


def _coupled_values(found: Found) -> int:
    return len(found[1].coupling)


def _guesses(tensors: Mapping[str, Tensor], given: dict[str, int]) -> Iterator[dict[str, int]]:
    """Yield axes of one size, first those that cover the most inputs and come first in them."""
    for path, axis in given.items():
        if path not in tensors:
            raise InputError(f"There is no input {path!r}.{suggestion(path, tensors)}")
        if not -tensors[path].dim() <= axis < tensors[path].dim():
            raise InputError(
                f"{path} has no axis {axis}: its shape is {list(tensors[path].shape)}."
            )
        given[path] = axis % tensors[path].dim()
    counts = {tensors[path].shape[axis] for path, axis in given.items()}
    if len(counts) > 1:
        raise InputError(f"The batch axes differ in size: {sorted(counts)}.")
    guesses = []
    for rows in sorted(counts or {size for tensor in tensors.values() for size in tensor.shape}):
        options = [
            [given[path]]
            if path in given
            else [*(a for a, n in enumerate(t.shape) if n == rows), None]
            for path, t in tensors.items()
        ]
        for axes in itertools.islice(itertools.product(*options), 4096):
            pairs = zip(tensors, axes, strict=True)
            if guess := {path: axis for path, axis in pairs if axis is not None}:
                guesses.append(guess)
    yield from sorted(guesses, key=lambda g: (-len(g), len(set(g.values())), sum(g.values())))


def _groupings(
    tensors: Mapping[str, Tensor], axes: dict[str, int]
) -> Iterator[tuple[dict[str, int], dict[str, int]]]:
    """Yield batch axes with the number of groups along each, for each way that the rows divide."""
    if not axes:
        return
    lengths = {path: tensors[path].shape[axis] for path, axis in axes.items()}
    others = {path: len(t) for path, t in tensors.items() if t.dim() and path not in axes}
    for count in range(1, _MOST_GROUPS + 1):
        examples, rest = divmod(min(lengths.values()), count)
        if not rest:
            # Another input may have a row for each pair, or two for each of these rows.
            multiples = {path: n for path, n in others.items() if n % examples == 0}
            for more in (multiples, {}) if multiples else ({},):
                groups = {path: n // examples for path, n in (lengths | more).items()}
                if 1 < max(groups.values()) <= _MOST_GROUPS:
                    yield axes | dict.fromkeys(more, 0), groups
