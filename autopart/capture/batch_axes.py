"""Finding each input's batch axis."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from autopart.capture.trace.exporting import Shapes
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.capture.tracer import Tracer
from autopart.errors import AutopartWarning, CaptureError, InputError, suggestion
from autopart.frontend.batches import flatten
from autopart.frontend.model_with_loss import ModelWithLoss

_MAX_GUESSES = 24


def find_batch_axes(
    tracer: Tracer, original: ModelWithLoss, named: Mapping[str, Any], given: dict[str, int]
) -> tuple[Shapes, VariantGraph]:
    """Trace with other sizes along each possible set of axes, until the rows prove independent."""
    tensors, _ = flatten(named, original.defaults)
    sizes = {size for tensor in tensors.values() for size in tensor.shape}
    if 0 in sizes or not tensors:
        raise InputError("The example batch must hold at least one tensor, and no empty one.")
    rows = next(prime for prime in (5, 7, 11, 13, 17, 19, 23, 29, 31, 37) if prime not in sizes)
    guesses = list(itertools.islice(_guesses(tensors, given), _MAX_GUESSES))

    def attempt(axes: dict[str, int]) -> tuple[Shapes, VariantGraph]:
        """Fix the lengths, and then make whatever fails opaque, only as far as is needed."""
        keeping = (False, True) if axes in ({}, *guesses[:1]) else (False,)
        for keeps, lengths_vary in itertools.product(keeping, (True, False)):
            shapes = Shapes(axes, rows, tuple(tensors), lengths_vary, keeps)
            try:
                return shapes, tracer.variants(original, named, shapes, tracer.modes[0])[0]
            except CaptureError as error:
                failure = error
        raise failure

    found: list[tuple[Shapes, VariantGraph]] = []
    fixed = None
    for axes in guesses:
        if found and len(axes) < len(found[0][0].batch_axes):
            break
        try:
            found.append(attempt(axes))
        except CaptureError:
            # If the example fails as it stands, that is the error to show, and to show at once.
            fixed = fixed or attempt({})
            if given:
                raise
            continue
        if not found[-1][1].mixing:
            return found[-1]
    # Cutting along an axis that couples rows is only a last resort, and only along the likeliest.
    if not found or found[0][0].batch_axes != guesses[0]:
        warnings.warn(
            "The model runs only at the example's batch size, so a step is one microbatch and "
            "nothing overlaps. Take sizes from the inputs, as in `x.view(x.shape[0], -1)`, or if "
            "the rows lie along another axis, name it with --batch-axis.",
            AutopartWarning,
            stacklevel=2,
        )
        return fixed or attempt({})
    if all(found[0][1].mixing < other.mixing for _, other in found[1:]):
        return found[0]
    options = "; or ".join(str(shapes.batch_axes) for shapes, _ in found)
    raise CaptureError(
        f"The batch axes could be {options}. Rows affect each other along each of them. "
        'Say which, with batch_axes={"name": axis} or --batch-axis NAME=AXIS.'
    )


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
