"""Following the batch axis through the ops, to find where one row can affect another.

To add a rule for an op, name it in the table below that says which axes it works across. One that
needs to look at its arguments gets a case in `_works_across_rows`. An op with no rule is taken to
work only across the axes in its `dim`. The tests are in `tests/capture/passes/`.
"""

import math
from typing import NamedTuple

from autopart.capture.trace.variant_graph import VariantGraph
from autopart.ir.graph import TOTAL, Argument, Expression, Op, Ref, atoms_of
from autopart.ir.sizes import BATCH, UNKNOWN, Size, evaluate, evaluate_shape, names_in

# These keep the order of the elements, move whole axes, or make a tensor from sizes alone.
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "_unsafe_view", "ravel"}
_MOVES = {"transpose", "permute", "unsqueeze", "squeeze", "swapaxes", "swapdims", "stack"}
_FILLS = {"zeros", "ones", "empty", "full", "rand", "randn", "randint", "expand", "broadcast_to"}
_SIZE_ARGUMENTS = {"size", "shape", "sizes", "repeats", "output_size"}
_DIM_ARGUMENTS = ("dim", "dims", "dimension")
# How many trailing axes of its operands an op works across.
_ACROSS_LAST = {"scaled_dot_product_attention": 2, "tril": 2, "triu": 2, "linear": 1}
# An op with one of these in its name works across every axis but the first.
_SPATIAL = ("conv", "pool", "upsample", "group_norm", "instance_norm", "im2col", "grid_sampler")
# These work across all axes.
_FLAT_INDEXING = ("take", "put", "masked_scatter", "embedding_bag", "isin", "as_strided")
# These work across every axis but the one that `batch_first` names.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class RowAxis(NamedTuple):
    axis: int
    repeats: int  # how often the rows recur along it: 1 for [batch*seq], seq for [seq*batch]


def has_rows(size: Size) -> bool:
    return size == UNKNOWN or BATCH in names_in(size)


def uses_row_count(argument: Argument) -> bool:
    return any(isinstance(atom, Expression) and has_rows(atom.text) for atom in atoms_of(argument))


