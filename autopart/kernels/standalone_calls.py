"""The ops that call a function of `standalone.py`: their targets, their source, running them."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from autopart.ir.graph import Argument, Expression, Op
from autopart.kernels import standalone
from autopart.ops import operators

_NAMESPACE = "standalone."
# An op's arguments go by position if their names are digits, and otherwise by keyword.
ALL_HOLD = _NAMESPACE + "all_hold"
IS_CAUSAL_ORDER = _NAMESPACE + "is_causal_order"
GROUPED_ATTENTION = _NAMESPACE + "grouped_attention"
CHUNKED_CROSS_ENTROPY = _NAMESPACE + "chunked_cross_entropy"

_NEEDS = {"chunked_cross_entropy": ["ChunkedCrossEntropy"]}


def is_standalone(op: Op) -> bool:
    return op.target.startswith(_NAMESPACE)


def bound(
    op: Op, value_of: Callable[[int], Any], sizes: Mapping[str, int], device: torch.device
) -> Callable[[], list[Any]]:
    """As `operators.bound`, but also for these ops."""
    if not is_standalone(op):
        return operators.bound(op, value_of, sizes, device)

    def concrete(argument: Argument) -> Any:
        if isinstance(argument, Expression):  # a head's `transform`, which is a lambda
            return eval(argument.text, {"torch": torch})
        return operators.concrete(argument, value_of, sizes, device)

    args = [concrete(item) for name, item in op.arguments.items() if name.isdigit()]
    kwargs = {name: concrete(item) for name, item in op.arguments.items() if not name.isdigit()}
    return lambda: [getattr(standalone, op.name)(*args, **kwargs)]


def definitions(ops: Iterable[Op]) -> dict[str, str]:
    """Return the source of all that these ops call, by name."""
    called = sorted({op.name for op in ops if is_standalone(op)})
    names = [name for function in called for name in (*_NEEDS.get(function, ()), function)]
    sources = {name: inspect.getsource(getattr(standalone, name)) for name in names}
    return {name: re.sub(r" +# type: .*", "", text).rstrip() for name, text in sources.items()}
