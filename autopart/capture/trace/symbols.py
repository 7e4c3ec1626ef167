"""Naming a trace's symbolic sizes, and collecting what it assumed about them."""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from autopart.capture.trace.exporting import Shapes
from autopart.compat import internals
from autopart.errors import CaptureError
from autopart.ir.sizes import BATCH, UNKNOWN, Size, evaluate
from autopart.pysource.names import identifier, unique


class Symbols:
    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        shapes: Shapes,
        earlier_sizes: Mapping[str, int],
        decisions: Iterable[tuple[Any, bool]],
        roundings: Mapping[Any, Any],
    ) -> None:
        """`earlier_sizes` are those of other variants, whose names this one must not misuse."""
        self.sizes: dict[str, int] = {}  # as traced
        self._guards: list[Any] = []
        self._equal: dict[Any, Any] = {}
        self._names: dict[Any, Any] = {}
        self._texts: dict[Any, Size] = {}
        self._paddings: dict[Any, Any] = {}
        self._decided = [test if outcome else sympy.Not(test) for test, outcome in decisions]
        axes = [
            (path, axis, size)
            for path, tensor in inputs.items()
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        ]
        if axes:
            self._guards, self._equal = internals.recorded_guards(axes[0][2])
        # So that what is left once the padding is cut off again is seen to be the length.
        self._paddings |= {self._unified(old): self._unified(new) for old, new in roundings.items()}
        # Where the model has found that it need not pad, sizes are written without the padding.
        for test in (test for test in self._decided if isinstance(test, sympy.Eq | sympy.Le)):
            if test.rhs == 0 and "Mod" in type(test.lhs).__name__:
                self._paddings[self._unified(test.lhs)] = sympy.Integer(0)
        for path, axis in shapes.batch_axes.items():
            if not self._bind_rows(inputs[path].shape[axis], shapes.groups.get(path, 1)):
                raise CaptureError(f"The model fixes the size of axis {axis} of {path}.")
            self.sizes[BATCH] = shapes.rows
        for path, axis, size in axes:
            symbol = internals.expression_of(size)
            if symbol.is_Symbol and symbol not in self._names:
                example = internals.example_value(size)
                taken = {*self.sizes, *(n for n, was in earlier_sizes.items() if was != example)}
                usual = _usual_name(path, axis, inputs[path])
                fallback = unique(identifier(f"{path}_size{axis}"), {*taken, *inputs})
                free = usual and usual not in taken and usual not in inputs
                given = shapes.lengths[path][axis] if shapes.lengths else self._equal_name(symbol)
                self._bind(size, given or (usual if free else fallback))
        if any(self.size(size) == UNKNOWN for _, _, size in axes):
            raise CaptureError(
                "The inputs' sizes depend on each other in a way that is not supported."
            )

    def _bind_rows(self, size: Any, groups: int) -> bool:
        """Name a batch axis `groups * batch`, unless the model allows it no such size."""
        if not isinstance(size, torch.SymInt):
            return False
        factor, symbol = internals.expression_of(size).as_coeff_Mul()
        if not symbol.is_Symbol or groups % factor:
            return False
        self._names[symbol] = groups // factor * sympy.Symbol(BATCH, integer=True, positive=True)
        return True

    def _bind(self, size: Any, name: str) -> None:
        self._names[internals.expression_of(size)] = sympy.Symbol(name, integer=True, positive=True)
        self.sizes[name] = internals.example_value(size) or 0

    def _equal_name(self, symbol: Any) -> str:
        """Find the name that a guard such as `batch*a == batch*b` forces on a symbol."""
        for guard in self._guards:
            if isinstance(guard, sympy.Eq) and symbol in self._resolved(guard).free_symbols:
                guard = self._resolved(guard)
                same = sympy.cancel(guard.lhs / guard.rhs).as_numer_denom() if guard.rhs else ()
                for other in (name for name in self._names.values() if name.is_Symbol):
                    if set(same) == {symbol, other}:
                        return other.name
        return ""

    def _unified(self, expression: Any) -> Any:
        for _ in range(len(self._equal)):
            expression = sympy.sympify(expression.xreplace(self._equal))
        return expression

    def _resolved(self, expression: Any) -> Any:
        expression = self._unified(expression)
        if expression not in map(self._unified, self._decided):
            expression = sympy.sympify(expression.xreplace(self._paddings))
        return sympy.sympify(expression.xreplace(self._names))

    def size(self, number: Any) -> Size:
        """Return a size as an int or as text, or `UNKNOWN` if it depends on data."""
        if not isinstance(number, internals.SYMBOLIC):
            return number
        return self._text(internals.expression_of(number))

    def _text(self, expression: Any) -> Size:
        if expression not in self._texts:
            named = self._resolved(expression)
            if named.is_Integer:
                self._texts[expression] = int(named)
            elif not named.free_symbols <= sympy.Tuple(*self._names.values()).free_symbols:
                self._texts[expression] = UNKNOWN
            else:
                text = self._texts[expression] = _printed(named)
                try:
                    evaluate(text, self.sizes)
                except ValueError as error:
                    raise CaptureError(f"Cannot express the size {text}: {error}.") from error
        return self._texts[expression]

    def guards(self) -> list[str]:
        """Return the conditions under which the trace holds."""
        # Ops ask whether a size is 1 only to choose strides. The model's own questions all count.
        needed = [g for g in self._guards if not self._holds_above_one(self._resolved(g))]
        for guard in (guard for guard in needed if isinstance(guard, sympy.Eq)):
            # As after `int(tokens ** 0.5)`. Each other size would need a graph of its own.
            kinds = {type(function).__name__ for function in guard.atoms(sympy.Function)}
            if guard.rhs.is_Integer and {"TruncToInt", "ToFloat"} <= kinds:
                raise CaptureError(f"The model fixes {self._text(guard.lhs)} at {guard.rhs}.")
        return self._written(self._decided + needed)

    def branches(self) -> list[str]:
        """Return those of the guards that come from the model's own code."""
        return self._written(self._decided)

    def _written(self, guards: Iterable[Any]) -> list[str]:
        texts = (str(self._text(guard)) for guard in guards)
        return [text for text in dict.fromkeys(texts) if text not in ("True", UNKNOWN)]

    def _holds_above_one(self, guard: Any) -> bool:
        if isinstance(guard, sympy.Or):
            return any(map(self._holds_above_one, guard.args))
        if isinstance(guard, sympy.And):
            return all(map(self._holds_above_one, guard.args))
        if isinstance(guard, sympy.Ne):
            # Strides that are the same only where one size is 1, such as `images * n` and `n`.
            is_rest = guard.rhs == 0 and "Mod" in type(guard.lhs).__name__
            first, second = guard.lhs.args if is_rest else guard.args
            if (second / first).is_Symbol or (not is_rest and (first / second).is_Symbol):
                return True
            return guard.rhs in (0, 1) and not guard.lhs.atoms(sympy.Function)
        if isinstance(guard, sympy.Ge | sympy.Gt) and not guard.lhs.atoms(sympy.Function):
            rising = all(guard.lhs.diff(s).is_nonnegative for s in guard.lhs.free_symbols)
            return rising and guard.rhs == (2 if isinstance(guard, sympy.Ge) else 1)
        return False


class _Subtracting(ast.NodeTransformer):
    """Turns `a + (-1) * b` into `a - b`."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        match self.generic_visit(node):
            case ast.BinOp(
                left,
                ast.Add(),
                ast.BinOp(ast.UnaryOp(ast.USub(), ast.Constant(1)), ast.Mult(), right),
            ):
                return ast.BinOp(left, ast.Sub(), right)
        return node


def _printed(expression: Any) -> str:
    source = internals.PythonPrinter().doprint(expression).replace("torch.sym_float(", "float(")
    return ast.unparse(_Subtracting().visit(ast.parse(source, mode="eval")))


def _usual_name(path: str, axis: int, tensor: Tensor) -> str:
    if tensor.is_floating_point() and tensor.dim() == 4 and "mask" not in path:
        return ("", "", "height", "width")[axis]
    return "target" if "label" in path or "decoder" in path else "seq"