class RowTracker:
    """Call `visit` on each op in order."""

    def __init__(self, variant: VariantGraph) -> None:
        self._variant = variant
        self._row_numbers: set[int] = set()  # arange(batch) and its views
        self.axes = {
            value: RowAxis(described.batch_axis, 1)
            for value, described in variant.inputs.items()
            if described.batch_axis is not None
        }

    def reduces(self, op: Op) -> bool:
        """Say whether a visited op turns rows into something that has none."""
        reads_rows = any(value in self.axes for value in op.inputs())
        return op.target != TOTAL and reads_rows and not any(v in self.axes for v in op.outputs)

    def visit(self, op: Op) -> bool:
        """Record where the outputs' rows are, and say whether the op mixes rows that it keeps."""
        carried = [value for value in op.inputs() if value in self.axes]
        mixes = False
        for output in op.outputs if op.target != TOTAL else ():
            shape = self._variant.values[output].shape or ()
            axes = [axis for axis, size in enumerate(shape) if has_rows(size)]
            if axes and (carried or shape[axes[0]] != UNKNOWN):
                repeats = self._repeats(op, carried, shape, axes[0])
                self.axes[output] = RowAxis(axes[0], repeats or 1)
                mixes |= len(axes) > 1 or repeats is None
        if not any(output in self.axes for output in op.outputs):
            return False
        if op.opaque:
            return mixes or op.opaque.mixes_rows
        if op.name == "arange" and op.arguments.get("start", 0) == 0:
            self._row_numbers.update(op.outputs)
            return False
        if op.name in ("index", "index_put", "index_put_"):
            return mixes or self._indexes_other_rows(op)
        if self._row_numbers.intersection(op.inputs()):
            self._row_numbers.update(op.outputs)
            return self._variant.values[op.outputs[0]].view_of is None and op.name != "to"
        if not carried:
            return mixes or op.name not in _FILLS | {"repeat"}
        counted = (item for name, item in op.arguments.items() if name not in _SIZE_ARGUMENTS)
        return mixes or any(map(uses_row_count, counted)) or self._works_across_rows(op)

    def _repeats(
        self, op: Op, carried: list[int], shape: tuple[Size, ...], axis: int
    ) -> int | None:
        """Return how often the rows recur along an output's axis, or None if they are mixed up."""
        if shape[axis] == UNKNOWN:
            return 1
        sizes = self._variant.sizes
        length = evaluate(shape[axis], sizes)
        if evaluate(shape[axis], sizes | {BATCH: 2 * sizes[BATCH]}) != 2 * length:
            return None
        if not carried:
            times = op.arguments.get("repeats")
            return 1 if not isinstance(times, tuple) or shape[axis] == BATCH else None
        before, source = self._variant.shape(Ref(carried[0])), self.axes[carried[0]]
        if op.name in _RESHAPES and UNKNOWN not in before + shape:
            outer = math.prod(evaluate_shape(before[: source.axis], sizes)) * source.repeats
            repeats, rest = divmod(outer, math.prod(evaluate_shape(shape[:axis], sizes)) or 1)
            fits = repeats and not rest and length % (repeats * sizes[BATCH]) == 0
            return repeats if fits else None
        alike = {
            self.axes[value].repeats
            for value in carried
            if self._variant.shape(Ref(value))[self.axes[value].axis] == shape[axis]
        }
        return alike.pop() if len(alike) == 1 else None

    def _indexes_other_rows(self, op: Op) -> bool:
        source, indices = op.arguments["self"], list(atoms_of(op.arguments["indices"]))
        if not isinstance(source, Ref) or source.value not in self.axes:
            return any(isinstance(i, Ref) and i.value in self._row_numbers for i in indices)
        axis = 0
        for index in indices:
            is_mask = isinstance(index, Ref) and self._variant.values[index.value].dtype == "bool"
            axis += len(self._variant.shape(index)) if is_mask else 1
            if axis > self.axes[source.value].axis:
                return (
                    isinstance(index, Ref) and not is_mask and index.value not in self._row_numbers
                )
        return False

    def _works_across_rows(self, op: Op) -> bool:
        if op.name.rstrip("_") in _FLAT_INDEXING:
            return True
        if op.name == "embedding":
            return bool(op.arguments["scale_grad_by_freq"]) or op.inputs()[0] in self.axes
        if op.name in _RESHAPES | _MOVES:
            return False
        first = next((value for value in op.inputs() if self._variant.shape(Ref(value))), None)
        if op.name == "cat":
            first = next(value for value in op.inputs() if value in self.axes)
        if first not in self.axes:
            return False
        assert first is not None
        axis, rank = self.axes[first].axis, len(self._variant.shape(Ref(first)))
        for name in _DIM_ARGUMENTS:
            dims = list(atoms_of(op.arguments.get(name, ())))
            if any(isinstance(dim, int) and dim % rank == axis for dim in dims):
                return op.name != "repeat_interleave"
        if op.name == "batch_norm":
            return bool(op.arguments["training"])
        if op.name in _RECURRENT:
            return axis != (0 if op.arguments.get("batch_first") else 1)
        if any(word in op.name for word in _SPATIAL):
            return axis != 0
        if op.name == "roll":
            return not op.arguments["dims"]
        return axis >= rank - _ACROSS_LAST.get(op.name, 0) or self._contracts_rows(op)

    def _contracts_rows(self, op: Op) -> bool:
        """Catch a product over rows whose result has rows too, as in attention across the batch."""
        operand = op.arguments.get("self")
        if op.name not in ("matmul", "mm", "bmm") or not isinstance(operand, Ref):
            return False
        return has_rows(self._variant.shape(operand)[-1])
