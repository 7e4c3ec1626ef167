"""Writing a padding up to a multiple so that sympy can tell that the result is one."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from autopart.compat import internals


def as_rounding(amount: Any, padded: Any, input_sizes: Sequence[Any]) -> Any:
    """Return `(k - n % k) % k` as `k * ceil(n / k) - n`, and any other amount as it is.

    `padded` is the size that it is added to. The trace may not know yet that this is `n`.
    """
    expression = internals.expression_of(amount) if isinstance(amount, torch.SymInt) else None
    if expression is None or len(expression.free_symbols) != 1:
        return amount
    (symbol,) = expression.free_symbols
    length = next((n for n in input_sizes if internals.expression_of(n) == symbol), None)
    remainders = [f for f in expression.atoms(sympy.Function) if "Mod" in type(f).__name__]
    moduli = {f.args[1] for f in remainders}
    is_periodic = not expression.xreplace(dict.fromkeys(remainders, sympy.S.Zero)).free_symbols
    if length is None or len(moduli) != 1 or not is_periodic or not (k := moduli.pop()).is_Integer:
        return amount
    k = int(k)
    if any(expression.xreplace({symbol: sympy.Integer(n)}) != -n % k for n in range(k, 2 * k)):
        return amount
    if internals.example_value(padded) == internals.example_value(length):
        bool(padded == length)  # which makes them one in the trace
    return k * ((length + k - 1) // k) - length


def has_fixed_rounding(size: Any) -> bool:
    """Say whether the trace has assumed one value for a length once that is rounded up."""
    symbols = internals.expression_of(size).free_symbols
    return any(
        isinstance(guard, sympy.Eq)
        and guard.rhs.is_Integer
        and guard.free_symbols == symbols
        and {type(f).__name__ for f in guard.atoms(sympy.Function)} == {"FloorDiv"}
        and guard.rhs > 1
        for guard in internals.recorded_guards(size)[0]
    )
