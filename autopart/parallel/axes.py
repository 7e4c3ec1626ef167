"""For each kind of op: how its operands must be split, for it to give a part of its result.

An op without a rule runs whole on every rank, which is always right.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from autopart.ir.graph import SELECT, Argument, Graph, Op, Ref, atoms_of
from autopart.ir.sizes import Size, evaluate_shape
from autopart.ops import operators


class Split(NamedTuple):
    """An axis that consists of `sections`, perhaps many times over, each divided among the ranks.

    With no sections it is an axis of tokens, which is divided as a whole and may have any size.
    """

    axis: int
    sections: tuple[int, ...] = ()
    start: int | None = None  # where only a stretch of the axis is asked for, as by a slice

    def at(self, axis: int) -> "Split":
        return self._replace(axis=axis)


Needs = dict[int, Split]  # by operand. Those that are left out are needed whole.
_ByName = dict[str, Split]

RESHAPES = ("reshape", "view", "flatten", "unflatten", "unsqueeze", "squeeze")
PERMUTATIONS = ("transpose", "permute", "t", "numpy_T", "mT")
SPLITS = ("split", "chunk", "split_with_sizes")
GROUPED_PRODUCTS = ("_grouped_mm", "transformers_grouped_mm_fallback")
_ELEMENTWISE = (
    *("to", "contiguous", "clone", "detach", "dropout", "where", "masked_fill", SELECT),
    *("gelu", "silu", "mish", "elu", "selu", "celu", "relu6", "leaky_relu", "softplus"),
    *("hardtanh", "hardswish", "hardsigmoid", "log_sigmoid", "rsub", "square", "clamp", "clip"),
)
_ALONG_DIM = ("softmax", "log_softmax", "cumsum", "cat", "narrow", "flip", "repeat_interleave")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min", "var", "std", "linalg_vector_norm")
# Two sets of values for the symbolic sizes, at which no two products agree by chance.
_PRIMES = ((1009, 1013, 1019, 1021, 1031, 1033), (2003, 2011, 2017, 2027, 2029, 2039))


class Axes:
    """Applies the rules to a graph's ops."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._points = [
            {
                name: primes[at % 6] + 6000 * (at // 6)
                for at, name in enumerate(graph.interface.sizes)
            }
            for primes in _PRIMES
        ]
        self._unsendable = graph.unsendable()
        self._rules: dict[str, Callable[[Op, Split], _ByName | None]] = {
            **dict.fromkeys(RESHAPES, self._reshape),
            **dict.fromkeys(PERMUTATIONS, self._permutation),
            **dict.fromkeys((*_ALONG_DIM, *SPLITS), self._along_dim),
            **dict.fromkeys(_REDUCTIONS, self._reduction),
            **dict.fromkeys(("select", "unbind"), self._selection),
            **dict.fromkeys(("layer_norm", "rms_norm"), self._norm),
            **dict.fromkeys(("matmul", "mm", "bmm", "addmm", "baddbmm"), self._matrix_product),
            **dict.fromkeys(GROUPED_PRODUCTS, self._grouped_product),
            "slice": self._slice,
            "stack": self._stack,
            "expand": self._elementwise,
            "linear": self._linear,
            "embedding": self._embedding,
            "index": self._index,
            "scaled_dot_product_attention": self._attention,
        }

    def shape(self, operand: Argument | int) -> tuple[Size, ...]:
        if not isinstance(operand, int):
            operand = next(atom.value for atom in atoms_of(operand) if isinstance(atom, Ref))
        return self._graph.values[operand].shape or ()

    def is_plain(self, op: Op) -> bool:
        """Say whether an op always runs, on tensors of known shapes that nothing else aliases."""
        graph = self._graph
        if op.when or op.opaque or op.scope == "local" or not op.outputs:
            return False
        roots = {graph.root(value) for value in op.writes}
        if roots and (not op.is_in_place or roots & {*graph.interface.state, *graph.inputs}):
            return False
        tensors = [v for v in op.inputs() if graph.values[v].shape is not None] + list(op.outputs)
        return self._unsendable.isdisjoint(tensors) and all(
            graph.values[v].has_known_shape and not graph.values[v].other_shapes for v in tensors
        )

    def needs(self, op: Op, wanted: Sequence[Split | None]) -> Needs | None:
        """Return what an op needs to give its outputs so split, or None if it cannot.

        An output for which None is wanted has no reader.
        """
        if not self.is_plain(op):
            return None
        splits = list(dict.fromkeys(filter(None, wanted)))
        if op.name in SPLITS and splits[0].axis == self._dims(op, "self")[0]:
            return self._by_value(op, self._in_sections(op, wanted))
        if op.name == "einsum":
            return self._einsum(op, splits[0])
        rule = self._elementwise if is_elementwise(op) else self._rules.get(op.name)
        return self._by_value(op, rule(op, splits[0])) if rule and not splits[1:] else None

    def _by_value(self, op: Op, by_name: _ByName | None) -> Needs | None:
        if by_name is None:
            return None
        found: dict[int, Split | None] = {}
        for name, argument in op.arguments.items():
            for value in (atom.value for atom in atoms_of(argument) if isinstance(atom, Ref)):
                need = by_name.get(name) if self._graph.values[value].shape is not None else None
                if need and len(self.shape(value)) != len(self.shape(argument)):
                    return None
                if found.setdefault(value, need) != need:
                    return None
        return {value: need for value, need in found.items() if need}

    def _tensors(self, op: Op) -> list[str]:
        return [
            name
            for name, argument in op.arguments.items()
            if any(isinstance(atom, Ref) and self.shape(atom) for atom in atoms_of(argument))
        ]

    def _dims(self, op: Op, operand: str, extra: int = 0) -> list[int]:
        """Return the axes that an op names. Naming none stands for all."""
        rank = len(self.shape(op.arguments[operand])) + extra
        given = list(atoms_of(op.arguments.get("dim", op.arguments.get("dims"))))
        known = [axis % rank for axis in given if isinstance(axis, int)]
        return known if known and len(known) == len(given) else list(range(rank))

    def _broadcast(self, op: Op, split: Split, names: Sequence[str]) -> _ByName | None:
        result, found = self.shape(op.outputs[0]), {}
        for name in names:
            refs = (atom for atom in atoms_of(op.arguments[name]) if isinstance(atom, Ref))
            shapes = {self.shape(ref) for ref in refs}
            if len(shapes) > 1:
                return None
            shape = shapes.pop()
            axis = split.axis - len(result) + len(shape)
            if axis >= 0 and shape[axis] != 1:
                if shape[axis] != result[split.axis]:
                    return None
                found[name] = split.at(axis)
        return found

    def _elementwise(self, op: Op, split: Split) -> _ByName | None:
        found = self._broadcast(op, split, self._tensors(op))
        return found if found or op.name == "expand" else None

    def _reshape(self, op: Op, split: Split) -> _ByName | None:
        """A section is a stretch of the flattened tensor, and is the same stretch in any shape."""
        source, result = self.shape(op.arguments["self"]), self.shape(op.outputs[0])
        if op.name == "view" and "dtype" in op.arguments:
            return None
        found = {self._reshaped(split, result, source, point) for point in self._points}
        if len(found) > 1 or (need := found.pop()) is None:
            return None
        # A rank's part of the axis may have the size 1.
        is_squeezed = op.name == "squeeze" and need.axis in self._dims(op, "self")
        return None if is_squeezed else {"self": need}

    @staticmethod
    def _reshaped(
        split: Split, shape: Sequence[Size], other: Sequence[Size], point: dict[str, int]
    ) -> Split | None:
        sizes, others = evaluate_shape(shape, point), evaluate_shape(other, point)
        stretches = [section * math.prod(sizes[split.axis + 1 :]) for section in split.sections]
        for axis, size in enumerate(others if stretches and all(others) else ()):
            if (inner := math.prod(others[axis + 1 :])) < min(stretches):
                sections = tuple(stretch // inner for stretch in stretches)
                is_whole = not any(stretch % inner for stretch in stretches)
                return Split(axis, sections) if is_whole and size % sum(sections) == 0 else None
        return None

    def _permutation(self, op: Op, split: Split) -> _ByName | None:
        order = list(range(self._rank(op)))
        if op.name == "permute":
            order = self._dims(op, "self")
        elif op.name in ("t", "numpy_T"):
            order.reverse()
        else:
            a, b = (op.arguments.get(n, usual) for n, usual in (("dim0", -2), ("dim1", -1)))
            order[a], order[b] = order[b], order[a]  # type: ignore[index]
        return {"self": split.at(order[split.axis])}

    def _along_dim(self, op: Op, split: Split) -> _ByName | None:
        names = self._tensors(op)
        if len(names) != 1 or len(self.shape(op.arguments[names[0]])) != self._rank(op):
            return None
        if split.axis not in self._dims(op, names[0]):
            return {names[0]: split}
        repeats = op.arguments.get("repeats")  # as of keys that several heads share
        if type(repeats) is int and split.sections and not any(s % repeats for s in split.sections):
            return {"self": Split(split.axis, tuple(s // repeats for s in split.sections))}
        return None

    def _rank(self, op: Op) -> int:
        return len(self.shape(op.outputs[0]))

    def _in_sections(self, op: Op, wanted: Sequence[Split | None]) -> _ByName | None:
        axis, sections = self._dims(op, "self")[0], list[int]()
        for value, split in zip(op.outputs, wanted, strict=True):
            size = self.shape(value)[axis]
            if not isinstance(size, int) or (split and (split.axis != axis or not split.sections)):
                return None
            sections += spelled_out(split or Split(axis, (size,)), size)
        return {"self": shortest(axis, sections)}

    def _slice(self, op: Op, split: Split) -> _ByName | None:
        if split.axis != self._dims(op, "self")[0]:
            return {"self": split}
        whole, size = (self.shape(each)[split.axis] for each in (op.arguments["self"], *op.outputs))
        start, step = op.arguments.get("start") or 0, op.arguments.get("step", 1)
        if not split.sections or not all(type(n) is int for n in (whole, size, start, step)):
            return None
        assert isinstance(whole, int) and isinstance(size, int)
        assert isinstance(start, int) and isinstance(step, int)
        if step == 1:
            return {"self": Split(split.axis, spelled_out(split, size), start % whole)}
        is_interleaved = 0 <= start < step and size * step == whole
        sections = tuple(section * step for section in split.sections)
        return {"self": Split(split.axis, sections)} if is_interleaved else None

    def _stack(self, op: Op, split: Split) -> _ByName | None:
        (added,) = self._dims(op, "tensors", extra=1)
        return (
            None
            if split.axis == added
            else {"tensors": split.at(split.axis - (added < split.axis))}
        )

    def _reduction(self, op: Op, split: Split) -> _ByName | None:
        if self._tensors(op) != ["self"]:
            return None
        rank, reduced = len(self.shape(op.arguments["self"])), self._dims(op, "self")
        left = [axis for axis in range(rank) if axis not in reduced or rank == self._rank(op)]
        return None if left[split.axis] in reduced else {"self": split.at(left[split.axis])}

    def _selection(self, op: Op, split: Split) -> _ByName | None:
        removed, *others = self._dims(op, "self")
        return None if others else {"self": split.at(split.axis + (removed <= split.axis))}

    def _norm(self, op: Op, split: Split) -> _ByName | None:
        normalized = len(list(atoms_of(op.arguments["normalized_shape"])))
        return {"input": split} if split.axis < self._rank(op) - normalized else None

    def _linear(self, op: Op, split: Split) -> _ByName | None:
        if len(self.shape(op.arguments["weight"])) != 2:
            return None
        if split.axis < self._rank(op) - 1:
            return {"input": split}
        bias = self._broadcast(op, split, [n for n in self._tensors(op) if n == "bias"])
        return None if bias is None else bias | {"weight": split.at(0)}

    def _matrix_product(self, op: Op, split: Split) -> _ByName | None:
        *added, left, right = names = self._tensors(op)
        ranks = [len(self.shape(op.arguments[name])) for name in (left, right)]
        if min(ranks) < 2 or split.axis < self._rank(op) - 2:
            return self._broadcast(op, split, names) if min(ranks) >= 2 else None
        is_last = split.axis == self._rank(op) - 1
        factor = {right: split.at(ranks[1] - 1)} if is_last else {left: split.at(ranks[0] - 2)}
        bias = self._broadcast(op, split, added)
        return None if bias is None else bias | factor

    def _grouped_product(self, op: Op, split: Split) -> _ByName | None:
        _, right, *others = self._tensors(op)
        is_usual = self._rank(op) == 2 and len(self.shape(op.arguments[right])) == 3
        return {right: split.at(2)} if is_usual and split.axis == 1 and others == ["offs"] else None

    def _einsum(self, op: Op, split: Split) -> Needs | None:
        given, arrow, result = str(op.arguments["equation"]).replace(" ", "").partition("->")
        if not arrow or "." in given:
            return None
        letter, found = result[split.axis], dict[int, Split | None]()
        for letters, ref in zip(given.split(","), atoms_of(op.arguments["tensors"]), strict=True):
            assert isinstance(ref, Ref)
            axis = letters.find(letter)
            need = split.at(axis) if axis >= 0 and self.shape(ref)[axis] != 1 else None
            if letters.count(letter) > 1 or found.setdefault(ref.value, need) != need:
                return None
        return {value: need for value, need in found.items() if need}

    def _embedding(self, op: Op, split: Split) -> _ByName | None:
        is_last = split.axis == self._rank(op) - 1 and not op.arguments.get("sparse")
        return {"weight": split.at(1)} if is_last else None

    def _index(self, op: Op, split: Split) -> _ByName | None:
        """Only a lookup along the first axis, as of each token's expert's bias."""
        first, *others = atoms_of(op.arguments["indices"])
        if others or not isinstance(first, Ref) or self._graph.values[first.value].dtype == "bool":
            return None
        axis = split.axis - len(self.shape(first)) + 1
        return {"self": split.at(axis)} if axis >= 1 else None

    def _attention(self, op: Op, split: Split) -> _ByName | None:
        masks = [name for name in self._tensors(op) if name == "attn_mask"]
        found = self._broadcast(op, split, ["query", *masks])
        if found is None or not split.sections or split.axis >= self._rank(op) - 2:
            return None
        heads = self.shape(op.outputs[0])[split.axis]
        for name in ("key", "value"):
            shape = self.shape(op.arguments[name])
            if len(shape) != self._rank(op):
                return None
            if (own := shape[split.axis]) == heads:
                found[name] = split
            elif own != 1:  # each serves a group of heads
                if split.sections != (heads,) or not isinstance(own, int):
                    return None
                found[name] = Split(split.axis, (own,))
        return found


def is_elementwise(op: Op) -> bool:
    if op.target in ("aten.to.other", "aten.where.default"):
        return False
    return op.name.removesuffix("_") in _ELEMENTWISE or _is_pointwise(op.target)


@functools.cache
def _is_pointwise(target: str) -> bool:
    return target.startswith("aten.") and torch.Tag.pointwise in operators.resolve(target).tags


def spelled_out(split: Split, size: int) -> tuple[int, ...]:
    """Return the sections of a whole axis."""
    return split.sections * (size // sum(split.sections))


def shortest(axis: int, sections: Sequence[int]) -> Split:
    return Split(axis, tuple(sections[:1] if len(set(sections)) == 1 else sections))
